"""A running mean of the weights, which stands in for them in validation and checkpoints.

With a high power it does what lowering the rate would, but wherever the run stops, and training can go on.
Stock commands read only a checkpoint's "model", so the mean goes there, and the trained weights in the task's part.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from cas_lstm_plugins.ops.precision import upcast


@dataclass
class WeightAverage:
    """Every method takes the same weights, in the same order."""

    count: int = 0
    mean: list[Tensor] | None = None  # at least float32: in half precision it would soon stop moving
    set_aside: list[Tensor] | None = None  # the trained weights, while the mean stands in

    @torch.no_grad()
    def add(self, weights: Iterable[Tensor], power: float = 0.0) -> None:
        """Take the present weights into the mean, in which the t-th count as about t^power (Shamir and Zhang, 2013)."""
        self.count += 1
        wide_weights = [upcast(weight) for weight in weights]
        if self.mean is None:
            self.mean = [weight.clone() for weight in wide_weights]
            return
        # A checkpoint's mean arrives on the CPU.
        self.mean = [mean.to(weight.device) for mean, weight in zip(self.mean, wide_weights, strict=True)]
        torch._foreach_lerp_(self.mean, wide_weights, (1 + power) / (self.count + power))

    @torch.no_grad()
    def swap_in(self, weights: Iterable[Tensor]) -> None:
        """Put the mean in the model, if there is one yet."""
        if self.mean is not None and self.set_aside is None:
            self.set_aside = []
            for weight, mean in zip(weights, self.mean, strict=True):
                self.set_aside.append(weight.clone())
                weight.copy_(mean)

    @torch.no_grad()
    def swap_out(self, weights: Iterable[Tensor]) -> None:
        """Give the model its trained weights back."""
        if self.set_aside is not None:
            for weight, trained in zip(weights, self.set_aside, strict=True):
                weight.copy_(trained)
            self.set_aside = None
