"""The portable back end of the superposition stack, in batched PyTorch.

Like the other fast back ends, it computes the weight A_t[j] of step j's vector in the reading, with e_t one-hot:

    A_t = push * e_t + noop * A_{t-1} + pop * sum over j of A_{t-1}[j] * A_{j-1}
"""

from typing import Any

import torch
from torch import Tensor

from cas_lstm_plugins.ops.stack.chart import Tensors, TorchChart


class TorchSuperposition(TorchChart):
    """The chart is the weights themselves: entry [b, t, j] for step j + 1 after step t."""

    def _allocate(self, actions: Tensor, capacity: int) -> Tensors:
        return [actions.new_zeros(len(actions), capacity + 1, capacity)]

    def _before(self, buffers: Tensors, rows: int, t: int) -> Tensors:
        return [buffers[0][:rows, :t, : t - 1]]

    def _slots(self, buffers: Tensors, rows: int, t: int) -> Tensors:
        return [buffers[0][:rows, t : t + 1, :t]]

    def _step(self, actions: Tensor, past: Tensors) -> tuple[Tensors, Tensor, Any]:
        push, pop, noop = actions[:, :, None, None].unbind(1)
        earlier = past[0][:, :-1]
        last = past[0][:, -1:]
        # Popping what step j pushed uncovers what was on top just before step j.
        top = torch.cat([noop * last + pop * (last @ earlier), push], dim=2)
        return [top], top, None


CHART = TorchSuperposition
