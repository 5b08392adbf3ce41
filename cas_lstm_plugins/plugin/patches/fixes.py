"""Fixes of fairseq's bugs, each with its cause. They hold for every model and task, fairseq's own included."""

import contextlib
import importlib.util
import logging
import math
import os
import shutil
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from fairseq import checkpoint_utils
from fairseq.data import data_utils
from fairseq.data.indexed_dataset import MMapIndexedDatasetBuilder
from fairseq.data.iterators import EpochBatchIterator
from fairseq.distributed import utils as distributed_utils
from fairseq.file_io import PathManager
from fairseq.optim.fp16_optimizer import _FP16OptimizerMixin
from fairseq.trainer import Trainer

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.plugin.patches.patching import replace, replaced, require

logger = logging.getLogger(__name__)

# Batches and data.


def keep_last_batch() -> None:
    """fairseq drops a last batch whose size is no multiple of 8, and so the longest sentences, even from a test set."""
    stock = require(data_utils, "batch_by_size")

    def batch_by_size(indices: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(indices, np.ndarray):
            indices = np.fromiter(indices, np.int64)
        batches = stock(indices, *args, **kwargs)
        dropped = indices[sum(map(len, batches)) :]
        return [*batches, dropped] if len(dropped) else batches

    replace(data_utils, "batch_by_size", batch_by_size)


def restore_compat_long() -> None:
    """fairseq's language-model data reads `np.compat.long`, which is gone."""
    if not hasattr(np, "compat"):
        vars(np)["compat"] = types.SimpleNamespace(long=int)


def widen_index_offsets() -> None:
    """Sizes merged from several workers stay int32, so the offsets into a data file above 2 GiB turn negative."""
    stock = require(MMapIndexedDatasetBuilder, "finalize")

    def finalize(self: Any, index_file: str) -> None:
        self._sizes = [int(size) for size in self._sizes]
        stock(self, index_file)

    replace(MMapIndexedDatasetBuilder, "finalize", finalize)


# Saving and loading checkpoints.


@contextlib.contextmanager
def _replacing(path: str) -> Iterator[Path]:
    """A temporary name to write to. If the block succeeds, that file reaches the disk and then replaces `path`."""
    temporary = Path(f"{path}.{os.getpid()}.tmp")
    try:
        yield temporary
        with temporary.open("ab") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_once() -> None:
    """After a failed write fairseq tries again on the same open file, and may keep that jumble as a checkpoint."""
    stock = require(checkpoint_utils, "torch_persistent_save")

    def save(obj: Any, filename: str, async_write: bool = False) -> None:
        if async_write or "://" in filename:
            return stock(obj, filename, async_write)
        with _replacing(filename) as temporary, temporary.open("wb") as file:
            return torch.save(obj, file)

    replace(checkpoint_utils, "torch_persistent_save", save)


def copy_atomically() -> None:
    """fairseq copies over `checkpoint_last.pt` and `checkpoint_best.pt` in place, so a kill can cut them short."""
    stock = require(PathManager, "copy")

    def copy(src_path: str, dst_path: str, overwrite: bool = False) -> bool:
        if "://" in f"{src_path}{dst_path}":
            return bool(stock(src_path, dst_path, overwrite))
        with _replacing(dst_path) as temporary:
            shutil.copyfile(src_path, temporary)  # not a hard link: damage to one name must spare the others
        return True

    replace(PathManager, "copy", staticmethod(copy))


def _epoch_shape(iterator: Any) -> dict[str, int]:
    """The updates in an epoch, under the stored name "batches", and how many batches a rank takes for each."""
    per_update = getattr(iterator, "per_update", 1)
    return {"batches": math.ceil(len(iterator) / per_update), "per_update": per_update}


def restart_rebatched_epochs() -> None:
    """fairseq resumes at a rank's count of batches, which means another place once the batches or ranks have changed.

    The place is now kept in updates, and the epoch starts again if it has a different number of them.
    """
    stock_state_dict = require(EpochBatchIterator, "state_dict")
    stock_load_state_dict = require(EpochBatchIterator, "load_state_dict")

    def state_dict(self: Any) -> dict[str, Any]:
        return stock_state_dict(self) | _epoch_shape(self)

    def load_state_dict(self: Any, state: dict[str, Any]) -> None:
        current = _epoch_shape(self)
        saved = current | state  # a checkpoint from plain fairseq has no shape
        updates_done = state.get("iterations_in_epoch", 0) // saved["per_update"]
        if updates_done and saved["batches"] != current["batches"]:
            logger.info("the batches have changed, so epoch %d starts again", state["epoch"])
            updates_done = 0
        stock_load_state_dict(self, state | {"iterations_in_epoch": updates_done * current["per_update"]})

    replace(EpochBatchIterator, "state_dict", state_dict)
    replace(EpochBatchIterator, "load_state_dict", load_state_dict)


# Training in several processes.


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


# Training in float16 and bfloat16.


def keep_bf16_off_the_tpu(args: Any) -> None:
    """fairseq's parser takes --bf16 to mean --tpu. An architecture is the first code of ours that sees the result."""
    if getattr(args, "bf16", False) and importlib.util.find_spec("torch_xla") is None:
        args.tpu = False


def _masters(optimizer: Any) -> list[torch.Tensor]:
    masters = optimizer.fp32_params
    return list(masters.values() if isinstance(masters, dict) else masters)


def save_master_weights() -> None:
    """fairseq updates a float32 copy of the weights but saves the rounded ones, and only part of its loss scaler."""
    stock_state_dict = require(_FP16OptimizerMixin, "state_dict")
    stock_load_state_dict = require(_FP16OptimizerMixin, "load_state_dict")

    def state_dict(self: Any) -> dict[str, Any]:
        scaler_fields = vars(self.scaler) if self.scaler else {}
        counters = {name: count for name, count in scaler_fields.items() if name.startswith("_")}
        masters = [master.detach() for master in _masters(self)]
        return stock_state_dict(self) | {"masters": masters, "scaler": counters}

    def load_state_dict(self: Any, state: dict[str, Any], optimizer_overrides: Any = None) -> None:
        stock_load_state_dict(self, state, optimizer_overrides)
        masters = _masters(self)
        saved_masters = state.get("masters", [])
        if [saved.shape for saved in saved_masters] == [master.shape for master in masters]:
            for master, saved in zip(masters, saved_masters, strict=True):
                master.data.copy_(saved)
        if self.scaler:
            vars(self.scaler).update(state.get("scaler", {}))

    replace(_FP16OptimizerMixin, "state_dict", state_dict)
    replace(_FP16OptimizerMixin, "load_state_dict", load_state_dict)
