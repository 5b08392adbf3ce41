"""Kernels of the nondeterministic stack.

Column t holds the reference's gamma after step t, as a row for each (r, y) that runs over (j, q, x). Replacing and
popping are then sums of whole rows times single numbers. A step gathers those sums in `work`, which has blocks of a
row for each new state r: block y < G is the new column at symbol y, and block G is the last column after a pop. A
second set of G + 1 blocks holds the weights of the moves that lead into each of the first.
"""

import math
from typing import Any

import numba
import numpy as np

from cas_lstm_plugins.ops.jit.compiling import OPTIONS, Array, kernel, parallel_kernel
from cas_lstm_plugins.ops.jit.lanes import LANES, aligned_zeros, fma, load, padded, spread, store, total

_helper = numba.njit(**OPTIONS)
_inlined = numba.njit(forceinline=True, **OPTIONS)
Layout = tuple[int, int, int, int]  # Q, G, and the distances between rows and between blocks of `work`
Rows = tuple[int, int, int, int]  # of a column: where the first starts, the distance to the next, how many, how long
_Factors = tuple[int, int]  # in `work`: where that of the first row for state 0 is, and the distance to the next row's


@_helper
def _layout(moves: Array, steps: int) -> Layout:
    size = moves.shape[2]
    states = moves.shape[3] - 2 * size
    # Rows have room for a vector past their end, and are never whole pages apart, where they would evict each other.
    stride = padded((steps + 1) * size) + LANES + 8
    return states, size // states, stride, (states + 2) // 3 * 3 * stride  # states are taken three at a time


@_inlined
def _add_rows(cells: Array, rows: Rows, work: Array, target: int, factors: _Factors, layout: Layout) -> None:
    """Add to each state's row of the block at `target` the sum of `rows`, each times its factor for that state."""
    (source, distance, count, width), (first, step), (states, _, stride, _) = rows, factors, layout
    for r in range(0, states, 3):
        for at in range(0, width, LANES):
            out = target + r * stride + at
            a, b, c = load(work, out), load(work, out + stride), load(work, out + 2 * stride)
            for n in range(count):
                row, factor = load(cells, source + n * distance + at), first + n * step + r * stride
                a = fma(row, spread(work[numba.uintp(factor)]), a)
                b = fma(row, spread(work[numba.uintp(factor + stride)]), b)
                c = fma(row, spread(work[numba.uintp(factor + 2 * stride)]), c)
            store(work, out, a)
            store(work, out + stride, b)
            store(work, out + 2 * stride, c)


@_inlined
def _pull_back(
    cells: Array, d_cells: Array, rows: Rows, work: Array, d_work: Array, target: int, factors: _Factors, layout: Layout
) -> None:
    """The backward pass of `_add_rows`. It adds to the gradient of the rows, and sets that of the factors."""
    (source, distance, count, width), (first, step), (states, _, stride, _) = rows, factors, layout
    for r in range(0, states, 3):
        out = target + r * stride
        for n in range(count):
            start, factor = source + n * distance, first + n * step + r * stride
            i, j, k = numba.uintp(factor), numba.uintp(factor + stride), numba.uintp(factor + 2 * stride)
            a, b, c = spread(work[i]), spread(work[j]), spread(work[k])
            d_a = d_b = d_c = spread(0.0)
            for at in range(0, width, LANES):
                row, d_row = load(cells, start + at), load(d_cells, start + at)
                x, y, z = load(d_work, out + at), load(d_work, out + stride + at), load(d_work, out + 2 * stride + at)
                d_a, d_b, d_c = fma(row, x, d_a), fma(row, y, d_b), fma(row, z, d_c)
                store(d_cells, start + at, fma(a, x, fma(b, y, fma(c, z, d_row))))
            d_work[i], d_work[j], d_work[k] = total(d_a), total(d_b), total(d_c)


@_inlined
def _fill(work: Array, start: int, width: int, value: float) -> None:
    for at in range(start, start + width, LANES):
        store(work, at, spread(value))


@_inlined
def _choice(y: int, r: int, layout: Layout) -> int:
    """The place among a configuration's actions of the replacement into (r, y), or for y = G of the pop into r."""
    states, symbols = layout[:2]
    return states * symbols + r * symbols + y if y < symbols else 2 * states * symbols + r


