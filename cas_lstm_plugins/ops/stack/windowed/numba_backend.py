"""The windowed stack's Numba back end. A step is the unwindowed stack's, shown only the elements in the window."""

from typing import Any

import numba
import numpy as np
from torch import Tensor

from cas_lstm_plugins.ops.jit.compiling import Array, helper, kernel, parallel_for, parallel_kernel
from cas_lstm_plugins.ops.jit.vectors import LANES, aligned_zeros
from cas_lstm_plugins.ops.stack.nondeterministic.numba_backend import (
    ChartArrays,
    Scratch,
    center,
    new_work,
    take_step,
    undo_step,
    work_layout,
)
from cas_lstm_plugins.ops.stack.windowed import Call, Columns, WindowedChart


@helper
def _locate(ring: Array, number: int, t: int, window: int, places: Array) -> None:
    """Find the t + 1 columns up to `number` in ring [capacity, S, pitch], each from the window's oldest element on."""
    capacity, size, pitch = ring.shape
    for k in range(t + 1):
        places[k] = (number - t + k) % capacity * size * pitch + (window - 1 - k) * size


@helper
def _unroll(ring: Array, number: int, t: int, flat: Array) -> None:
    """Copy the t + 2 rows up to `number` from ring [capacity, S]."""
    capacity, size = ring.shape
    for j in range(t + 2):
        row = (number - t - 1 + j) % capacity
        for s in range(size):
            flat[j * size + s] = ring[row, s]


@kernel
def forward(part: int, parts: int, arguments: Any) -> None:
    all_cells, all_alpha, starts, counts, moves, scales, weights, floor = arguments
    _, capacity, size, pitch = all_cells.shape
    window = weights.shape[3]
    layout = work_layout(moves, window - 1, pitch)
    work = new_work(layout)
    top = np.empty((size, window))
    alpha = aligned_zeros((window + 1) * size + LANES)
    columns = np.empty(window, np.int64)
    for b in range(part, len(counts), parts):
        chart = ChartArrays(all_cells[b].reshape(-1), columns, alpha)
        for step in range(counts[b]):
            number = starts[b] + step + 1
            t = min(number, window) - 1  # how many elements in the window are older than this step's
            _locate(all_cells[b], number, t, window, columns)
            _unroll(all_alpha[b], number, t, alpha)
            all_cells[b, number % capacity] = 0
            scale = take_step(chart, t, moves[b, step], work, layout, top, floor)
            scales[b, step] = scale
            for s in range(size):
                all_alpha[b, number % capacity, s] = alpha[(t + 1) * size + s]
                for j in range(t + 1):
                    weights[b, step, s, window - 1 - t + j] = top[s, j] * (1 / scale)


@kernel
def backward(part: int, parts: int, arguments: Any) -> None:
    all_cells, all_alpha, starts, counts, moves, scales = arguments[:6]
    all_d_cells, all_d_alpha, weights, d_weights, d_moves = arguments[6:]
    _, capacity, size, pitch = all_d_cells.shape
    window = weights.shape[3]
    layout = work_layout(moves, window - 1, pitch)
    work = new_work(layout)
    d_work = new_work(layout)
    d_top = np.empty((size, window))
    alpha = aligned_zeros((window + 1) * size + LANES)
    d_alpha = aligned_zeros((window + 1) * size + LANES)
    columns = np.empty(window, np.int64)
    d_columns = np.empty(window, np.int64)
    for b in range(part, len(counts), parts):
        chart = ChartArrays(all_cells[b].reshape(-1), columns, alpha)
        adjoint = ChartArrays(all_d_cells[b].reshape(-1), d_columns, d_alpha)
        for step in range(counts[b] - 1, -1, -1):
            number = starts[b] + step + 1
            t = min(number, window) - 1
            _locate(all_cells[b], number, t, window, columns)
            _locate(all_d_cells[b], number, t, window, d_columns)
            _unroll(all_alpha[b], number, t, alpha)
            _unroll(all_d_alpha[b], number, t, d_alpha)
            center(weights[b, step], d_weights[b, step], window - 1 - t, t + 1, d_top)
            scratch = Scratch(work, d_work, d_top, d_moves[b, step])
            undo_step(chart, adjoint, t, moves[b, step], scales[b, step], scratch, layout)
            for j in range(t + 1):
                row = (number - t - 1 + j) % capacity
                for s in range(size):
                    all_d_alpha[b, row, s] = d_alpha[j * size + s]
            all_d_cells[b, number % capacity] = 0
            all_d_alpha[b, number % capacity] = 0


@parallel_kernel
def forward_all(parts: int, arguments: Any) -> None:
    for part in numba.prange(parts):
        forward(numba.intp(part), parts, arguments)


@parallel_kernel
def backward_all(parts: int, arguments: Any) -> None:
    for part in numba.prange(parts):
        backward(numba.intp(part), parts, arguments)


class NumbaWindowed(WindowedChart):
    """Threads take whole sequences."""

    _slack = LANES  # rows are read in whole vectors, from any element on

    def _fill(self, call: Call, weights: Tensor) -> None:
        arrays = [tensor.numpy() for tensor in (*self._ring, *call, weights)]
        parallel_for(forward, forward_all, len(weights), (*arrays, self.floor))

    def _fill_adjoint(self, call: Call, adjoint: Columns, weights: Tensor, d_weights: Tensor, d_moves: Tensor) -> None:
        tensors = (*self._ring, *call, *adjoint, weights.detach(), d_weights.contiguous(), d_moves)
        parallel_for(backward, backward_all, len(weights), tuple(tensor.numpy() for tensor in tensors))


CHART = NumbaWindowed
