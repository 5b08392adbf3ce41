"""When a run ends: its patience, its goal, its time limit and signals.

fairseq forgets its patience on resume, spends some on a run's closing validation, cannot be asked to stop, and starts
its last validation only when its time is up. All of that is decided in `validate_and_save`, which its training script
calls after every update. It is wrapped here, so that it asks the task's `StopRule`.
"""

import functools
import inspect
import logging
import math
import signal
import sys
import threading
import traceback
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from fairseq import checkpoint_utils
from fairseq.trainer import Trainer

from cas_lstm_plugins.plugin.patches.fixes import on_any_rank
from cas_lstm_plugins.plugin.patches.patching import replace, replaced, require

logger = logging.getLogger(__name__)


def is_gain(score: float, best: float | None, maximize: bool, min_gain: float) -> bool:
    """Whether `score` beats `best` by more than the share `min_gain` of it. The plateau schedule asks too."""
    if best is None:
        return True
    if not math.isfinite(best):  # such as a perplexity that overflowed, of which no share can be taken
        return math.isfinite(score)
    gain = score - best if maximize else best - score
    return gain > min_gain * abs(best)


_LARGEST_GUESS = 0.25  # of the limit
_SAFETY_FACTOR = 1.25


@dataclass
class Clock:
    """Keeps to a time limit that also has to cover the closing validation and save.

    All times are seconds of training, counted across resumes.
    """

    closing: float | None = None  # how long the last validation and save took
    _resumed_at: float | None = None
    _last_update: float = 0.0
    _fastest_update: float = math.inf

    def updated(self, now: float) -> None:
        """Note that an update has just ended."""
        if self._resumed_at is not None:
            self._last_update = now - self._resumed_at
            self._fastest_update = min(self._fastest_update, self._last_update)

    def training_again(self, now: float, closing: float | None) -> None:
        """Note that the next update begins, after a validation and save that took `closing`, if there was one."""
        self._resumed_at = now
        self.closing = closing or self.closing

    def must_stop(self, now: float, limit: float, validating_now: bool, validation_size: float) -> bool:
        """Whether one more update would be too many. Until a validation has been timed, it is taken to last as long as
        `validation_size` updates.
        """
        guess = min(validation_size * self._fastest_update, _LARGEST_GUESS * limit) if self._last_update else 0
        validations_left = 2 if validating_now else 1
        closing_time = validations_left * _SAFETY_FACTOR * (self.closing or guess)
        return now + self._last_update + closing_time >= limit


@dataclass
class StopRule:
    """What decides that a run ends: its patience, its goal, its clock and signals. It is asked after each update."""

    best: float | None = None  # the last score that counted as a gain
    validations_since_best: int = 0
    above_bound: float = math.inf  # nats from a grammar's lower bound at the last validation, if the run has that goal
    clock: Clock = field(default_factory=Clock)
    interrupted: bool = False
    hours_used_up: float = 0.0  # the time limit, if that is what ends the run
    last_validated: int = -1  # an update that overflows in fp16 leaves the count where it was
    _replaced_handlers: dict[int, Any] = field(default_factory=dict)

    def out_of_patience(self, score: float | None, checkpoint_config: Any, min_gain: float = 0.0) -> bool:
        """Record a scheduled validation, and say whether it was the last. `min_gain` is a share of the best score."""
        if score is None:
            return False
        if is_gain(score, self.best, checkpoint_config.maximize_best_checkpoint_metric, min_gain):
            self.best = float(score)
            self.validations_since_best = 0
        else:
            self.validations_since_best += 1
        exhausted = 0 < checkpoint_config.patience <= self.validations_since_best
        if exhausted:
            logger.info("stopping early: no gain in the last %d validations", self.validations_since_best)
        return exhausted

    def listen_for_signals(self) -> None:
        """Let Ctrl-C or SIGTERM end the run after this update, validated and saved. A second Ctrl-C ends it at once."""

        def interrupt(number: int, frame: Any) -> None:
            self.interrupted = True
            if number == signal.SIGINT:
                signal.signal(signal.SIGINT, signal.default_int_handler)

        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._replaced_handlers[number] = signal.signal(number, interrupt)

    def stop_listening(self) -> None:
        """Give the signals back to the handlers that they had before, once nothing is left to act on them."""
        for number, handler in self._replaced_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        self._replaced_handlers.clear()


# Making fairseq's training script obey the rule.


@dataclass(frozen=True)
class _Due:
    """What a run that was not stopping would do after this update."""

    validation: bool
    save: bool


def _is_multiple(count: int, interval: int) -> bool:
    return interval > 0 and count % interval == 0


def _what_is_due(cfg: Any, updates: int, epoch: int, end_of_epoch: bool) -> _Due:
    save = _is_multiple(updates, cfg.checkpoint.save_interval_updates)
    validation = _is_multiple(updates, cfg.dataset.validate_interval_updates)
    if end_of_epoch:
        return _Due(
            validation=validation or _is_multiple(epoch, cfg.dataset.validate_interval),
            save=save or _is_multiple(epoch, cfg.checkpoint.save_interval),
        )
    return _Due(validation=validation or save, save=save)


