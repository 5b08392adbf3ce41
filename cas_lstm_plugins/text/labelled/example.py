"""What the readers of labelled text return."""

from collections.abc import Sequence
from typing import NamedTuple


class Example(NamedTuple):
    """One labelled text, or pair of texts."""

    line: int  # in a folder, the file's number
    texts: tuple[str, ...]
    label: str  # empty if there is none
    parts: Sequence[tuple[str, str]] = ()  # a tree's other phrases, with their labels
    kept: tuple[str, ...] = ()  # the cells of `ColumnSpec.kept`
    file: str = ""  # if it has a file to itself

    def place(self, name: str) -> str:
        """Where it is in the file or folder called `name`, for messages."""
        return self.file or f"{name}, line {self.line}"


class Labelled(NamedTuple):
    """The contents of a labelled file or folder."""

    examples: list[Example]
    columns: list[str]  # the names of the text columns and then of the label's, if they have any
    rows: Sequence[int] = ()  # the line that each row starts at, even if it is blank
