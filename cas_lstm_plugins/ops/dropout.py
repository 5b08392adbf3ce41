"""Dropout. The reference is `torch.nn.functional.dropout`, whose CPU sampler would take a tenth of a training step."""

import torch
import torch.nn.functional as F
from torch import Tensor

from cas_lstm_plugins.ops.modes import NAMESPACE, needs_builtin_ops, needs_custom_op

_LEVELS = 1 << 16  # each element is decided by 16 random bits


def _draw_mask(like: Tensor, dropped_levels: int) -> Tensor:
    """A tensor like `like` that is 0 where an element is dropped, and elsewhere the factor that keeps the mean."""
    count = like.numel()
    # One 64-bit draw from torch's generator decides four elements.
    words = torch.empty((count + 3) // 4, dtype=torch.int64, device=like.device).random_(-(2**63), None)
    levels = words.view(torch.int16)[:count].view(like.shape)
    kept = levels >= dropped_levels - _LEVELS // 2
    return kept.to(like.dtype).mul_(_LEVELS / (_LEVELS - dropped_levels))


# As an operator, it draws the same masks in a compiled model as in an eager one.
_mask_operator = torch.library.custom_op(
    f"{NAMESPACE}::dropout_mask", _draw_mask, mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,)
)
_mask_operator.register_fake(lambda like, dropped_levels: like.new_empty(like.shape))


def dropout(x: Tensor, rate: float, training: bool) -> Tensor:
    """Inverted dropout on any shape. On the CPU the rate is rounded to a multiple of 2^-16."""
    if not training:
        return x
    dropped_levels = round(rate * _LEVELS)
    if not (x.is_cpu and 0 < dropped_levels < _LEVELS) or needs_builtin_ops():
        return F.dropout(x, rate, training)
    if needs_custom_op():
        # Compilers merge calls that have the same arguments. A new empty tensor keeps each draw apart.
        return x * _mask_operator(torch.empty(x.shape, dtype=x.dtype, device=x.device), dropped_levels)
    return x * _draw_mask(x, dropped_levels)
