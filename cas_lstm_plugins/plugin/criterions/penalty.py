"""The L2 penalty as a term of the loss, so that clipping and Adam's scaling see it. fairseq's decay bypasses both."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.ops.precision import handwritten_backward, upcast


def check_penalty(config: Any) -> None:
    if not 0 <= config.l2_penalty < math.inf:
        raise UserError(f"--l2-penalty is {config.l2_penalty}; it must be at least 0.")


class _HalfSumOfSquares(torch.autograd.Function):
    """One pass over the weights each way, where autograd would make five."""

    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> Tensor:
        ctx.save_for_backward(*weights)
        return torch.stack([torch.linalg.vector_norm(upcast(weight)) for weight in weights]).square().sum() / 2

    @staticmethod
    @handwritten_backward
    def backward(ctx: Any, d_total: Tensor) -> tuple[Tensor, ...]:
        return tuple(weight * d_total for weight in ctx.saved_tensors)


def half_sum_of_squares(weights: Iterable[Tensor]) -> Tensor:
    """Over the weights that are trained, in at least float32."""
    return _HalfSumOfSquares.apply(*(weight for weight in weights if weight.requires_grad))
