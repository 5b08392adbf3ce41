"""Lowering the rate when validation stops improving."""

import logging
from dataclasses import dataclass, field
from typing import Any

from fairseq.dataclass import FairseqDataclass
from fairseq.optim.lr_scheduler import FairseqLRScheduler, register_lr_scheduler
from omegaconf import II

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.plugin.stopping import is_gain

logger = logging.getLogger(__name__)

_THRESHOLD = 1e-4  # the relative gain that counts, as in torch, unless the task has a --min-gain


@dataclass
class PlateauConfig(FairseqDataclass):
    lr_shrink: float = field(default=0.5, metadata={"help": "the factor on the rate at a plateau"})
    lr_patience: int = field(default=2, metadata={"help": "validations with no gain that do not yet lower the rate"})
    warmup_updates: int = field(default=0, metadata={"help": "raise the rate from 0 over this many updates"})
    lr: list[float] = II("optimization.lr")  # noqa: RUF009 (gives a string)
    maximize_best_checkpoint_metric: bool = II("checkpoint.maximize_best_checkpoint_metric")


def check_schedule(config: Any) -> None:
    if not 0 < config.lr_shrink <= 1:
        raise UserError(f"--lr-shrink is {config.lr_shrink}; it must be above 0 and at most 1.")
    if min(config.lr_patience, config.warmup_updates) < 0:
        raise UserError("--lr-patience and --warmup-updates must be at least 0.")


@register_lr_scheduler("cas_plateau", dataclass=PlateauConfig)
class PlateauSchedule(FairseqLRScheduler):
    """torch's `ReduceLROnPlateau`. Unlike fairseq's, it follows every scheduled validation and survives a resume.

    Our tasks call `validated`. Under any other task, it follows the validations at the ends of epochs.
    """

    def __init__(self, cfg: PlateauConfig, optimizer: Any) -> None:
        check_schedule(cfg)
        super().__init__(cfg, optimizer)
        self.best: float | None = None
        self.bad_validations = 0
        self.factor = 1.0
        self.follows_task = False
        self.step_update(0)

    def validated(self, score: float, min_gain: float = 0.0) -> None:
        """Record a validation's score, and lower the rate if too many have shown no gain."""
        if is_gain(score, self.best, self.cfg.maximize_best_checkpoint_metric, min_gain or _THRESHOLD):
            self.best = float(score)
            self.bad_validations = 0
            return
        self.bad_validations += 1
        if self.bad_validations > self.cfg.lr_patience:
            self.bad_validations = 0
            self.factor *= self.cfg.lr_shrink
            logger.info("no gain: the rate is now %.3g", self.cfg.lr[0] * self.factor)

    def step(self, epoch: int, val_loss: float | None = None) -> None:
        if val_loss is not None and not self.follows_task:
            self.validated(val_loss)

    def step_update(self, num_updates: int) -> float:
        warmup = min(1, (num_updates + 1) / (self.cfg.warmup_updates + 1))
        rate = self.cfg.lr[0] * self.factor * warmup
        self.optimizer.set_lr(rate)
        return rate

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "bad_validations": self.bad_validations, "factor": self.factor}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best = state["best"]
        self.bad_validations = state["bad_validations"]
        self.factor = state["factor"]
