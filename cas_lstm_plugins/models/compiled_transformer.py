"""The transformer's inference on a CPU, as a few kernel calls for each layer. `transformer_layers.py` is its reference.

Tokens are the rows of NumPy arrays, with no padding. Keys and values stay where they were first written: a table of
*places* says which of them each hypothesis reads, and a beam reorders only that table.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cas_lstm_plugins.models.base import Decoder, DecoderState, Encoded
from cas_lstm_plugins.models.transformer_layers import (
    Layer,
    SelfAttention,
    SourceAttention,
    StackSelfAttention,
    TransformerLayers,
    sinusoids,
)
from cas_lstm_plugins.ops import decoding
from cas_lstm_plugins.ops.jit.compiling import Array
from cas_lstm_plugins.ops.linear import PackedLinear, is_int8, new_array
from cas_lstm_plugins.text.vocabularies.subwords import BOS, EOS, PAD

_NO_WEIGHTS = np.empty((0, 0), np.float32)
_USUAL_ROWS = 256
_FIRST_ROOM = 16  # steps whose keys and values fit before the first move


@functools.cache
def _sinusoid_table(bits: int, width: int) -> Array:
    return sinusoids(torch.arange(1 << bits), torch.empty(width, dtype=torch.float32)).numpy()


def _places(padding: Array) -> Array:
    """[B, S] -> each token's number among the real ones, or -1."""
    return np.where(padding, -1, np.cumsum(~padding).reshape(padding.shape) - 1)


class _Reach(NamedTuple):
    """Which keys and values each query reads, as `decoding.attend` describes."""

    places: Array
    groups: Array
    lengths: Array


class _Norm:
    def __init__(self, norm: nn.LayerNorm) -> None:
        self._weights = torch.stack([norm.weight, norm.bias]).numpy()
        self._epsilon = norm.eps

    def after_adding(self, x: Array, update: Array) -> Array:
        """Add `update` to x, and give LayerNorm(x) in the memory of `update`."""
        decoding.add_and_normalise(x, update, self._weights, self._epsilon, update)
        return update


class _Attention:
    """One attention's projections, with the heads interleaved as `decoding.attend` needs them."""

    def __init__(self, attention: SelfAttention | SourceAttention) -> None:
        self._heads = attention.heads
        size = attention.q_proj.out_features // self._heads
        int8 = is_int8(attention.q_proj.weight)
        missing = (1 << (self._heads - 1).bit_length()) - self._heads
        self.width = size * (self._heads + missing)

        def interleaved(rows: Tensor) -> Tensor:
            return F.pad(rows.view(self._heads, size, -1), (0, 0, 0, 0, 0, missing)).transpose(0, 1).flatten(0, 1)

        def packed(*layers: nn.Linear) -> PackedLinear:
            factors = [size**-0.5 if layer is attention.q_proj else 1 for layer in layers]
            parts = [torch.column_stack([layer.weight, layer.bias]) for layer in layers]
            whole = torch.cat([factor * interleaved(part) for factor, part in zip(factors, parts, strict=True)])
            return PackedLinear(whole[:, :-1], whole[:, -1], int8)

        if isinstance(attention, SelfAttention):
            self.project = packed(attention.q_proj, attention.k_proj, attention.v_proj).multiply
        else:
            self.project = packed(attention.q_proj).multiply
            self.remember = packed(attention.k_proj, attention.v_proj).multiply
        output = interleaved(attention.out_proj.weight.t().contiguous()).t()
        self._join = PackedLinear(output, attention.out_proj.bias, int8).multiply

    def read(self, queries: Array, memory: Array, reach: _Reach, weights: Array = _NO_WEIGHTS) -> Array:
        """The sublayer's output [N, d], for the arguments of `decoding.attend`."""
        readings = new_array(len(queries), self.width)
        decoding.attend(queries, memory, *reach, self._heads, weights, readings)
        return self._join(readings)


