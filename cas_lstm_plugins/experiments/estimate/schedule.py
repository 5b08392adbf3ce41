"""From the measured pace of one run to the length of whole runs, and of a sweep."""

import heapq
import math
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass

_AVERAGING_BYTES = 8  # a parameter; once averaging starts, a checkpoint has two more copies of the weights


@dataclass(frozen=True, kw_only=True)
class Pace:
    """What the parts of a run take at its real size, in seconds."""

    start_up: float  # all that happens once, the exit among it
    update: float
    validation: float  # with the save that may follow
    updates_per_epoch: int
    checkpoint_bytes: int


@dataclass(frozen=True, kw_only=True)
class RunCost:
    updates: int
    seconds: float
    least_seconds: float  # if it stops early at the first chance
    disk: int  # bytes

    def time(self, stopping_early: bool) -> float:
        return self.least_seconds if stopping_early else self.seconds

    @property
    def may_stop_early(self) -> bool:
        return self.least_seconds < self.seconds


def validation_updates(args: Namespace, updates_per_epoch: int, last: int) -> list[int]:
    """The updates after which fairseq-train, with these arguments, validates a run of `last` updates."""
    intervals = [args.validate_interval_updates, args.save_interval_updates, args.validate_interval * updates_per_epoch]
    due = {update for interval in intervals if interval > 0 for update in range(interval, last, interval)}
    return sorted(due | {last})


def _checkpoints_kept(args: Namespace, updates_per_epoch: int, last: int) -> int:
    """The best and the last, and the newest numbered ones of each kind."""
    by_epoch = last // (args.save_interval * updates_per_epoch)
    by_update = last // args.save_interval_updates if args.save_interval_updates > 0 else 0
    return 2 + min(by_epoch, args.keep_last_epochs) + min(by_update, args.keep_interval_updates)


def run_cost(args: Namespace, parameters: int, pace: Pace) -> RunCost:
    """Of a run with these arguments of fairseq-train, if it goes on to its limit."""
    time_limit = args.stop_time_hours * 3600 or math.inf
    limits = [args.max_update, args.max_epoch * pace.updates_per_epoch, time_limit / pace.update]
    last = math.ceil(min(limit for limit in limits if limit > 0))
    validations = validation_updates(args, pace.updates_per_epoch, last)

    def seconds_until(count: int) -> float:
        """The end of that many validations."""
        return pace.start_up + min(validations[count - 1] * pace.update + count * pace.validation, time_limit)

    fewest = min(args.patience + 1, len(validations)) if args.patience > 0 else len(validations)
    averages = getattr(args, "average_patience", 0) > 0 or 0 < getattr(args, "average_after", 0) < last
    checkpoint_bytes = pace.checkpoint_bytes + (_AVERAGING_BYTES * parameters if averages else 0)
    return RunCost(
        updates=last,
        seconds=seconds_until(len(validations)),
        least_seconds=seconds_until(fewest),
        disk=_checkpoints_kept(args, pace.updates_per_epoch, last) * checkpoint_bytes,
    )


def _queue_seconds(runs: Sequence[float], jobs: int) -> float:
    """Each run starts as soon as one of the `jobs` places is free."""
    ends = [0.0] * jobs
    for seconds in runs:
        heapq.heapreplace(ends, ends[0] + seconds)
    return max(ends)


def sweep_seconds(one_trial: Sequence[float], one_seed: Sequence[float], trials: int, seeds: int, jobs: int) -> float:
    """From the seconds of one trial and of one seed of each model. The seeds wait for the last trial."""
    trial_runs = [seconds for seconds in one_trial for _ in range(trials)]
    return _queue_seconds(trial_runs, jobs) + _queue_seconds([*one_seed] * seeds, jobs)
