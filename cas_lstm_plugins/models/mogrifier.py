"""The Mogrifier paper's language model, and its encoder and decoder for reverse copy.

The cell itself is in `nn/mogrifier.py`.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.models.base import DataShape, DecoderOnly, DecoderState, Encoded, EncoderDecoder, Stepper
from cas_lstm_plugins.models.budget import widest_within
from cas_lstm_plugins.models.config import LanguageModelConfig, RecurrentConfig, option
from cas_lstm_plugins.models.padded_rnn import with_packed_layers
from cas_lstm_plugins.models.streaming import Memory, StreamDecoder, StreamState
from cas_lstm_plugins.nn.multilayer_rnn import CELLS, MultilayerRNN, RunLayers, select_rows
from cas_lstm_plugins.nn.softmaxes import Softmaxes
from cas_lstm_plugins.ops.dropout import dropout
from cas_lstm_plugins.ops.precision import upcast
from cas_lstm_plugins.ops.recurrent import State
from cas_lstm_plugins.ops.softmax_loss import OutputLayer
from cas_lstm_plugins.text.vocabularies.subwords import PAD


@dataclass
class MogrifierConfig(LanguageModelConfig, RecurrentConfig):
    """The options of `mogrifier_lm` and `mogrifier_seq2seq`."""

    cell: str = option("lstm", "the upper layers", *CELLS)
    num_layers: int = option(2, "recurrent layers; their outputs are summed")
    hidden_size: int | None = option(None, "units in each layer; replaces the budget")
    embed_ratio: float = option(1.0, "width of the embeddings, as a share of the units; at most 1 counts")
    tie_embeddings: str = option("decoder", "whether the softmax uses the input embeddings", "decoder", "none")
    softmaxes: int = option(1, "parts in the mixture of softmaxes")
    input_dropout: float = option(0.0, "on the embeddings")
    inter_layer_dropout: float = option(0.0, "on an upper layer's input")
    state_dropout: float = option(0.0, "on the last h, with one mask for a whole window")
    output_dropout: float = option(0.0, "on the summed outputs, and again on their projection")

    def check(self) -> None:
        super().check()
        if self.hidden_size and self.parameter_budget:
            raise UserError("--hidden-size and --parameter-budget both set the width. Give one of them.")
        if not (self.hidden_size or self.parameter_budget):
            raise UserError("The model has no width. Give --hidden-size or --parameter-budget.")
        if not self.embed_ratio > 0:
            raise UserError(f"--embed-ratio is {self.embed_ratio}; it must be above 0.")

    def embed_dim(self, width: int) -> int:
        """The width of the embeddings, for layers of `width` units."""
        return max(1, round(min(self.embed_ratio, 1) * width))

    def reader_parameters(self, symbols: int, width: int) -> int:
        """How many parameters the input embeddings and the layers have."""
        embed_dim = self.embed_dim(width)
        upper_layer = self._layer_parameters(width, width) + self._cell_aware_parameters(width)
        return symbols * embed_dim + self._layer_parameters(embed_dim, width) + (self.num_layers - 1) * upper_layer

    def _layer_parameters(self, inputs: int, width: int) -> int:
        mogrification = self.mogrification()
        total = 4 * width * (inputs + width + 1)
        for sizes in mogrification.sizes(inputs, width):
            total += sum(rows * columns for rows, columns in itertools.pairwise(sizes))
            if mogrification.has_biases:
                total += sizes[-1]
        return total

    def _cell_aware_parameters(self, width: int) -> int:
        """What an upper layer has besides an LSTM's: the gate on the lower cell, and any trained mixing vectors."""
        if self.cell != "cas":
            return 0
        if self.cas_lambda == "peephole":  # the gate reads only the input, and there are two peephole vectors
            return width * (width + 1) + 2 * width
        gate = width * (2 * width + 1)
        return gate + width if self.cas_lambda == "trainable" else gate

    def output_parameters(self, symbols: int, width: int) -> int:
        """How many parameters the softmax has, besides any that it shares with the embeddings."""
        embed_dim = self.embed_dim(width)
        total = symbols  # the biases
        if self.tie_embeddings == "none":
            total += symbols * embed_dim
        if self.softmaxes > 1:
            total += self.softmaxes * (embed_dim * (width + 1) + width)
        elif embed_dim != width:
            total += embed_dim * width
        return total

    def width(self, parameters: Callable[[int], int]) -> int:
        """The units in each layer, for a model that has `parameters(width)` in all."""
        if self.hidden_size:
            return self.hidden_size
        assert self.parameter_budget is not None
        return widest_within(self.parameter_budget, parameters)


