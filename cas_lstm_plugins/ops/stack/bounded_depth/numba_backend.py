"""The Numba back end of the superposition stack of bounded depth.

A frame is one flat row: the vector to push, the cells from the top down, and zeros for a pop to bring in. A step is
then a sum of three shifted copies of it.
"""

from typing import Any

import numba
from torch import Tensor

from cas_lstm_plugins.ops.jit.compiling import Array, helper, kernel, parallel_for, parallel_kernel
from cas_lstm_plugins.ops.jit.vectors import LANES, aligned_zeros, fma, load, padded, spread, store, total
from cas_lstm_plugins.ops.stack.bounded_depth import SEGMENT, BoundedDepthChart


@helper
def _new_frames(count: int, size: int, width: int) -> Array:
    """For `size` numbers in cells of `width`."""
    length = padded(size + 2 * width + LANES)
    return aligned_zeros(count * length).reshape(count, length)


@helper
def copy(source: Array, target: Array) -> None:
    """Into the start of `target`. Numba's own slice assignment is several times slower."""
    for at in range(len(source)):
        target[at] = source[at]


@helper
def blend(old: Array, new: Array, size: int, width: int, above: float, below: float, same: float) -> None:
    """Each new cell is the old ones above it, below it and in its place, times these three numbers."""
    for at in range(0, size, LANES):
        cells = fma(load(old, at), spread(above), spread(0.0))
        cells = fma(load(old, at + width), spread(same), cells)
        store(new, at + width, fma(load(old, at + 2 * width), spread(below), cells))
    store(new, size + width, spread(0.0))


@helper
def _take_step(step: Array, old: Array, new: Array, size: int) -> None:
    copy(step[3:], old)
    blend(old, new, size, len(step) - 3, step[0], step[1], step[2])


@helper
def _dot(old: Array, start: int, d_new: Array, size: int, width: int) -> float:
    """The gradient of the number that multiplied the old frame from `start` on."""
    products = spread(0.0)
    for at in range(0, size, LANES):
        products = fma(load(old, start + at), load(d_new, width + at), products)
    return total(products)


@kernel
def forward(part: int, parts: int, arguments: Any) -> None:
    steps, saved, tops, segment = arguments
    batch, count, width = tops.shape
    size = saved.shape[2]
    frames = _new_frames(2, size, width)
    for b in range(part, batch, parts):
        copy(saved[b, 0], frames[0, width:])
        for t in range(count):
            new = frames[(t + 1) % 2]
            _take_step(steps[b, t], frames[t % 2], new, size)
            copy(new[width : 2 * width], tops[b, t])
            if (t + 1) % segment == 0 or t + 1 == count:
                copy(new[width : width + size], saved[b, t // segment + 1])


@kernel
def backward(part: int, parts: int, arguments: Any) -> None:
    steps, saved, d_tops, d_cells, d_steps, segment = arguments
    batch, count, width = d_tops.shape
    size = saved.shape[2]
    frames = _new_frames(min(count, segment) + 1, size, width)
    d_frames = _new_frames(2, size, width)
    for b in range(part, batch, parts):
        copy(d_cells[b], d_frames[count % 2, width:])
        for first in range((count - 1) // segment * segment, -1, -segment):
            end = min(first + segment, count)
            copy(saved[b, first // segment], frames[0, width:])
            for t in range(first, end):
                _take_step(steps[b, t], frames[t - first], frames[t - first + 1], size)
            for t in range(end - 1, first - 1, -1):
                step = steps[b, t]
                old = frames[t - first]
                d_new = d_frames[(t + 1) % 2]
                for unit in range(width):
                    d_new[width + unit] += d_tops[b, t, unit]
                    d_steps[b, t, 3 + unit] = step[0] * d_new[width + unit]
                d_steps[b, t, 0] = _dot(old, 0, d_new, size, width)
                d_steps[b, t, 1] = _dot(old, 2 * width, d_new, size, width)
                d_steps[b, t, 2] = _dot(old, width, d_new, size, width)
                blend(d_new, d_frames[t % 2], size, width, step[1], step[0], step[2])  # gradients move the other way
        copy(d_frames[0, width : width + size], d_cells[b])


@parallel_kernel
def forward_all(parts: int, arguments: Any) -> None:
    for part in numba.prange(parts):
        forward(numba.intp(part), parts, arguments)


@parallel_kernel
def backward_all(parts: int, arguments: Any) -> None:
    for part in numba.prange(parts):
        backward(numba.intp(part), parts, arguments)


class NumbaBoundedDepth(BoundedDepthChart):
    """Threads take whole sequences."""

    def _fill(self, steps: Tensor, saved: Tensor, tops: Tensor) -> None:
        parallel_for(forward, forward_all, len(steps), (steps.numpy(), saved.flatten(2).numpy(), tops.numpy(), SEGMENT))

    def _fill_adjoint(self, steps: Tensor, saved: Tensor, d_tops: Tensor, d_cells: Tensor, d_steps: Tensor) -> None:
        tensors = (steps, saved.flatten(2), d_tops, d_cells.flatten(1), d_steps)
        parallel_for(backward, backward_all, len(steps), (*(tensor.numpy() for tensor in tensors), SEGMENT))


CHART = NumbaBoundedDepth
