"""The Numba back end of the nondeterministic stack, for the CPU. The windowed stack and the stack RNN share its step.

Column t holds the reference's gamma after step t, as a row for each (r, y) that runs over (j, q, x). Replacing and
popping are then sums of whole rows times single numbers. A step gathers those sums in `work`, which has blocks of a
row for each new state r: block y < G is the new column at symbol y, and block G is the last column after a pop. A
second set of G + 1 blocks holds the weights of the moves that lead into each of the first.
"""

import math
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor

from cas_lstm_plugins.ops.jit.compiling import OPTIONS, Array, helper, kernel, parallel_for, parallel_kernel
from cas_lstm_plugins.ops.jit.vectors import LANES, aligned_zeros, fma, load, padded, spread, store, total
from cas_lstm_plugins.ops.stack.chart import Adjoint, Lengths, NumbaChart, aligned_buffer, as_array

_inlined = numba.njit(forceinline=True, **OPTIONS)


class Layout(NamedTuple):
    """The automaton's size, and the distances in a step's arrays."""

    states: int  # Q
    symbols: int  # G
    stride: int  # between rows of `work`
    block: int  # between blocks of `work`
    pitch: int  # between rows of the chart, or 0 if they have no gaps
    group: int  # a power of two: so many columns lie one after another with one width, and can be taken as one


class ChartArrays(NamedTuple):
    """One sequence's chart, or its gradient."""

    cells: Array
    columns: Array  # where each column starts in the cells
    alpha: Array


class Scratch(NamedTuple):
    """What the backward pass of a step works in."""

    work: Array
    d_work: Array
    d_top: Array  # [S, j]: given, the gradient of the step's scaled weights
    d_moves: Array  # [S, 2S + Q]: filled


class _Rows(NamedTuple):
    """Evenly spaced rows of a column."""

    start: int  # of the first, in the cells
    distance: int  # to the next
    height: int  # how many there are
    width: int  # of each, in whole vectors


class _Factors(NamedTuple):
    """Where `work` has the numbers that multiply some `_Rows`."""

    first: int  # that of the first row, for state 0
    step: int  # the distance to the next row's


