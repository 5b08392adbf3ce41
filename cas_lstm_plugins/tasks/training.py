"""What all our tasks add to fairseq's training."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Optional

import torch
from fairseq.dataclass import FairseqDataclass
from fairseq.tasks import FairseqTask

from cas_lstm_plugins.compat import allocator, stopping
from cas_lstm_plugins.corpora.subwords import fingerprint
from cas_lstm_plugins.models.weights import load_weights
from cas_lstm_plugins.ops.backends import choose_backend
from cas_lstm_plugins.ops.stack import guard
from cas_lstm_plugins.tasks.stop_rule import StopRule

logger = logging.getLogger(__name__)


@dataclass
class TrainingConfig(FairseqDataclass):
    init_weights: Optional[str] = field(  # noqa: UP045 (fairseq cannot read `str | None`)
        default=None, metadata={"help": "start from the weights in this checkpoint or safetensors file"}
    )


def stored_task_state(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """What `TrainingTask` put in a checkpoint; empty if another task trained it."""
    parts = (checkpoint.get("extra_state") or {}).values()
    return next((part for part in parts if isinstance(part, dict) and "validations_since_best" in part), {})


class TrainingTask(FairseqTask):
    """Goes first among a task's bases, with `TrainingConfig` among its config's."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.stop_rule = StopRule()
        self._began = False

    def build_model(self, cfg: Any, from_checkpoint: bool = False) -> Any:
        model = super().build_model(cfg, from_checkpoint)
        if self.cfg.init_weights and not from_checkpoint:
            load_weights(model, Path(self.cfg.init_weights))
        return model

    def begin_epoch(self, epoch: int, model: Any) -> None:
        super().begin_epoch(epoch, model)
        if self._began:
            return
        self._began = True
        logger.info("back end: %s", choose_backend("auto", next(model.parameters()).device))
        allocator.keep_freed_memory()
        stopping.let_tasks_decide()
        if not torch.distributed.is_initialized():  # ranks would have to agree on the last update
            self.stop_rule.listen_for_signals()

    def begin_valid_epoch(self, epoch: int, model: Any) -> None:
        super().begin_valid_epoch(epoch, model)
        if guard.counts:
            figures = (guard.counts[key] for key in ("sequences", "checked", "redone"))
            logger.info("stack range since the start: %d sequences, %d checked twice, %d redone in log space", *figures)

    def train_step(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().train_step(*args, **kwargs)
        except torch.OutOfMemoryError as error:
            # The trainer would skip the batch and carry on, which quietly trains on less data.
            raise MemoryError(f"{error} Lower --max-tokens and raise --update-freq to match.") from error

    def before_saving(self, model: Any) -> None:
        """Runs on all ranks, unlike `own_state`."""

    def own_state(self) -> dict[str, Any]:
        """What `set_checkpoint_dict` gets back on resume."""
        return {
            "best": self.stop_rule.best,
            "validations_since_best": self.stop_rule.validations_since_best,
            "vocabulary": fingerprint(self.source_dictionary.symbols),
        }

    def get_checkpoint_dict(self) -> dict[str, Any]:
        return {type(self).__name__: self.own_state()}  # fairseq hands back only what is under the class's name

    def set_checkpoint_dict(self, state: dict[str, Any]) -> None:
        self.stop_rule = StopRule(state["best"], state["validations_since_best"])
