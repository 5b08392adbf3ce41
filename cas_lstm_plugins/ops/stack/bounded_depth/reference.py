"""The reference of the superposition stack of bounded depth, in plain PyTorch under autograd.

It is `superposition_step` on a fixed number of cells: a push drops the deepest, and a pop brings zeros in.
"""

import torch
from torch import Tensor

from cas_lstm_plugins.ops.stack.superposition.reference import superposition_step


class BoundedDepthReference:
    """The superposition stack of bounded depth, for values like these [B, k, m]."""

    def __init__(self, values: Tensor, depth: int) -> None:
        self._cells = values.new_zeros(values.size(0), depth, values.size(2), dtype=torch.float64)

    def advance(self, steps: Tensor) -> Tensor:
        """Each step's probabilities and then its vector [B, k, 3 + m] -> the top cells [B, k, 1, m]."""
        tops = []
        for step in steps.double().unbind(1):
            self._cells = superposition_step(step[:, :3], step[:, 3:], self._cells)
            tops.append(self._cells[:, :1])
        return torch.stack(tops, dim=1).to(steps.dtype)

    def reorder(self, order: Tensor) -> None:
        self._cells = self._cells[order]

    def tensors(self) -> list[Tensor]:
        return [self._cells]

    def load(self, tensors: list[Tensor]) -> None:
        [self._cells] = tensors


CHART = BoundedDepthReference