@helper
def work_layout(moves: Array, older: int, pitch: int, group: int = 1) -> Layout:
    """For moves [B, k, S, 2S + Q], and steps with up to this many elements that are older than their own."""
    size = moves.shape[2]
    states = moves.shape[3] - 2 * size
    # Rows have room for a vector past their end, and are never whole pages apart, where they would evict each other.
    stride = padded((older + group) * size) + LANES + 8
    block = (states + 2) * stride  # states are taken up to three at a time
    return Layout(states=states, symbols=size // states, stride=stride, block=block, pitch=pitch, group=group)


@helper
def new_work(layout: Layout) -> Array:
    """An empty `work`, or its gradient."""
    return aligned_zeros(2 * (layout.symbols + 1) * layout.block)


@_inlined
def _rows(columns: Array, k: int, layout: Layout) -> _Rows:
    """All the rows of column k."""
    size = layout.states * layout.symbols
    last_of_group = k | (layout.group - 1)
    width = padded((last_of_group + 1) * size)
    return _Rows(start=columns[k], distance=layout.pitch if layout.pitch else width, height=size, width=width)


@_inlined
def _add_rows(cells: Array, rows: _Rows, work: Array, target: int, factors: _Factors, layout: Layout) -> None:
    """Add to each state's row of the block at `target` the sum of `rows`, each times its factor for that state."""
    source, distance, count, width = rows
    first, step = factors
    stride = layout.stride
    in_threes = layout.states % 2 == 1  # else in pairs; the compiler makes a loop for each case
    for r in range(0, layout.states, 3 if in_threes else 2):
        for at in range(0, width, LANES):
            out = target + r * stride + at
            a, b = load(work, out), load(work, out + stride)
            c = load(work, out + 2 * stride) if in_threes else a
            for n in range(count):
                row = load(cells, source + n * distance + at)
                factor = first + n * step + r * stride
                a = fma(row, spread(work[numba.uintp(factor)]), a)
                b = fma(row, spread(work[numba.uintp(factor + stride)]), b)
                if in_threes:
                    c = fma(row, spread(work[numba.uintp(factor + 2 * stride)]), c)
            store(work, out, a)
            store(work, out + stride, b)
            if in_threes:
                store(work, out + 2 * stride, c)


@_inlined
def _pull_back(
    cells: Array,
    d_cells: Array,
    rows: _Rows,
    d_shift: int,
    work: Array,
    d_work: Array,
    target: int,
    factors: _Factors,
    layout: Layout,
) -> None:
    """The backward pass of `_add_rows`. It adds to the gradient of the rows, and sets that of the factors.

    A cell's gradient lies `d_shift` places further into `d_cells` than it does into `cells`.
    """
    source, distance, count, width = rows
    first, step = factors
    stride = layout.stride
    in_threes = layout.states % 2 == 1
    for r in range(0, layout.states, 3 if in_threes else 2):
        out = target + r * stride
        for n in range(count):
            start = source + n * distance
            d_start = start + d_shift
            factor = first + n * step + r * stride
            i, j, k = numba.uintp(factor), numba.uintp(factor + stride), numba.uintp(factor + 2 * stride)
            a, b, c = spread(work[i]), spread(work[j]), spread(work[k])
            d_a = d_b = d_c = spread(0.0)
            for at in range(0, width, LANES):
                row, d_row = load(cells, start + at), load(d_cells, d_start + at)
                x, y = load(d_work, out + at), load(d_work, out + stride + at)
                d_a, d_b = fma(row, x, d_a), fma(row, y, d_b)
                if in_threes:
                    z = load(d_work, out + 2 * stride + at)
                    d_c, d_row = fma(row, z, d_c), fma(c, z, d_row)
                store(d_cells, d_start + at, fma(a, x, fma(b, y, d_row)))
            d_work[i], d_work[j] = total(d_a), total(d_b)
            if in_threes:
                d_work[k] = total(d_c)


@_inlined
def fill(work: Array, start: int, width: int, value: float) -> None:
    """Set `width` numbers from `start` on, and the rest of the last vector."""
    for at in range(start, start + width, LANES):
        store(work, at, spread(value))


@_inlined
def _choice(y: int, r: int, layout: Layout) -> int:
    """The place among a configuration's actions of the replacement into (r, y), or for y = G of the pop into r."""
    states, symbols = layout.states, layout.symbols
    return states * symbols + r * symbols + y if y < symbols else 2 * states * symbols + r


@_inlined
def _move_factors(y: int, layout: Layout) -> _Factors:
    """The weights of the replacements into symbol y, or for y = G of the pops, as factors of the last column."""
    return _Factors(first=(layout.symbols + 1 + y) * layout.block, step=1)


@helper
def _begin_step(cells: Array, last: _Rows, moves: Array, work: Array, layout: Layout, floor: float) -> None:
    """Lay out the moves, and fill block G."""
    states, symbols, stride, block, _, _ = layout
    for y in range(symbols + 1):
        for r in range(states):
            for s in range(len(moves)):
                work[(symbols + 1 + y) * block + r * stride + s] = moves[s, _choice(y, r, layout)]
    for r in range(states):
        fill(work, symbols * block + r * stride, last.width, floor)
    _add_rows(cells, last, work, symbols * block, _move_factors(symbols, layout), layout)


@_inlined
def _uncovered(columns: Array, k: int, t: int, y: int, layout: Layout) -> tuple[_Rows, _Factors]:
    """The rows of column k's group that end in symbol y, and the weights of pushing on them what step t pops."""
    states, symbols, _, block, _, group = layout
    start, distance, size, width = _rows(columns, k, layout)
    height = states * min(group, t - 1 - k)
    ending_in_y = _Rows(start=start + y * distance, distance=symbols * distance, height=height, width=width)
    popped = symbols * block  # block G, which has the last column after a pop
    pushed_on_k = (k + 1) * size  # where the cells of element k + 1 start in its rows
    return ending_in_y, _Factors(first=popped + pushed_on_k + y, step=symbols)


@helper
def take_step(chart: ChartArrays, t: int, moves: Array, work: Array, layout: Layout, top: Array, floor: float) -> float:
    """Write column t and the next alpha. Returns the step's scale, and leaves its unscaled weights in top [S, j].

    A caller that needs only their sums over j, which are that alpha, gives a `top` with no rows.
    """
    cells, columns, alpha = chart
    states, symbols, stride, block, _, group = layout
    new, distance, size, width = _rows(columns, t, layout)
    last = _rows(columns, t - 1, layout)
    _begin_step(cells, last, moves, work, layout, floor)
    for y in range(symbols):
        for r in range(states):
            fill(work, y * block + r * stride, width, floor)
        _add_rows(cells, last, work, y * block, _move_factors(y, layout), layout)
    for k in range(0, t - 1, group):
        for y in range(symbols):
            rows, factors = _uncovered(columns, k, t, y, layout)
            _add_rows(cells, rows, work, y * block, factors, layout)

    scale = 0.0
    for s in range(size):
        start = s % symbols * block + s // symbols * stride
        for source in range(size):
            work[start + t * size + source] = moves[source, s]
        fill(work, start + (t + 1) * size, width - (t + 1) * size, 0.0)
        ending = floor
        if len(top):
            for j in range(t + 1):
                weight = 0.0
                for at in range(j * size, (j + 1) * size):
                    weight += alpha[numba.uintp(at)] * work[numba.uintp(start + at)]
                top[s, j] = weight
                ending += weight
        else:
            sums = spread(0.0)
            for at in range(0, width, LANES):
                sums = fma(load(alpha, at), load(work, start + at), sums)
            ending += total(sums)
        alpha[(t + 1) * size + s] = ending
        scale += ending
    for s in range(size):
        alpha[(t + 1) * size + s] /= scale
        start = s % symbols * block + s // symbols * stride
        for at in range(0, width, LANES):
            store(cells, new + s * distance + at, fma(load(work, start + at), spread(1 / scale), spread(0.0)))
    return scale


@helper
def center(weights: Array, d_weights: Array, first: int, count: int, d_top: Array) -> None:
    """From `count` of a step's weights [S, elements] and their gradient, that before their total divided them."""
    mean = 0.0
    for s in range(len(weights)):
        row_sum = 0.0
        for j in range(first, first + count):
            row_sum += np.float64(weights[s, j]) * d_weights[s, j]
        mean += row_sum
    for s in range(len(weights)):
        for j in range(count):
            d_top[s, j] = d_weights[s, first + j] - mean


@helper
def undo_step(
    chart: ChartArrays,
    adjoint: ChartArrays,
    t: int,
    moves: Array,
    scale: float,
    scratch: Scratch,
    layout: Layout,
) -> None:
    """From the gradient of the scaled weights in d_top [S, j], add to the adjoint and fill d_moves.

    A d_top with no rows counts as zeros.
    """
    cells, columns, alpha = chart
    d_cells, d_columns, d_alpha = adjoint
    work, d_work, d_top, d_moves = scratch
    states, symbols, stride, block, _, group = layout
    new, distance, size, width = _rows(columns, t, layout)
    last = _rows(columns, t - 1, layout)
    used = (t + 1) * size
    _begin_step(cells, last, moves, work, layout, 0.0)
    for s in range(size):
        start = s % symbols * block + s // symbols * stride
        row = new + s * distance
        d_row = d_columns[t] + s * distance
        if len(d_top):
            for j in range(t + 1):  # spread out first, so that the rest can go a vector at a time
                fill(d_work, start + j * size, size, d_top[s, j] + d_alpha[used + s])
        else:
            fill(d_work, start, used, d_alpha[used + s])
        fill(d_work, start + used, width - used, 0.0)
        for at in range(0, width, LANES):
            d_weights = load(d_work, start + at)
            store(d_alpha, at, fma(load(cells, row + at), d_weights, load(d_alpha, at)))
            d_cell = fma(load(alpha, at), d_weights, load(d_cells, d_row + at))
            store(d_work, start + at, fma(d_cell, spread(1 / scale), spread(0.0)))
        fill(d_work, start + used, width - used, 0.0)  # what gathers in the padding could grow to infinity
        for source in range(size):
            d_moves[source, s] = d_work[start + t * size + source]

    for r in range(states):
        fill(d_work, symbols * block + r * stride, last.width, 0.0)
    groups = (t + group - 2) // group
    for n in range(groups):
        k = group * (n if t % 2 else groups - 1 - n)  # to and fro, to start with what is still in the cache
        for y in range(symbols):
            rows, factors = _uncovered(columns, k, t, y, layout)
            _pull_back(cells, d_cells, rows, d_columns[k] - columns[k], work, d_work, y * block, factors, layout)
    d_shift = d_columns[t - 1] - columns[t - 1]
    for y in range(symbols + 1):
        _pull_back(cells, d_cells, last, d_shift, work, d_work, y * block, _move_factors(y, layout), layout)
        for r in range(states):
            for s in range(size):
                d_moves[s, _choice(y, r, layout)] = d_work[(symbols + 1 + y) * block + r * stride + s]


@helper
def exponentiate(actions: Array, moves: Array, floor: float) -> float:
    """Fill `moves` [S, choices] relative to the largest. Returns the largest total out of a configuration."""
    shift = np.float64(actions.max())
    most = 0.0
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
    steps = columns.shape[1] - 1
    size = moves.shape[2]
    done = steps - moves.shape[1]
    layout = work_layout(moves, steps, 0)
    work = new_work(layout)
    top = np.empty((size, steps + 1))
    for b in range(part, len(counts), parts):
        weights[b] = 0
        if done == 0:
            fill(cells, columns[b, 0], size * padded(size), 0.0)
            cells[columns[b, 0]] = alpha[b, 0] = alpha[b, size] = 1
        chart = ChartArrays(cells, columns[b], alpha[b])
        for step in range(counts[b]):
            t = done + step + 1
            most = exponentiate(actions[b, step], moves[b, step], floor)
            scale = take_step(chart, t, moves[b, step], work, layout, top, floor)
            scales[b, step] = scale
            growth[b] += math.log(most / scale)
            for s in range(size):
                for j in range(t + 1):
                    weight = top[s, j] * (1 / scale)
                    weights[b, step, s, j] = 0 if weight < tiny else weight  # subnormals slow the product down


@kernel
def backward(part: int, parts: int, arguments: Any) -> None:
    cells, columns, counts, alpha, moves, scales, weights, d_weights, d_actions, d_cells, fresh, d_alpha = arguments
    steps = columns.shape[1] - 1
    size = moves.shape[2]
    done = steps - moves.shape[1]
    layout = work_layout(moves, steps, 0)
    d_top = np.empty((size, steps + 1))
    d_moves = np.empty(moves.shape[2:])
    scratch = Scratch(new_work(layout), new_work(layout), d_top, d_moves)
    for b in range(part, len(counts), parts):
        d_actions[b, counts[b] :] = 0
        if fresh[b]:
            fresh[b] = False
            for t in range(done + counts[b] + 1):
                fill(d_cells, columns[b, t], size * padded((t + 1) * size), 0.0)
        chart = ChartArrays(cells, columns[b], alpha[b])
        adjoint = ChartArrays(d_cells, columns[b], d_alpha[b])
        for step in range(counts[b] - 1, -1, -1):
            t = done + step + 1
            center(weights[b, step], d_weights[b, step], 0, t + 1, d_top)
            undo_step(chart, adjoint, t, moves[b, step], scales[b, step], scratch, layout)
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


class NumbaNondeterministic(NumbaChart):
    """Each step is divided by its total. `floor`, `scales` and `growth` serve the `guard`."""

    def __init__(self, floor: float = 0.0) -> None:
        super().__init__()
        self._floor = floor

    def forward(self, actions: Tensor, lengths: Lengths) -> Tensor:
        batch, steps, states, symbols, choices = actions.shape
        size = states * symbols
        alpha = np.full((batch, (self.steps + steps + 2) * size + LANES), self._floor)  # read in whole vectors
        if self.steps:
            alpha[:, : self._alpha.shape[1]] = self._alpha
        self._alpha: Array = alpha
        self._extend(actions, lengths, size, LANES)
        self._moves = aligned_buffer(batch, steps, size, choices)
        scales = np.ones((batch, steps))
        growth = np.zeros(batch)
        weights = actions.new_empty(batch, steps, size, self.steps + 1)
        chart = (self._cells, self._columns, self._counts, self._alpha, self._moves, scales)
        tiny = torch.finfo(actions.dtype).tiny
        arguments = (*chart, as_array(actions).reshape(self._moves.shape), weights.numpy(), growth, self._floor, tiny)
        parallel_for(forward, forward_all, batch, arguments)
        self.scales = torch.from_numpy(scales)
        self.growth = torch.from_numpy(growth)
        return weights

    def new_adjoint(self) -> Adjoint:
        return [*self._new_cells_adjoint(), np.zeros_like(self._alpha)]

    def backward(self, actions: Tensor, lengths: Lengths, weights: Tensor, d_weights: Tensor) -> Tensor:
        d_actions = actions.new_empty(actions.shape)
        chart = (self._cells, self._columns, self._counts, self._alpha, self._moves, self.scales.numpy())
        arguments = (as_array(weights), as_array(d_weights), d_actions.numpy().reshape(self._moves.shape))
        kernels = backward, backward_all
        parallel_for(*kernels, len(actions), (*chart, *arguments, *self.adjoint))
        return d_actions

    def reorder(self, order: Tensor) -> None:
        super().reorder(order)
        self._alpha = self._alpha[order.numpy()]


@kernel
def _raise_to(best: Array, scores: Array, extra: float, start: int, end: int) -> None:
    """best = max(best, scores + extra), from `start` to `end`."""
    best = best[start:end]
    scores = scores[start:end]
    for n in range(len(best)):
        score = scores[n] + extra
        best[n] = score if score > best[n] else best[n]


@kernel
def fill_best_chart(push: Array, replace: Array, pop: Array, window: int, gamma: Array, alpha: Array) -> None:
    """The chart of best runs, whose reference is in `viterbi`.

    A state and a top symbol make one index of S = QG, so that the inner loops run over long rows.

    Args:
        push: [n, S, S], log-weights from a pair to a pair.
        replace: [n, S, S].
        pop: [n, S, Q].
        window: n + 1 or more for none.
        gamma: [n + 1, S, (n + 1) * S], all minus infinity. Gets [t, the pair after t, j * S + the pair before j].
        alpha: [n + 2, S], all minus infinity.
    """
    steps, pairs, states = pop.shape
    symbols = pairs // states
    gamma[0, 0, 0] = alpha[0, 0] = alpha[1, 0] = 0
    for t in range(1, steps + 1):
        oldest = max(0, t - window + 1)
        start = oldest * pairs
        for after in range(pairs):
            row = gamma[t, after]
            state, symbol = divmod(after, symbols)
            for before in range(pairs):
                _raise_to(row, gamma[t - 1, before], replace[t - 1, before, after], start, t * pairs)
                row[t * pairs + before] = push[t - 1, before, after]
            for k in range(oldest, t - 1):
                for middle_state in range(states):
                    covered = middle_state * symbols + symbol
                    uncover = -np.inf
                    for top in range(pairs):
                        uncover = max(uncover, gamma[t - 1, top, (k + 1) * pairs + covered] + pop[t - 1, top, state])
                    _raise_to(row, gamma[k, covered], uncover, start, (k + 1) * pairs)
            for j in range(oldest, t + 1):
                for before in range(pairs):
                    alpha[t + 1, after] = max(alpha[t + 1, after], alpha[j, before] + row[j * pairs + before])


CHART = NumbaNondeterministic
