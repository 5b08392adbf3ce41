"""The range guard, which keeps the nondeterministic stack's rescaled chart as safe from underflow as log space.

A rescaled float64 chart drops a run that falls some 700 nats behind the rest. That matters only if the run would
later have caught up, which is ruled out in up to three stages:

1. In one step, a run gains on the rest by at most (the largest total weight out of any configuration) / (the step's
   scale). If the logarithms of these factors, a chart's `growth`, sum to little, no dropped run can catch up.
2. Otherwise the forward pass is repeated with a `floor` added wherever underflow could occur. All weights are
   non-negative, so the truth lies between the two charts. If their `scales` agree, nothing was lost.
3. Otherwise the sequence is redone in log space.

A call that the first stage vouches for waits for the device once, or not at all under `deferred_range_checks`.
"""

import contextlib
import copy
from collections import Counter
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from cas_lstm_plugins.ops.stack.chart import Chart, Lengths
from cas_lstm_plugins.ops.stack.nondeterministic import LOG
from cas_lstm_plugins.ops.stack.nondeterministic.torch_backend import TorchNondeterministic

FLOOR = 1e-280  # far above all that one step can lose to underflow
SAFE_GROWTH = 580.0  # exp() of this, times the floor, is still negligible
AGREEMENT = 1e-12
SAFE_VALUE = 1e25  # the first two stages, and float32 weights, can lose 1e-36 of the total weight
# How many "sequences" this process has seen, and how many were "checked" (stage 2) and "redone" (stage 3).
# Stage 2 is routine for a windowed stack, so those do not count as checked.
counts: Counter[str] = Counter()


@dataclass
class DeferredChecks:
    """The range checks that a pass has put off."""

    doubtful_rows: list[Tensor] = field(default_factory=list)  # [B] for each call
    sequences: int = 0  # for the caller to add to `counts`, if it keeps the results

    def any_doubtful(self) -> Tensor | None:
        """A bool on the device that is true if the pass must be repeated. None if no stack ran."""
        return torch.cat(self.doubtful_rows).any() if self.doubtful_rows else None


_deferred: ContextVar[DeferredChecks | None] = ContextVar("deferred_range_checks", default=None)


@contextlib.contextmanager
def deferred_range_checks() -> Iterator[DeferredChecks]:
    """Run stacks without waiting for the device, as a CUDA graph must.

    Only the first stage runs, and its verdict stays on the device. If `any_doubtful()` turns out true, the results may
    be wrong: discard them, and repeat the pass outside this context.
    """
    checks = DeferredChecks()
    token = _deferred.set(checks)
    try:
        yield checks
    finally:
        _deferred.reset(token)


def defer(doubtful: Tensor, new_sequences: int = 0) -> bool:
    """Under `deferred_range_checks`, hand over a call's doubtful rows [B] and return True."""
    deferred = _deferred.get()
    if deferred is None:
        return False
    deferred.doubtful_rows.append(doubtful)
    deferred.sequences += new_sequences
    return True


def rows_needing_float64(values: Tensor) -> Tensor:
    """values [B, k, m] -> the rows [B] with a value so large that even the smallest weights matter."""
    if not values.numel():
        return values.new_zeros(len(values), dtype=torch.bool)
    return values.abs().amax((1, 2)) > SAFE_VALUE


def _disagree(low: Tensor, high: Tensor) -> Tensor:
    """The scales [B, k] of a chart without the floor and of one with it -> the rows [B] that may have lost a run."""
    return ~((high / low - 1).abs() < AGREEMENT).all(1)


def no_underflow(make: Callable[[float], Any], actions: Tensor, scales: Tensor, growth: Tensor) -> bool:
    """The first two stages, for a finished chart with no `rows_needing_float64`. If false, discard its results.

    Args:
        make: gives an empty chart with this floor.
        actions: all that the chart took, [B, n, ...].
        scales, growth: its own, [B, n] and [B].
    """
    doubtful = ~(growth < SAFE_GROWTH)
    if defer(doubtful, len(actions)):
        return True
    if doubtful.any():
        ceiling = make(FLOOR)
        ceiling.advance(actions.detach()[doubtful])
        if _disagree(scales[doubtful], ceiling.scales).any():
            return False  # whatever computes these sequences again will count them
        counts["checked"] += int(doubtful.sum())
    counts["sequences"] += len(actions)
    return True


class Float64Fallback:
    """For a chart that loses no run: it only gives float64 weights once a row needs them. Called like `Guarded`."""

    def __init__(self, chart: Chart) -> None:
        self._chart = chart
        self._wide = False
        self.reorder = chart.reorder

    def advance(self, actions: Tensor, lengths: Lengths, needs_float64: Tensor) -> Tensor:
        if not defer(needs_float64):
            self._wide = self._wide or bool(needs_float64.any())
        return self._chart.advance(actions.double() if self._wide else actions, lengths)


