"""Saving, loading and sharing checkpoints."""

import argparse
import contextlib
import logging
import math
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from fairseq import checkpoint_utils
from fairseq.data.iterators import EpochBatchIterator
from fairseq.distributed import utils as distributed_utils
from fairseq.file_io import PathManager

logger = logging.getLogger(__name__)


def allow_fairseq_types() -> None:
    """torch loads with `weights_only=True`, but fairseq stores namespaces, and numpy arrays in its BLEU meters."""
    allowed: list[Any] = [argparse.Namespace, np.ndarray, np.dtype]
    allowed += [type(np.dtype(kind)) for kind in (np.int32, np.int64, np.float32, np.float64)]
    builders: dict[str, Any] = {"_reconstruct": np.zeros(1).__reduce__()[0], "scalar": np.float64(0).__reduce__()[0]}
    # The module was renamed in numpy 2, and a file may come from either side of that.
    for module in ("numpy.core.multiarray", "numpy._core.multiarray"):
        allowed += [(builder, f"{module}.{name}") for name, builder in builders.items()]
    torch.serialization.add_safe_globals(allowed)


def broadcast_with_torch() -> None:
    """On resume, fairseq sends state between ranks through `torch.load`, which refuses its config objects."""

    def broadcast(obj: Any, src_rank: int, group: Any, dist_device: torch.device) -> Any:
        box = [obj]
        torch.distributed.broadcast_object_list(box, src=src_rank, group=group, device=dist_device)
        return box[0]

    distributed_utils._broadcast_object_slow = broadcast


@contextlib.contextmanager
def _replacing(path: str) -> Iterator[BinaryIO]:
    partial = Path(f"{path}.{os.getpid()}.tmp")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_once() -> None:
    """After a failed write fairseq tries again on the same open file, and may keep that jumble as a checkpoint."""
    stock = checkpoint_utils.torch_persistent_save

    def save(obj: Any, filename: str, async_write: bool = False) -> None:
        if async_write or "://" in filename:
            return stock(obj, filename, async_write)
        with _replacing(filename) as file:
            return torch.save(obj, file)

    checkpoint_utils.torch_persistent_save = save


def copy_atomically() -> None:
    """fairseq copies over `checkpoint_last.pt` and `checkpoint_best.pt` in place, so a kill can cut them short."""
    stock = PathManager.copy

    def copy(src_path: str, dst_path: str, overwrite: bool = False) -> bool:
        if "://" in f"{src_path}{dst_path}":
            return bool(stock(src_path, dst_path, overwrite))
        with Path(src_path).open("rb") as source, _replacing(dst_path) as file:
            shutil.copyfileobj(source, file)
        return True

    PathManager.copy = staticmethod(copy)


def prepare_saves_on_all_ranks() -> None:
    """fairseq asks for a task's state on rank 0 alone, where gathering it from the others would hang."""
    stock = checkpoint_utils.save_checkpoint

    def save_checkpoint(cfg: Any, trainer: Any, *args: Any) -> Any:
        if hasattr(trainer.task, "before_saving"):
            trainer.task.before_saving(trainer.get_model())
        return stock(cfg, trainer, *args)

    checkpoint_utils.save_checkpoint = save_checkpoint


def restart_rebatched_epochs() -> None:
    """fairseq resumes at a rank's own count of batches, which is another place, or none, once the batch size or the
    number of ranks has changed. The place is now kept in updates, and the epoch restarts if it has another number.
    """
    stock_state, stock_load = EpochBatchIterator.state_dict, EpochBatchIterator.load_state_dict

    def shape(iterator: Any) -> dict[str, int]:
        per_update = getattr(iterator, "per_update", 1)
        return {"batches": math.ceil(len(iterator) / per_update), "per_update": per_update}

    def load_state_dict(self: Any, state: dict[str, Any]) -> None:
        now, before = shape(self), shape(self) | state
        done = state.get("iterations_in_epoch", 0) // before["per_update"] * now["per_update"]
        if done and before["batches"] != now["batches"]:
            logger.info("the batches have changed, so epoch %d starts again", state["epoch"])
            done = 0
        stock_load(self, state | {"iterations_in_epoch": done})

    EpochBatchIterator.state_dict = lambda self: stock_state(self) | shape(self)
    EpochBatchIterator.load_state_dict = load_state_dict