@_helper
def _begin_step(cells: Array, last: Rows, moves: Array, work: Array, layout: Layout, floor: float) -> None:
    """Lay out the moves, and fill block G."""
    states, symbols, stride, block = layout
    for y in range(symbols + 1):
        for r in range(states):
            for s in range(len(moves)):
                work[(symbols + 1 + y) * block + r * stride + s] = moves[s, _choice(y, r, layout)]
    for r in range(states):
        _fill(work, symbols * block + r * stride, last[3], floor)
    _add_rows(cells, last, work, symbols * block, ((2 * symbols + 1) * block, 1), layout)


@_inlined
def _uncovered(columns: Array, k: int, y: int, layout: Layout) -> tuple[Rows, _Factors]:
    """The rows of column k that end in symbol y, and the weights of pushing on them what this step pops."""
    states, symbols, _, block = layout
    size = states * symbols
    width = padded((k + 1) * size)
    return (columns[k] + y * width, symbols * width, states, width), (symbols * block + (k + 1) * size + y, symbols)


@_helper
def _step(
    cells: Array,
    columns: Array,
    t: int,
    alpha: Array,
    moves: Array,
    work: Array,
    layout: Layout,
    top: Array,
    floor: float,
) -> float:
    """Write column t and the next alpha. Returns the step's scale, and leaves its unscaled weights in top [S, j]."""
    states, symbols, stride, block = layout
    size = states * symbols
    width, last = padded((t + 1) * size), (columns[t - 1], padded(t * size), size, padded(t * size))
    _begin_step(cells, last, moves, work, layout, floor)
    for y in range(symbols):
        for r in range(states):
            _fill(work, y * block + r * stride, width, floor)
        _add_rows(cells, last, work, y * block, ((symbols + 1 + y) * block, 1), layout)
    for k in range(t - 1):
        for y in range(symbols):
            rows, factors = _uncovered(columns, k, y, layout)
            _add_rows(cells, rows, work, y * block, factors, layout)

    scale = 0.0
    for s in range(size):
        start, ending = s % symbols * block + s // symbols * stride, floor
        for source in range(size):
            work[start + t * size + source] = moves[source, s]
        for at in range((t + 1) * size, width):
            work[start + at] = 0
        for j in range(t + 1):
            weight = 0.0
            for at in range(j * size, (j + 1) * size):
                weight += alpha[numba.uintp(at)] * work[numba.uintp(start + at)]
            top[s, j] = weight
            ending += weight
        alpha[(t + 1) * size + s] = ending
        scale += ending
    for s in range(size):
        alpha[(t + 1) * size + s] /= scale
        start = s % symbols * block + s // symbols * stride
        for at in range(0, width, LANES):
            store(cells, columns[t] + s * width + at, fma(load(work, start + at), spread(1 / scale), spread(0.0)))
    return scale


@_helper
def _step_back(
    chart: tuple[Array, Array, Array, Array, Array],
    t: int,
    moves: Array,
    scale: float,
    scratch: tuple[Array, Array, Array, Array],
    layout: Layout,
) -> None:
    """Given the gradient of the scaled weights in d_top [S, j], leave that of the moves in d_moves."""
    (cells, d_cells, columns, alpha, d_alpha), (work, d_work, d_top, d_moves) = chart, scratch
    states, symbols, stride, block = layout
    size = states * symbols
    width, last = padded((t + 1) * size), (columns[t - 1], padded(t * size), size, padded(t * size))
    _begin_step(cells, last, moves, work, layout, 0.0)
    for s in range(size):
        start, row = s % symbols * block + s // symbols * stride, columns[t] + s * width
        for j in range(t + 1):  # spread out first, so that the rest can go a vector at a time
            d_weight = d_top[s, j] + d_alpha[(t + 1) * size + s]
            for at in range(0, size, LANES):
                store(d_work, start + j * size + at, spread(d_weight))
        _fill(d_work, start + (t + 1) * size, LANES, 0.0)
        for at in range(0, width, LANES):
            d_weights = load(d_work, start + at)
            store(d_alpha, at, fma(load(cells, row + at), d_weights, load(d_alpha, at)))
            d_cell = fma(load(alpha, at), d_weights, load(d_cells, row + at))
            store(d_work, start + at, fma(d_cell, spread(1 / scale), spread(0.0)))
        _fill(d_work, start + (t + 1) * size, LANES, 0.0)  # what gathers in the padding could grow to infinity
        for source in range(size):
            d_moves[source, s] = d_work[start + t * size + source]

    for r in range(states):
        _fill(d_work, symbols * block + r * stride, last[3], 0.0)
    for k in range(t - 1):
        for y in range(symbols):
            rows, factors = _uncovered(columns, k, y, layout)
            _pull_back(cells, d_cells, rows, work, d_work, y * block, factors, layout)
    for y in range(symbols + 1):
        _pull_back(cells, d_cells, last, work, d_work, y * block, ((symbols + 1 + y) * block, 1), layout)
        for r in range(states):
            for s in range(size):
                d_moves[s, _choice(y, r, layout)] = d_work[(symbols + 1 + y) * block + r * stride + s]


