"""The CAS-LSTM paper's translation model: a recurrent encoder, and a recurrent decoder that attends to it.

The cell itself is in `nn/cas_lstm.py`.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.models.base import (
    DataShape,
    Decoder,
    DecoderState,
    Encoded,
    EncoderDecoder,
    Stepper,
    with_packed_weights,
)
from cas_lstm_plugins.models.config import RecurrentConfig, option
from cas_lstm_plugins.models.padded_rnn import run_padded, with_packed_layers
from cas_lstm_plugins.nn.layer import RecurrentLayer
from cas_lstm_plugins.nn.multilayer_rnn import CELLS, MultilayerRNN, RunLayers, select_rows
from cas_lstm_plugins.nn.stacked_lstm import StackedLSTM
from cas_lstm_plugins.ops.dropout import dropout
from cas_lstm_plugins.ops.linear import PackedLinear, kernels_pay, linear, stepwise_linear
from cas_lstm_plugins.ops.precision import upcast
from cas_lstm_plugins.ops.recurrent import State
from cas_lstm_plugins.ops.softmax_loss import OutputLayer
from cas_lstm_plugins.text.vocabularies.subwords import PAD

_MOST_IN_A_TABLE = 1 << 25  # numbers; a larger one would cost more memory than it saves time


@dataclass
class CASLSTMConfig(RecurrentConfig):
    """The options of `cas_lstm`."""

    encoder_cell: str = option("cas", "the encoder's upper layers", *CELLS)
    decoder_cell: str = option("cas", "the decoder's upper layers", *CELLS)
    residual: bool = option(False, "add each upper layer's input to its output")
    state_handoff: str = option("both", "which final encoder states start the decoder", "both", "hidden", "none")
    encoder_layers: int = option(2, "encoder layers")
    encoder_embed_dim: int = option(256, "width of the source embeddings")
    encoder_hidden_size: int = option(256, "encoder units in each direction")
    encoder_directions: int = option(2, "2 also reads the source backwards", 1, 2)
    decoder_layers: int = option(2, "decoder layers")
    decoder_embed_dim: int = option(256, "width of the target embeddings")
    decoder_hidden_size: int = option(256, "decoder units")
    tie_embeddings: str = option(
        "auto", "auto ties all if dictionaries and widths allow, else the decoder's", "auto", "all", "decoder", "none"
    )
    embed_init: float = option(0.1, "embeddings and output weights start uniform between minus this and this")
    embed_scale: float = option(1.0, "multiplies embeddings where they are inputs")
    recurrent_init: str = option("orthogonal", "the paper's, or U(-0.1, 0.1) as in fairseq", "orthogonal", "uniform")
    dropout: float = option(0.1, "the default of the four rates below")
    encoder_dropout_in: float | None = option(None, "dropout on source embeddings")
    encoder_dropout_out: float | None = option(None, "dropout on each encoder layer's output")
    decoder_dropout_in: float | None = option(None, "dropout on target embeddings")
    decoder_dropout_out: float | None = option(None, "dropout between decoder layers and on the attention output")

    def check(self) -> None:
        super().check()
        if not (self.embed_init > 0 and self.embed_scale > 0):
            raise UserError("--embed-init and --embed-scale must be above 0.")
        if self.state_handoff != "none" and self.encoder_layers != self.decoder_layers:
            raise UserError(
                f"Each decoder layer starts from its encoder layer, but --encoder-layers is {self.encoder_layers} "
                f"and --decoder-layers is {self.decoder_layers}. Make them equal, or pass --state-handoff none."
            )
        if self.tie_embeddings == "all" and self.encoder_embed_dim != self.decoder_embed_dim:
            raise UserError("--tie-embeddings all needs --encoder-embed-dim and --decoder-embed-dim to be equal.")

    @staticmethod
    def budget_widths() -> tuple[str, ...]:
        return ("decoder_hidden_size", "decoder_embed_dim", "encoder_hidden_size", "encoder_embed_dim")

    def rate(self, specific: float | None) -> float:
        """One of the four dropout rates, or --dropout if it was not given."""
        return self.dropout if specific is None else specific


class CASLSTMEncoder(nn.Module):
    """Embeddings and a recurrent stack, in one direction or both."""

    def __init__(self, config: CASLSTMConfig, embed: nn.Embedding) -> None:
        super().__init__()
        self.embed = embed
        self.embed_scale = config.embed_scale
        self.dropout_in = config.rate(config.encoder_dropout_in)
        self.dropout_out = config.rate(config.encoder_dropout_out)
        self.rnn = StackedLSTM(
            config.encoder_embed_dim,
            config.encoder_hidden_size,
            config.encoder_layers,
            dropout=self.dropout_out,
            bidirectional=config.encoder_directions == 2,
            cell=config.encoder_cell,
            lam=config.cas_lambda,
            residual=config.residual,
            mogrification=config.mogrification(),
        )

    def forward(self, tokens: Tensor, packed: bool = True) -> Encoded:
        """tokens [B, S], padded on either side. Packing skips the work on padding."""
        padding = tokens.eq(PAD)
        if packed:
            return self._encode_packed(tokens, padding)
        outputs, hidden, cells = run_padded(self.rnn, self._embed(tokens), padding)
        states = dropout(outputs, self.dropout_out, self.training).masked_fill(padding[..., None], 0)
        return Encoded(states, padding, torch.stack([hidden, cells], dim=2))

    def _embed(self, tokens: Tensor) -> Tensor:
        return dropout(self.embed_scale * self.embed(tokens), self.dropout_in, self.training)

    def _encode_packed(self, tokens: Tensor, padding: Tensor) -> Encoded:
        batch, length = padding.shape
        # Packing the positions, not the vectors, serves both sides of padding and says where each result belongs.
        row_starts = length * torch.arange(batch, device=tokens.device)
        positions = padding.byte().argsort(dim=1, stable=True) + row_starts[:, None]
        packed = pack_padded_sequence(positions, (~padding).sum(1).cpu(), batch_first=True, enforce_sorted=False)
        output, final = self.rnn(packed._replace(data=self._embed(tokens.flatten()[packed.data])))
        rows = dropout(output.data, self.dropout_out, self.training)
        states = rows.new_zeros(batch * length, rows.size(1)).index_copy(0, packed.data, rows).view(batch, length, -1)
        hidden, cells = (part.transpose(0, 1).reshape(batch, self.rnn.num_layers, -1) for part in final)
        return Encoded(states, padding, torch.stack([hidden, cells], dim=2))


class SourceAttention(nn.Module):
    """The weights of Luong's "general" attention. `_DecoderState.advance` has its equations."""

    def __init__(self, source_size: int, hidden_size: int) -> None:
        super().__init__()
        self.source_weight = nn.Parameter(torch.empty(2 * hidden_size, source_size).uniform_(-0.1, 0.1))  # K over V
        self.hidden_weight = nn.Parameter(torch.empty(hidden_size, hidden_size).uniform_(-0.1, 0.1))  # W

    def keys_and_values(self, source: Tensor) -> tuple[Tensor, Tensor]:
        """Source states s [B, S, e] -> K s and V s [B, S, d], which no step has to compute again."""
        keys, values = linear(source, self.source_weight).chunk(2, dim=-1)
        return keys.contiguous(), values.contiguous()


