"""The CAS-LSTM paper's classifier of sentences and sentence pairs."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.models.bag_of_words import BagOfWords
from cas_lstm_plugins.models.base import DataShape, Model
from cas_lstm_plugins.models.config import RecurrentConfig, option
from cas_lstm_plugins.models.padded_rnn import run_padded
from cas_lstm_plugins.nn.linear import Linear
from cas_lstm_plugins.nn.multilayer_rnn import CELLS
from cas_lstm_plugins.nn.stacked_lstm import StackedLSTM
from cas_lstm_plugins.ops.dropout import dropout
from cas_lstm_plugins.ops.packing import last_rows, sequence_of_rows
from cas_lstm_plugins.ops.precision import upcast
from cas_lstm_plugins.text.vocabularies.subwords import PAD, SPECIALS

# The tokens whose states are held at once for the backward pass. A GPU needs more to stay busy.
TOKENS_AT_ONCE = {"cpu": 8192, "gpu": 32_768}


@dataclass
class ClassifierConfig(RecurrentConfig):
    """The options of `cas_classifier`."""

    cell: str = option("cas", "the upper layers", *CELLS)
    residual: bool = option(False, "add each upper layer's input to its output")
    num_layers: int = option(2, "recurrent layers")
    hidden_size: int = option(300, "units in each direction")
    directions: int = option(2, "2 also reads each sentence backwards", 1, 2)
    pooling: str = option("max", "how the top layer's outputs become one vector", "max", "mean", "last")
    embed_dim: int = option(300, "width of the embeddings")
    embeddings: str = option("frozen", "whether pretrained vectors stay as they are", "frozen", "trained")
    embed_init: float = option(0.1, "deviation of the embeddings' random start")
    embed_scale: float = option(1.0, "multiplies the embeddings, and so the pace at which they learn")
    pair_features: str = option("all", "[a; b; |a - b|; a * b], or only its last two", "all", "symmetric")
    head_layers: int = option(1, "hidden layers of the head", least=0)
    head_size: int = option(1024, "their width")
    head_norm: str = option("batch", "on the features and after each hidden layer", "batch", "none")
    embed_dropout: float = option(0.1, "on the embeddings")
    head_dropout: float = option(0.1, "on the features and after each hidden layer")
    bag_share: float = option(0.0, "the share of the logits that comes from a linear model of the words")

    @staticmethod
    def budget_widths() -> tuple[str, ...]:
        return ("hidden_size", "head_size")  # not the embeddings, whose width pretrained vectors decide

    def check(self) -> None:
        super().check()
        if not (self.embed_init > 0 and self.embed_scale > 0):
            raise UserError("--embed-init and --embed-scale must be above 0.")
        if not 0 <= self.bag_share < 1:
            raise UserError(f"--bag-share is {self.bag_share}; it must be at least 0 and below 1.")


def _pieces(lengths: list[int], most_tokens: int) -> list[list[int]]:
    """The rows' numbers, longest first, in groups of at most so many tokens, or else of one row."""
    pieces: list[list[int]] = []
    room = 0
    for row in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        if lengths[row] > room:
            pieces.append([])
            room = most_tokens
        pieces[-1].append(row)
        room -= lengths[row]
    return pieces


