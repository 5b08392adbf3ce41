"""The time loop inside one Numba kernel, for float32 layers whose weight stays in cache.

Sequences are independent, so each thread takes every `parts`-th one from start to end and never waits for another.
"""

import itertools
from collections.abc import Sequence

import numba
import numpy as np
import torch
from torch import Tensor

from cas_lstm_plugins.ops.jit.compiling import Array, kernel, parallel_kernel
from cas_lstm_plugins.ops.jit.matmul import matmul, pack
from cas_lstm_plugins.ops.jit.threads import share_out
from cas_lstm_plugins.ops.recurrent import gates_numba
from cas_lstm_plugins.ops.recurrent.tape import Adjoints, Tape

# Every thread reads the whole weight at every step; beyond this many entries, splitting the product is faster.
_MOST_WEIGHTS = 1 << 21


def suits(w_hidden: Tensor) -> bool:
    return w_hidden.dtype == torch.float32 and w_hidden.numel() <= _MOST_WEIGHTS


@kernel
def _forward_part(
    part: int,
    parts: int,
    starts: Array,
    panels: Array,
    h0: Array,
    c0: Array,
    gates: Array,
    below: Array,
    mix: Array,
    h: Array,
    c: Array,
    tanh_c: Array,
) -> None:
    recurrent = np.empty((len(h0) // parts + 1, panels.shape[0] * panels.shape[2]), np.float32)
    for t in range(len(starts) - 1):
        size = starts[t + 1] - starts[t]
        h_before, c_before = (h[starts[t - 1] :], c[starts[t - 1] :]) if t else (h0, c0)
        matmul(h_before[part:size:parts], panels, recurrent, t % 2 == 1)
        for k, b in enumerate(range(part, size, parts)):
            r = starts[t] + b
            for j in range(gates.shape[1]):
                gates[r, j] += recurrent[k, j]
            gates_numba.forward_row(gates[r], c_before[b], below[r], mix, h[r], c[r], tanh_c[r])


@kernel
def _backward_part(
    part: int,
    parts: int,
    starts: Array,
    panels: Array,
    c0: Array,
    gates: Array,
    below: Array,
    mix: Array,
    c: Array,
    tanh_c: Array,
    d_h0: Array,
    d_c0: Array,
    d_gates: Array,
    d_below: Array,
    d_h: Array,
    d_c: Array,
) -> None:
    recurrent = np.empty((len(c0) // parts + 1, panels.shape[0] * panels.shape[2]), np.float32)
    for t in range(len(starts) - 2, -1, -1):
        size, earlier = starts[t + 1] - starts[t], starts[max(t - 1, 0)]
        before, d_h_before, d_before = (c[earlier:], d_h[earlier:], d_c[earlier:]) if t else (c0, d_h0, d_c0)
        for b in range(part, size, parts):
            r = starts[t] + b
            gates_numba.backward_row(
                gates[r], before[b], below[r], mix, tanh_c[r], d_h[r], d_c[r], d_gates[r], d_before[b], d_below[r]
            )
        matmul(d_gates[starts[t] + part : starts[t + 1] : parts], panels, recurrent, t % 2 == 1)
        for k, b in enumerate(range(part, size, parts)):
            for j in range(d_h.shape[1]):
                d_h_before[b, j] += recurrent[k, j]


@parallel_kernel
def _forward_parts(parts: int, *arrays: Array) -> None:
    for part in numba.prange(parts):
        _forward_part(numba.intp(part), parts, *arrays)


@parallel_kernel
def _backward_parts(parts: int, *arrays: Array) -> None:
    for part in numba.prange(parts):
        _backward_part(numba.intp(part), parts, *arrays)


def _starts(batch_sizes: Sequence[int]) -> Array:
    return np.array([0, *itertools.accumulate(batch_sizes)], np.intp)


def forward(tape: Tape, w_hidden: Tensor, batch_sizes: Sequence[int]) -> None:
    """See `loop.forward`."""
    arrays = map(gates_numba.view, tape)
    share_out(_forward_part, _forward_parts, batch_sizes[0], _starts(batch_sizes), pack(w_hidden.t()), *arrays)


def backward(tape: Tape, adjoints: Adjoints, w_hidden: Tensor, batch_sizes: Sequence[int]) -> None:
    """See `loop.backward`."""
    arrays = map(gates_numba.view, (tape.c0, tape.gates, tape.below, tape.mix, tape.c, tape.tanh_c, *adjoints))
    share_out(_backward_part, _backward_parts, batch_sizes[0], _starts(batch_sizes), pack(w_hidden), *arrays)
