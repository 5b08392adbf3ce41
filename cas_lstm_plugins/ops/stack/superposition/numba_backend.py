"""The Numba back end of the superposition stack, for the CPU.

Cell j of column t is the weight of step j's vector after step t.
"""

from typing import Any

import numba
from torch import Tensor

from cas_lstm_plugins.ops.jit.compiling import Array, helper, kernel, parallel_for, parallel_kernel
from cas_lstm_plugins.ops.jit.vectors import LANES, fma, load, padded, spread, store, total
from cas_lstm_plugins.ops.stack.chart import Adjoint, Lengths, NumbaChart, as_array


@helper
def _add_scaled(cells: Array, target: int, source: int, size: int, factor: float) -> None:
    for at in range(0, size, LANES):
        store(cells, target + at, fma(load(cells, source + at), spread(factor), load(cells, target + at)))


@helper
def _pull_back(cells: Array, d_cells: Array, target: int, source: int, size: int, factor: float) -> float:
    """The backward pass of `_add_scaled`. Returns the factor's gradient."""
    d_factor = spread(0.0)
    for at in range(0, size, LANES):
        d_target = load(d_cells, target + at)
        d_factor = fma(load(cells, source + at), d_target, d_factor)
        store(d_cells, source + at, fma(d_target, spread(factor), load(d_cells, source + at)))
    return total(d_factor)


@helper
def take_step(cells: Array, columns: Array, t: int, actions: Array) -> None:
    """Write column t, from the probabilities [3] of step t."""
    new, last = columns[t], columns[t - 1]
    cells[new : new + padded(t + 1)] = 0
    _add_scaled(cells, new, last, t, actions[2])
    for j in range(2, t):  # popping what step j pushed uncovers what was on top just before step j
        _add_scaled(cells, new, columns[j - 1], j, actions[1] * cells[last + j])
    cells[new + t] = actions[0]


@helper
def undo_step(cells: Array, d_cells: Array, columns: Array, t: int, actions: Array, d_actions: Array) -> None:
    """From the gradient of column t, add to that of the columns before it and fill d_actions [3]."""
    new, last = columns[t], columns[t - 1]
    pop = actions[1]
    d_actions[0] = d_cells[new + t]
    d_actions[2] = _pull_back(cells, d_cells, new, last, t, actions[2])
    d_pop = 0.0
    for j in range(2, t):
        d_factor = _pull_back(cells, d_cells, new, columns[j - 1], j, pop * cells[last + j])
        d_pop += d_factor * cells[last + j]
        d_cells[last + j] += d_factor * pop
    d_actions[1] = d_pop


@kernel
def forward(part: int, parts: int, arguments: Any) -> None:
    cells, all_columns, counts, actions, weights = arguments
    done = all_columns.shape[1] - 1 - actions.shape[1]
    for b in range(part, len(counts), parts):
        columns = all_columns[b]
        weights[b] = 0
        if done == 0:
            store(cells, columns[0], spread(0.0))
        for step in range(counts[b]):
            t = done + step + 1
            take_step(cells, columns, t, actions[b, step])
            for j in range(t):
                weights[b, step, 0, j] = cells[columns[t] + j + 1]


@kernel
def backward(part: int, parts: int, arguments: Any) -> None:
    cells, all_columns, counts, actions, d_weights, d_actions, d_cells, fresh = arguments
    done = all_columns.shape[1] - 1 - actions.shape[1]
    for b in range(part, len(counts), parts):
        columns = all_columns[b]
        d_actions[b] = 0
        if fresh[b]:
            fresh[b] = False
            for t in range(done + counts[b] + 1):
                d_cells[columns[t] : columns[t] + padded(t + 1)] = 0
        for step in range(counts[b] - 1, -1, -1):
            t = done + step + 1
            for j in range(t):
                d_cells[columns[t] + j + 1] += d_weights[b, step, 0, j]
            undo_step(cells, d_cells, columns, t, actions[b, step], d_actions[b, step])


@parallel_kernel
def forward_all(parts: int, arguments: Any) -> None:
    for part in numba.prange(parts):
        forward(numba.intp(part), parts, arguments)


@parallel_kernel
def backward_all(parts: int, arguments: Any) -> None:
    for part in numba.prange(parts):
        backward(numba.intp(part), parts, arguments)


class NumbaSuperposition(NumbaChart):
    def forward(self, actions: Tensor, lengths: Lengths) -> Tensor:
        self._extend(actions, lengths, 1, LANES)
        weights = actions.new_empty(*actions.shape[:2], 1, self.steps)
        arguments = (self._cells, self._columns, self._counts, as_array(actions), weights.numpy())
        parallel_for(forward, forward_all, len(actions), arguments)
        return weights

    def new_adjoint(self) -> Adjoint:
        return self._new_cells_adjoint()

    def backward(self, actions: Tensor, lengths: Lengths, weights: Tensor, d_weights: Tensor) -> Tensor:
        d_actions = actions.new_empty(actions.shape)
        arguments = (
            self._cells,
            self._columns,
            self._counts,
            as_array(actions),
            as_array(d_weights),
            d_actions.numpy(),
        )
        kernels = backward, backward_all
        parallel_for(*kernels, len(actions), (*arguments, *self.adjoint))
        return d_actions


CHART = NumbaSuperposition
