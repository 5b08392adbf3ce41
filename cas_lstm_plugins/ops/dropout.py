"""Dropout. The reference is `torch.nn.functional.dropout`, whose CPU sampler would take a tenth of a training step."""

import torch
import torch.nn.functional as F
from torch import Tensor

_LEVELS = 1 << 16


def dropout(x: Tensor, rate: float, training: bool) -> Tensor:
    """Inverted dropout on any shape. On the CPU the rate is rounded to a multiple of 2^-16."""
    dropped = round(rate * _LEVELS)
    if not (training and x.is_cpu and 0 < dropped < _LEVELS):
        return F.dropout(x, rate, training)
    # One 64-bit draw from torch's generator decides four elements.
    words = torch.empty((x.numel() + 3) // 4, dtype=torch.int64, device=x.device).random_(-(2**63), None)
    kept = words.view(torch.int16)[: x.numel()].view(x.shape) >= dropped - _LEVELS // 2
    return x * kept.to(x.dtype).mul_(_LEVELS / (_LEVELS - dropped))
