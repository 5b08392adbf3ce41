"""Muon (Jordan and others, 2024) for a model's hidden matrices, and Adam for its other weights.

A matrix moves along its momentum, with all singular values brought near 1. Steps have the size of Adam's, as in Liu and
others (2025), so both share one rate. The reference is `torch.optim.Muon`, which takes one matrix at a time and always
multiplies in bfloat16. Many processors are very slow at that.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from fairseq.optim import register_optimizer
from torch import Tensor

from cas_lstm_plugins.plugin.optim.adam import AdamConfig, CASAdam, is_embedding

MOMENTUM = 0.9
STEPS = 4  # of Newton-Schulz
_POLYNOMIAL = (3.4445, -4.775, 2.0315)  # each step maps a singular value s to a s + b s^3 + c s^5
_ADAMS_STEP_SIZE = 0.2  # root mean square
_NARROWEST = 64  # a thinner matrix, such as a stack's actions, is left to Adam


def _product_dtype(weight: Tensor) -> torch.dtype:
    # Ranks may have different processors, and must round alike.
    is_fast = weight.is_cpu and torch.cpu._is_avx512_bf16_supported() and not torch.distributed.is_initialized()
    return torch.bfloat16 if is_fast and weight.dtype == torch.float32 else weight.dtype


def orthogonalised(matrices: Tensor) -> Tensor:
    """[K, m, n], with m <= n -> the same singular vectors, with singular values of about 1."""
    a, b, c = _POLYNOMIAL
    norms = torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-12)
    x = (matrices / norms).to(_product_dtype(matrices))
    for _ in range(STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _lying(matrix: Tensor) -> Tensor:
    return matrix.t() if matrix.size(0) > matrix.size(1) else matrix


@register_optimizer("cas_muon", dataclass=AdamConfig)
class CASMuon(CASAdam):
    """It takes the flags of `cas_adam`."""

    @property
    def supports_flat_params(self) -> bool:
        return False

    def is_for_adam(self, weight: Tensor) -> bool:
        return weight.dim() != 2 or min(weight.shape) < _NARROWEST or is_embedding(weight)

    @torch.no_grad()
    def update_others(self, weights: Iterable[Tensor], scale: Tensor | float, group: dict[str, Any]) -> None:
        by_shape = defaultdict(list)
        for weight in weights:
            if weight.grad is None:
                continue
            state = self.optimizer.state[weight]
            if not state:
                state["momentum"] = torch.zeros_like(weight)
            gradient = weight.grad / scale
            state["momentum"].lerp_(gradient, 1 - MOMENTUM)
            direction = gradient.lerp_(state["momentum"], MOMENTUM)  # Nesterov's
            by_shape[_lying(weight).shape].append((_lying(weight), _lying(direction)))
        for (_, columns), pairs in by_shape.items():
            matrices, directions = map(list, zip(*pairs, strict=True))
            steps = orthogonalised(torch.stack(directions)).to(matrices[0].dtype).unbind()
            torch._foreach_mul_(matrices, 1 - group["lr"] * group["weight_decay"])
            torch._foreach_add_(matrices, steps, alpha=-group["lr"] * _ADAMS_STEP_SIZE * math.sqrt(columns))