def _projection(inputs: int, outputs: int) -> nn.Module:
    return nn.Identity() if inputs == outputs else nn.Linear(inputs, outputs)


class CASLSTMDecoder(Decoder):
    """Attention with input feeding: each step reads the last token and the last attention output."""

    def __init__(self, config: CASLSTMConfig, embed: nn.Embedding) -> None:
        super().__init__()
        hidden_size = config.decoder_hidden_size
        source_size = config.encoder_directions * config.encoder_hidden_size
        self.embed = embed
        self.embed_scale = config.embed_scale
        self.hidden_size = hidden_size
        self.dropout_in = config.rate(config.decoder_dropout_in)
        self.dropout_out = config.rate(config.decoder_dropout_out)
        self.from_hidden = _projection(source_size, hidden_size) if config.state_handoff != "none" else None
        self.from_cells = _projection(source_size, hidden_size) if config.state_handoff == "both" else None
        self.rnn = MultilayerRNN(
            config.decoder_embed_dim + hidden_size,
            hidden_size,
            config.decoder_layers,
            cell=config.decoder_cell,
            lam=config.cas_lambda,
            residual=config.residual,
            dropout=self.dropout_out,
            mogrification=config.mogrification(),
        )
        self.attention = SourceAttention(source_size, hidden_size)
        self.to_embedding = _projection(hidden_size, config.decoder_embed_dim)
        self.output_weight = embed.weight
        if config.tie_embeddings == "none":
            self.output_weight = nn.Parameter(
                torch.empty_like(embed.weight).uniform_(-config.embed_init, config.embed_init)
            )
        self.output_bias = nn.Parameter(torch.zeros(embed.num_embeddings))

    def embedded(self, tokens: Tensor) -> Tensor:
        """[...] -> the layers' inputs [..., m]."""
        return upcast(dropout(self.embed_scale * self.embed(tokens), self.dropout_in, self.training))

    def _starter(self, steps: int, rows: int) -> Callable[[int, Encoded | None], "_DecoderState"]:
        project = stepwise_linear(self.attention.hidden_weight, None, steps, rows)
        return functools.partial(_DecoderState, self, self.rnn.stepper(steps, rows), project)

    def attend(self, tokens: Tensor, source: Encoded | None, aligning: bool = False) -> tuple[Tensor, Tensor]:
        batch, steps = tokens.shape
        state = self._starter(steps, batch)(batch, source)
        features, attention = zip(*map(state.advance, self.embedded(tokens.t())), strict=True)
        return torch.stack(features, dim=1), torch.stack(attention, dim=1)

    def forward(self, tokens: Tensor, source: Encoded | None = None) -> Tensor:
        return self.attend(tokens, source)[0]

    def _output_vectors(self, features: Tensor) -> Tensor:
        return self.to_embedding(features.to(self.output_bias.dtype))

    def output_layer(self, features: Tensor) -> OutputLayer:
        return OutputLayer(self._output_vectors(features), self.output_weight, self.output_bias)

    def logits(self, features: Tensor) -> Tensor:
        return self.output_layer(features).logits()

    def start_output(self, log_frequencies: Tensor) -> None:
        self.output_bias.copy_(log_frequencies)

    def stepper(self, rows: int) -> Stepper:
        output = stepwise_linear(self.output_weight, self.output_bias, steps=1, rows=rows)
        twin = with_packed_weights(self, rows)
        start = _FusedDecoder(twin, rows).start if kernels_pay(self.output_weight) else self._starter(1, rows)
        return Stepper(start, lambda features: output(twin._output_vectors(features)))

    def first_states(self, source: Encoded) -> tuple[list[State], Tensor]:
        """Each layer's first (h, c), and the zeros [B, d] that stand for the output before the first."""
        assert source.final is not None
        zeros = upcast(source.final.new_zeros(len(source.final), len(self.rnn.layers), self.hidden_size))
        hidden = zeros if self.from_hidden is None else upcast(self.from_hidden(source.final[:, :, 0]))
        cells = zeros if self.from_cells is None else upcast(self.from_cells(source.final[:, :, 1]))
        return list(zip(hidden.unbind(1), cells.unbind(1), strict=True)), zeros[:, 0]


