"""The portable back end of the nondeterministic stack, in batched PyTorch, with plain weights or in log space."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from cas_lstm_plugins.ops.stack.chart import Tensors, TorchChart
from cas_lstm_plugins.ops.stack.nondeterministic import PLAIN, Semiring, relative_weights


def _floored(x: Tensor, floor: float) -> Tensor:
    return x + floor if floor else x


def next_column(moves: Tensor, earlier: Tensor, last: Tensor, ring: Semiring, floor: float) -> Tensor:
    """One step of the nondeterministic stack's gamma over t elements, the first of which cannot be popped.

    moves [B, S, 2S + Q], the columns before the last [B, y, j, (q, x), k, r], and the last [B, y, j, (q, x), r] -> the
    next one [B, t + 1, (q, x), (r, y)], unscaled.
    """
    batch, symbols, t, size, states = last.shape
    last = last.permute(0, 2, 3, 4, 1).reshape(batch, t * size, size)
    column, uncover = _floored(ring.matmul(last, moves[..., size:]), floor).split([size, states], dim=2)
    if t > 1:
        uncover = uncover[:, size:].reshape(batch, -1, symbols, states).transpose(1, 2)
        popped = ring.matmul(earlier.reshape(batch, symbols, t * size, -1), uncover)
        column = ring.sum(torch.stack([column, popped.permute(0, 2, 3, 1).flatten(2)]), 0)
    return torch.cat([column, moves[..., :size]], dim=1).unflatten(1, (t + 1, size))


def weigh_column(column: Tensor, alpha: Tensor, ring: Semiring, floor: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Divide a column [B, j, (q, x), (r, y)] by the total weight of its runs, given alpha [B, j, (q, x)].

    Returns the scaled column, the next alpha [B, S], the weights [B, S, j] as plain numbers, and the scale [B].
    """
    top = ring.matmul(alpha[:, :, None], column).squeeze(2)
    ending = _floored(ring.sum(top, 1), floor)
    total = ring.sum(ending, 1)[:, None]
    scale = total.detach()  # no reading depends on it
    weights = ring.to_plain(ring.divide(top, total[..., None])).mT
    return ring.divide(column, scale[..., None, None]), ring.divide(ending, scale), weights, scale[:, 0]


class TorchNondeterministic(TorchChart):
    """The reference's gamma as [B, y, j, (q, x), k, r], so that the cubic term is one strided product; and alpha.

    Each step is divided by its total. `floor`, `scales` and `growth` serve the `guard`.
    """

    _dtype = torch.float64
    _bottoms = 1

    def __init__(self, floor: float = 0.0, ring: Semiring = PLAIN) -> None:
        super().__init__()
        self._floor = floor
        self._ring = ring

    def _allocate(self, actions: Tensor, capacity: int) -> Tensors:
        batch, _, states, symbols, _ = actions.shape
        size = states * symbols
        ring = self._ring
        gamma = actions.new_full((batch, symbols, capacity + 1, size, capacity + 1, states), ring.zero)
        alpha = actions.new_full((batch, capacity + 2, size), ring.zero + self._floor)
        gamma[:, 0, 0, 0, 0, 0].fill_(ring.one)
        alpha[:, :2, 0].fill_(ring.one)
        return gamma, alpha

    def _before(self, buffers: Tensors, rows: int, t: int) -> Tensors:
        gamma, alpha = buffers
        return gamma[:rows, :, :t, :, : t - 1], gamma[:rows, :, :t, :, t - 1], alpha[:rows, : t + 1]

    def _slots(self, buffers: Tensors, rows: int, t: int) -> Tensors:
        gamma, alpha = buffers
        return gamma[:rows, :, : t + 1, :, t], alpha[:rows, t + 1]

    def _step(self, actions: Tensor, past: Tensors) -> tuple[Tensors, Tensor, Any]:
        earlier, last, alpha = past
        moves = actions.flatten(1, 2)
        if self._ring is PLAIN:
            moves = _floored(relative_weights(moves), self._floor)
        column = next_column(moves, earlier, last, self._ring, self._floor)
        column, ending, weights, scale = weigh_column(column, alpha, self._ring, self._floor)
        column = column.unflatten(3, actions.shape[1:3]).permute(0, 4, 1, 2, 3)
        most_leaving = moves.detach().sum(2).amax(1)
        return (column, ending), weights, (scale, most_leaving)

    def _keep(self, notes: list[Any], steps: int) -> None:
        self.scales, most_leaving = (
            F.pad(pad_sequence(list(part), padding_value=1.0), (0, steps - len(part)), value=1.0)
            for part in zip(*notes, strict=True)
        )
        self.growth = (most_leaving / self.scales).log().sum(1)


CHART = TorchNondeterministic
