"""Both stacks for decoders on the CPU: a step and its reading are one Numba kernel, with no gradient.

The steps themselves are those of each stack's Numba back end. `StackState.step` is the reference.

Hypotheses form a tree, so they share their past. Each step of each hypothesis writes one record, which never moves: its
actions, its vector, its row of alpha if it has one, and then its column of the chart. A hypothesis is only a list of
places, and that is all that a reordering copies.

Shapes: N hypotheses, S readings of each stack, and m units in each.
"""

import math
from collections import deque

import numpy as np
import torch
from torch import Tensor

from cas_lstm_plugins.ops.jit.compiling import Array, helper, kernel
from cas_lstm_plugins.ops.jit.vectors import LANES, aligned_zeros, fma, load, padded, spread, store
from cas_lstm_plugins.ops.stack import guard
from cas_lstm_plugins.ops.stack.bounded_depth import numba_backend as bounded_depth
from cas_lstm_plugins.ops.stack.chart import as_array
from cas_lstm_plugins.ops.stack.nondeterministic import numba_backend as nondeterministic
from cas_lstm_plugins.ops.stack.state import StackState
from cas_lstm_plugins.ops.stack.superposition import numba_backend as superposition

_STEPS_AHEAD = 16  # that a new buffer has room for
_MOST_BOUNDED_STEPS = 256  # records are never freed, so a stack with a window then moves to a state of fixed size
_MOST_SPARE_CELLS = 1 << 24

# The buffers of the last batches, for the next ones. Fresh memory costs as much as the steps that fill it.
_spare_buffers: deque[Array] = deque(maxlen=2)


def _whole_vectors(size: int) -> int:
    return size + -size % LANES


