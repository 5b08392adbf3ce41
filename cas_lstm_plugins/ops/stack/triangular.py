"""The Triton back end's charts: for each sequence, float64 columns of growing length, one after another.

A call is one launch each way and a fixed number of tensor operations, none of which waits for the device.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from cas_lstm_plugins.ops.stack import nondeterministic_triton, superposition_triton
from cas_lstm_plugins.ops.stack.chart import Adjoint, Lengths, Recorded, cleared
from cas_lstm_plugins.ops.stack.semirings import relative_weights


def _exact(tensor: Tensor) -> Tensor:
    return tensor.detach().double().contiguous()


def _with_stride(rows: Tensor) -> tuple[Tensor, int]:
    return rows, rows.stride(0)


class _Triangular(Recorded):
    _cells: Tensor

    def _extend(self, actions: Tensor, lengths: Lengths, size: int) -> None:
        """Make room for these steps. Column t has `size` rows of (t + 1) * `size` cells."""
        batch, steps = actions.shape[:2]
        used, needed = (size * size * (t + 1) * (t + 2) // 2 for t in (self.steps, self.steps + steps))
        if not self.steps:
            self._cells = actions.new_empty(batch, needed, dtype=torch.float64)
        elif needed > self._cells.size(1):
            old, self._cells = self._cells, self._cells.new_empty(batch, max(needed, 2 * used))
            self._cells[:, :used] = old[:, :used]
        if lengths is None:
            self._counts = actions.new_full((batch,), steps, dtype=torch.int32)
        else:
            self._counts = torch.as_tensor(lengths, dtype=torch.int32, device=actions.device)
        self._call = self.steps, steps  # how many steps were done before it, and how many it takes
        self.steps += steps

    def reorder(self, order: Tensor) -> None:
        self._cells = self._cells.index_select(0, order)


class TriangularSuperposition(_Triangular):
    def forward(self, actions: Tensor, lengths: Lengths) -> Tensor:
        self._extend(actions, lengths, 1)
        weights = self._cells.new_zeros(*actions.shape[:2], 1, self.steps)
        arguments = (_exact(actions), self._counts, weights, *self._call)
        superposition_triton.forward(len(actions), *_with_stride(self._cells), *arguments)
        return weights.to(actions.dtype)

    def new_adjoint(self) -> Adjoint:
        return [torch.zeros_like(self._cells)]

    def backward(self, actions: Tensor, lengths: Lengths, weights: Tensor, d_weights: Tensor) -> Tensor:
        d_actions = self._cells.new_zeros(actions.shape)
        arguments = (_exact(actions), self._counts, _exact(d_weights), d_actions, *self._call)
        superposition_triton.backward(
            len(actions), *_with_stride(self._cells), *_with_stride(self.adjoint[0]), *arguments
        )
        return d_actions.to(actions.dtype)


class TriangularNondeterministic(_Triangular):
    """Each step is divided by its total. `floor`, `scales` and `growth` serve the `guard`."""

    _alpha: Tensor  # [B, (steps + 2) * S]

    def __init__(self, floor: float = 0.0) -> None:
        super().__init__()
        self._floor = floor

    def _start(self, size: int) -> None:
        self._alpha = self._cells.new_full((len(self._cells), 2 * size), self._floor)
        self._alpha[:, ::size].fill_(1)
        self._cells[:, : size * size].zero_()[:, 0].fill_(1)

    def _work_shape(self, actions: Tensor) -> tuple[int, int, int]:
        batch, _, states, symbols, _ = actions.shape
        return batch, states * (symbols + 1), (self.steps + 1) * states * symbols

    def forward(self, actions: Tensor, lengths: Lengths) -> Tensor:
        (batch, steps), size = actions.shape[:2], actions.shape[2:4].numel()
        self._extend(actions, lengths, size)
        if self.steps == steps:
            self._start(size)
        self._alpha = F.pad(self._alpha, (0, steps * size))
        self._moves = relative_weights(_exact(actions).flatten(2, 3)).add_(self._floor)
        like = self._cells
        weights, self.scales = like.new_zeros(batch, steps, size, self.steps + 1), like.new_ones(batch, steps)
        nondeterministic_triton.forward(
            batch,
            *(*_with_stride(self._cells), self._alpha, self._moves, self._counts),
            *(like.new_empty(self._work_shape(actions)), weights, self.scales, like.new_full((1,), self._floor)),
            *self._call,
            **nondeterministic_triton.constants(*actions.shape[2:4]),
        )
        self._padding = torch.arange(steps, device=like.device) >= self._counts[:, None]
        self.growth = cleared((self._moves.sum(3).amax(2) / self.scales).log_(), self._padding).sum(1)
        return weights.to(actions.dtype)

    def new_adjoint(self) -> Adjoint:
        return [torch.zeros_like(self._cells), torch.zeros_like(self._alpha)]

    def backward(self, actions: Tensor, lengths: Lengths, weights: Tensor, d_weights: Tensor) -> Tensor:
        d_top, d_moves = _exact(d_weights), torch.empty_like(self._moves)
        d_top = d_top - (d_top * weights).sum((2, 3), keepdim=True)
        d_cells, d_alpha = map(_with_stride, self.adjoint)
        work, d_work = self._cells.new_zeros(2, *self._work_shape(actions))
        nondeterministic_triton.backward(
            len(actions),
            *(*_with_stride(self._cells), *d_cells, self._alpha, *d_alpha, self._moves, d_moves, self._counts),
            *(work, d_work, d_top, self.scales, *self._call),
            **nondeterministic_triton.constants(*actions.shape[2:4]),
        )
        return cleared(d_moves.mul_(self._moves), self._padding).view(actions.shape).to(actions.dtype)

    def reorder(self, order: Tensor) -> None:
        super().reorder(order)
        self._alpha = self._alpha.index_select(0, order)