class _DecoderState(DecoderState):
    """Each step's input depends on the last one's output, so training goes through here too."""

    def __init__(
        self,
        decoder: CASLSTMDecoder,
        run_layers: RunLayers,
        project: Callable[[Tensor], Tensor],
        batch: int,
        source: Encoded | None,
    ) -> None:
        assert source is not None
        self._decoder = decoder
        self._run_layers = run_layers
        self._project = project
        self._layers, self._feed = decoder.first_states(source)
        self._keys, self._values = decoder.attention.keys_and_values(source.states)
        self._padding = source.padding[:, None]

    def advance(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Embeddings x_t [N, m] -> the output o_t [N, d] and the weights a_t [N, S] on the source's states s_j.

        h_t  = RNN([x_t; o_{t-1}], h_{t-1})
        a_tj = softmax_j(h_t . K s_j)
        o_t  = tanh(W h_t + sum_j a_tj V s_j)
        """
        h, self._layers = self._run_layers(torch.cat([x, self._feed], dim=1), self._layers)
        queries = h.unflatten(0, (len(self._keys), -1)).to(self._keys.dtype)  # [B, K, d]
        scores = torch.bmm(queries, self._keys.mT).masked_fill(self._padding, -torch.inf)
        weights = torch.softmax(scores, dim=2, dtype=h.dtype)
        context = torch.bmm(weights.to(self._values.dtype), self._values).flatten(0, 1)
        output = torch.tanh(self._project(h) + context)
        self._feed = dropout(output, self._decoder.dropout_out, self._decoder.training)
        return self._feed, weights.flatten(0, 1)

    def step(self, tokens: Tensor) -> Tensor:
        output, self.attention = self.advance(self._decoder.embedded(tokens))
        return output

    def reorder(self, rows: Tensor) -> None:
        self._layers = select_rows(self._layers, rows)
        self._feed = self._feed.index_select(0, rows)

    def keep_sources(self, sentences: Tensor) -> None:
        self._keys = self._keys.index_select(0, sentences)
        self._values = self._values.index_select(0, sentences)
        self._padding = self._padding.index_select(0, sentences)


class _EmbeddingTable:
    """Each symbol's embedding times its weights in the first layer. A row is made when its symbol first comes."""

    def __init__(self, decoder: CASLSTMDecoder, weight: Tensor) -> None:
        self._embed = decoder.embedded
        self._product = PackedLinear(weight.t(), int8=False)
        self._rows = np.empty((decoder.embed.num_embeddings, weight.size(1)), np.float32)
        self._is_made = np.zeros(len(self._rows), np.bool_)

    def __call__(self, tokens: Tensor) -> Tensor:
        """tokens [N] -> [N, 4d]."""
        symbols = tokens.numpy()
        new = symbols[~self._is_made[symbols]]
        if len(new):
            self._rows[new] = self._product(self._embed(torch.from_numpy(new))).numpy()
            self._is_made[new] = True
        return torch.from_numpy(self._rows[symbols])


class _FusedDecoder:
    """A decoder's weights, packed for `_FusedState`."""

    def __init__(self, decoder: CASLSTMDecoder, rows: int) -> None:
        symbols, width = decoder.embed.weight.shape
        first = decoder.rnn.weights()[0]
        has_table = not first.rounds and symbols * len(first.bias) <= _MOST_IN_A_TABLE  # rounds change the embedding
        self.decoder = decoder
        self.table = _EmbeddingTable(decoder, first.input[:width]) if has_table else None
        self.run_layers = decoder.rnn.decoding_stepper(rows, skipped=width if has_table else 0)
        self.remember = PackedLinear(decoder.attention.source_weight)
        self.project = PackedLinear(decoder.attention.hidden_weight)

    def start(self, batch: int, source: Encoded | None) -> DecoderState:
        assert source is not None
        return _FusedState(self, source)


class _FusedState(DecoderState):
    """`_DecoderState` on the CPU's kernels. The sources stay where they are when sentences end."""

    def __init__(self, fused: _FusedDecoder, source: Encoded) -> None:
        from cas_lstm_plugins.ops.decoding import attend  # Numba is optional, and slow to import

        self._attend = attend
        self._fused = fused
        self._layers, self._feed = fused.decoder.first_states(source)
        self._memory = fused.remember(source.states.flatten(0, 1)).numpy()  # each token's key and value
        places = np.arange(len(self._memory), dtype=np.int32).reshape(source.padding.shape)
        self._places = np.where(source.padding.numpy(), np.int32(-1), places)  # [B, S]

    def step(self, tokens: Tensor) -> Tensor:
        fused = self._fused
        if fused.table is None:
            x = torch.cat([fused.decoder.embedded(tokens), self._feed], dim=1)
            h, self._layers = fused.run_layers(x, self._layers)
        else:
            h, self._layers = fused.run_layers(self._feed, self._layers, fused.table(tokens))
        queries = h.numpy()
        rows = len(queries)
        batch, length = self._places.shape
        sentences = np.arange(rows) // (rows // batch)
        weights = np.empty((rows, length), np.float32)
        context = np.empty_like(queries)
        self._attend(queries, self._memory, self._places, sentences, np.full(rows, length), 1, weights, context)
        context += fused.project.multiply(queries)
        self.attention = torch.from_numpy(weights)
        self._feed = torch.from_numpy(np.tanh(context, out=context))
        return self._feed

    def reorder(self, rows: Tensor) -> None:
        self._layers = select_rows(self._layers, rows)
        self._feed = self._feed.index_select(0, rows)

    def keep_sources(self, sentences: Tensor) -> None:
        self._places = self._places[sentences.numpy()]


def _embedding(symbols: int, width: int, bound: float) -> nn.Embedding:
    embed = nn.Embedding(symbols, width, padding_idx=PAD)
    with torch.no_grad():
        embed.weight.uniform_(-bound, bound)
        embed.weight[PAD] = 0
    return embed


def _initialise_uniformly(model: nn.Module) -> None:
    """Start the gates' weights as fairseq's LSTM does."""
    for layer in model.modules():
        if isinstance(layer, RecurrentLayer):
            for weight in (layer.input_weight, layer.hidden_weight, layer.bias):
                assert weight is not None
                nn.init.uniform_(weight, -0.1, 0.1)


class CASLSTMTranslator(EncoderDecoder):
    """The model `cas_lstm`."""

    config_type = CASLSTMConfig

    def __init__(self, config: CASLSTMConfig, data: DataShape) -> None:
        super().__init__()
        self.config = config
        if config.tie_embeddings == "all" and data.source_symbols:
            raise UserError("--tie-embeddings all needs one dictionary for both languages. Use 'auto' or 'decoder'.")
        can_share = not data.source_symbols and config.encoder_embed_dim == config.decoder_embed_dim
        source_embed = _embedding(data.source_symbols or data.symbols, config.encoder_embed_dim, config.embed_init)
        if can_share and config.tie_embeddings in ("auto", "all"):
            target_embed = source_embed
        else:
            target_embed = _embedding(data.symbols, config.decoder_embed_dim, config.embed_init)
        self.encoder = CASLSTMEncoder(config, source_embed)
        self.decoder = CASLSTMDecoder(config, target_embed)
        if config.recurrent_init == "uniform":
            _initialise_uniformly(self)

    def packed_encoder(self) -> Callable[[Tensor], Encoded]:
        return with_packed_layers(self.encoder)
