"""Taking in lines: checking them, reading them a chunk at a time, and warning about them."""

import itertools
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar, cast

from cas_lstm_plugins.errors import UserError

logger = logging.getLogger(__name__)

_Item = TypeVar("_Item")
_CHUNK_SIZE = 2000  # lines that are sorted by length together
_WARNINGS_SHOWN = 5
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_NOT_A_BYTE = re.compile(r"[\ud800-\udc7f\udd00-\udfff]")


def rows_of(given: object) -> Iterator[object]:
    """The rows of a caller's list, stream, array, column or data frame. A row of one cell is that cell.

    Looping over a data frame or a dict would give the names of its columns, and over a string its letters.
    """
    if hasattr(given, "__array__"):
        import numpy as np

        given = np.asarray(given, dtype=object).tolist()
    if isinstance(given, str):
        raise UserError("Give a list of sentences, not one string: write [text].")
    if isinstance(given, Mapping | bytes | bytearray) or not (
        isinstance(given, Iterable) or hasattr(given, "__getitem__")
    ):
        raise UserError(f"Give a list of sentences or one column of a table, not a {type(given).__name__} object.")
    rows = cast(Iterable[object], given)
    return (row[0] if isinstance(row, list | tuple) and len(row) == 1 else row for row in rows)


def checked_lines(lines: Iterable[str], any_bytes: bool = False) -> Iterator[str]:
    """A caller's lines. With `any_bytes`, they may hold undecodable bytes as Python's surrogate escapes."""
    forbidden = _NOT_A_BYTE if any_bytes else _SURROGATE
    for number, line in enumerate(rows_of(lines), 1):
        if not isinstance(line, str) or forbidden.search(line):
            raise UserError(
                f"Line {number} is not text: {line!r:.60}. Give a properly decoded str; '' if it is missing."
            )
        yield line


def chunks(items: Iterable[_Item], size: int = _CHUNK_SIZE) -> Iterator[list[_Item]]:
    stream = iter(items)
    while chunk := list(itertools.islice(stream, size)):
        yield chunk


class LineWarnings:
    """Logs the first few warnings of each kind, and on leaving its `with` block, how many more there were."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def warn(self, line: int, kind: str, detail: str) -> None:
        self._counts[kind] += 1
        if self._counts[kind] <= _WARNINGS_SHOWN:
            logger.warning("Line %d %s: %s", line, kind, detail)

    def __enter__(self) -> "LineWarnings":
        return self

    def __exit__(self, *exception: object) -> None:
        for kind, count in self._counts.items():
            if count > _WARNINGS_SHOWN:
                logger.warning("Each of %d more lines %s.", count - _WARNINGS_SHOWN, kind)
