"""Starting and running a training in several processes."""

import os
from typing import Any

import torch
from fairseq.distributed import utils as distributed_utils
from fairseq.file_io import PathManager
from fairseq.trainer import Trainer

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.plugin.patches.patching import replace, replaced, require


def on_any_rank(flags: list[bool], trainer: Any) -> list[bool]:
    """For each flag, whether it is true on at least one rank. All ranks must call this together."""
    if trainer.data_parallel_world_size == 1:
        return flags
    counts = torch.tensor(flags, dtype=torch.int32, device=trainer.device)
    return distributed_utils.all_reduce(counts, trainer.data_parallel_process_group).bool().tolist()


def follow_torchrun() -> None:
    """fairseq takes a rank's GPU to be its number modulo the count of GPUs, which may be 0, or differ between hosts."""

    def read_environment(cfg: Any) -> None:
        cfg.distributed_init_method = "env://"
        cfg.distributed_no_spawn = True
        cfg.distributed_world_size = int(os.environ["WORLD_SIZE"])
        cfg.distributed_rank = int(os.environ["RANK"])
        local_rank = int(os.environ.get("LOCAL_RANK", cfg.distributed_rank))
        cfg.device_id = local_rank % torch.cuda.device_count() if torch.cuda.is_available() else 0

    replace(distributed_utils, "_infer_torch_distributed_launch_init", read_environment)


def keep_cpu_runs_off_the_gpu() -> None:
    """With --cpu, fairseq still selects a GPU, pins memory and warms up NCCL wherever torch reports that it can."""
    stock = require(distributed_utils, "call_main")

    def call_main(cfg: Any, main: Any, **kwargs: Any) -> Any:
        if not cfg.common.cpu:
            return stock(cfg, main, **kwargs)
        with replaced(torch.cuda, "is_available", lambda: False):
            return stock(cfg, main, **kwargs)

    replace(distributed_utils, "call_main", call_main)


def broadcast_with_torch() -> None:
    """On resume, fairseq sends state between ranks through `torch.load`, which refuses its config objects."""

    def broadcast(obj: Any, src_rank: int, group: Any, dist_device: torch.device) -> Any:
        objects = [obj]
        torch.distributed.broadcast_object_list(objects, src=src_rank, group=group, device=dist_device)
        return objects[0]

    replace(distributed_utils, "_broadcast_object_slow", broadcast)


def agree_on_resuming() -> None:
    """If only some ranks can see the checkpoint, they wait for the others for ever."""
    stock = require(Trainer, "load_checkpoint")

    def load_checkpoint(self: Any, filename: str, *args: Any, **kwargs: Any) -> Any:
        exists = PathManager.isfile(filename)
        seen_somewhere, missing_somewhere = on_any_rank([exists, not exists], self)
        if seen_somewhere and missing_somewhere:
            raise UserError(f"Only some machines can see {filename}. Keep the run in a folder that all of them share.")
        return stock(self, filename, *args, **kwargs)

    replace(Trainer, "load_checkpoint", load_checkpoint)


def report_nan_as_divergence() -> None:
    """On several GPUs fairseq compares the gradients' norms first, and calls a NaN "inconsistent between workers"."""
    stock = require(Trainer, "_check_grad_norms")

    def check_grad_norms(self: Any, grad_norm: torch.Tensor) -> None:
        try:
            stock(self, grad_norm)
        except FloatingPointError:
            if torch.isfinite(self._grad_norm_buf).all():  # it holds every rank's norm, so all decide alike
                raise
            raise FloatingPointError("gradients are Nan/Inf") from None  # fairseq's words on one device

    replace(Trainer, "_check_grad_norms", check_grad_norms)
