"""A recurrent layer for inference on the CPU: its weights are packed once, in float32 or int8, and it has no gradient.

A step is the kernels that training uses, around two products. `reference.step` is its reference. No row's result
depends on the other rows of its batch.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from cas_lstm_plugins.ops.jit.compiling import Array
from cas_lstm_plugins.ops.jit.matmul import padded
from cas_lstm_plugins.ops.linear import PackedLinear, is_int8
from cas_lstm_plugins.ops.recurrent import numba_backend
from cas_lstm_plugins.ops.recurrent.program import FIRST_RESULT, H_SLOT, X_SLOT, compose
from cas_lstm_plugins.ops.recurrent.reference import LayerWeights, State, group_rounds

# glibc keeps free memory up to twice the largest block under 32 MiB that it has seen freed. Without one as large as
# this, it returns a step's arrays to the system, and faulting them in again takes a seventh of a translation's time.
np.empty(31 << 20, np.uint8)


def _array(tensor: Tensor) -> Array:
    return tensor.contiguous().numpy()


def _empty(*shape: int) -> Array:
    return np.empty(shape, np.float32)


class PackedLayer:
    """Make it and use it under `torch.no_grad()`. Shapes are as in this package's `__init__.py`."""

    def __init__(self, weights: LayerWeights) -> None:
        int8 = is_int8(weights.input)
        self._input = PackedLinear(weights.input.t(), weights.bias, int8=int8) if len(weights.input) else None
        self._bias = _array(weights.bias.detach())
        self._hidden = PackedLinear(weights.hidden.t(), int8=int8)
        self._mix = _empty(4, 0) if weights.mix is None else _array(weights.mix.detach())
        rounds = group_rounds([tensor.t() for tensor in weights.round_tensors()], len(weights.rounds))
        self._program = compose(weights.input.t(), weights.hidden.t(), rounds, weights.variant, weights.capped)
        self._rounds = numba_backend.rounds_as_arrays(self._program, backward=False)
        self._widest = padded.py_func(max(len(weights.input), len(weights.hidden), self._program.rank))

    def step(self, x: Tensor, below: Tensor | None, state: State, known: Tensor | None = None) -> State:
        """A `Step`."""
        h, c = map(_array, state)
        gates_x, gates_h = self._mogrify(_array(x), h)
        gates = self._project(gates_x)
        if known is not None:
            gates += known.numpy()
        new_h, new_c = _empty(*h.shape), _empty(*h.shape)
        self._update(gates, gates_h, c, self._lower_cells(below, len(h)), new_h, new_c)
        return torch.from_numpy(new_h), torch.from_numpy(new_c)

    def scan(self, x: Tensor, below: Tensor | None, state: State, batch_sizes: Sequence[int]) -> State:
        """As `reference.scan`, with no mask."""
        inputs = _array(x)
        lower = self._lower_cells(below, len(x))
        h, c = map(_array, state)
        all_h, all_c = _empty(len(x), h.shape[1]), _empty(len(x), h.shape[1])
        projected = None if self._program.changes_x else self._project(inputs)
        start = 0
        for size in batch_sizes:
            now = slice(start, start + size)
            gates_x, gates_h = self._mogrify(inputs[now], h[:size])
            gates = self._project(gates_x) if projected is None else projected[now]
            self._update(gates, gates_h, c[:size], lower[now], all_h[now], all_c[now])
            h, c = all_h[now], all_c[now]
            start += size
        return torch.from_numpy(all_h), torch.from_numpy(all_c)

    def _project(self, x: Array) -> Array:
        """The input's part of the pre-activations, with the bias. All of an input may be `known`."""
        return np.tile(self._bias, (len(x), 1)) if self._input is None else self._input.multiply(x)

    def _lower_cells(self, below: Tensor | None, rows: int) -> Array:
        return _array(below) if below is not None and self._mix.size else _empty(rows, 0)

    def _mogrify(self, x: Array, h: Array) -> tuple[Array, Array]:
        """The x and h that the gates read. The rounds' matrices are small, and stay in float32."""
        program = self._program
        count = len(program.rounds)
        if not count:
            return x, h
        rows, inputs = x.shape
        units = h.shape[1]
        width = max(inputs, units)
        slots = _empty(FIRST_RESULT + count, rows, width)
        slots[X_SLOT, :, :inputs] = x
        slots[H_SLOT, :, :units] = h
        tape = (slots, _empty(count, rows, width), _empty(count, rows, program.rank))
        numba_backend.rounds_forward((0, rows, 1), self._rounds, tape, _empty(rows, self._widest))
        gates_x, gates_h = slots[program.last_x, :, :inputs], slots[program.last_h, :, :units]
        return np.ascontiguousarray(gates_x), np.ascontiguousarray(gates_h)

    def _update(self, gates: Array, h: Array, c: Array, below: Array, new_h: Array, new_c: Array) -> None:
        """From the input's part of the pre-activations, fill `new_h` and `new_c`."""
        gates += self._hidden.multiply(h)
        numba_backend.forward(self._program.capped, gates, c, below, self._mix, new_h, new_c, _empty(*c.shape))
