"""The nondeterministic stack with a window, and the banded chart that all its fast back ends lay out alike.

With a window of D, the column of a step is the reference's gamma for the last D elements: S rows (r, y), each of DS
cells (element, q, x), the oldest element first. Beside it lies alpha after that step. A step reads the D columns before
it, so columns go round a ring. The ring is long enough to keep them all only when a backward pass will need them.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cas_lstm_plugins.ops.stack.chart import Adjoint, Lengths, Recorded, cleared, per_step
from cas_lstm_plugins.ops.stack.nondeterministic import PLAIN, Semiring

_MANY_CELLS = 1 << 21


class Columns(NamedTuple):
    """Columns of a batch of charts."""

    cells: Tensor  # [B, columns, S, DS], or with more cells in a row where a back end wants slack
    alpha: Tensor  # [B, columns, S]


class Call(NamedTuple):
    """One call of `advance`."""

    starts: Tensor  # [B]: the number of each row's last column before the call
    counts: Tensor  # [B]: how many of the k steps each row takes
    moves: Tensor  # [B, k, S, 2S + Q]: each step's weights over their largest
    scales: Tensor  # [B, k]: each step's total, by which its column was divided


def first_columns(actions: Tensor, window: int) -> Columns:
    """Before any step, for actions like these [B, k, Q, G, ...]: the start, and then the push of the bottom."""
    batch = actions.size(0)
    size = actions.shape[2:4].numel()
    start = torch.eye(1, size, dtype=torch.float64, device=actions.device)
    cells = F.pad((start.mT * start)[None], ((window - 1) * size, 0, 0, 0, 1, 0))
    return Columns(cells.expand(batch, -1, -1, -1), start.expand(batch, 2, -1))


def _empty_cells(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    # Unlike torch, numpy asks for huge pages. Without them, page faults are a fifth of the time on a long sequence.
    if like.is_cpu and math.prod(shape) > _MANY_CELLS:
        return torch.from_numpy(np.empty(shape))
    return like.new_empty(shape)


def ring_index(last: Tensor, count: int, capacity: int) -> tuple[Tensor, Tensor]:
    """Indexes a ring [B, capacity, ...] at the `count` columns that end with number last [B]."""
    rows = torch.arange(last.size(0), device=last.device)[:, None]
    return rows, (last[:, None] + torch.arange(1 - count, 1, device=last.device)) % capacity


class WindowedChart(Recorded):
    """A `Chart` in float64 whose weights are [B, k, S, D]. Its `lengths` are a tensor, and hold in any call.

    Args:
        columns: the last columns of the chart to go on from, the oldest first. Any before them are empty.
        floor: added wherever underflow could occur; see `guard`.

    Attributes:
        log_scales: [B, k], what the last call took from the log-weights of each step to make its total 1.
    """

    semiring: Semiring = PLAIN
    _slack = 0  # zeros after each row
    _ring: Columns

    def __init__(self, columns: Columns, floor: float = 0.0) -> None:
        super().__init__()
        self.floor = floor
        self._window = columns.cells.size(3) // columns.cells.size(2)
        self.load(columns)

    def load(self, columns: Columns) -> None:
        """Go on from these columns instead, which are constants."""
        self.detach()
        batch, count, _ = columns.alpha.shape
        self._last = columns.alpha.new_full((batch,), count - 1, dtype=torch.int64)
        self._loaded: Columns | None = columns  # they wait for the next call, which knows how long a ring it needs
        self._room = 0  # how many columns fit before the ring comes round
        self._is_recorded = False

    def last_columns(self) -> Columns:
        """A copy of the last D columns, the oldest first. They are all that later steps need."""
        ring = self._loaded or self._ring
        cells, alpha = self._gather(ring, self._last)
        return Columns(cells[..., : self._window * alpha.size(2)], alpha)

    def _gather(self, ring: Columns, last: Tensor) -> Columns:
        """The D columns that end with number last [B]."""
        index = ring_index(last, self._window, ring.alpha.size(1))
        is_unwritten = torch.arange(self._window - 1, -1, -1, device=last.device) > last[:, None]
        return Columns(*(part[index].masked_fill_(per_step(is_unwritten, part), self.semiring.zero) for part in ring))

    def _new_ring(self, room: int) -> None:
        """Move to a ring with room for this many more columns. Earlier calls keep the old one."""
        cells, alpha = self._loaded or self.last_columns()
        batch, count, size, width = cells.shape
        capacity = self._window + room
        self._ring = Columns(
            _empty_cells(cells, (batch, capacity, size, width + self._slack)), alpha.new_empty(batch, capacity, size)
        )
        index = ring_index(self._last, count, capacity)
        self._ring.cells[index] = F.pad(cells, (0, self._slack))
        self._ring.alpha[index] = alpha
        self._loaded = None
        self._room = room

    def advance(self, actions: Tensor, lengths: Lengths = None) -> Tensor:
        steps = actions.size(1)
        is_recorded = self.records(actions)
        if is_recorded and self._room < steps:
            self._new_ring(max(steps, self._window))
        elif not is_recorded and (self._loaded or self._is_recorded):
            self._new_ring(1)
        self._room = max(0, self._room - steps)
        self._is_recorded = is_recorded
        return super().advance(actions, lengths)

    def _moves(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Log-weights [B, k, S, choices] -> the moves, and what was taken from each step's log-weights [B, k]."""
        largest = actions.amax((2, 3))
        return (actions - largest[..., None, None]).exp_().add_(self.floor), largest

    def forward(self, actions: Tensor, lengths: Lengths) -> Tensor:
        assert lengths is None or isinstance(lengths, Tensor)
        batch, steps = actions.shape[:2]
        moves, shifts = self._moves(actions.detach().flatten(2, 3).contiguous())
        counts = torch.full_like(self._last, steps) if lengths is None else lengths.clone()
        self._call = Call(self._last, counts, moves, moves.new_full((batch, steps), self.semiring.one))
        self._last = self._last + counts
        weights = moves.new_zeros(batch, steps, moves.size(2), self._window)
        self._fill(self._call, weights)
        self.log_scales = shifts + self.semiring.to_log(self._call.scales)
        if not self._is_recorded:
            del self._call
        return weights

    def abandon(self, rows: Tensor) -> None:
        """Leave the last call out of the backward pass where rows [B] is true: an overflow there would spread NaN."""
        if self._is_recorded:
            self._call.counts.masked_fill_(rows, 0)

    def new_adjoint(self) -> Adjoint:
        # A ring too: each step clears its own column's gradient once it has used it.
        return [part.new_zeros(part.size(0), self._window + 1, *part.shape[2:]) for part in self._ring]

    def backward(self, actions: Tensor, lengths: Lengths, weights: Tensor, d_weights: Tensor) -> Tensor:
        call = self._call
        d_moves = torch.empty_like(call.moves)
        self._fill_adjoint(call, Columns(*self.adjoint), weights, d_weights, d_moves)
        if self.semiring is PLAIN:
            d_moves *= call.moves
        is_padding = torch.arange(actions.size(1), device=actions.device) >= call.counts[:, None]
        return cleared(d_moves, is_padding).view(actions.shape)

    def reorder(self, order: Tensor) -> None:
        self._last = self._last.index_select(0, order)
        reordered = Columns(*(part.index_select(0, order) for part in self._loaded or self._ring))
        if self._loaded:
            self._loaded = reordered
        else:
            self._ring = reordered

    def _fill(self, call: Call, weights: Tensor) -> None:
        """Write the columns of these steps, their scales and their weights."""
        raise NotImplementedError

    def _fill_adjoint(self, call: Call, adjoint: Columns, weights: Tensor, d_weights: Tensor, d_moves: Tensor) -> None:
        """Undo `_fill`: add to the adjoint of earlier columns, and write the gradient of the moves of real steps."""
        raise NotImplementedError