@functools.cache
def _validation_cost(trainer: Any, *subsets: str) -> float:
    """In updates, at most: a batch costs less to validate than to train on."""
    if trainer.cfg.dataset.disable_validation:
        return 0
    batches = sum(len(trainer.get_valid_iterator(subset)) for subset in subsets)
    return batches * trainer.task.cfg.batch_pieces / trainer.cfg.optimization.update_freq[0]


def _must_stop(cfg: Any, trainer: Any, subsets: list[str], validating: bool) -> bool:
    """Whether any rank has had a signal or is out of time. The task's `stop_rule` records which."""
    rule = trainer.task.stop_rule
    now = trainer._local_cumulative_training_time()
    hours = cfg.optimization.stop_time_hours
    rule.clock.updated(now)
    out_of_time = hours > 0 and rule.clock.must_stop(now, hours * 3600, validating, _validation_cost(trainer, *subsets))
    interrupted, out_of_time = on_any_rank([rule.interrupted, out_of_time], trainer)
    if interrupted:
        rule.interrupted = True
    if out_of_time:
        logger.info("stopping, to validate and save within the time limit")
        rule.hours_used_up = hours
    return interrupted or out_of_time


def _should_stop_early(trainer: Any, scheduled: bool, cfg: Any, score: float | None) -> bool:
    """fairseq calls this between validating and saving. A validation that only closes the run counts for nothing."""
    if not scheduled:
        return False
    min_gain = trainer.task.cfg.min_gain
    if score is not None and hasattr(trainer.lr_scheduler, "validated"):
        trainer.lr_scheduler.validated(score, min_gain)
        trainer.lr_step_update()
    rule = trainer.task.stop_rule
    is_close_enough = rule.above_bound <= getattr(trainer.task.cfg, "stop_within", 0)
    if is_close_enough:
        logger.info("stopping early: close enough to the lower bound")
    return rule.out_of_patience(score, cfg.checkpoint, min_gain) or is_close_enough


def _is_worth_saving(cfg: Any, score: float) -> bool:
    """After a validation between two scheduled saves. fairseq looks for a new best only when it saves."""
    best = getattr(checkpoint_utils.save_checkpoint, "best", None)
    if best is None or cfg.checkpoint.save_interval_updates <= 0 or cfg.checkpoint.keep_best_checkpoints > 0:
        return True
    return score >= best if cfg.checkpoint.maximize_best_checkpoint_metric else score <= best


@functools.cache
def _wrap_validate_and_save(script: ModuleType) -> None:
    stock = require(script, "validate_and_save")
    require(script, "should_stop_early")
    require(Trainer, "_local_cumulative_training_time")

    def validate_and_save(cfg: Any, trainer: Any, task: Any, epoch_itr: Any, subsets: Any, end_of_epoch: bool) -> Any:
        rule = getattr(task, "stop_rule", None)
        if rule is None:
            return stock(cfg, trainer, task, epoch_itr, subsets, end_of_epoch)
        started = trainer._local_cumulative_training_time()
        updates = trainer.get_num_updates()
        due = _what_is_due(cfg, updates, epoch_itr.epoch, end_of_epoch)
        scheduled = due.validation and updates != rule.last_validated
        if scheduled:
            rule.last_validated = updates

        stopping = _must_stop(cfg, trainer, subsets, scheduled)
        if stopping and rule.interrupted and not scheduled:  # the kill that follows may not wait for the validation
            checkpoint_utils.save_checkpoint(cfg.checkpoint, trainer, epoch_itr, None)
        last_epoch_ends = end_of_epoch and epoch_itr.epoch == cfg.optimization.max_epoch
        if stopping or (last_epoch_ends and not (scheduled and due.save)):
            cfg.optimization.max_update = updates  # of fairseq's ways to stop, this one validates and saves

        if hasattr(trainer.lr_scheduler, "validated"):
            trainer.lr_scheduler.follows_task = True
        with replaced(script, "should_stop_early", functools.partial(_should_stop_early, trainer, scheduled)):
            scores, stop = stock(cfg, trainer, task, epoch_itr, subsets, end_of_epoch)

        validated = scores[0] is not None
        if validated and not (due.save or stop) and _is_worth_saving(cfg, scores[0]):
            checkpoint_utils.save_checkpoint(cfg.checkpoint, trainer, epoch_itr, scores[0])
        ended = trainer._local_cumulative_training_time()
        rule.clock.training_again(ended, ended - started if validated else None)
        if stop:
            rule.stop_listening()
        return scores, stop

    replace(script, "validate_and_save", validate_and_save)


def take_over_stopping() -> bool:
    """Let the task's `stop_rule` decide when the run ends. A task calls this when an epoch begins.

    Returns:
        Whether the caller runs inside fairseq's training script. In anybody else's loop nothing acts on the rule.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        # The script may run as `__main__`, so its spec says what it is, and its name says where it is.
        if getattr(frame.f_globals.get("__spec__"), "name", None) == "fairseq_cli.train":
            _wrap_validate_and_save(sys.modules[frame.f_globals["__name__"]])
            return True
    return False
