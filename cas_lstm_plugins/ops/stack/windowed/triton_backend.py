"""The windowed stack's Triton back end. A program takes one sequence through all its steps.

The phases of a step, and the rows of `work`, are those of the unwindowed stack, for member 0 of a team of 1. Here
every column has the same width, and an element moves S cells towards the start of its row with each step. So cell i of
a new column goes on from cell i + aS of the column that is a steps old.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cas_lstm_plugins.ops.launching import kernel
from cas_lstm_plugins.ops.stack.nondeterministic.triton_backend import ROWS, constants, fill_popped, moved, pull_back
from cas_lstm_plugins.ops.stack.windowed import Call, Columns, WindowedChart


@triton.jit
def _buried(
    index: tl.tensor,
    number: tl.tensor,
    older: tl.tensor,
    y: tl.tensor,
    capacity: tl.tensor,
    width: tl.tensor,
    Q: tl.constexpr,
    G: tl.constexpr,
) -> tl.tensor:
    """The rows that step `number` may uncover with a pop, numbered by age and state u, that end in symbol y.

    Returns where they start in a ring of this capacity and how wide they are (0 past the last), both from the oldest
    element in the window on, and where a popped row of `work` has their factors.
    """
    S: tl.constexpr = Q * G
    age = 2 + index // Q
    row = index % Q * G + y
    starts = ((number - age) % capacity * S + row) * width + age * S
    return starts, tl.where(age <= older, width - age * S, 0), width - (age - 1) * S + row


@kernel(warps=8)
def forward(
    cells: tl.tensor,
    alpha: tl.tensor,
    starts: tl.tensor,
    counts: tl.tensor,
    all_moves: tl.tensor,
    scales: tl.tensor,
    weights: tl.tensor,
    work: tl.tensor,
    floors: tl.tensor,
    capacity: tl.tensor,
    steps: tl.tensor,
    window: tl.tensor,
    Q: tl.constexpr,
    G: tl.constexpr,
    QP: tl.constexpr,
    SP: tl.constexpr,
    SPAN: tl.constexpr,
    ELEMENTS: tl.constexpr,
) -> None:
    S: tl.constexpr = Q * G
    b = tl.program_id(0).to(tl.int64)
    width = window * S
    cells += b * capacity * S * width
    alpha += b * capacity * S
    work += b * (S + Q) * width
    floor = tl.load(floors)  # a number would arrive as float32
    r = tl.arange(0, QP)[:, None, None]
    span = tl.arange(0, SPAN)[None, None, :]
    s = tl.arange(0, SP)[:, None, None]
    source = tl.arange(0, SP)[None, None, :]
    square = (s < S) & (source < S)
    popped = work + (S + r) * width
    for step in range(tl.load(counts + b)):
        number = tl.load(starts + b) + step + 1
        older = tl.minimum(number, window).to(tl.int32) - 1  # how many elements in the window came before this step
        call = b * steps + step
        moves = all_moves + call * (S * (2 * S + Q))
        last = cells + (number - 1) % capacity * S * width
        fill_popped(last, width, moves, popped, floor, r, span, 0, 1, Q, S)
        tl.store(work + s * width + width - S + source, tl.load(moves + source * (2 * S + Q) + s, square), square)
        tl.debug_barrier()

        for y in range(G):
            for at in range(0, width - S, SPAN):
                i = at + span
                terms = moved(last, width, moves + S + r * G + y, r, i + S, Q, S)
                oldest = tl.minimum(older, (width - 1 - at) // S)  # the age of the last column that reaches this tile
                for first in range(0, (oldest - 1) * Q, ROWS):
                    index = first + tl.arange(0, ROWS)[None, :, None]
                    rows, widths, places = _buried(index, number, older, y, capacity, width, Q, G)
                    factors = tl.load(popped + places, (r < Q) & (widths > 0), 0.0)
                    terms += factors * tl.load(cells + rows + i, i < widths, 0.0)
                sums = floor + tl.sum(terms, 1, keep_dims=True)
                tl.store(work + (r * G + y) * width + i, sums, (r < Q) & (i < width - S))
        tl.debug_barrier()

        runs = tl.zeros((SP, ELEMENTS, SP), tl.float64)
        for first in range(0, window, ELEMENTS):
            j = first + tl.arange(0, ELEMENTS)[None, :, None]
            pushed_from = number - window + j
            is_known = (j < window) & (pushed_from >= 0) & (source < S)
            before = tl.load(alpha + pushed_from % capacity * S + source, is_known, 0.0)
            runs += before * tl.load(work + s * width + j * S + source, square & (j < window), 0.0)
        ending = tl.where(s < S, floor + tl.sum(tl.sum(runs, 2, keep_dims=True), 1, keep_dims=True), 0.0)
        scale = tl.sum(tl.reshape(ending, (SP,)), 0)
        tl.store(scales + call, scale)
        tl.store(alpha + number % capacity * S + s, ending / scale, s < S)
        for first in range(0, window, ELEMENTS):
            j = first + tl.arange(0, ELEMENTS)[None, :, None]
            pushed_from = number - window + j
            is_known = (j < window) & (pushed_from >= 0) & (source < S)
            before = tl.load(alpha + pushed_from % capacity * S + source, is_known, 0.0)
            column = tl.load(work + s * width + j * S + source, is_known & (s < S), 0.0) * (1.0 / scale)
            tl.store(cells + (number % capacity * S + s) * width + j * S + source, column, square & (j < window))
            top = tl.sum(column * before, 2, keep_dims=True)
            tl.store(weights + (call * S + s) * window + j, top, (s < S) & (j < window))
        tl.debug_barrier()


@kernel(warps=8)
def backward(
    cells: tl.tensor,
    alpha: tl.tensor,
    starts: tl.tensor,
    counts: tl.tensor,
    all_moves: tl.tensor,
    scales: tl.tensor,
    d_cells: tl.tensor,
    d_alpha: tl.tensor,
    d_top: tl.tensor,
    all_d_moves: tl.tensor,
    work: tl.tensor,
    d_work: tl.tensor,
    capacity: tl.tensor,
    steps: tl.tensor,
    window: tl.tensor,
    Q: tl.constexpr,
    G: tl.constexpr,
    QP: tl.constexpr,
    SP: tl.constexpr,
    SPAN: tl.constexpr,
    ELEMENTS: tl.constexpr,
) -> None:
    """`d_top` is the gradient of the weights before they are normalised."""
    S: tl.constexpr = Q * G
    b = tl.program_id(0).to(tl.int64)
    width = window * S
    d_capacity = window + 1
    cells += b * capacity * S * width
    alpha += b * capacity * S
    d_cells += b * d_capacity * S * width
    d_alpha += b * d_capacity * S
    work += b * (S + Q) * width
    d_work += b * (S + Q) * width
    r = tl.arange(0, QP)[:, None, None]
    span = tl.arange(0, SPAN)[None, None, :]
    s = tl.arange(0, SP)[:, None, None]
    source = tl.arange(0, SP)[None, None, :]
    square = (s < S) & (source < S)
    count = tl.load(counts + b)
    for undone in range(count):
        number = tl.load(starts + b) + count - undone
        older = tl.minimum(number, window).to(tl.int32) - 1
        call = b * steps + count - undone - 1
        moves = all_moves + call * (S * (2 * S + Q))
        d_moves = all_d_moves + call * (S * (2 * S + Q))
        last = cells + (number - 1) % capacity * S * width
        d_last = d_cells + (number - 1) % d_capacity * S * width
        fill_popped(last, width, moves, work + (S + r) * width, 0.0, r, span, 0, 1, Q, S)
        d_ending = tl.load(d_alpha + number % d_capacity * S + s, s < S, 0.0)
        shrink = 1.0 / tl.load(scales + call)
        for first in range(0, window, ELEMENTS):
            j = first + tl.arange(0, ELEMENTS)[None, :, None]
            i = j * S + source
            pushed_from = number - window + j
            is_known = (j < window) & (pushed_from >= 0) & (source < S)
            d_weight = d_ending + tl.load(d_top + (call * S + s) * window + j, (s < S) & (j < window), 0.0)
            column = tl.load(cells + (number % capacity * S + s) * width + i, is_known & (s < S), 0.0)
            d_before = d_alpha + pushed_from % d_capacity * S + source
            tl.store(d_before, tl.sum(d_weight * column, 0, keep_dims=True) + tl.load(d_before, is_known), is_known)
            before = tl.load(alpha + pushed_from % capacity * S + source, is_known, 0.0)
            d_column = tl.load(d_cells + (number % d_capacity * S + s) * width + i, is_known & (s < S), 0.0)
            tl.store(d_work + s * width + i, (d_weight * before + d_column) * shrink, square & (j < window))
        tl.debug_barrier()

        tl.store(d_alpha + number % d_capacity * S + s, 0.0, s < S)
        for at in range(0, S * width, SPAN):
            tl.store(d_cells + number % d_capacity * S * width + at + span, 0.0, at + span < S * width)
        tl.store(d_moves + source * (2 * S + Q) + s, tl.load(d_work + s * width + width - S + source, square), square)
        for y in range(G):
            for first in range(0, (older - 1) * Q, ROWS):
                index = first + tl.arange(0, ROWS)[None, :, None]
                rows, widths, places = _buried(index, number, older, y, capacity, width, Q, G)
                d_rows = _buried(index, number, older, y, d_capacity, width, Q, G)[0]
                widest = width - (2 + first // Q) * S
                popped = (S + r) * width + places
                live = (r < Q) & (widths > 0)
                factors = tl.load(work + popped, live, 0.0)
                d_sums = d_work + (r * G + y) * width
                d_factors = pull_back(
                    cells + rows, d_cells + d_rows, widths, widest, factors, d_sums, r < Q, span, 0, 1
                )
                tl.store(d_work + popped, d_factors, live)
        tl.debug_barrier()

        for y in range(G + 1):  # the replacements into each symbol, and then the pops
            targets = tl.where(y < G, r * G + y, S + r)
            # All but the oldest element of the last column could be replaced, and all but the oldest in the window
            # popped. The replacements moved along their rows.
            skipped = tl.where(y < G, S, (window + 1 - older) * S)
            d_sums = d_work + targets * width + tl.where(y < G, 0, skipped)
            for first in range(0, S, ROWS):
                row = first + tl.arange(0, ROWS)[None, :, None]
                rows = row * width + skipped
                widths = tl.where(row < S, width - skipped, 0)
                move = row * (2 * S + Q) + S + targets
                live = (r < Q) & (row < S)
                factors = tl.load(moves + move, live, 0.0)
                d_factors = pull_back(
                    last + rows, d_last + rows, widths, width - skipped, factors, d_sums, r < Q, span, 0, 1
                )
                tl.store(d_moves + move, d_factors, live)
            tl.debug_barrier()  # each turn adds to the same column


class TritonWindowed(WindowedChart):
    """A call is one launch each way and a fixed number of tensor operations, none of which waits for the device."""

    def _launch_settings(self, call: Call) -> tuple[tuple[int, int, int], tuple[int, int, int], dict[str, int]]:
        """The shape of `work`, the kernels' last three arguments, and their constants."""
        batch, steps, size, choices = call.moves.shape
        states = choices - 2 * size
        sizes = (self._ring.alpha.size(1), steps, self._window)
        return (batch, size + states, self._window * size), sizes, constants(states, size // states)

    def _fill(self, call: Call, weights: Tensor) -> None:
        work_shape, sizes, tiles = self._launch_settings(call)
        work = weights.new_empty(work_shape)
        forward(len(weights), *self._ring, *call, weights, work, weights.new_full((1,), self.floor), *sizes, **tiles)

    def _fill_adjoint(self, call: Call, adjoint: Columns, weights: Tensor, d_weights: Tensor, d_moves: Tensor) -> None:
        work_shape, sizes, tiles = self._launch_settings(call)
        work, d_work = weights.new_empty(2, *work_shape)
        d_top = (d_weights - torch.sum(d_weights * weights, (2, 3), keepdim=True)).contiguous()
        backward(len(weights), *self._ring, *call, *adjoint, d_top, d_moves, work, d_work, *sizes, **tiles)


CHART = TritonWindowed
