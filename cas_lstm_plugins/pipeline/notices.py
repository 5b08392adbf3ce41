"""Warnings about lines of input, kept to a readable number."""

import logging
from collections import Counter

logger = logging.getLogger(__name__)

_SHOWN = 5


class Notices:
    """Logs the first few warnings of each kind, and on leaving its `with` block, how many more there were."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def warn(self, line: int, kind: str, detail: str) -> None:
        self._counts[kind] += 1
        if self._counts[kind] <= _SHOWN:
            logger.warning("Line %d %s: %s", line, kind, detail)

    def __enter__(self) -> "Notices":
        return self

    def __exit__(self, *exception: object) -> None:
        for kind, count in self._counts.items():
            if count > _SHOWN:
                logger.warning("Each of %d more lines %s.", count - _SHOWN, kind)
