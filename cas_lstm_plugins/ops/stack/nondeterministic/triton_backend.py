"""The Triton back end of the nondeterministic stack. A team of GPU programs takes one sequence through all its steps.

Column t holds the reference's gamma after step t: S rows (r, y), each of (t + 1)S cells (j, q, x). A step gathers
its sums in `work`, whose rows are `room` apart: S rows for the new column, and then Q for the last column after a pop.
Row w of `work` is thus reached by move S + w of each configuration.

A team has one member, or several when the batch is too small to fill the GPU; they then share out each phase's tiles.
Threads pass results to each other through memory, so a barrier ends every phase that writes. Sums of rows work on
tiles [new state r, row, cell], and sums over (q, x) on tiles [row, j, (q, x)].
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from cas_lstm_plugins.ops import backends
from cas_lstm_plugins.ops.backends import Draw, SelfCheck
from cas_lstm_plugins.ops.fast_paths import Comparison, FastPath, LaunchError, as_launch_error, compare_backends
from cas_lstm_plugins.ops.launching import COOPERATIVE, Kernel, grid_barrier, kernel
from cas_lstm_plugins.ops.stack.chart import Adjoint, Lengths, TritonChart, as_float64, cleared, with_stride
from cas_lstm_plugins.ops.stack.nondeterministic import relative_weights

ROWS = tl.constexpr(16)
_TILE = 4096
SPREAD_STACK = FastPath("spread-stack", fallback="one program to a sequence")
_MOST_MEMBERS = 16  # of a team; each sums the whole of a column, and makes the barriers slower


def constants(states: int, symbols: int) -> dict[str, int]:
    """QP and SP are Q and S rounded up to powers of two. A tile takes SPAN cells of a row, or ELEMENTS values of j."""
    qp = triton.next_power_of_2(states)
    sp = triton.next_power_of_2(states * symbols)
    span = max(16, min(128, _TILE // ROWS.value // qp))
    elements = max(1, min(64, _TILE // sp**2))
    return {"Q": states, "G": symbols, "QP": qp, "SP": sp, "SPAN": span, "ELEMENTS": elements}


def team_constants(states: int, symbols: int) -> dict[str, int]:
    """Those of a team of several programs, whose narrower tiles are easier to share out."""
    alone = constants(states, symbols)
    return alone | {"SPAN": min(alone["SPAN"], 64)}


def tiles_in_column(states: int, symbols: int, step: int) -> int:
    """How many tiles a team has to share out when it sums this step's column."""
    return symbols * triton.cdiv(step * states * symbols, team_constants(states, symbols)["SPAN"])


@triton.jit
def _team_barrier(arrivals: tl.tensor, members: tl.tensor) -> None:
    if members > 1:
        grid_barrier(arrivals, members)
    else:
        tl.debug_barrier()


