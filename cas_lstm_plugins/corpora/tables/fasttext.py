"""fastText's lines, such as `__label__positive a fine film`, as a table with the columns "text" and "label"."""

import itertools
import re
from collections.abc import Container, Iterable, Iterator, Sequence

from cas_lstm_plugins.corpora.tables.names import LABEL_PREFIX
from cas_lstm_plugins.corpora.tables.table import SAMPLE_ROWS, Row, Table
from cas_lstm_plugins.errors import UserError

_LABEL = re.compile(rf"(?<!\S){LABEL_PREFIX}([^\s,;]+)(?!\S)")  # anywhere in the line, as fastText has it
_LABEL_COLUMN = 1


def is_fasttext(first_lines: Sequence[str]) -> bool:
    """Whether a file's first line with text has a label in fastText's form."""
    return any(map(_LABEL.search, first_lines[:1]))


def _row(number: int, line: str) -> Row:
    if not line.strip():
        return Row(number, [])
    labels = dict.fromkeys(_LABEL.findall(line))
    return Row(number, [_LABEL.sub("", line).strip(), " ".join(labels)])


class FastTextTable(Table):
    """A line with several labels is refused, unless only the texts are asked for."""

    def __init__(self, lines: Iterable[str], name: str) -> None:
        rows = itertools.starmap(_row, enumerate(lines, 1))
        first_rows = list(itertools.islice(rows, SAMPLE_ROWS))
        self._rows = itertools.chain(first_rows, rows)
        super().__init__(name, header=["text", "label"], sample=[row for row in first_rows if row.cells])

    def rows(self, columns: Sequence[int], optional: Container[int] = ()) -> Iterator[Row]:
        for line, cells in self._rows:
            if cells and _LABEL_COLUMN in columns and " " in cells[_LABEL_COLUMN]:
                raise UserError(
                    f"{self.name}, line {line}: has several fastText labels ({cells[_LABEL_COLUMN]:.60}), and a "
                    "classifier gives each text one. Keep one label on each line."
                )
            yield Row(line, [cells[column] for column in columns] if cells else [])
