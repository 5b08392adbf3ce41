"""The equation of the superposition stack, in plain PyTorch under autograd. Its fast back ends must match this."""

import torch
import torch.nn.functional as F
from torch import Tensor

from cas_lstm_plugins.ops.stack.chart import ReferenceChart


def superposition_step(actions: Tensor, values: Tensor, cells: Tensor) -> Tensor:
    """actions [B, 3], values [B, m] and cells [B, depth, m], the top first -> the cells after the step.

    With the probabilities (push, pop, noop) and the vector v of step t, each cell i becomes

        V_t[i] = push * V_{t-1}[i - 1] + pop * V_{t-1}[i + 1] + noop * V_{t-1}[i]      where V_{t-1}[-1] stands for v

    All cells start at zero, and the reading is the top one: r_t = V_t[0].
    """
    push, pop, noop = actions[:, :, None, None].unbind(1)
    above = torch.cat([values[:, None], cells[:, :-1]], dim=1)
    below = F.pad(cells[:, 1:], (0, 0, 0, 1))
    return push * above + pop * below + noop * cells


class SuperpositionReference(ReferenceChart):
    """Step t pushes the t-th unit vector, so the top cell holds the weight of each step."""

    def _start(self, actions: Tensor) -> list[Tensor]:
        return [actions.new_zeros(actions.size(0), 0, 0)]

    def _step(self, actions: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
        unit = F.pad(actions.new_ones(actions.size(0), 1), (cells.size(2), 0))
        cells = superposition_step(actions, unit, F.pad(cells, (0, 1, 0, 1)))
        return cells, cells[:, :1]


CHART = SuperpositionReference
