"""Hooks in fairseq's `Trainer`, for training on any number of ranks."""

from typing import Any

import numpy as np
import torch
from fairseq import checkpoint_utils
from fairseq.trainer import Trainer

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.plugin.patches.patching import replace, require


def _batch_seed(trainer: Any, index: int) -> int | None:
    """The seed for this rank's batch `index` of the update. The first batch of all keeps fairseq's seed."""
    position = index * trainer.data_parallel_world_size + trainer.data_parallel_rank  # the same on any number of ranks
    if position == 0:
        return None
    entropy = [abs(trainer.cfg.common.seed), trainer.get_num_updates(), position]
    return int(np.random.SeedSequence(entropy).generate_state(1)[0])


def label_batches() -> None:
    """Give each batch the keys "is_filler" and "seed", if the task has `reads_labelled_batches`.

    fairseq gives a rank with no batch a dummy, and then counts either it or none of that rank's batches of the update.
    It also draws the same dropout masks on every rank.
    """
    stock = require(Trainer, "train_step")

    def train_step(self: Any, samples: list[Any], *args: Any, **kwargs: Any) -> Any:
        if getattr(self.task, "reads_labelled_batches", False):
            samples = [
                {"is_filler": not sample, **(sample or self._dummy_batch), "seed": _batch_seed(self, index)}
                for index, sample in enumerate(samples)
            ]
        return stock(self, samples, *args, **kwargs)

    replace(Trainer, "train_step", train_step)


def prepare_saves_on_all_ranks() -> None:
    """Call the task's `before_saving` everywhere. fairseq asks for its state on rank 0 alone, too late to gather it."""
    stock = require(checkpoint_utils, "save_checkpoint")

    def save_checkpoint(cfg: Any, trainer: Any, *args: Any) -> Any:
        if hasattr(trainer.task, "before_saving"):
            trainer.task.before_saving(trainer.get_model())
        return stock(cfg, trainer, *args)

    vars(save_checkpoint).update(vars(stock))  # fairseq keeps the best score as an attribute of this function
    replace(checkpoint_utils, "save_checkpoint", save_checkpoint)


def _settings_to_share(trainer: Any) -> dict[str, Any]:
    """What must be equal on all ranks, by the name that the error gives it."""
    cfg = trainer.cfg
    batches = (cfg.dataset.max_tokens, cfg.dataset.batch_size, list(cfg.optimization.update_freq))
    precision = (cfg.common.fp16, cfg.common.bf16, trainer.task.cfg.tf32)
    return {
        "batches, or numbers of processes": (batches, trainer.task.cfg.batch_pieces),
        "limits": (cfg.optimization.max_update, cfg.optimization.max_epoch, cfg.checkpoint.patience),
        "seeds, rates or precisions": (cfg.common.seed, list(cfg.optimization.lr), precision),
        "models": sum(parameter.numel() for parameter in trainer.get_model().parameters()),
    }


def _check_same_settings(trainer: Any) -> None:
    settings = _settings_to_share(trainer)
    by_rank: list[Any] = [None] * trainer.data_parallel_world_size
    torch.distributed.all_gather_object(by_rank, settings, trainer.data_parallel_process_group)
    for name, value in settings.items():
        if any(other[name] != value for other in by_rank):
            raise UserError(f"The machines have different {name}. Give each the same options, with --processes.")


def compare_settings_of_ranks() -> None:
    """Refuse to start ranks whose settings differ, since they would wait for each other for ever."""
    stock = require(Trainer, "load_checkpoint")

    def load_checkpoint(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.data_parallel_world_size > 1 and hasattr(self.task, "stop_rule"):
            _check_same_settings(self)
        return stock(self, *args, **kwargs)

    replace(Trainer, "load_checkpoint", load_checkpoint)
