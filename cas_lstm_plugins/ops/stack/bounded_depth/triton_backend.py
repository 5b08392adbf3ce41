"""The Triton back end of the superposition stack of bounded depth.

The units of a vector never mix, so a program takes a block of them, in one sequence, through all the steps. Cells move
between its threads through frames [depth, m] in memory, behind a barrier.
"""

import triton
import triton.language as tl
from torch import Tensor

from cas_lstm_plugins.ops.launching import kernel
from cas_lstm_plugins.ops.stack.bounded_depth import SEGMENT, BoundedDepthChart

_CELLS = tl.constexpr(32)  # of a tile
_UNITS = tl.constexpr(16)
_SEGMENT = tl.constexpr(SEGMENT)


@triton.jit
def _shifted(frame: tl.tensor, cell: tl.tensor, unit: tl.tensor, depth: tl.tensor, width: tl.tensor) -> tl.tensor:
    """A tile of a frame, with zeros outside it."""
    return tl.load(frame + cell * width + unit, (cell >= 0) & (cell < depth) & (unit < width), 0.0)


@triton.jit
def _copy(source: tl.tensor, target: tl.tensor, unit: tl.tensor, depth: tl.tensor, width: tl.tensor) -> None:
    for first in range(0, depth, _CELLS):
        cell = first + tl.arange(0, _CELLS)[:, None]
        tl.store(
            target + cell * width + unit, _shifted(source, cell, unit, depth, width), (cell < depth) & (unit < width)
        )
    tl.debug_barrier()


@triton.jit
def _take_step(
    step: tl.tensor, old: tl.tensor, new: tl.tensor, unit: tl.tensor, depth: tl.tensor, width: tl.tensor
) -> None:
    push, pop, noop = tl.load(step), tl.load(step + 1), tl.load(step + 2)
    value = tl.load(step + 3 + unit, unit < width, 0.0)
    for first in range(0, depth, _CELLS):
        cell = first + tl.arange(0, _CELLS)[:, None]
        cells = push * tl.where(cell == 0, value, _shifted(old, cell - 1, unit, depth, width))
        cells += pop * _shifted(old, cell + 1, unit, depth, width) + noop * _shifted(old, cell, unit, depth, width)
        tl.store(new + cell * width + unit, cells, (cell < depth) & (unit < width))
    tl.debug_barrier()


