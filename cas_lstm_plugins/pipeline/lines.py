"""Taking in lines: checked, and a window at a time."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import TypeVar

from cas_lstm_plugins.errors import UserError

_Item = TypeVar("_Item")
_WINDOW = 2000  # lines that are sorted by length together
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_NOT_A_BYTE = re.compile(r"[\ud800-\udc7f\udd00-\udfff]")


def checked_lines(lines: Iterable[str], any_bytes: bool = False) -> Iterator[str]:
    """A caller's lines. With `any_bytes`, they may hold undecodable bytes as Python's surrogate escapes."""
    if isinstance(lines, str):
        raise UserError("Give a list of sentences, not one string: write [text].")
    for number, line in enumerate(lines, 1):
        if not isinstance(line, str) or (_NOT_A_BYTE if any_bytes else _SURROGATE).search(line):
            raise UserError(
                f"Line {number} is not text: {line!r:.60}. Give a properly decoded str; '' if it is missing."
            )
        yield line


def windows(items: Iterable[_Item], size: int = _WINDOW) -> Iterator[list[_Item]]:
    stream = iter(items)
    while window := list(itertools.islice(stream, size)):
        yield window