class _Stack:
    """A stack in place of self-attention."""

    def __init__(self, attention: StackSelfAttention) -> None:
        self.start = attention.stack.stepper(_USUAL_ROWS)

    def read(self, x: Array, lengths: Array) -> Array:
        """The tokens x [N, d] of whole sequences, one sequence after another -> [N, d]."""
        out = np.empty_like(x)
        ends = lengths.cumsum()[lengths > 0]
        rows = ends - lengths[lengths > 0]
        steps = self.start(len(rows))
        while True:
            out[rows] = steps.step(torch.from_numpy(x[rows])).numpy()
            rows += 1
            [going] = np.nonzero(rows < ends)
            if not len(going):
                return out
            if len(going) < len(rows):
                steps.reorder(torch.from_numpy(going))
                rows, ends = rows[going], ends[going]


class _Layer:
    def __init__(self, layer: Layer) -> None:
        own = layer.self_attn
        self.own = _Attention(own) if isinstance(own, SelfAttention) else _Stack(own)
        self.source = _Attention(layer.encoder_attn) if hasattr(layer, "encoder_attn") else None
        self._own_norm = _Norm(layer.self_attn_layer_norm)
        self._source_norm = _Norm(layer.encoder_attn_layer_norm) if self.source else None
        self._last_norm = _Norm(layer.final_layer_norm)
        self._first = PackedLinear(layer.fc1.weight, layer.fc1.bias)
        self._second = PackedLinear(layer.fc2.weight, layer.fc2.bias)

    def run(self, x: Array, update: Array, attend_to_own: "_Sublayer", source: "_Source | None") -> Array:
        """`Layer.forward` for x + update. Each sum is left to the next norm, so this gives the last update."""
        update = attend_to_own(self, self._own_norm.after_adding(x, update))
        if source and self._source_norm:
            update = source.attend(self, self._source_norm.after_adding(x, update))
        hidden = self._first.multiply(self._last_norm.after_adding(x, update), relu=True)
        return self._second.multiply(hidden)


_Sublayer = Callable[[_Layer, Array], Array]


class _Source:
    """Each layer's keys and values of a batch's sources."""

    def __init__(self, layers: Sequence[_Layer], source: Encoded) -> None:
        padding = source.padding.numpy()
        states = source.states.numpy()[~padding]
        self._memories = {layer: layer.source.remember(states) for layer in layers if layer.source}
        self._last_layer = layers[-1]
        self.places = _places(padding)

    def serve(self, sentences: Array) -> None:
        """Get ready for queries from these sentences [N]. Afterwards `weights` [N, S] has the last layer's."""
        length = self.places.shape[1]
        self._reach = _Reach(self.places, sentences, np.full(len(sentences), length))
        self.weights = np.empty((len(sentences), length), np.float32)

    def attend(self, layer: _Layer, x: Array) -> Array:
        assert layer.source is not None
        weights = self.weights if layer is self._last_layer else _NO_WEIGHTS
        return layer.source.read(layer.source.project(x), self._memories[layer], self._reach, weights)


