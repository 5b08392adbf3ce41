"""A recipe's --estimate: the seconds for an update, times the updates, and the disk.

The updates are real ones, by the recipe's own trainer, on a sample of stand-in text. Everything here writes where the
recipe's commands would, so give those a scratch folder.
"""

import dataclasses
import math
import re
import shutil
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

from cas_lstm_plugins.architectures.base import validating_every
from cas_lstm_plugins.corpora.downloads import stand_ins
from cas_lstm_plugins.corpora.downloads.catalogue import CORPORA
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.experiments.sweep import Sweep
from cas_lstm_plugins.experiments.workers import Workers, assign_devices
from cas_lstm_plugins.storage import run_folder
from cas_lstm_plugins.storage.manifest import DataManifest, read_manifest
from cas_lstm_plugins.training import flags, launch
from cas_lstm_plugins.training.config import TrainConfig
from cas_lstm_plugins.training.events import Event
from cas_lstm_plugins.training.plan import Plan

_SAMPLE_WORDS = 500_000  # of training text; enough to meet most of a vocabulary, which decides a model's size
_HELD_OUT_LINES = 50
_CPU_SECONDS = 4  # of updates to time
_GPU_SECONDS = 20  # a GPU goes on capturing graphs while it meets new shapes of batch
_NEVER = 10**9  # updates
_RATE = 1e-9  # nothing diverges, however many updates are timed
_EPOCH_LENGTH = re.compile(r"grouped total_num_itrs = (\d+)")


@dataclass(frozen=True, kw_only=True)
class Sample:
    """Stand-in text, or a data folder made from it."""

    scale: float  # how many times as many training rows the real one has
    disk: float  # the real one's bytes


@dataclass(frozen=True, kw_only=True)
class ModelEstimate:
    """One model of a sweep."""

    name: str
    parameters: int
    update_seconds: float
    updates: int  # of one seed, if it goes on to its limit
    may_stop_early: bool
    runs: int  # its trials and seeds
    seconds: float  # that those add to the sweep, with its jobs side by side
    disk: int  # their bytes


def _folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def write_sample(name: str, folder: Path, head: int | None, is_mirrored: bool) -> Sample:
    """Stands in for `casctl download`."""
    corpus = CORPORA[name]
    folder.mkdir(parents=True)
    if corpus.build and not corpus.files:  # it is generated, so the real one is at hand
        corpus.build(folder, None)
    if corpus.size is None:
        return Sample(scale=1, disk=_folder_bytes(folder))

    real_lines = min(head or corpus.size.lines, corpus.size.lines)
    lines = min(real_lines, round(_SAMPLE_WORDS / corpus.size.words))
    vocabulary = math.ceil(corpus.size.vocabulary * math.sqrt(real_lines / corpus.size.lines))  # Heaps' law
    size = dataclasses.replace(corpus.size, vocabulary=vocabulary)
    for file in corpus.files:
        is_held_out = len(corpus.files) > 1 and not file.startswith("train")
        stand_ins.write(folder / file, corpus.stand_in, _HELD_OUT_LINES if is_held_out else lines, size)
    if corpus.convert:
        corpus.convert(folder)
    scale = real_lines / lines
    return Sample(scale=scale, disk=_folder_bytes(folder) * scale + (0 if is_mirrored else size.megabytes * 1e6))


def data_sample(folder: Path, text_scale: float, given_splits: Collection[str], train_size: int | None) -> Sample:
    """For a data folder that was made from a sample. Splits not given as files came from its training text."""
    splits = read_manifest(folder, DataManifest).splits
    rows = splits["train"].kept
    held_out = sum(splits[name].kept for name in splits.keys() & {"valid", "test"} if name not in given_splits)
    real_rows = train_size or (rows + held_out) * text_scale - held_out
    return Sample(scale=real_rows / rows, disk=_folder_bytes(folder) * real_rows / rows)


