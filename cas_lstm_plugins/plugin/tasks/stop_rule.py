"""When a run stops: early stopping that survives a resume, signals, and a time limit that covers the closing save."""

import logging
import math
import signal
import threading
from dataclasses import dataclass, field
from typing import Any

from cas_lstm_plugins.plugin.optim.plateau import is_gain

logger = logging.getLogger(__name__)

_LARGEST_GUESS = 0.25  # of the limit
_SAFETY_FACTOR = 1.25


@dataclass
class Clock:
    """All times are seconds of training, counted across resumes."""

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
    """What decides that a run ends: its patience, its clock and signals. `patches.hooks` asks after each update."""

    best: float | None = None  # the last score that counted as a gain
    validations_since_best: int = 0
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
