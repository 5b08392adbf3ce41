"""Keeping to a time limit that also has to cover the closing validation and save."""

import math
from dataclasses import dataclass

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