def _time_updates(workers: Workers, config: TrainConfig, count: int) -> float:
    """The mean seconds of so many updates, after as many to warm up. The run is left in `config.out`."""
    shutil.rmtree(config.out, ignore_errors=True)
    limits = {"max_update": 2 * count, "max_epoch": 0, "stop_time_hours": 0}
    words = flags.to_words(flags.from_settings({**limits, **validating_every(_NEVER), "log_interval": count}))
    shortened = dataclasses.replace(config, fairseq_flags=[*config.fairseq_flags, *words, "--lr", str(_RATE)])
    logged = []

    def note_time(event: Event) -> None:
        if event["event"] == "train":
            logged.append(perf_counter())

    if launch.train(workers.plan(shortened), note_time).signal:
        raise UserError("The estimate was interrupted. Run it again.")
    return (logged[-1] - logged[0]) / count


def _update_seconds(workers: Workers, plan: Plan) -> float:
    """A first run compiles the kernels, and shows how many updates to time."""
    rough = _time_updates(workers, plan.config, 1)
    count = math.ceil((_GPU_SECONDS if plan.layout.on_gpu else _CPU_SECONDS) / max(rough, 1e-3))
    return _time_updates(workers, plan.config, min(max(count, 3), plan.args.max_update or _NEVER))


def _kept_checkpoints(updates: int, interval: float, most: int) -> int:
    """As in fairseq, an interval of 0 saves none, and a limit below 1 keeps all."""
    saved = int(updates // interval) if interval > 0 else 0
    return min(saved, most) if most > 0 else saved


def _estimate_model(sweep: Sweep, name: str, workers: Workers, jobs: int, scale: float) -> ModelEstimate:
    runs = dataclasses.replace(sweep, trial_updates=None).trial_runs() or sweep.seed_runs({})
    plan = workers.plan(next(config for config in runs.values() if config.out.parent.name == name))
    update_seconds = _update_seconds(workers, plan)

    run = plan.config.out
    epoch_length = _EPOCH_LENGTH.search((run / run_folder.LOG).read_text(encoding="utf-8"))
    assert epoch_length
    checkpoint_bytes = run_folder.checkpoint_path(run, "last").stat().st_size
    shutil.rmtree(run)

    args = plan.args
    epoch = int(epoch_length[1]) * scale
    limits = [args.max_update, args.max_epoch * epoch, args.stop_time_hours * 3600 / update_seconds]
    updates = math.ceil(min(limit for limit in limits if limit > 0))
    trial_updates = min(sweep.trial_updates or updates, updates)

    def share_of_turns(count: int) -> float:
        """The sweep has `count` runs of each model, and does `jobs` at a time."""
        return math.ceil(count * len(sweep.models) / jobs) / len(sweep.models)

    # Besides the best and the last, a run keeps the newest of those that were saved by epoch and by update.
    checkpoints = (
        2
        + _kept_checkpoints(updates, args.save_interval * epoch, args.keep_last_epochs)
        + _kept_checkpoints(updates, args.save_interval_updates, args.keep_interval_updates)
    )
    return ModelEstimate(
        name=name,
        parameters=plan.parameters,
        update_seconds=update_seconds,
        updates=updates,
        may_stop_early=args.patience > 0 or getattr(args, "stop_within", 0) > 0,
        runs=sweep.trials + sweep.seeds,
        seconds=update_seconds * (trial_updates * share_of_turns(sweep.trials) + updates * share_of_turns(sweep.seeds)),
        disk=(sweep.trials + sweep.seeds) * checkpoints * checkpoint_bytes,
    )


def estimate_sweep(sweep: Sweep, jobs: int | None, data: Sample) -> Iterator[ModelEstimate]:
    """Times each model with the settings of its first trial, on the share of the machine that one job gets."""
    shares = assign_devices(jobs, cpu="--cpu" in sweep.base.fairseq_flags)
    for name in sweep.models:
        yield _estimate_model(sweep, name, Workers(shares), len(shares), data.scale)
