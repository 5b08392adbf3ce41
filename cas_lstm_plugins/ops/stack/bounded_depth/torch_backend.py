"""The portable back end of the superposition stack of bounded depth, in batched PyTorch."""

import torch.nn.functional as F
from torch import Tensor

from cas_lstm_plugins.ops.stack.bounded_depth import SEGMENT, BoundedDepthChart
from cas_lstm_plugins.ops.stack.superposition.reference import superposition_step


class TorchBoundedDepth(BoundedDepthChart):
    """A batched PyTorch step at a time."""

    def _fill(self, steps: Tensor, saved: Tensor, tops: Tensor) -> None:
        cells = saved[:, 0]
        for segment, first in enumerate(range(0, steps.size(1), SEGMENT), 1):
            for t in range(first, min(first + SEGMENT, steps.size(1))):
                cells = superposition_step(steps[:, t, :3], steps[:, t, 3:], cells)
                tops[:, t] = cells[:, 0]
            saved[:, segment] = cells

    def _fill_adjoint(self, steps: Tensor, saved: Tensor, d_tops: Tensor, d_cells: Tensor, d_steps: Tensor) -> None:
        for first in reversed(range(0, steps.size(1), SEGMENT)):
            end = min(first + SEGMENT, steps.size(1))
            history = [saved[:, first // SEGMENT]]
            for t in range(first, end - 1):
                history.append(superposition_step(steps[:, t, :3], steps[:, t, 3:], history[-1]))
            for t in reversed(range(first, end)):
                cells = history.pop()
                push, pop, noop = steps[:, t, :3, None, None].unbind(1)
                d_cells[:, 0] += d_tops[:, t]
                d_pushed = F.pad(d_cells[:, 1:], (0, 0, 0, 1))  # of the cell that a push moves each one to
                d_popped = F.pad(d_cells[:, :-1], (0, 0, 1, 0))  # and a pop
                d_steps[:, t, 0] = (d_pushed * cells).sum((1, 2)) + (d_cells[:, 0] * steps[:, t, 3:]).sum(1)
                d_steps[:, t, 1] = (d_popped * cells).sum((1, 2))
                d_steps[:, t, 2] = (d_cells * cells).sum((1, 2))
                d_steps[:, t, 3:] = push[:, 0] * d_cells[:, 0]
                d_cells.copy_(push * d_pushed + pop * d_popped + noop * d_cells)


CHART = TorchBoundedDepth