def _new_buffer(size: int) -> Array:
    """Empty float64 that starts on a cache line. Unlike torch, numpy asks for huge pages, which spares page faults."""
    block = np.empty(size + 8)
    start = -(block.ctypes.data // 8) % 8
    return block[start : start + size]


@helper
def _begin_record(cells: Array, column: int, header: int, actions: Array, vector: Array) -> None:
    """Fill the `header` numbers before a column: the vector in whole lanes, and then the actions."""
    start = column - header
    nondeterministic.fill(cells, start, header, 0.0)
    for unit in range(len(vector)):
        cells[start + unit] = vector[unit]
    start += padded(len(vector))
    for choice in range(len(actions)):
        cells[start + choice] = actions[choice]


@helper
def _read(cells: Array, columns: Array, header: int, weights: Array, total: Array, reading: Array) -> None:
    """reading [m] = the sum of the vectors of these columns, each times its weight. `total` is room to work in."""
    for at in range(0, len(reading), LANES):
        lanes = spread(0.0)
        for j in range(len(columns)):
            lanes = fma(load(cells, columns[j] - header + at), spread(weights[j]), lanes)
        store(total, at, lanes)
    for unit in range(len(reading)):
        reading[unit] = total[unit]


@helper
def _largest(numbers: Array) -> float:
    """The largest magnitude, where NaN counts as infinite."""
    most = 0.0
    for number in numbers:
        most = max(most, math.inf if math.isnan(number) else abs(number))
    return most


@kernel
def _superposition_step(
    cells: Array, columns: Array, header: int, actions: Array, values: Array, readings: Array
) -> None:
    """Write the last of columns [N, 1 + t], and readings [N, 1, m]."""
    t = columns.shape[1] - 1
    total = aligned_zeros(padded(values.shape[1]))
    for row in range(len(columns)):
        new = columns[row, t]
        _begin_record(cells, new, header, actions[row], values[row])
        superposition.take_step(cells, columns[row], t, actions[row])
        _read(cells, columns[row, 1:], header, cells[new + 1 :], total, readings[row, 0])


@kernel
def _nondeterministic_step(
    cells: Array,
    columns: Array,
    header: int,
    actions: Array,
    values: Array,
    readings: Array,
    growth: Array,
    window: int,
    pitch: int,
) -> tuple[float, float]:
    """As `_superposition_step`. It adds to the rows' growth [N], and returns the largest of those and of the values.

    `pitch` is the distance between a column's rows, or 0 if they have no gaps.
    """
    size = readings.shape[1]
    t = columns.shape[1] - 1
    oldest = max(0, t + 1 - window)
    older = t - oldest  # elements in the window, besides this step's
    moves = np.empty((1, 1, size, actions.shape[1] // size))
    layout = nondeterministic.work_layout(moves, older, pitch)
    work = nondeterministic.new_work(layout)
    top = np.empty((size, older + 1))
    total = aligned_zeros(padded(values.shape[1]))
    chart = nondeterministic.ChartArrays(
        cells, np.empty(older + 1, np.int64), aligned_zeros((older + 2) * size + LANES)
    )
    for row in range(len(columns)):
        new = columns[row, t]
        _begin_record(cells, new, header, actions[row], values[row])
        nondeterministic.fill(cells, new, size * pitch, 0.0)
        for j in range(older + 1):
            step = oldest + j
            left_behind = oldest - max(0, step + 1 - window)  # elements of that column which have left the window
            chart.columns[j] = columns[row, step] + left_behind * size
            before = columns[row, max(0, step - 1)]
            for s in range(size):
                chart.alpha[j * size + s] = cells[before - size + s]

        most = nondeterministic.exponentiate(actions[row].reshape(size, -1), moves[0, 0], 0.0)
        scale = nondeterministic.take_step(chart, older, moves[0, 0], work, layout, top, 0.0)
        growth[row] += math.log(most / scale)
        for s in range(size):
            cells[new - size + s] = chart.alpha[(older + 1) * size + s]
            for j in range(older + 1):
                top[s, j] *= 1 / scale
            _read(cells, columns[row, oldest:], header, top[s], total, readings[row, s])
    return _largest(growth), _largest(values.reshape(-1))


class SharedCharts:
    """`Stacks` of the nondeterministic kind, which have a `bottom` [N, m], or superposition stacks of any depth.

    Of the range `guard` it has only the first stage. Where that cannot vouch for a step, a `StackState` takes over.
    """

    def __init__(
        self, rows: int, action_shape: torch.Size, width: int, bottom: Tensor | None, window: int | None
    ) -> None:
        self._action_shape = action_shape
        self._size = size = action_shape[:-1].numel()
        self._width = width
        self._has_bottom = bottom is not None
        self._window = window
        self._successor: StackState | None = None
        self._header = _whole_vectors(width) + _whole_vectors(action_shape.numel() + size)
        # With a window, a column's rows are read in whole vectors from any element on.
        self._pitch = 0 if window is None else _whole_vectors(window * size) + LANES
        self._growth = np.zeros(rows)
        try:
            self._cells = _spare_buffers.pop()
        except IndexError:  # another thread may take the last one at any time
            self._cells = _new_buffer(0)
        self._used = 0
        self._columns: Array = np.empty((rows, 0), np.int64)

        self._add_records()
        first = self._cells[: self._used].reshape(rows, -1)
        first[:] = 0
        if bottom is not None:  # it is on top, with state 0 and symbol 0
            first[:, :width] = as_array(bottom)
            first[:, [self._header - size, self._header]] = 1

    def __del__(self) -> None:
        if 0 < len(self._cells) <= _MOST_SPARE_CELLS:
            _spare_buffers.append(self._cells)

    def _record_size(self, step: int) -> int:
        return self._header + self._size * (self._pitch or _whole_vectors((step + 1) * self._size))

    def _add_records(self) -> None:
        rows, step = self._columns.shape
        size = self._record_size(step)
        used = self._used + rows * size
        if used > len(self._cells):
            old = self._cells
            self._cells = _new_buffer(2 * used + _STEPS_AHEAD * rows * self._record_size(step + _STEPS_AHEAD))
            self._cells[: self._used] = old[: self._used]
        places = np.arange(self._used + self._header, used + self._header, size)
        self._columns = np.concatenate([self._columns, places[:, None]], axis=1)
        self._used = used

    def step(self, actions: Tensor, values: Tensor) -> Tensor:
        if self._successor:
            return self._successor.step(actions, values)
        self._add_records()
        rows, steps = self._columns.shape
        readings = np.empty((rows, self._size, self._width), np.float32)
        arguments = (self._cells, self._columns, self._header, as_array(actions).reshape(rows, -1), as_array(values))
        if self._has_bottom:
            window = self._window or steps
            growth, value = _nondeterministic_step(*arguments, readings, self._growth, window, self._pitch)
            is_safe = growth < guard.SAFE_GROWTH and value <= guard.SAFE_VALUE
            if not is_safe or (self._window and steps > _MOST_BOUNDED_STEPS):
                return self._hand_over()
        else:
            _superposition_step(*arguments, readings)
        return torch.from_numpy(readings)

    def _hand_over(self) -> Tensor:
        """Take all steps so far again in a `StackState`. Returns the readings of the last one."""
        headers = torch.from_numpy(self._cells[self._columns[..., None] + np.arange(-self._header, 0)]).float()
        values = headers[..., : self._width]
        actions = headers[:, 1:, _whole_vectors(self._width) :][..., : self._action_shape.numel()]
        self._successor = StackState(values[:, 0], bound=self._window)
        self._cells = _new_buffer(0)
        readings, _ = self._successor.advance(actions.unflatten(2, self._action_shape), values[:, 1:])
        return readings[:, -1]

    def reorder(self, order: Tensor) -> None:
        if self._successor:
            self._successor.reorder(order)
            return
        rows = order.numpy()
        self._columns = self._columns[rows]
        self._growth = self._growth[rows]


@kernel
def _bounded_depth_step(
    old: Array, parents: Array, new: Array, size: int, actions: Array, values: Array, readings: Array
) -> None:
    """Frame i of `new` continues from frame parents[i] of `old`. Each has `size` numbers in its cells."""
    width = values.shape[1]
    for row in range(len(new)):
        frame = old[parents[row]]
        push, pop, noop = actions[row]
        bounded_depth.copy(values[row], frame)
        bounded_depth.blend(frame, new[row], size, width, np.float64(push), np.float64(pop), np.float64(noop))
        bounded_depth.copy(new[row, width : 2 * width], readings[row, 0])


class SharedCells:
    """Superposition `Stacks` of bounded depth. A step reads its parent's cells in place."""

    def __init__(self, rows: int, width: int, depth: int) -> None:
        self._size = depth * width
        self._frames = self._new_frames(1, width)
        self._spare = self._new_frames(0, width)
        self._parents = np.zeros(rows, np.int64)

    def _new_frames(self, count: int, width: int) -> Array:
        return torch.zeros(count, _whole_vectors(self._size + 2 * width + LANES), dtype=torch.float64).numpy()

    def step(self, actions: Tensor, values: Tensor) -> Tensor:
        rows, width = values.shape
        new = self._spare if len(self._spare) >= rows else self._new_frames(rows, width)
        readings = np.empty((rows, 1, width), np.float32)
        steps = as_array(actions), as_array(values)
        _bounded_depth_step(self._frames, self._parents, new[:rows], self._size, *steps, readings)
        self._frames, self._spare = new, self._frames
        self._parents = np.arange(rows)
        return torch.from_numpy(readings)

    def reorder(self, order: Tensor) -> None:
        self._parents = self._parents[order.numpy()]
