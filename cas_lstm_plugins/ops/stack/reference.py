"""Both stacks as their equations define them, under plain autograd. Memory is cubic in length."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cas_lstm_plugins.ops.stack.chart import Lengths, active_rows
from cas_lstm_plugins.ops.stack.semirings import log_sum


class _Reference:
    def __init__(self) -> None:
        self._past: list[Tensor] = []

    def advance(self, actions: Tensor, lengths: Lengths = None) -> Tensor:
        batch, steps = actions.shape[:2]
        weights = []
        for step, rows in enumerate(active_rows(batch, steps, lengths)):
            now = actions[:rows, step].double()
            *self._past, top = self._step(now, *(part[:rows] for part in self._past or self._start(now)))
            weights.append(F.pad(top, (0, steps - 1 - step, 0, 0, 0, batch - rows)))
        return torch.stack(weights, dim=1).to(actions.dtype)

    def reorder(self, order: Tensor) -> None:
        self._past = [part[order] for part in self._past]

    def _start(self, actions: Tensor) -> list[Tensor]:
        raise NotImplementedError

    _step: Any


class SuperpositionReference(_Reference):
    """Step t pushes the t-th unit vector, so the top cell holds the weight of each step."""

    def _start(self, actions: Tensor) -> list[Tensor]:
        return [actions.new_zeros(len(actions), 0, 0)]

    def _step(self, actions: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
        push, pop, keep = actions[:, :, None, None].unbind(1)
        cells = F.pad(cells, (0, 1, 1, 2))  # [B, depth, t], with the new vector above the top and zeros below
        cells[:, 0, -1] = 1
        cells = push * cells[:, :-2] + keep * cells[:, 1:-1] + pop * cells[:, 2:]
        return cells, cells[:, :1]


class NondeterministicReference(_Reference):
    """In log space.

    gamma[b, k, j, q, x, r, y] weighs the runs that push element j from (q, x) at step j, and have it on top as (r, y)
    after step k. alpha[b, j, q, x] weighs the runs that are in (q, x) just before step j.
    """

    def _start(self, actions: Tensor) -> list[Tensor]:
        batch, states, symbols, _ = actions.shape
        gamma = actions.new_full((batch, 1, 1, states, symbols, states, symbols), -torch.inf)
        alpha = actions.new_full((batch, 2, states, symbols), -torch.inf)
        gamma[..., 0, 0, 0, 0] = alpha[..., 0, 0] = 0
        return [gamma, alpha]

    def _step(self, actions: Tensor, gamma: Tensor, alpha: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        shape = actions.shape[1:3]
        push, replace, pop = actions.split([shape.numel(), shape.numel(), shape[0]], dim=3)
        push, replace = push.unflatten(3, shape), replace.unflatten(3, shape)
        last = gamma[:, -1]
        column = log_sum(last[..., None, None] + replace[:, None, None, None], (4, 5))
        if gamma.size(1) > 1:
            # [B, k, u, y, r]: from (u, y) after step k, push an element that this step pops into state r.
            uncover = log_sum(last[:, 1:, ..., None] + pop[:, None, None, None], (4, 5))
            popped = log_sum(gamma[:, :-1, ..., None] + uncover[:, :, None, None, None], (1, 5)).transpose(4, 5)
            column = log_sum(torch.stack([column, popped]), 0)
        column = torch.cat([column, push[:, None]], dim=1)
        top = log_sum(alpha[..., None, None] + column, (2, 3))  # [B, j, r, y]
        gamma = torch.cat([F.pad(gamma, (0, 0) * 4 + (0, 1), value=-torch.inf), column[:, None]], dim=1)
        alpha = torch.cat([alpha, log_sum(top, 1)[:, None]], dim=1)
        return gamma, alpha, top.flatten(1).softmax(1).view_as(top).flatten(2).mT
