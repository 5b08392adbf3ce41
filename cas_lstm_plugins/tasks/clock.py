"""Keeping to a time limit that also has to cover the closing validation and save."""

import math
from dataclasses import dataclass

_MOST_GUESSED = 0.25  # of the limit


@dataclass
class Clock:
    """All times are seconds of training, counted across resumes."""

    closing: float | None = None  # how long the last validation and save took
    _resumed_at: float | None = None
    _last_update: float = 0.0
    _fastest_update: float = math.inf

    def updated(self, now: float) -> None:
        if self._resumed_at is not None:
            self._last_update = now - self._resumed_at
            self._fastest_update = min(self._fastest_update, self._last_update)

    def training_again(self, now: float, closing: float | None) -> None:
        self._resumed_at, self.closing = now, closing or self.closing

    def must_stop(self, now: float, limit: float, validating_now: bool, validation_size: float) -> bool:
        """Whether one more update would be too many. Until a validation has been timed, it is taken to last as long as
        `validation_size` updates.
        """
        guess = min(validation_size * self._fastest_update, _MOST_GUESSED * limit) if self._last_update else 0
        return now + self._last_update + (1 + validating_now) * 1.25 * (self.closing or guess) >= limit
