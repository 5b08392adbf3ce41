"""Training with a running mean of the weights, which stands in for them in validation and checkpoints."""

import logging
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.ops.precision import upcast
from cas_lstm_plugins.plugin.tasks.training import TrainingConfig, TrainingTask

logger = logging.getLogger(__name__)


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


@dataclass
class AveragingConfig(TrainingConfig):
    average_patience: int = field(
        default=0, metadata={"help": "start averaging the weights after this many validations with no gain; 0 never"}
    )
    average_after: int = field(default=0, metadata={"help": "or else after this many updates; 0 never"})
    average_power: float = field(
        default=0.0, metadata={"help": "the mean weighs its t-th weights by t to this power; 0 weighs all alike"}
    )


def check_averaging(config: Any) -> None:
    if min(config.average_patience, config.average_after) < 0 or not 0 <= config.average_power < math.inf:
        raise UserError("--average-patience, --average-after and --average-power must be at least 0.")


class AveragingTask(TrainingTask):
    """Once triggered, validation and checkpoints have the mean of the weights after all later updates.

    With a high power it does what lowering the rate would, but wherever the run stops, and training can go on.
    Stock commands read only a checkpoint's "model", so the mean goes there, and the trained weights in the task's part.
    """

    def __init__(self, cfg: Any, *args: Any, **kwargs: Any) -> None:
        check_averaging(cfg)
        super().__init__(cfg, *args, **kwargs)
        self._average = WeightAverage()

    def train_step(self, sample: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        self._average.swap_out(model.parameters())
        return super().train_step(sample, model, *args, **kwargs)

    def optimizer_step(self, optimizer: Any, model: Any, update_num: int) -> None:
        super().optimizer_step(optimizer, model, update_num)
        if not self._average.count:
            if not self._is_triggered(update_num):
                return
            logger.info("averaging the weights from update %d on", update_num + 1)
        self._average.add(model.parameters(), self.cfg.average_power)

    def _is_triggered(self, update_num: int) -> bool:
        has_stalled = 0 < self.cfg.average_patience <= self.stop_rule.validations_since_best
        return has_stalled or 0 < self.cfg.average_after <= update_num

    def begin_valid_epoch(self, epoch: int, model: Any) -> None:
        super().begin_valid_epoch(epoch, model)
        self._average.swap_in(model.parameters())

    def before_saving(self, model: Any) -> None:
        super().before_saving(model)
        self._average.swap_in(model.parameters())

    def checkpoint_state(self) -> dict[str, Any]:
        return super().checkpoint_state() | {"average": dict(vars(self._average))}

    def set_checkpoint_dict(self, state: dict[str, Any]) -> None:
        super().set_checkpoint_dict(state)
        self._average = WeightAverage(**state.get("average", {}))
