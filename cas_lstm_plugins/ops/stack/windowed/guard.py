"""The windowed stack's range guard: as safe from underflow as log space, with a state of fixed size.

The first stage of `stack.guard` sums gains over the whole sequence, which any long text would fail. So every call
goes straight to the second: a ceiling chart, with a floor added wherever underflow could occur, runs beside the other.

A run that is lost now could come back long after its actions are forgotten. The two charts must therefore agree on
every entry of alpha, however small, and not only on its total. Then the last D values of alpha are always right. They
and the last D actions determine the chart, so a row that fails is rebuilt from them in log space, and goes on there.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cas_lstm_plugins.ops.stack import guard
from cas_lstm_plugins.ops.stack.chart import last_steps
from cas_lstm_plugins.ops.stack.windowed import Columns, WindowedChart, first_columns
from cas_lstm_plugins.ops.stack.windowed.torch_backend import LogWindowed

_LEAST_ALPHA = 1e-260  # below this, both charts could have lost the same runs in their last product
_BACK_IN_RANGE = -300.0  # a row leaves log space when its last values of log alpha are all above this
_SAVED_LOG_ZERO = -1e100  # finite, so that two saved states can be subtracted


class _Recent(NamedTuple):
    """The last D steps, in log space."""

    moves: Tensor  # [B, D, S, 2S + Q]: their log-weights, less their log scales
    alpha: Tensor  # [B, D, S]


def _before_any_step(actions: Tensor, window: int) -> _Recent:
    """For actions like these [B, k, ...]. The only move so far has pushed the bottom."""
    batch, _, size, choices = actions.flatten(2, 3).shape
    bottom = torch.eye(1, size * choices, dtype=torch.float64, device=actions.device).view(1, size, choices)
    moves = F.pad(bottom, (0, 0, 0, 0, window - 1, 0)).log().expand(batch, -1, -1, -1)
    alpha = F.pad(first_columns(actions, window).alpha, (0, 0, window - 2, 0)).log()
    return _Recent(moves, alpha)


class WindowGuard:
    """Like `guard.Guarded`, over the charts that `make(columns, floor)` gives, for actions like these [B, k, ...]."""

    def __init__(self, make: Callable[[Columns, float], WindowedChart], actions: Tensor, window: int) -> None:
        start = first_columns(actions, window)
        self._fast = make(start, 0.0)
        self._ceiling = make(start, guard.FLOOR)
        self._window = window
        self._recent = _before_any_step(actions, window)
        self._uncounted = actions.size(0)
        # A redo starts at the anchor and repeats the calls since, so that gradients reach all that autograd recorded.
        self._anchor = self._recent
        self._calls: list[tuple[Tensor, Tensor | None]] = []
        self._lost: Tensor | None = None  # [B]: the rows that are in log space
        self._exact: LogWindowed | None = None  # their chart

    def advance(self, actions: Tensor, lengths: Tensor | None, needs_float64: Tensor) -> Tensor:
        """Rows where `needs_float64` [B] is true go to log space in any case.

        The actions are kept, so must not be changed.
        """
        if not (self._calls and self._fast.records(actions)):
            self._move_anchor()
        self._calls.append((actions, lengths))
        weights, alpha, doubtful = self._advance_both(actions, lengths)
        doubtful |= needs_float64
        is_deferred = guard.defer(doubtful, self._uncounted)
        if not is_deferred:
            guard.counts["sequences"] += self._uncounted
        self._uncounted = 0

        if is_deferred or (self._lost is None and not doubtful.any()):
            self._remember(actions.detach(), self._fast.log_scales, alpha, lengths)
        else:
            rows, exact, redone = self._redo(doubtful)
            weights = weights.index_copy(0, rows, redone)
            self._remember(
                actions.detach(), self._fast.log_scales.index_copy(0, rows, exact.log_scales), alpha, lengths
            )
            exact_alpha = exact.last_columns().alpha
            self._recent.alpha.index_copy_(0, rows, exact_alpha)
            if not weights.requires_grad and (exact_alpha > _BACK_IN_RANGE).all():
                self._leave_log_space()
        if not weights.requires_grad:
            self._move_anchor()
        return weights

    def _move_anchor(self) -> None:
        """Let any later redo start from here."""
        self._anchor = self._recent
        self._calls = []

    def _advance_both(self, actions: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """The fast chart's weights and alpha [B, k, S], and the rows [B] where the ceiling does not vouch for them."""
        steps = actions.size(1)
        if self._lost is not None:
            lengths = ~self._lost * (steps if lengths is None else lengths)
        weights = self._fast.advance(actions, lengths)
        with torch.no_grad():
            low = weights.sum(3)
            high = self._ceiling.advance(actions, lengths).sum(3)
        agrees = ((low > _LEAST_ALPHA) & ((high - low).abs() < guard.AGREEMENT * low)).all(2)
        agrees &= (self._ceiling.log_scales - self._fast.log_scales).abs() < guard.AGREEMENT
        if lengths is not None:
            agrees |= torch.arange(steps, device=lengths.device) >= lengths[:, None]
        return weights, low, ~agrees.all(1)

    def _redo(self, doubtful: Tensor) -> tuple[Tensor, LogWindowed, Tensor]:
        """Take the last call in log space. Returns the rows that are there, their chart and their weights."""
        newly_lost = doubtful if self._lost is None else doubtful & ~self._lost
        self._lost = doubtful if self._lost is None else doubtful | self._lost
        rows = self._lost.nonzero()[:, 0]
        calls = self._calls[-1:]
        if self._exact is None or newly_lost.any():
            guard.counts["redone"] += int(newly_lost.sum())
            self._fast.abandon(newly_lost)
            self._exact = LogWindowed.after(self._anchor.moves[rows], self._anchor.alpha[rows])
            calls = self._calls
        for actions, lengths in calls:
            weights = self._exact.advance(actions[rows], None if lengths is None else lengths[rows])
        return rows, self._exact, weights

    def _remember(self, actions: Tensor, log_scales: Tensor, alpha: Tensor, lengths: Tensor | None) -> None:
        kept = slice(-self._window if lengths is None else 0, None)  # with padding, any step may be among a row's last
        moves = actions[:, kept].flatten(2, 3) - log_scales[:, kept, None, None]
        pairs = zip(self._recent, (moves, alpha[:, kept].log()), strict=True)
        self._recent = _Recent(*(last_steps(torch.cat(pair, dim=1), self._window, lengths) for pair in pairs))

    def _leave_log_space(self) -> None:
        """Hand all rows back to the two charts. If those lose something that matters, they will disagree again."""
        if self._exact is None or self._lost is None:
            return
        rows = self._lost.nonzero()[:, 0]
        exact = self._exact.last_columns()
        for chart in (self._fast, self._ceiling):
            pairs = zip(chart.last_columns(), exact, strict=True)
            chart.load(Columns(*(part.index_copy(0, rows, logs.exp() + chart.floor) for part, logs in pairs)))
        self._lost = None
        self._exact = None
        self._move_anchor()

    def reorder(self, order: Tensor) -> None:
        self._leave_log_space()
        self._fast.reorder(order)
        self._ceiling.reorder(order)
        self._recent = _Recent(*(part.index_select(0, order) for part in self._recent))
        self._move_anchor()

    def tensors(self) -> list[Tensor]:
        """The state, as tensors [B, ...] with no gradient. Later gradients may stop here too."""
        self._leave_log_space()
        recent = (part.clamp(min=_SAVED_LOG_ZERO) for part in self._recent)
        return [*self._fast.last_columns(), *self._ceiling.last_columns(), *recent]

    def load(self, tensors: list[Tensor]) -> None:
        """Before the first call: go on from what `tensors` gave."""
        self._fast.load(Columns(*tensors[0:2]))
        self._ceiling.load(Columns(*tensors[2:4]))
        self._recent = _Recent(*(part.masked_fill(part == _SAVED_LOG_ZERO, -torch.inf) for part in tensors[4:6]))