class _History:
    """The actions of every call. Reordering moves only an index."""

    def __init__(self) -> None:
        self._calls: list[Tensor] = []
        self._origins: Tensor | None = None  # [calls before the last reordering, B]

    def add(self, actions: Tensor) -> None:
        self._calls.append(actions)

    def latest(self, rows: Tensor) -> Tensor:
        return self._calls[-1][rows]

    def whole(self, rows: Tensor) -> Tensor:
        origins = [] if self._origins is None else list(self._origins[:, rows])
        origins += [rows] * (len(self._calls) - len(origins))
        return torch.cat([actions[origin] for actions, origin in zip(self._calls, origins, strict=True)], dim=1)

    def reorder(self, order: Tensor) -> None:
        moved = order.new_empty(0, len(order)) if self._origins is None else self._origins[:, order]
        self._origins = torch.cat([moved, order.expand(len(self._calls) - len(moved), -1)])


class _Subset:
    """A second chart for some of the rows. When more rows join, it starts again from their history."""

    def __init__(self, make: Callable[[], Any], dtype: torch.dtype | None = None) -> None:
        self._make = make
        self._dtype = dtype
        self.chart: Any = None
        self.members: Tensor | None = None  # [B]

    def advance(self, wanted: Tensor, history: _History, lengths: Lengths) -> tuple[Tensor, Tensor]:
        """The rows that it holds, which include `wanted` [B], and the weights of the steps that it just took."""
        fresh = self.members is None or bool((wanted & ~self.members).any())
        self.members = wanted if self.members is None else wanted | self.members
        rows = self.members.nonzero()[:, 0]
        if fresh:
            self.chart = self._make()
        if isinstance(lengths, Tensor):
            lengths = lengths[rows]
        elif lengths is not None:
            lengths = [lengths[row] for row in rows.tolist()]
        actions = history.whole(rows) if fresh else history.latest(rows)
        return rows, self.chart.advance(actions.to(self._dtype), lengths)

    def reorder(self, order: Tensor) -> None:
        if self.members is None:
            return
        places = self.members.cumsum(0) - 1
        self.members = self.members[order]
        if self.members.any():
            self.chart.reorder(places[order[self.members]])
        else:
            self.chart = self.members = None


class Guarded:
    """Like a `Chart`, over those that `make(floor)` gives."""

    def __init__(self, make: Callable[[float], Any]) -> None:
        self._fast = make(0.0)
        self._history = _History()
        self._ceiling = _Subset(lambda: make(FLOOR))
        self._exact = _Subset(lambda: TorchNondeterministic(ring=LOG), torch.float64)
        self._growth: Tensor | None = None

    def advance(self, actions: Tensor, lengths: Lengths, needs_float64: Tensor) -> Tensor:
        """Rows where `needs_float64` [B] is true go to log space in any case, and make the weights float64.

        The actions are kept, so must not be changed.
        """
        new_sequences = len(actions) if self._growth is None else 0
        self._history.add(actions)
        before = copy.copy(self._fast)
        lost = self._exact.members
        weights = self._advance_fast(actions, lengths, lost)
        self._growth = self._fast.growth + (0 if self._growth is None else self._growth)
        doubtful = needs_float64 | ~(self._growth < SAFE_GROWTH)
        if defer(doubtful, new_sequences):
            return weights

        counts["sequences"] += new_sequences
        if self._ceiling.members is None and not doubtful.any():
            return weights

        newly_lost = needs_float64 | self._disagreeing(doubtful, lengths)
        if lost is not None:
            newly_lost &= ~lost
        if newly_lost.any():
            counts["redone"] += int(newly_lost.sum())
            lost = newly_lost if lost is None else lost | newly_lost
            self._fast = before
            weights = self._advance_fast(actions, lengths, lost)
        if lost is None:
            return weights
        rows, redone = self._exact.advance(lost, self._history, lengths)
        return weights.double().index_copy(0, rows, redone[:, -actions.size(1) :])

    def _advance_fast(self, actions: Tensor, lengths: Lengths, lost: Tensor | None) -> Tensor:
        # Lost rows get harmless actions: an overflow in them would put NaN in the gradient of their sound steps.
        return self._fast.advance(
            actions if lost is None else actions.masked_fill(lost.view(-1, 1, 1, 1, 1), 0), lengths
        )

    def _disagreeing(self, doubtful: Tensor, lengths: Lengths) -> Tensor:
        known = self._ceiling.members
        counts["checked"] += int((doubtful if known is None else doubtful & ~known).sum())
        with torch.no_grad():
            rows, _ = self._ceiling.advance(doubtful, self._history, lengths)
        low = self._fast.scales[rows]
        high = self._ceiling.chart.scales[:, -low.size(1) :]
        return torch.zeros_like(doubtful).index_put_((rows,), _disagree(low, high))

    def reorder(self, order: Tensor) -> None:
        if self._growth is None:
            return
        self._growth = self._growth[order]
        for part in (self._fast, self._history, self._ceiling, self._exact):
            part.reorder(order)
