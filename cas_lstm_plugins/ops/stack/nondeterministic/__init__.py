"""The nondeterministic stack, which sums over all runs of a vector pushdown automaton (DuSell and Chiang, 2024).

This file has the two semirings that its charts compute in: weights as they are, and weights as logarithms.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cas_lstm_plugins.ops.precision import handwritten_backward

_MOST_TERMS = 1 << 20  # held at once by a product in log space


def log_sum(x: Tensor, dim: int | tuple[int, ...]) -> Tensor:
    """`logsumexp`, with a gradient of 0 in place of NaN where every term is minus infinity."""
    empty = (x == -torch.inf).all(dim, keepdim=True)
    return x.masked_fill(empty, 0).logsumexp(dim, keepdim=True).masked_fill(empty, -torch.inf).squeeze(dim)


def relative_weights(log_weights: Tensor) -> Tensor:
    """[..., S, choices] -> the weights over their largest, which counts as a constant."""
    return (log_weights - log_weights.detach().amax((-2, -1), keepdim=True)).exp()


def _row_blocks(a: Tensor, b: Tensor) -> list[slice]:
    rows = max(1, _MOST_TERMS // max(b.numel(), 1))
    return [slice(start, start + rows) for start in range(0, a.size(-2), rows)]


class _LogMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        columns = b.mT.contiguous().unsqueeze(-3)
        out = torch.cat([(a[..., rows, None, :] + columns).logsumexp(-1) for rows in _row_blocks(a, b)], dim=-2)
        ctx.save_for_backward(a, columns, out)
        return out

    @staticmethod
    @handwritten_backward
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor]:
        a, columns, out = ctx.saved_tensors
        out = out.masked_fill(out == -torch.inf, 0)
        d_a, d_columns = a.new_empty(a.shape), torch.zeros_like(columns)
        for rows in _row_blocks(a, columns):
            shares = (a[..., rows, None, :] + columns).sub_(out[..., rows, :, None]).exp_()
            shares *= d_out[..., rows, :, None]
            d_a[..., rows, :] = shares.sum(-2)
            d_columns += shares.sum(-3, keepdim=True)
        return d_a, d_columns.squeeze(-3).mT


@dataclass(frozen=True)
class Semiring:
    """How weights are held, and the arithmetic on them."""

    zero: float
    one: float
    to_plain: Callable[[Tensor], Tensor]
    to_log: Callable[[Tensor], Tensor]
    sum: Callable[[Tensor, int], Tensor]
    divide: Callable[[Tensor, Tensor], Tensor]
    matmul: Callable[[Tensor, Tensor], Tensor]


PLAIN = Semiring(
    zero=0.0, one=1.0, to_plain=lambda x: x, to_log=torch.log, sum=torch.sum, divide=torch.div, matmul=torch.matmul
)
LOG = Semiring(
    zero=-torch.inf,
    one=0.0,
    to_plain=torch.exp,
    to_log=lambda x: x,
    sum=log_sum,
    divide=torch.sub,
    matmul=_LogMatmul.apply,
)