@kernel(warps=4)
def forward(
    steps: tl.tensor,
    saved: tl.tensor,
    tops: tl.tensor,
    frames: tl.tensor,
    count: tl.tensor,
    depth: tl.tensor,
    width: tl.tensor,
) -> None:
    """`frames` has two for each sequence."""
    blocks = tl.cdiv(width, _UNITS)
    b = (tl.program_id(0) // blocks).to(tl.int64)
    unit = tl.program_id(0) % blocks * _UNITS + tl.arange(0, _UNITS)[None, :]
    size = tl.cast(depth, tl.int64) * width
    segments = tl.cdiv(count, _SEGMENT)
    saved += b * (segments + 1) * size
    frames += b * 2 * size
    _copy(saved, frames, unit, depth, width)
    for segment in range(segments):
        end = tl.minimum((segment + 1) * _SEGMENT, count)
        for t in range(segment * _SEGMENT, end):
            new = frames + (t + 1) % 2 * size
            _take_step(steps + (b * count + t) * (3 + width), frames + t % 2 * size, new, unit, depth, width)
            tl.store(tops + (b * count + t) * width + unit, tl.load(new + unit, unit < width), unit < width)
        _copy(frames + end % 2 * size, saved + (segment + 1) * size, unit, depth, width)


@kernel(warps=4)
def backward(
    steps: tl.tensor,
    saved: tl.tensor,
    d_tops: tl.tensor,
    d_cells: tl.tensor,
    d_steps: tl.tensor,
    d_actions: tl.tensor,
    frames: tl.tensor,
    d_frames: tl.tensor,
    count: tl.tensor,
    depth: tl.tensor,
    width: tl.tensor,
) -> None:
    """For each sequence, `frames` holds a segment and `d_frames` has two. Each program fills a row of `d_actions`."""
    blocks = tl.cdiv(width, _UNITS)
    program = tl.program_id(0).to(tl.int64)
    b = program // blocks
    unit = tl.program_id(0) % blocks * _UNITS + tl.arange(0, _UNITS)[None, :]
    size = tl.cast(depth, tl.int64) * width
    segments = tl.cdiv(count, _SEGMENT)
    saved += b * (segments + 1) * size
    frames += b * tl.minimum(count, _SEGMENT) * size
    d_frames += b * 2 * size
    _copy(d_cells + b * size, d_frames + count % 2 * size, unit, depth, width)
    for segments_undone in range(segments):
        segment = segments - 1 - segments_undone
        start = segment * _SEGMENT
        end = tl.minimum(start + _SEGMENT, count)
        _copy(saved + segment * size, frames, unit, depth, width)
        for taken in range(end - start - 1):
            old = frames + taken * size
            _take_step(steps + (b * count + start + taken) * (3 + width), old, old + size, unit, depth, width)
        for undone in range(end - start):
            t = end - 1 - undone
            step = (b * count + t) * (3 + width)
            push, pop, noop = tl.load(steps + step), tl.load(steps + step + 1), tl.load(steps + step + 2)
            d_new = d_frames + (t + 1) % 2 * size
            d_read = tl.load(d_tops + (b * count + t) * width + unit, unit < width, 0.0)
            d_top = d_read + tl.load(d_new + unit, unit < width, 0.0)
            tl.store(d_steps + step + 3 + unit, push * d_top, unit < width)
            d_push = tl.sum(d_top * tl.load(steps + step + 3 + unit, unit < width, 0.0), 0)
            d_pop = tl.zeros((_UNITS,), tl.float64)
            d_noop = tl.zeros((_UNITS,), tl.float64)
            for first in range(0, depth, _CELLS):
                cell = first + tl.arange(0, _CELLS)[:, None]
                cells = _shifted(frames + (t - start) * size, cell, unit, depth, width)
                # The gradients of the places that each action moves these cells to.
                d_pushed = _shifted(d_new, cell + 1, unit, depth, width)
                d_popped = tl.where(cell == 1, d_top, _shifted(d_new, cell - 1, unit, depth, width))
                d_kept = tl.where(cell == 0, d_top, _shifted(d_new, cell, unit, depth, width))
                d_push += tl.sum(d_pushed * cells, 0)
                d_pop += tl.sum(d_popped * cells, 0)
                d_noop += tl.sum(d_kept * cells, 0)
                d_old = push * d_pushed + pop * d_popped + noop * d_kept
                tl.store(d_frames + t % 2 * size + cell * width + unit, d_old, (cell < depth) & (unit < width))
            tl.store(d_actions + (program * count + t) * 3, tl.sum(d_push, 0))
            tl.store(d_actions + (program * count + t) * 3 + 1, tl.sum(d_pop, 0))
            tl.store(d_actions + (program * count + t) * 3 + 2, tl.sum(d_noop, 0))
            tl.debug_barrier()
    _copy(d_frames, d_cells + b * size, unit, depth, width)


class TritonBoundedDepth(BoundedDepthChart):
    """A call is one launch each way and a fixed number of tensor operations, none of which waits for the device."""

    def _fill(self, steps: Tensor, saved: Tensor, tops: Tensor) -> None:
        batch, _, depth, width = saved.shape
        frames = saved.new_empty(batch, 2, depth, width)
        forward(batch * triton.cdiv(width, _UNITS.value), steps, saved, tops, frames, steps.size(1), depth, width)

    def _fill_adjoint(self, steps: Tensor, saved: Tensor, d_tops: Tensor, d_cells: Tensor, d_steps: Tensor) -> None:
        batch, _, depth, width = saved.shape
        count = steps.size(1)
        blocks = triton.cdiv(width, _UNITS.value)
        d_actions = saved.new_empty(batch, blocks, count, 3)
        frames = saved.new_empty(batch, min(count, SEGMENT), depth, width)
        d_frames = saved.new_empty(batch, 2, depth, width)
        backward(
            batch * blocks, steps, saved, d_tops, d_cells, d_steps, d_actions, frames, d_frames, count, depth, width
        )
        d_steps[..., :3] = d_actions.sum(1)


CHART = TritonBoundedDepth