class _Layers:
    def __init__(self, layers: TransformerLayers) -> None:
        self.layers = [_Layer(layer) for layer in layers.each_layer()]
        self._embeddings = layers.embed_tokens.weight.detach().numpy()
        self._norm = _Norm(layers.layer_norm)
        self._is_decoder = isinstance(layers, Decoder)

    def run(self, tokens: Array, positions: Array, attend_to_own: _Sublayer, source: _Source | None) -> Array:
        """Tokens and their positions [N] -> [N, d]."""
        width = self._embeddings.shape[1]
        if self._is_decoder:
            tokens = np.where(tokens == EOS, BOS, tokens)
        x = np.multiply(self._embeddings[tokens], math.sqrt(width), out=new_array(len(tokens), width))
        update = _sinusoid_table(int(positions.max()).bit_length(), width)[positions]
        for layer in self.layers:
            update = layer.run(x, update, attend_to_own, source)
        return self._norm.after_adding(x, update)

    def read(self, tokens: Tensor, source: Encoded | None = None) -> Tensor:
        """Whole sequences [B, n] -> [B, n, d], with zeros at padding."""
        is_real = tokens.numpy() != PAD
        sentences, columns = map(np.ascontiguousarray, is_real.nonzero())
        lengths = columns + 1 if self._is_decoder else np.full(len(columns), tokens.size(1))
        reach = _Reach(_places(~is_real), sentences, lengths)

        def attend_to_own(layer: _Layer, x: Array) -> Array:
            if isinstance(layer.own, _Stack):
                return layer.own.read(x, is_real.sum(1))
            projected = layer.own.project(x)
            return layer.own.read(projected, projected, reach)

        remembered = None if source is None else _Source(self.layers, source)
        if remembered:
            remembered.serve(sentences)
        rows = self.run(tokens.numpy()[is_real], is_real.cumsum(1)[is_real] - 1, attend_to_own, remembered)
        features = np.zeros((*is_real.shape, rows.shape[1]), np.float32)
        features[is_real] = rows
        return torch.from_numpy(features)


class CompiledEncoder(_Layers):
    """Stands in for a `TransformerEncoder`."""

    def __call__(self, tokens: Tensor) -> Encoded:
        return Encoded(self.read(tokens), tokens.eq(PAD))


class CompiledDecoder(_Layers):
    """Stands in for a `TransformerDecoder`."""

    def start(self, batch: int, source: Encoded | None) -> DecoderState:
        return _DecoderState(self, batch, source)


class _DecoderState(DecoderState):
    def __init__(self, decoder: CompiledDecoder, batch: int, source: Encoded | None) -> None:
        self._decoder = decoder
        self._stacks = {layer: layer.own.start(batch) for layer in decoder.layers if isinstance(layer.own, _Stack)}
        self._pasts = {  # keys and values, of which the first `_written` rows are in use
            layer: new_array(0, 2 * layer.own.width) for layer in decoder.layers if isinstance(layer.own, _Attention)
        }
        self._written = 0
        self._places = np.empty((batch, 0), np.int64)  # [N, steps]
        self._source = None if source is None else _Source(decoder.layers, source)

    def _attend_to_past(self, reach: _Reach, layer: _Layer, x: Array) -> Array:
        if isinstance(layer.own, _Stack):
            return np.ascontiguousarray(self._stacks[layer].step(torch.from_numpy(x)).numpy())
        projected = layer.own.project(x)
        past = self._pasts[layer]
        end = self._written + len(x)
        if end > len(past):
            roomier = new_array(end + max(end, _FIRST_ROOM * len(x)), past.shape[1])
            roomier[: self._written] = past[: self._written]
            past = self._pasts[layer] = roomier
        past[self._written : end] = projected[:, layer.own.width :]
        return layer.own.read(projected, past, reach)

    def step(self, tokens: Tensor) -> Tensor:
        count, steps = self._places.shape
        assert len(tokens) == count  # the kernels check nothing
        rows = np.arange(count)
        positions = np.full(count, steps)
        self._places = np.concatenate([self._places, self._written + rows[:, None]], axis=1)
        if self._source:
            self._source.serve(rows // (count // len(self._source.places)))
            self.attention = torch.from_numpy(self._source.weights)
        attend_to_past = functools.partial(self._attend_to_past, _Reach(self._places, rows, positions + 1))
        features = self._decoder.run(tokens.numpy(), positions, attend_to_past, self._source)
        self._written += count
        return torch.from_numpy(features)

    def reorder(self, rows: Tensor) -> None:
        self._places = self._places[rows.numpy()]
        for stack in self._stacks.values():
            stack.reorder(rows)

    def keep_sources(self, sentences: Tensor) -> None:
        if self._source:
            self._source.places = self._source.places[sentences.numpy()]
