"""Fewer launches around the optimiser in half precision."""

from typing import Any

import torch
from fairseq.optim.fp16_optimizer import _FP16OptimizerMixin

from cas_lstm_plugins.plugin.patches.patching import replace, require


def _copies_in_bulk(optimizer: Any) -> bool:
    is_ours = getattr(optimizer.fp32_optimizer, "is_fused", False)
    return is_ours and not optimizer.has_flat_params and all(weight.requires_grad for weight in optimizer.fp16_params)


def copy_master_weights_in_bulk() -> None:
    """In bfloat16 fairseq keeps a float32 master of each weight, and copies to and from each with a launch of its own.

    With a fused optimiser, all gradients are copied in one call, and so are all weights.
    """
    stock_copy_gradients = require(_FP16OptimizerMixin, "_sync_fp16_grads_to_fp32")
    stock_copy_weights = require(_FP16OptimizerMixin, "_sync_fp32_params_to_fp16")

    def copy_gradients(self: Any) -> None:
        if self._needs_sync and _copies_in_bulk(self):
            sources = [weight.grad for weight in self.fp16_params]
            targets = [master.grad for master in self.fp32_params]
            if all(gradient is not None for gradient in (*sources, *targets)):
                torch._foreach_copy_(targets, sources)
                self._needs_sync = False
        stock_copy_gradients(self)  # does nothing if they have been copied

    @torch.no_grad()
    def copy_weights(self: Any) -> None:
        if _copies_in_bulk(self):
            torch._foreach_copy_(self.fp16_params, self.fp32_params)
        else:
            stock_copy_weights(self)

    replace(_FP16OptimizerMixin, "_sync_fp16_grads_to_fp32", copy_gradients)
    replace(_FP16OptimizerMixin, "_sync_fp32_params_to_fp16", copy_weights)
