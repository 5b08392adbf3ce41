"""A sentence to a vector."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

from cas_lstm_plugins.models.classifier.config import ClassifierConfig
from cas_lstm_plugins.models.padded_rnn import run_padded
from cas_lstm_plugins.nn.stacked_lstm import StackedLSTM
from cas_lstm_plugins.ops.dropout import dropout
from cas_lstm_plugins.ops.packing import last_rows, sequence_of_rows
from cas_lstm_plugins.ops.precision import upcast

# The tokens whose states are held at once for the backward pass. A GPU needs more to stay busy.
TOKENS_AT_ONCE = {"cpu": 8192, "gpu": 32_768}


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

    def __init__(self, config: ClassifierConfig, dictionary: Any) -> None:
        super().__init__()
        self.config = config
        self.pad = dictionary.pad()
        self.embed = nn.Embedding(len(dictionary), config.embed_dim)
        with torch.no_grad():  # training may never meet the special symbols, so they start with no meaning
            self.embed.weight.normal_(0, config.embed_init)
            self.embed.weight[: dictionary.nspecial] = 0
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
        lengths = tokens.ne(self.pad).sum(1).cpu()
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
        padding = tokens.eq(self.pad)
        lengths = (~padding).sum(1, keepdim=True)
        outputs = run_padded(self.rnn, self._embed(tokens), padding, with_cells=False).outputs
        if self.config.pooling == "last":
            last = (lengths - 1)[..., None].expand(-1, 1, outputs.size(2))
            return self._join_ends(outputs.gather(1, last)[:, 0], outputs[:, 0])
        if self.config.pooling == "max":
            return outputs.masked_fill(padding[..., None], -torch.inf).amax(1)
        totals = upcast(outputs).masked_fill(padding[..., None], 0).sum(1)
        return (totals / lengths).to(outputs.dtype)
