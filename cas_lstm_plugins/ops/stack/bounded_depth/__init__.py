"""The superposition stack of bounded depth, and the chart that its fast back ends share: the cells themselves.

A call keeps the cells only at the start of each segment of steps. The backward pass takes a segment again before it
undoes it, so a step costs little more memory than its own vector.
"""

import math

import torch
from torch import Tensor

from cas_lstm_plugins.ops.stack.chart import Adjoint, Lengths, Recorded

SEGMENT = 32  # steps


class BoundedDepthChart(Recorded):
    """A `Chart` in float64 from each step's probabilities and then its vector [B, k, 3 + m] to the top [B, k, 1, m].

    It has no use for `lengths`, since a no-op leaves it alone.
    """

    def __init__(self, values: Tensor, depth: int) -> None:
        super().__init__()
        self._cells = values.new_zeros(values.size(0), depth, values.size(2), dtype=torch.float64)

    def forward(self, actions: Tensor, lengths: Lengths) -> Tensor:
        batch, steps, _ = actions.shape
        _, depth, width = self._cells.shape
        self._saved = self._cells.new_empty(batch, math.ceil(steps / SEGMENT) + 1, depth, width)
        self._saved[:, 0] = self._cells
        tops = self._cells.new_empty(batch, steps, width)
        self._fill(actions.detach().double().contiguous(), self._saved, tops)
        self._cells = self._saved[:, -1].clone()
        return tops.to(actions.dtype)[:, :, None]

    def new_adjoint(self) -> Adjoint:
        return [self._cells.new_zeros(self._cells.shape)]

    def backward(self, actions: Tensor, lengths: Lengths, weights: Tensor, d_weights: Tensor) -> Tensor:
        steps = actions.detach().double().contiguous()
        d_steps = torch.empty_like(steps)
        self._fill_adjoint(steps, self._saved, d_weights[:, :, 0].double().contiguous(), self.adjoint[0], d_steps)
        return d_steps.to(actions.dtype)

    def reorder(self, order: Tensor) -> None:
        self._cells = self._cells.index_select(0, order)

    def tensors(self) -> list[Tensor]:
        """The state, as tensors [B, ...] with no gradient."""
        return [self._cells]

    def load(self, tensors: list[Tensor]) -> None:
        """Before the first call: go on from what `tensors` gave."""
        [self._cells] = tensors

    def _fill(self, steps: Tensor, saved: Tensor, tops: Tensor) -> None:
        """From saved[:, 0], write tops [B, k, m], and the cells after each segment into saved [B, :, depth, m]."""
        raise NotImplementedError

    def _fill_adjoint(self, steps: Tensor, saved: Tensor, d_tops: Tensor, d_cells: Tensor, d_steps: Tensor) -> None:
        """Undo `_fill`: write d_steps, and turn d_cells from the gradient of the last cells into that of the first."""
        raise NotImplementedError
