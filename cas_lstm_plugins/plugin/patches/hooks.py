"""Hooks through which a task takes part in the decisions of fairseq's trainer.

This package's tasks call `install` when they are built, so a run of any other task has none of them. If a program
builds both kinds, the trainer's hooks still act only for a task that has the attribute named here. Those
that only save time act for both.

| Attribute of the task    | What it gets                                                     |
|--------------------------|------------------------------------------------------------------|
| `reads_labelled_batches` | Each batch says whether it is filler, and has a seed             |
| `before_saving(model)`   | A call on every rank before a checkpoint is written              |
| `stop_rule`              | The ranks' settings are compared, and `plugin.stopping` acts     |
"""

import functools
import signal
from typing import Any

import numpy as np
import torch
import torch.utils.data
from fairseq import checkpoint_utils
from fairseq.data.iterators import EpochBatchIterator
from fairseq.optim.fp16_optimizer import _FP16OptimizerMixin
from fairseq.trainer import Trainer
from omegaconf import DictConfig

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.plugin.patches.patching import replace, replaced, require
from cas_lstm_plugins.processes import blocking_stop_signals, obey_only_parent

# The trainer, on any number of ranks.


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
    goals = (trainer.task.cfg.min_gain, getattr(trainer.task.cfg, "stop_within", 0))
    return {
        "batches, or numbers of processes": (batches, trainer.task.cfg.batch_pieces),
        "limits": (cfg.optimization.max_update, cfg.optimization.max_epoch, cfg.checkpoint.patience, *goals),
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


# Data loaders that outlast the signal which asks a run to save and stop.


class _ShieldedLoader(torch.utils.data.DataLoader):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs["worker_init_fn"] = obey_only_parent
        super().__init__(*args, **kwargs)

    def __iter__(self) -> Any:
        with blocking_stop_signals():  # workers inherit this, so they are safe while they start too
            return super().__iter__()


def shield_workers_from_signals() -> None:
    """Slurm's SIGTERM and Ctrl-C reach the workers of --num-workers too, whose death would end the run unsaved."""
    if not hasattr(signal, "sigwaitinfo"):  # only Linux can tell who sent a signal
        return
    stock = require(EpochBatchIterator, "_get_iterator_for_epoch")

    def get_iterator_for_epoch(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.num_workers == 0:
            return stock(self, *args, **kwargs)
        with replaced(torch.utils.data, "DataLoader", _ShieldedLoader):
            return stock(self, *args, **kwargs)

    replace(EpochBatchIterator, "_get_iterator_for_epoch", get_iterator_for_epoch)


# Less work round each update.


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


def seed_only_the_cpu() -> None:
    """Each update is seeded. For every kind of GPU that has not started, torch then formats a traceback."""
    stock = require(Trainer, "_set_seed")

    def set_seed(self: Any) -> None:
        if self.device.type == "cpu":
            torch.default_generator.manual_seed(self.cfg.common.seed + self.get_num_updates())
        else:
            stock(self)

    replace(Trainer, "_set_seed", set_seed)


def read_settings_directly() -> None:
    """An update reads some seventy settings, and OmegaConf makes twenty calls for each. Only text needs resolving."""
    stock = require(DictConfig, "__getattr__")

    def get_setting(self: Any, name: str) -> Any:
        content = vars(self).get("_content")
        node = content.get(name) if isinstance(content, dict) else None
        value = None if node is None else node._value()
        if type(value) in (bool, int, float):
            return value
        if type(node) is DictConfig and isinstance(value, dict):
            return node
        return stock(self, name)

    replace(DictConfig, "__getattr__", get_setting)


@functools.cache
def install() -> None:
    """Put the hooks into fairseq's trainer and data loaders, once."""
    shield_workers_from_signals()
    copy_master_weights_in_bulk()
    seed_only_the_cpu()
    read_settings_directly()
    compare_settings_of_ranks()
    label_batches()
    prepare_saves_on_all_ranks()
