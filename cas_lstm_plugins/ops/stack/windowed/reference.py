"""The reference of the windowed stack, in log space under autograd.

It is `nondeterministic_step` with one change: step t sums top[j] only over the last D elements, from j = t - D + 1 on.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from cas_lstm_plugins.ops.stack.chart import cleared, per_step
from cas_lstm_plugins.ops.stack.nondeterministic.reference import nondeterministic_start, nondeterministic_step


class WindowedReference:
    """The nondeterministic stack over the last `window` elements, for actions like these [B, k, ...]."""

    def __init__(self, actions: Tensor, window: int) -> None:
        gamma, alpha = nondeterministic_start(actions[:, 0].double())
        self._gamma = F.pad(gamma, (0, 0) * 4 + (window - 1, 0) * 2, value=-torch.inf)
        self._alpha = F.pad(alpha, (0, 0, 0, 0, window - 1, 0), value=-torch.inf)[:, 1:]

    def advance(self, actions: Tensor, lengths: Tensor | None, needs_float64: Tensor) -> Tensor:
        """actions [B, k, ...] -> weights [B, k, S, window]. Row b takes only its first lengths[b] steps.

        Log space has no use for the guard's `needs_float64`.
        """
        weights = []
        for step, now in enumerate(actions.double().unbind(1)):
            # The oldest element leaves the window: no run may have it on top.
            alpha = F.pad(self._alpha, (0, 0, 0, 0, 1, 0), value=-torch.inf)
            gamma, alpha, top = nondeterministic_step(now, self._gamma, alpha)
            gamma = gamma[:, 1:, 1:]
            alpha = alpha[:, 2:]
            if lengths is not None:
                is_done = step >= lengths
                gamma = torch.where(per_step(is_done, gamma), self._gamma, gamma)
                alpha = torch.where(per_step(is_done, alpha), self._alpha, alpha)
                top = cleared(top, is_done)
            self._gamma = gamma
            self._alpha = alpha
            weights.append(top[..., 1:])
        return torch.stack(weights, dim=1).to(actions.dtype)

    def reorder(self, order: Tensor) -> None:
        self._gamma = self._gamma[order]
        self._alpha = self._alpha[order]

    def tensors(self) -> list[Tensor]:
        return [self._gamma, self._alpha]

    def load(self, tensors: list[Tensor]) -> None:
        self._gamma, self._alpha = tensors


CHART = WindowedReference
