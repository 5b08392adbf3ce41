"""Where things are in a training run, and how far it has come."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock

from cas_lstm_plugins.errors import UserError, unknown_choice
from cas_lstm_plugins.plugin import calls

if TYPE_CHECKING:
    from cas_lstm_plugins.models.weights import Weights

LOG = "train.log"
METRICS = "metrics.jsonl"
TENSORBOARD = "tensorboard"
EVALUATIONS = "evaluations"
_LOCK = ".lock"
_ALL_CHECKPOINTS = "checkpoint*.pt"
CHECKPOINTS = {"best": "checkpoint_best.pt", "last": "checkpoint_last.pt"}


@dataclass(frozen=True, kw_only=True)
class CheckpointInfo:
    """A checkpoint, without its tensors."""

    path: Path
    updates: int
    epochs: int  # finished ones
    minutes: float
    best: float | None
    config: dict[str, Any]
    task_state: dict[str, Any]


@contextlib.contextmanager
def lock(folder: Path, command: str) -> Iterator[None]:
    """Keep other processes out of a run or a sweep. `command` is what they are told is using it."""
    try:
        held = filelock.FileLock(folder / _LOCK).acquire(timeout=0)
    except filelock.Timeout:
        raise UserError(f"Another `{command}` is using {folder}. Wait for it, or choose another --out.") from None
    with held:
        yield


def read_metrics(run: Path) -> list[dict[str, Any]]:
    """A killed run may have left half a line, which is passed over."""
    if not (run / METRICS).exists():
        return []
    lines = (run / METRICS).read_text(encoding="utf-8").splitlines(keepends=True)
    return [json.loads(line) for line in lines if line.endswith("}\n")]


def read_checkpoint(path: Path) -> tuple[CheckpointInfo, Weights]:
    from cas_lstm_plugins.models import weights

    checkpoint = weights.read_checkpoint(path)
    extra = checkpoint["extra_state"]
    info = CheckpointInfo(
        path=path,
        updates=checkpoint["optimizer_history"][-1]["num_updates"],
        epochs=extra["train_iterator"]["epoch"] - 1,
        minutes=extra["previous_training_time"] / 60,
        best=extra.get("best"),
        config=checkpoint["cfg"],
        task_state=weights.stored_task_state(checkpoint),
    )
    return info, checkpoint["model"]


def describe(path: Path) -> CheckpointInfo:
    return read_checkpoint(path)[0]


def _read_whole(paths: Iterable[Path]) -> list[tuple[CheckpointInfo, Weights]]:
    """One for each point in training, oldest first. Files that are damaged, or have gone, are passed over."""
    from cas_lstm_plugins.models.weights import DamagedCheckpointError

    by_updates = {}
    for path in paths:
        with contextlib.suppress(DamagedCheckpointError):
            info, weights = read_checkpoint(path)
            by_updates[info.updates] = info, weights
    return [by_updates[updates] for updates in sorted(by_updates)]


def read_checkpoints(run: Path) -> list[tuple[CheckpointInfo, Weights]]:
    """The whole ones, oldest first. The weights are mapped, so they outlast a file that training prunes."""
    return _read_whole(sorted(run.glob(_ALL_CHECKPOINTS)))


def all_checkpoints(run: Path) -> list[CheckpointInfo]:
    return [info for info, _ in read_checkpoints(run)]


def latest(run: Path) -> CheckpointInfo | None:
    """The checkpoint that training would resume from: the last, or if that is lost, the newest whole one."""
    if not any(run.glob(_ALL_CHECKPOINTS)):
        return None
    whole = _read_whole([run / CHECKPOINTS["last"]]) or read_checkpoints(run)
    if not whole:
        raise UserError(
            f"Every checkpoint in {run} is damaged. Put a whole one back, or remove them all to train from the start."
        )
    return whole[-1][0]


def finish_saving(saved: CheckpointInfo) -> None:
    """Make the copies that a kill during a save left out, or that were damaged. `saved` is the run's `latest`."""
    best = saved.path.with_name(CHECKPOINTS["best"])
    last = saved.path.with_name(CHECKPOINTS["last"])
    if saved.path == last:
        return
    if saved.best is not None and not best.exists():
        calls.copy_checkpoint(saved.path, best)
    calls.copy_checkpoint(saved.path, last)


def checkpoint_path(run: Path, which: str) -> Path:
    if which not in CHECKPOINTS:
        raise unknown_choice("checkpoint", which, CHECKPOINTS)
    path = run / CHECKPOINTS[which]
    if not path.exists():
        others = [name for name, file in CHECKPOINTS.items() if (run / file).exists()]
        remedy = f"Use --checkpoint {others[0]}." if others else "Train it until its first validation."
        raise UserError(f"{run} has no {path.name}. {remedy}")
    return path