@_helper
def _exponentiate(actions: Array, moves: Array, floor: float) -> float:
    """Fill `moves` [S, choices] relative to the largest. Returns the largest total out of a configuration."""
    shift, most = np.float64(actions.max()), 0.0
    for s in range(len(moves)):
        leaving = 0.0
        for choice in range(moves.shape[1]):
            moves[s, choice] = math.exp(actions[s, choice] - shift) + floor
            leaving += moves[s, choice]
        most = max(most, leaving)
    return most


@kernel
def forward(part: int, parts: int, arguments: Any) -> None:
    cells, columns, counts, alpha, moves, scales, actions, weights, growth, floor, tiny = arguments
    steps, size = columns.shape[1] - 1, moves.shape[2]
    done, layout = steps - moves.shape[1], _layout(moves, steps)
    work, top = aligned_zeros(2 * (layout[1] + 1) * layout[3]), np.empty((size, steps + 1))
    for b in range(part, len(counts), parts):
        weights[b] = 0
        if done == 0:
            _fill(cells, columns[b, 0], size * padded(size), 0.0)
            cells[columns[b, 0]] = alpha[b, 0] = alpha[b, size] = 1
        for step in range(counts[b]):
            t = done + step + 1
            most = _exponentiate(actions[b, step], moves[b, step], floor)
            scale = scales[b, step] = _step(cells, columns[b], t, alpha[b], moves[b, step], work, layout, top, floor)
            growth[b] += math.log(most / scale)
            for s in range(size):
                for j in range(t + 1):
                    weight = top[s, j] * (1 / scale)
                    weights[b, step, s, j] = 0 if weight < tiny else weight  # subnormals slow the product down


@kernel
def backward(part: int, parts: int, arguments: Any) -> None:
    cells, columns, counts, alpha, moves, scales, weights, d_weights, d_actions, d_cells, fresh, d_alpha = arguments
    steps, size = columns.shape[1] - 1, moves.shape[2]
    done, layout = steps - moves.shape[1], _layout(moves, steps)
    work, d_work = aligned_zeros(2 * (layout[1] + 1) * layout[3]), aligned_zeros(2 * (layout[1] + 1) * layout[3])
    d_top, d_moves = np.empty((size, steps + 1)), np.empty(moves.shape[2:])
    for b in range(part, len(counts), parts):
        d_actions[b, counts[b] :] = 0
        if fresh[b]:
            fresh[b] = False
            for t in range(done + counts[b] + 1):
                _fill(d_cells, columns[b, t], size * padded((t + 1) * size), 0.0)
        chart = (cells, d_cells, columns[b], alpha[b], d_alpha[b])
        for step in range(counts[b] - 1, -1, -1):
            t, mean = done + step + 1, 0.0
            for s in range(size):
                own = 0.0
                for j in range(t + 1):
                    own += np.float64(weights[b, step, s, j]) * d_weights[b, step, s, j]
                mean += own
            for s in range(size):
                for j in range(t + 1):
                    d_top[s, j] = d_weights[b, step, s, j] - mean
            _step_back(chart, t, moves[b, step], scales[b, step], (work, d_work, d_top, d_moves), layout)
            for s in range(size):
                for choice in range(moves.shape[3]):
                    d_actions[b, step, s, choice] = d_moves[s, choice] * moves[b, step, s, choice]


@parallel_kernel
def forward_all(parts: int, arguments: Any) -> None:
    for part in numba.prange(parts):
        forward(numba.intp(part), parts, arguments)


@parallel_kernel
def backward_all(parts: int, arguments: Any) -> None:
    for part in numba.prange(parts):
        backward(numba.intp(part), parts, arguments)
