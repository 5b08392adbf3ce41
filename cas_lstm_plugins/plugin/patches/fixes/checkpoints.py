"""Saving and loading checkpoints."""

import contextlib
import logging
import math
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from fairseq import checkpoint_utils
from fairseq.data.iterators import EpochBatchIterator
from fairseq.file_io import PathManager

from cas_lstm_plugins.plugin.patches.patching import replace, require

logger = logging.getLogger(__name__)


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
