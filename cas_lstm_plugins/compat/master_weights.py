"""The float32 copy of the weights that fairseq's half-precision optimiser updates."""

from typing import Any

import torch


@torch.no_grad()
def copy_from_model(optimizer: Any) -> None:
    """fairseq makes the copy when it loads a checkpoint, and has no way to be told that the model changed since."""
    masters = getattr(optimizer, "fp32_params", None)
    if isinstance(masters, dict):  # one flat tensor for each GPU
        for index, flat in masters.items():
            flat.copy_(
                torch.cat([weight.flatten() for weight in optimizer.fp16_params if weight.device.index == index])
            )
    elif masters is not None:
        for master, weight in zip(masters, optimizer.fp16_params, strict=True):
            master.copy_(weight)
