"""Training in several processes."""

import os
from typing import Any

import numpy as np
import torch
from fairseq.distributed import utils as distributed_utils
from fairseq.file_io import PathManager
from fairseq.trainer import Trainer

from cas_lstm_plugins.errors import UserError


def on_any_rank(flags: list[bool], trainer: Any) -> list[bool]:
    """Whether each is true anywhere. All ranks must call this together."""
    if trainer.data_parallel_world_size == 1:
        return flags
    counts = torch.tensor(flags, dtype=torch.int32, device=trainer.device)
    return distributed_utils.all_reduce(counts, trainer.data_parallel_process_group).bool().tolist()


def follow_torchrun() -> None:
    """fairseq takes a rank's GPU to be its number modulo the count of GPUs, which may be 0, or differ between hosts."""

    def from_environment(cfg: Any) -> None:
        cfg.distributed_init_method, cfg.distributed_no_spawn = "env://", True
        cfg.distributed_world_size, cfg.distributed_rank = int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
        cfg.device_id = int(os.environ.get("LOCAL_RANK", cfg.distributed_rank)) % max(torch.cuda.device_count(), 1)

    distributed_utils._infer_torch_distributed_launch_init = from_environment


def label_batches() -> None:
    """fairseq gives a rank with no batch a dummy, and then counts either it or none of that rank's batches of the
    update. It also draws the same dropout masks on every rank.

    A task with `reads_labelled_batches` instead gets each batch with "is_filler", and a "seed" of its own.
    """
    stock = Trainer.train_step

    def train_step(self: Any, samples: list[Any], *args: Any, **kwargs: Any) -> Any:
        if getattr(self.task, "reads_labelled_batches", False):
            labelled = []
            for n, sample in enumerate(samples):
                place = n * self.data_parallel_world_size + self.data_parallel_rank  # the same on any number of ranks
                entropy = [abs(self.cfg.common.seed), self.get_num_updates(), place]
                seed = int(np.random.SeedSequence(entropy).generate_state(1)[0]) if place else None  # else fairseq's
                labelled.append({"is_filler": not sample, **(sample or self._dummy_batch), "seed": seed})
            samples = labelled
        return stock(self, samples, *args, **kwargs)

    Trainer.train_step = train_step


def _check_same_settings(trainer: Any) -> None:
    cfg, pieces = trainer.cfg, getattr(getattr(trainer.task, "cfg", None), "batch_pieces", 1)
    own = {
        "batches, or numbers of processes": (
            cfg.dataset.max_tokens,
            cfg.dataset.batch_size,
            list(cfg.optimization.update_freq),
            pieces,
        ),
        "limits": (cfg.optimization.max_update, cfg.optimization.max_epoch, cfg.checkpoint.patience),
        "seeds, rates or precisions": (cfg.common.seed, list(cfg.optimization.lr), cfg.common.fp16, cfg.common.bf16),
        "models": sum(parameter.numel() for parameter in trainer.get_model().parameters()),
    }
    everyone: list[Any] = [None] * trainer.data_parallel_world_size
    torch.distributed.all_gather_object(everyone, own, trainer.data_parallel_process_group)
    if different := [name for name in own if any(other[name] != own[name] for other in everyone)]:
        raise UserError(f"The machines have different {different[0]}. Give each the same options, with --processes.")


def agree_on_starting() -> None:
    """If their settings differ, or only some can see the checkpoint, fairseq's ranks wait for each other for ever."""
    stock = Trainer.load_checkpoint

    def load_checkpoint(self: Any, filename: str, *args: Any, **kwargs: Any) -> Any:
        if self.data_parallel_world_size > 1 and hasattr(self.task, "stop_rule"):
            _check_same_settings(self)
        there = PathManager.isfile(filename)
        if all(on_any_rank([there, not there], self)):
            raise UserError(f"Only some machines can see {filename}. Keep the run in a folder that all of them share.")
        return stock(self, filename, *args, **kwargs)

    Trainer.load_checkpoint = load_checkpoint