def by_layer(states: Tensor) -> list[State]:
    """[B, L, 2, d] -> each layer's h and c [B, d]."""
    return [(layer[:, 0], layer[:, 1]) for layer in states.unbind(1)]


def _sum_of_outputs(layers: Sequence[State]) -> Tensor:
    outputs = [h for h, _ in layers]
    return sum(outputs[1:], start=outputs[0])


def _stacked_states(layers: Sequence[State], rows: Tensor | slice) -> Tensor:
    return torch.stack([torch.stack([h[rows], c[rows]], dim=1) for h, c in layers], dim=1)


class Reader(nn.Module):
    """Embeddings and the recurrent layers. States are [B, L, 2, d]: each layer's h and c."""

    def __init__(self, config: MogrifierConfig, symbols: int, width: int) -> None:
        super().__init__()
        embed_dim = config.embed_dim(width)
        self.width = width
        self.dropout = config.input_dropout
        self.embed = nn.Embedding(symbols, embed_dim)
        nn.init.normal_(self.embed.weight, std=embed_dim**-0.5)
        self.rnn = MultilayerRNN(
            embed_dim,
            width,
            config.num_layers,
            cell=config.cell,
            lam=config.cas_lambda,
            residual=False,
            dropout=config.inter_layer_dropout,
            state_dropout=config.state_dropout,
            mogrification=config.mogrification(),
            init="mogrifier",
        )

    def zero_states(self, batch: int) -> Tensor:
        return upcast(self.embed.weight.new_zeros(batch, len(self.rnn.layers), 2, self.width))

    def embedded(self, tokens: Tensor) -> Tensor:
        return dropout(self.embed(tokens), self.dropout, self.training)

    def forward(self, tokens: Tensor, states: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """tokens [B, T] -> outputs [B, T, d], and the states after all of them, or after each row's `lengths` [B]."""
        batch, steps = tokens.shape
        x = self.embedded(tokens.t().flatten())
        _, layers = self.rnn(x, by_layer(states), [batch] * steps, all_cells=lengths is not None)
        last_rows: Tensor | slice = slice(-batch, None)
        if lengths is not None:
            last_rows = (lengths - 1) * batch + torch.arange(batch, device=lengths.device)
        outputs = _sum_of_outputs(layers).unflatten(0, (steps, batch)).transpose(0, 1)
        return outputs, _stacked_states(layers, last_rows)


class MogrifierDecoder(StreamDecoder):
    """A `Reader` and the softmax over its outputs. The states that it carries are the reader's."""

    def __init__(self, config: MogrifierConfig, symbols: int, width: int) -> None:
        super().__init__()
        self.config = config
        self.reader = Reader(config, symbols, width)
        weight = self.reader.embed.weight
        if config.tie_embeddings == "none":
            weight = nn.Parameter(torch.randn_like(weight) * weight.size(1) ** -0.5)
        assert isinstance(weight, nn.Parameter)
        excluded = config.excluded_logits(symbols)
        self.softmaxes = Softmaxes(width, weight, excluded, config.softmaxes, config.output_dropout)
        self.register_buffer("temperature", torch.ones(()))

    def zero_states(self, batch: int) -> Tensor:
        return self.reader.zero_states(batch)

    def values_per_token(self) -> int:
        logits = self.config.softmaxes * self.reader.embed.num_embeddings
        gates = self.config.num_layers * (5 + self.config.mogrifier_rounds) * self.reader.width
        return logits + gates

    def scale_dropout(self, factor: float) -> None:
        self.reader.dropout = factor * self.config.input_dropout
        self.reader.rnn.dropout = factor * self.config.inter_layer_dropout
        self.reader.rnn.state_dropout = factor * self.config.state_dropout
        self.softmaxes.dropout = factor * self.config.output_dropout

    def _first_states(self, batch: int, source: Encoded | None, memory: Memory | None = None) -> Tensor:
        """Those in `memory`, or else the source's last, or else a new line's."""
        memory = memory or (self.new_line(batch) if source is None else Memory(source.final))
        return self.zero_states(batch) if memory.states is None else memory.states

    def forward(self, tokens: Tensor, source: Encoded | None = None, memory: Memory | None = None) -> Tensor:
        features, states = self.reader(tokens, self._first_states(len(tokens), source, memory))
        if memory is not None:
            memory.states = states.detach()
        return features

    def logits_at(self, features: Tensor, temperature: float | Tensor) -> Tensor:
        return self.softmaxes(features, temperature)

    def output_layer(self, features: Tensor) -> OutputLayer | Tensor:
        if self.config.softmaxes > 1:
            return self.logits(features)
        return self.softmaxes.output_layer(features, 1.0 if self.training else self.temperature)

    def start_output(self, log_frequencies: Tensor) -> None:
        self.softmaxes.bias.copy_(log_frequencies)

    def stepper(self, rows: int) -> Stepper:
        run_layers = self.reader.rnn.decoding_stepper(rows)
        embeddings = self.reader.embed.weight.detach()

        def start(batch: int, source: Encoded | None) -> DecoderState:
            return _DecoderState(embeddings, run_layers, by_layer(self._first_states(batch, source)))

        return Stepper(start, self.softmaxes.stepper(rows, self.temperature))


@dataclass
class _DecoderState(StreamState):
    embeddings: Tensor
    run_layers: RunLayers
    layers: list[State]

    def step(self, tokens: Tensor) -> Tensor:
        _, self.layers = self.run_layers(self.embeddings.index_select(0, tokens), self.layers)
        return _sum_of_outputs(self.layers)

    def recurrent_states(self) -> Tensor:
        return _stacked_states(self.layers, slice(None))

    def reorder(self, rows: Tensor) -> None:
        self.layers = select_rows(self.layers, rows)


class MogrifierEncoder(nn.Module):
    """Reads a source. Its decoder uses only the last states."""

    def __init__(self, config: MogrifierConfig, symbols: int, width: int) -> None:
        super().__init__()
        self.reader = Reader(config, symbols, width)

    def forward(self, tokens: Tensor, packed: bool = True) -> Encoded:
        """tokens [B, S], padded on either side. The padding is moved to the right, and nothing is packed."""
        order = tokens.eq(PAD).byte().argsort(dim=1, stable=True)
        tokens = tokens.gather(1, order)
        padding = tokens.eq(PAD)
        outputs, states = self.reader(tokens, self.reader.zero_states(len(tokens)), (~padding).sum(1))
        return Encoded(outputs, padding, states)


class MogrifierLM(DecoderOnly):
    """The model `mogrifier_lm`. With `--mogrifier-rounds 0` it is that paper's LSTM."""

    config_type = MogrifierConfig

    def __init__(self, config: MogrifierConfig, data: DataShape) -> None:
        super().__init__()
        self.config = config

        def parameters(width: int) -> int:
            return config.reader_parameters(data.symbols, width) + config.output_parameters(data.symbols, width)

        self.decoder = MogrifierDecoder(config, data.symbols, config.width(parameters))


class MogrifierSeq2Seq(EncoderDecoder):
    """The model `mogrifier_seq2seq`. It has no attention: only the last state passes from encoder to decoder."""

    config_type = MogrifierConfig

    def __init__(self, config: MogrifierConfig, data: DataShape) -> None:
        super().__init__()
        self.config = config
        source_symbols = data.source_symbols or data.symbols

        def parameters(width: int) -> int:
            readers = config.reader_parameters(source_symbols, width) + config.reader_parameters(data.symbols, width)
            return readers + config.output_parameters(data.symbols, width)

        width = config.width(parameters)
        self.encoder = MogrifierEncoder(config, source_symbols, width)
        self.decoder = MogrifierDecoder(config, data.symbols, width)

    def packed_encoder(self) -> Callable[[Tensor], Encoded]:
        return with_packed_layers(self.encoder)
