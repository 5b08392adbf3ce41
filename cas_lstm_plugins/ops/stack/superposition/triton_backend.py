"""The Triton back end of the superposition stack, for GPUs. A program takes one sequence through all its steps.

Column t starts at t(t + 1)/2. Its cell j < t is the weight after step t of the vector that step j + 1 pushed, and
popping that vector uncovers column j.

A launch takes up to `steps` further steps, after `done` earlier ones; `counts` [B] says how many each sequence takes.
`actions` is [B, steps, 3], and `weights` [B, steps, done + steps]. A name with `d_` is that tensor's gradient.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cas_lstm_plugins.ops.launching import kernel
from cas_lstm_plugins.ops.stack.chart import Adjoint, Lengths, TritonChart, as_float64, with_stride

_TILE = tl.constexpr(32)


@triton.jit
def _start(t: tl.tensor) -> tl.tensor:
    return tl.cast(t, tl.int64) * (t + 1) // 2


@kernel(warps=4)
def forward(
    cells: tl.tensor,
    cell_stride: tl.tensor,
    actions: tl.tensor,
    counts: tl.tensor,
    weights: tl.tensor,
    done: tl.tensor,
    steps: tl.tensor,
) -> None:
    b = tl.program_id(0).to(tl.int64)
    cells += b * cell_stride
    for step in range(tl.load(counts + b)):
        t = done + step + 1
        action_row = b * steps + step
        push = tl.load(actions + 3 * action_row)
        pop = tl.load(actions + 3 * action_row + 1)
        noop = tl.load(actions + 3 * action_row + 2)
        last = cells + _start(t - 1)
        for at in range(0, t, _TILE):
            j = at + tl.arange(0, _TILE)
            popped = tl.zeros((_TILE, _TILE), tl.float64)
            for first in range(at + 1, t - 1, _TILE):
                k = first + tl.arange(0, _TILE)[:, None]
                below = tl.load(cells + _start(k) + j[None, :], (k < t - 1) & (j[None, :] < k), 0.0)
                popped += tl.load(last + k, k < t - 1, 0.0) * below
            new = tl.where(j == t - 1, push, noop * tl.load(last + j, j < t - 1, 0.0) + pop * tl.sum(popped, 0))
            tl.store(last + t + j, new, j < t)
            tl.store(weights + action_row * (done + steps) + j, new, j < t)
        tl.debug_barrier()  # the next step reads this column


@kernel(warps=4)
def backward(
    cells: tl.tensor,
    cell_stride: tl.tensor,
    d_cells: tl.tensor,
    d_cell_stride: tl.tensor,
    actions: tl.tensor,
    counts: tl.tensor,
    d_weights: tl.tensor,
    d_actions: tl.tensor,
    done: tl.tensor,
    steps: tl.tensor,
) -> None:
    b = tl.program_id(0).to(tl.int64)
    cells += b * cell_stride
    d_cells += b * d_cell_stride
    count = tl.load(counts + b)
    for undone in range(count):
        t = done + count - undone
        action_row = b * steps + count - undone - 1
        pop = tl.load(actions + 3 * action_row + 1)
        noop = tl.load(actions + 3 * action_row + 2)
        last = _start(t - 1)
        d_read = d_weights + action_row * (done + steps)
        d_new = d_cells + last + t
        d_pop = tl.zeros((_TILE,), tl.float64)
        d_noop = tl.zeros((_TILE,), tl.float64)
        for first in range(0, t - 1, _TILE):
            k = first + tl.arange(0, _TILE)
            live = k < t - 1
            on_top = tl.load(cells + last + k, live, 0.0)
            starts = _start(k)
            d_popped = tl.zeros((_TILE, _TILE), tl.float64)
            for at in range(0, first + 1, _TILE):
                j = at + tl.arange(0, _TILE)[None, :]
                d_row = tl.load(d_new + j, j < t - 1, 0.0) + tl.load(d_read + j, j < t - 1, 0.0)
                places = starts[:, None] + j
                inside = live[:, None] & (j < k[:, None])
                d_popped += tl.load(cells + places, inside, 0.0) * d_row
                tl.store(d_cells + places, pop * on_top[:, None] * d_row + tl.load(d_cells + places, inside), inside)
            d_share = tl.sum(d_popped, 1)
            d_kept = tl.load(d_new + k, live, 0.0) + tl.load(d_read + k, live, 0.0)
            tl.store(d_cells + last + k, noop * d_kept + pop * d_share + tl.load(d_cells + last + k, live), live)
            d_pop += on_top * d_share
            d_noop += on_top * d_kept
        tl.store(d_actions + 3 * action_row, tl.load(d_new + t - 1) + tl.load(d_read + t - 1))
        tl.store(d_actions + 3 * action_row + 1, tl.sum(d_pop, 0))
        tl.store(d_actions + 3 * action_row + 2, tl.sum(d_noop, 0))
        tl.debug_barrier()  # the step before reads and adds to the same gradients


class TritonSuperposition(TritonChart):
    def forward(self, actions: Tensor, lengths: Lengths) -> Tensor:
        self._extend(actions, lengths, 1)
        weights = self._cells.new_zeros(*actions.shape[:2], 1, self.steps)
        arguments = (as_float64(actions), self._counts, weights, *self._call)
        forward(len(actions), *with_stride(self._cells), *arguments)
        return weights.to(actions.dtype)

    def new_adjoint(self) -> Adjoint:
        return [torch.zeros_like(self._cells)]

    def backward(self, actions: Tensor, lengths: Lengths, weights: Tensor, d_weights: Tensor) -> Tensor:
        d_actions = self._cells.new_zeros(actions.shape)
        arguments = (as_float64(actions), self._counts, as_float64(d_weights), d_actions, *self._call)
        backward(len(actions), *with_stride(self._cells), *with_stride(self.adjoint[0]), *arguments)
        return d_actions.to(actions.dtype)


CHART = TritonSuperposition