class SentenceEncoder(nn.Module):
    """Embeddings, a recurrent stack, and pooling over its outputs."""

    def __init__(self, config: ClassifierConfig, symbols: int) -> None:
        super().__init__()
        self.config = config
        self.embed = nn.Embedding(symbols, config.embed_dim)
        with torch.no_grad():  # training may never meet the special symbols, so they start with no meaning
            self.embed.weight.normal_(0, config.embed_init)
            self.embed.weight[:SPECIALS] = 0
        self.embed.weight.requires_grad_(config.embeddings == "trained")
        self.rnn = StackedLSTM(
            config.embed_dim,
            config.hidden_size,
            config.num_layers,
            bidirectional=config.directions == 2,
            cell=config.cell,
            lam=config.cas_lambda,
            residual=config.residual,
            mogrification=config.mogrification(),
        )

    def forward(self, tokens: Tensor, packed: bool = True) -> Tensor:
        """tokens [B, T], padded on the right, at least one in each row -> [B, directions * d].

        Packing skips the work on padding. With `packed` false the result is the same, and the host never waits.
        """
        if not packed:
            return self._encode_padded(tokens)
        lengths = tokens.ne(PAD).sum(1).cpu()
        pieces = _pieces(lengths.tolist(), TOKENS_AT_ONCE["cpu" if tokens.is_cpu else "gpu"])
        if len(pieces) == 1:
            return self._encode_packed(tokens, lengths)
        # Each piece is computed again in the backward pass, so memory holds one at a time. Smaller batches would do
        # that too, but the head's batch norm would then see other statistics.
        vectors = [checkpoint(self._encode_packed, tokens[rows], lengths[rows], use_reentrant=False) for rows in pieces]
        order = torch.tensor([row for rows in pieces for row in rows], device=tokens.device)
        return torch.cat(vectors)[order.argsort()]

    def _embed(self, tokens: Tensor) -> Tensor:
        return dropout(self.config.embed_scale * self.embed(tokens), self.config.embed_dropout, self.training)

    def _join_ends(self, at_last_token: Tensor, at_first_token: Tensor) -> Tensor:
        """Each direction's output where it has read everything."""
        width = self.config.hidden_size
        return torch.cat([at_last_token[:, :width], at_first_token[:, width:]], dim=1)

    def _encode_packed(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        packed = pack_padded_sequence(tokens, lengths, batch_first=True, enforce_sorted=False)
        output, _ = self.rnn(packed._replace(data=self._embed(packed.data)))
        rows = output.data
        if self.config.pooling == "last":
            last = last_rows(packed.batch_sizes).to(rows.device)
            vectors = self._join_ends(rows[last], rows[: len(tokens)])
        else:
            sentence_of_row = sequence_of_rows(packed.batch_sizes).to(rows.device)[:, None].expand_as(rows)
            reduce = "amax" if self.config.pooling == "max" else "mean"
            wide = upcast(rows)
            start = wide.new_full((len(tokens), rows.size(1)), -torch.inf)
            vectors = start.scatter_reduce(0, sentence_of_row, wide, reduce, include_self=False).to(rows.dtype)
        return vectors[packed.unsorted_indices]

    def _encode_padded(self, tokens: Tensor) -> Tensor:
        padding = tokens.eq(PAD)
        lengths = (~padding).sum(1, keepdim=True)
        outputs = run_padded(self.rnn, self._embed(tokens), padding, with_cells=False).outputs
        if self.config.pooling == "last":
            last = (lengths - 1)[..., None].expand(-1, 1, outputs.size(2))
            return self._join_ends(outputs.gather(1, last)[:, 0], outputs[:, 0])
        if self.config.pooling == "max":
            return outputs.masked_fill(padding[..., None], -torch.inf).amax(1)
        totals = upcast(outputs).masked_fill(padding[..., None], 0).sum(1)
        return (totals / lengths).to(outputs.dtype)


class _BatchNorm(nn.BatchNorm1d):
    def forward(self, input: Tensor) -> Tensor:
        if len(input) > 1:
            return super().forward(input)
        # One row has no statistics of its own.
        return F.batch_norm(input, self.running_mean, self.running_var, self.weight, self.bias, False, eps=self.eps)


def _norm_and_dropout(config: ClassifierConfig, width: int) -> list[nn.Module]:
    norm = _BatchNorm(width) if config.head_norm == "batch" else nn.Identity()
    return [norm, nn.Dropout(config.head_dropout)]


def _head(config: ClassifierConfig, inputs: int, classes: int) -> nn.Sequential:
    layers = _norm_and_dropout(config, inputs)
    for _ in range(config.head_layers):
        hidden = Linear(inputs, config.head_size)
        nn.init.kaiming_normal_(hidden.weight)
        nn.init.zeros_(hidden.bias)
        layers += [hidden, nn.ReLU(), *_norm_and_dropout(config, config.head_size)]
        inputs = config.head_size
    output = Linear(inputs, classes)
    nn.init.uniform_(output.weight, -0.005, 0.005)
    nn.init.zeros_(output.bias)
    return nn.Sequential(*layers, output)


class SentenceClassifier(Model):
    """The model `cas_classifier`. It encodes a sentence, or each of a pair, and classifies with a small network.

    The features of a pair's vectors a and b are [a; b; |a - b|; a * b], or only the last two.
    """

    config_type = ClassifierConfig

    def __init__(self, config: ClassifierConfig, data: DataShape) -> None:
        super().__init__()
        if not data.classes:
            raise UserError("A classifier needs its own task. Add --task cas_classification.")
        self.config = config
        self.sentences = SentenceEncoder(config, data.symbols)
        parts_of_a_pair = 2 if config.pair_features == "symmetric" else 4
        parts = 1 if data.sides == 1 else parts_of_a_pair
        self.head = _head(config, parts * config.directions * config.hidden_size, data.classes)
        self.bag = BagOfWords(data.symbols, data.sides, data.classes) if config.bag_share else None

    def forward(self, tokens: Tensor, packed: bool = True) -> Tensor:
        """tokens [B, 1 or 2 sentences, T], padded on the right -> logits [B, classes]."""
        logits = self._network_logits(tokens, packed)
        if self.bag is None or self.training:  # the bag knows the training rows, and would leave nothing to learn
            return logits
        return logits.lerp(self.bag(tokens).to(logits.dtype), self.config.bag_share)

    def _network_logits(self, tokens: Tensor, packed: bool) -> Tensor:
        batch, sides, _ = tokens.shape
        vectors = self.sentences(tokens.flatten(0, 1), packed).unflatten(0, (batch, sides))
        if sides == 1:
            return self.head(vectors[:, 0])
        first, second = vectors.unbind(1)
        features = [(first - second).abs(), first * second]
        if self.config.pair_features == "all":
            features = [first, second, *features]
        return self.head(torch.cat(features, dim=1))
