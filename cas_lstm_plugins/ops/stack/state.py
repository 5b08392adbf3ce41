"""A batch of stacks that can be advanced any number of steps at a time."""

import torch
from torch import Tensor

from cas_lstm_plugins.ops.backends import choose_backend
from cas_lstm_plugins.ops.precision import no_autocast, widened
from cas_lstm_plugins.ops.stack import dense, reference
from cas_lstm_plugins.ops.stack.chart import Chart, Lengths
from cas_lstm_plugins.ops.stack.guard import SAFE_VALUE, Guarded

KINDS = ("superposition", "nondeterministic")


def _new_chart(kind: str, backend: str) -> Chart:
    superposition = kind == "superposition"
    if backend == "reference":
        return reference.SuperpositionReference() if superposition else reference.NondeterministicReference()
    if backend == "torch":
        return dense.DenseSuperposition() if superposition else Guarded(dense.DenseNondeterministic)
    from cas_lstm_plugins.ops.stack import packed

    return packed.PackedSuperposition() if superposition else Guarded(packed.PackedNondeterministic)


def _huge_rows(values: Tensor) -> Tensor | None:
    """values [B, k, m] -> which rows [B] go beyond `SAFE_VALUE`, if any does."""
    if not values.numel():
        return None
    huge = values.abs().amax((1, 2)) > SAFE_VALUE
    return huge if huge.any() else None


class StackState:
    """Empty stacks of one of `KINDS`. A nondeterministic one needs its `bottom` vectors [B, m]."""

    def __init__(self, kind: str, device: torch.device, bottom: Tensor | None = None, backend: str = "auto") -> None:
        self._chart = _new_chart(kind, choose_backend(backend, device))
        self._values = None if bottom is None else widened(bottom)[:, None]
        self._has_gradients = False
        self._wide = False  # whether some value is so large that the smallest weights matter
        self.steps = 0

    def advance(self, actions: Tensor, values: Tensor, lengths: Lengths = None) -> tuple[Tensor, Tensor]:
        """actions [B, k, ...], values [B, k, m] -> readings [B, k, S, m] and weights [B, k, S, elements so far].

        Both are at least float32. See `Chart.advance` for `lengths`.
        """
        values = widened(values)
        with no_autocast(values):
            self._values = values = values if self._values is None else torch.cat([self._values, values], dim=1)
            dtype = torch.promote_types(actions.dtype, values.dtype)
            unseen = values.detach()[:, -actions.size(1) if self.steps else 0 :]
            huge = _huge_rows(unseen)
            self._wide |= huge is not None
            actions = actions.to(torch.float64 if self._wide else dtype)
            if huge is not None and isinstance(self._chart, Guarded):
                weights = self._chart.advance(actions, lengths, exact=huge)
            else:
                weights = self._chart.advance(actions, lengths)
            readings = torch.bmm(weights.flatten(1, 2), values.to(actions.dtype)).unflatten(1, weights.shape[1:3])
        self.steps += actions.size(1)
        self._has_gradients |= weights.requires_grad
        return readings.to(dtype), weights.to(dtype)

    def reorder(self, order: Tensor) -> None:
        """Let row i continue from the old row order[i], as beam search does."""
        if self._has_gradients:
            raise RuntimeError("Gradients cannot flow through a reordered stack. Decode under torch.no_grad().")
        if self.steps:
            self._chart.reorder(order)
        if self._values is not None:
            self._values = self._values.index_select(0, order)