@triton.jit
def _start(t: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return tl.cast(t, tl.int64) * (t + 1) // 2 * (S * S)


@triton.jit
def _buried(index: tl.tensor, t: tl.tensor, y: tl.tensor, Q: tl.constexpr, G: tl.constexpr) -> tl.tensor:
    """The rows that a pop may uncover, numbered by column k and state u, that end in symbol y.

    Returns their starts, their widths (0 past the last), and where a popped row of `work` has their factors.
    """
    k = index // Q
    row = index % Q * G + y
    width = (k + 1) * (Q * G)
    return _start(k, Q * G) + row * width, tl.where(k < t - 1, width, 0), width + row


@triton.jit
def moved(
    last: tl.tensor, width: tl.tensor, moves: tl.tensor, r: tl.tensor, i: tl.tensor, Q: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """A tile of cells i of the last column, times the move of each row into state r. `moves` are those of row 0."""
    terms = tl.zeros((r.shape[0], ROWS, i.shape[2]), tl.float64)
    for first in range(0, S, ROWS):
        s = first + tl.arange(0, ROWS)[None, :, None]
        factors = tl.load(moves + s * (2 * S + Q), (r < Q) & (s < S), 0.0)
        terms += factors * tl.load(last + s * width + i, (s < S) & (i < width), 0.0)
    return terms


@triton.jit
def fill_popped(
    last: tl.tensor,
    width: tl.tensor,
    moves: tl.tensor,
    popped: tl.tensor,
    floor: tl.tensor,
    r: tl.tensor,
    span: tl.tensor,
    member: tl.tensor,
    members: tl.tensor,
    Q: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """Fill the `popped` rows of `work`, but for the bottom element, which is never popped."""
    for at in range(S + member * span.shape[2], width, members * span.shape[2]):
        terms = moved(last, width, moves + 2 * S + r, r, at + span, Q, S)
        tl.store(popped + at + span, floor + tl.sum(terms, 1, keep_dims=True), (r < Q) & (at + span < width))


@triton.jit
def pull_back(
    rows: tl.tensor,
    d_rows: tl.tensor,
    widths: tl.tensor,
    widest: tl.tensor,
    factors: tl.tensor,
    d_sums: tl.tensor,
    live: tl.tensor,
    span: tl.tensor,
    member: tl.tensor,
    members: tl.tensor,
) -> tl.tensor:
    """The backward pass of summing rows times factors [r, row], for this member's share of the cells.

    It adds to `d_rows`, and returns those cells' part of the gradient of `factors`.
    """
    d_factors = tl.zeros((factors.shape[0], ROWS, span.shape[2]), tl.float64)
    for at in range(member * span.shape[2], widest, members * span.shape[2]):
        i = at + span
        inside = i < widths
        d_sum = tl.load(d_sums + i, live & (i < widest), 0.0)
        d_factors += d_sum * tl.load(rows + i, inside, 0.0)
        tl.store(d_rows + i, tl.sum(factors * d_sum, 0, keep_dims=True) + tl.load(d_rows + i, inside), inside)
    return tl.sum(d_factors, 2, keep_dims=True)


@kernel(warps=8)
def forward(
    arrivals: tl.tensor,
    members: tl.tensor,
    cells: tl.tensor,
    cell_stride: tl.tensor,
    alpha: tl.tensor,
    all_moves: tl.tensor,
    counts: tl.tensor,
    work: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    floors: tl.tensor,
    done: tl.tensor,
    steps: tl.tensor,
    Q: tl.constexpr,
    G: tl.constexpr,
    QP: tl.constexpr,
    SP: tl.constexpr,
    SPAN: tl.constexpr,
    ELEMENTS: tl.constexpr,
) -> None:
    S: tl.constexpr = Q * G
    b = (tl.program_id(0) // members).to(tl.int64)
    member = tl.program_id(0) % members
    room = (done + steps + 1) * S
    cells += b * cell_stride
    alpha += b * (room + S)
    work += b * (S + Q) * room
    floor = tl.load(floors)  # a number would arrive as float32
    r = tl.arange(0, QP)[:, None, None]
    span = tl.arange(0, SPAN)[None, None, :]
    s = tl.arange(0, SP)[:, None, None]
    source = tl.arange(0, SP)[None, None, :]
    square = (s < S) & (source < S)
    popped = work + (S + r) * room
    for step in range(tl.load(counts + b)):
        t = done + step + 1
        call = b * steps + step
        width = t * S
        moves = all_moves + call * (S * (2 * S + Q))
        last = cells + _start(t - 1, S)
        fill_popped(last, width, moves, popped, floor, r, span, member, members, Q, S)
        pushes = tl.load(moves + source * (2 * S + Q) + s, square)
        tl.store(work + s * room + width + source, pushes, square & (member == 0))
        _team_barrier(arrivals + b, members)

        for tile in range(member, (width + SPAN - 1) // SPAN * G, members):
            y = tile % G
            at = tile // G * SPAN
            i = at + span
            terms = moved(last, width, moves + S + r * G + y, r, i, Q, S)
            for first in range(at // S * Q, (t - 1) * Q, ROWS):
                starts, widths, places = _buried(first + tl.arange(0, ROWS)[None, :, None], t, y, Q, G)
                factors = tl.load(popped + places, (r < Q) & (widths > 0), 0.0)
                terms += factors * tl.load(cells + starts + i, i < widths, 0.0)
            tl.store(work + (r * G + y) * room + i, floor + tl.sum(terms, 1, keep_dims=True), (r < Q) & (i < width))
        _team_barrier(arrivals + b, members)

        # Every member sums the whole column for its scale, which is cheaper than another barrier.
        runs = tl.zeros((SP, ELEMENTS, SP), tl.float64)
        for first in range(0, t + 1, ELEMENTS):
            j = first + tl.arange(0, ELEMENTS)[None, :, None]
            before = tl.load(alpha + j * S + source, (j <= t) & (source < S), 0.0)
            runs += before * tl.load(work + s * room + j * S + source, square & (j <= t), 0.0)
        ending = tl.where(s < S, floor + tl.sum(tl.sum(runs, 2, keep_dims=True), 1, keep_dims=True), 0.0)
        scale = tl.sum(tl.reshape(ending, (SP,)), 0)
        tl.store(scales + call, scale, member == 0)
        tl.store(alpha + width + S + s, ending / scale, (s < S) & (member == 0))
        for first in range(member * ELEMENTS, t + 1, members * ELEMENTS):
            j = first + tl.arange(0, ELEMENTS)[None, :, None]
            column = tl.load(work + s * room + j * S + source, square & (j <= t), 0.0) * (1.0 / scale)
            tl.store(last + width * S + s * (width + S) + j * S + source, column, square & (j <= t))
            top = tl.sum(column * tl.load(alpha + j * S + source, (j <= t) & (source < S), 0.0), 2, keep_dims=True)
            tl.store(weights + (call * S + s) * (done + steps + 1) + j, top, (s < S) & (j <= t))
        _team_barrier(arrivals + b, members)


@kernel(warps=8)
def backward(
    arrivals: tl.tensor,
    members: tl.tensor,
    cells: tl.tensor,
    cell_stride: tl.tensor,
    d_cells: tl.tensor,
    d_cell_stride: tl.tensor,
    alpha: tl.tensor,
    d_alpha: tl.tensor,
    d_alpha_stride: tl.tensor,
    all_moves: tl.tensor,
    all_d_moves: tl.tensor,
    counts: tl.tensor,
    work: tl.tensor,
    d_work: tl.tensor,
    d_top: tl.tensor,
    scales: tl.tensor,
    done: tl.tensor,
    steps: tl.tensor,
    Q: tl.constexpr,
    G: tl.constexpr,
    QP: tl.constexpr,
    SP: tl.constexpr,
    SPAN: tl.constexpr,
    ELEMENTS: tl.constexpr,
) -> None:
    """`d_top` is the gradient of the weights before they are normalised. `d_work` starts at zero.

    So does `all_d_moves` [B, steps, members, moves], where each member leaves its own part of the sum.
    """
    S: tl.constexpr = Q * G
    b = (tl.program_id(0) // members).to(tl.int64)
    member = tl.program_id(0) % members
    room = (done + steps + 1) * S
    cells += b * cell_stride
    d_cells += b * d_cell_stride
    alpha += b * (room + S)
    d_alpha += b * d_alpha_stride
    work += b * (S + Q) * room
    d_work += b * (S + Q) * room
    r = tl.arange(0, QP)[:, None, None]
    span = tl.arange(0, SPAN)[None, None, :]
    s = tl.arange(0, SP)[:, None, None]
    source = tl.arange(0, SP)[None, None, :]
    square = (s < S) & (source < S)
    count = tl.load(counts + b)
    for undone in tl.range(count, disable_licm=True):  # addresses worked out ahead would not fit the registers
        t = done + count - undone
        call = b * steps + count - undone - 1
        width = t * S
        last = _start(t - 1, S)
        moves = all_moves + call * (S * (2 * S + Q))
        d_moves = all_d_moves + (call * members + member) * (S * (2 * S + Q))
        fill_popped(cells + last, width, moves, work + (S + r) * room, 0.0, r, span, member, members, Q, S)
        d_ending = tl.load(d_alpha + width + S + s, s < S, 0.0)
        shrink = 1.0 / tl.load(scales + call)
        for first in range(member * ELEMENTS, t + 1, members * ELEMENTS):
            j = first + tl.arange(0, ELEMENTS)[None, :, None]
            i = j * S + source
            inside = (j <= t) & (source < S)
            d_weight = d_ending + tl.load(d_top + (call * S + s) * (done + steps + 1) + j, (s < S) & (j <= t), 0.0)
            cell = last + width * S + s * (width + S) + i
            d_before = tl.sum(d_weight * tl.load(cells + cell, inside & (s < S), 0.0), 0, keep_dims=True)
            tl.store(d_alpha + i, d_before + tl.load(d_alpha + i, inside), inside)
            d_cell = d_weight * tl.load(alpha + i, inside) + tl.load(d_cells + cell, inside & (s < S))
            tl.store(d_work + s * room + i, d_cell * shrink, inside & (s < S))
        _team_barrier(arrivals + b, members)

        d_pushes = tl.load(d_work + s * room + width + source, square)
        tl.store(d_moves + source * (2 * S + Q) + s, d_pushes, square & (member == 0))
        for tile in range(member, ((t - 1) * Q + ROWS - 1) // ROWS * G, members):
            y = tile % G
            first = tile // G * ROWS
            starts, widths, places = _buried(first + tl.arange(0, ROWS)[None, :, None], t, y, Q, G)
            widest = tl.minimum((first + ROWS - 1) // Q + 1, t - 1) * S
            popped = (S + r) * room + places
            live = (r < Q) & (widths > 0)
            factors = tl.load(work + popped, live, 0.0)
            d_sums = d_work + (r * G + y) * room
            d_factors = pull_back(cells + starts, d_cells + starts, widths, widest, factors, d_sums, r < Q, span, 0, 1)
            tl.store(d_work + popped, d_factors, live)
        _team_barrier(arrivals + b, members)

        for y in range(G + 1):  # the replacements into each symbol, and then the pops
            targets = tl.where(y < G, r * G + y, S + r)
            d_sums = d_work + targets * room
            for first in range(0, S, ROWS):
                row = first + tl.arange(0, ROWS)[None, :, None]
                starts = last + row * width
                widths = tl.where(row < S, width, 0)
                move = row * (2 * S + Q) + S + targets
                live = (r < Q) & (row < S)
                factors = tl.load(moves + move, live, 0.0)
                d_factors = pull_back(
                    cells + starts, d_cells + starts, widths, width, factors, d_sums, r < Q, span, member, members
                )
                tl.store(d_moves + move, d_factors, live)
            tl.debug_barrier()  # each turn adds to the same cells, which are this member's alone
        _team_barrier(arrivals + b, members)


class TritonNondeterministic(TritonChart):
    """Each step is divided by its total. `floor`, `scales` and `growth` serve the `guard`.

    `members` fixes the number of programs to a sequence, for the self-check. Otherwise each call chooses it.
    """

    _alpha: Tensor  # [B, (steps + 2) * S]

    def __init__(self, floor: float = 0.0, members: int | None = None) -> None:
        super().__init__()
        self._floor = floor
        self._fixed_members = members

    def _start(self, size: int) -> None:
        self._alpha = self._cells.new_full((len(self._cells), 2 * size), self._floor)
        self._alpha[:, ::size].fill_(1)
        self._cells[:, : size * size].zero_()[:, 0].fill_(1)

    def _work_shape(self, actions: Tensor) -> tuple[int, int, int]:
        batch, _, states, symbols, _ = actions.shape
        return batch, states * (symbols + 1), (self.steps + 1) * states * symbols

    def _launch(self, kernel: Kernel, actions: Tensor, *arguments: Tensor | int) -> None:
        batch, _, states, symbols, _ = actions.shape
        arrivals = self._counts.new_zeros(batch)
        options = team_constants(states, symbols) | COOPERATIVE if self._members > 1 else constants(states, symbols)
        with as_launch_error():
            kernel(batch * self._members, arrivals, self._members, *arguments, *self._call, **options)

    def forward(self, actions: Tensor, lengths: Lengths) -> Tensor:
        batch, steps, states, symbols, _ = actions.shape
        size = states * symbols
        self._extend(actions, lengths, size)
        if self.steps == steps:
            self._start(size)
        self._alpha = F.pad(self._alpha, (0, steps * size))
        self._moves = relative_weights(as_float64(actions).flatten(2, 3)).add_(self._floor)
        weights = self._cells.new_zeros(batch, steps, size, self.steps + 1)
        self.scales = self._cells.new_ones(batch, steps)
        work = self._cells.new_empty(self._work_shape(actions))
        floor = self._cells.new_full((1,), self._floor)
        chart = (*with_stride(self._cells), self._alpha)
        arguments = (*chart, self._moves, self._counts, work, weights, self.scales, floor)

        self._members = self._fixed_members or _team_size(actions, self.steps)
        try:
            self._launch(forward, actions, *arguments)
        except LaunchError as failure:
            if self._fixed_members or self._members == 1:
                raise
            SPREAD_STACK.failed(_spread_case(actions, self.steps), failure)
            self._members = 1
            self._launch(forward, actions, *arguments)
        self._padding = torch.arange(steps, device=actions.device) >= self._counts[:, None]
        self.growth = cleared((self._moves.sum(3).amax(2) / self.scales).log_(), self._padding).sum(1)
        return weights.to(actions.dtype)

    def new_adjoint(self) -> Adjoint:
        return [torch.zeros_like(self._cells), torch.zeros_like(self._alpha)]

    def backward(self, actions: Tensor, lengths: Lengths, weights: Tensor, d_weights: Tensor) -> Tensor:
        d_top = as_float64(d_weights)
        d_top = d_top - (d_top * weights).sum((2, 3), keepdim=True)
        batch, steps, *move_shape = self._moves.shape
        d_move_parts = self._moves.new_zeros(batch, steps, self._members, *move_shape)
        d_cells, d_alpha = map(with_stride, self.adjoint)
        work, d_work = self._cells.new_zeros(2, *self._work_shape(actions))
        chart = (*with_stride(self._cells), *d_cells, self._alpha, *d_alpha)
        arguments = (*chart, self._moves, d_move_parts, self._counts, work, d_work, d_top, self.scales)
        self._launch(backward, actions, *arguments)
        d_moves = d_move_parts.sum(2)
        return cleared(d_moves.mul_(self._moves), self._padding).view(actions.shape).to(actions.dtype)

    def reorder(self, order: Tensor) -> None:
        super().reorder(order)
        self._alpha = self._alpha.index_select(0, order)


class SpreadCase(NamedTuple):
    """All that the spread kernels are compiled for, and the length on which their speed depends."""

    states: int
    symbols: int
    steps: int
    device: torch.device

    def __str__(self) -> str:
        automaton = f"{self.states} states and {self.symbols} symbols"
        return f"a nondeterministic stack of {automaton} (about {self.steps} steps, {self.device})"

    def check(self) -> SelfCheck:
        """The self-check whose back end "spread" gives each sequence several programs."""
        return SelfCheck("spread stack", _run_random_actions, torch.float64, (self,), baseline="triton")

    def compare(self) -> Comparison:
        return compare_backends(self.check(), self.device, fast="spread", plain="triton", tolerance=1e-9)


def _run_random_actions(backend: str, draw: Draw, case: SpreadCase) -> list[Tensor]:
    lengths = [case.steps, 2]
    actions = draw(len(lengths), case.steps, case.states, case.symbols, case.states * (2 * case.symbols + 1))
    members = min(backends.processors(case.device) // len(lengths), _MOST_MEMBERS) if backend == "spread" else 1
    chart = TritonNondeterministic(members=members)
    return [chart.advance(actions, lengths), chart.scales]


def _spread_case(actions: Tensor, steps: int) -> SpreadCase:
    about = min(1 << (steps - 1).bit_length(), 64)
    return SpreadCase(states=actions.size(2), symbols=actions.size(3), steps=max(about, 4), device=actions.device)


def _team_size(actions: Tensor, steps: int) -> int:
    """How many programs take each sequence of actions [B, k, Q, G, moves], which end at this step."""
    batch, _, states, symbols, _ = actions.shape
    tiles = tiles_in_column(states, symbols, steps)
    members = min(backends.processors(actions.device) // max(batch, 1), tiles, _MOST_MEMBERS)
    case = _spread_case(actions, steps)
    return members if members > 1 and SPREAD_STACK.approved(case, case.compare) else 1


CHART = TritonNondeterministic
