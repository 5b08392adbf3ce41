"""Delimited text and JSON lines as rows of cells."""

import csv
import itertools
import json
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from cas_lstm_plugins.corpora.text import MAX_LINE_BYTES
from cas_lstm_plugins.errors import UserError

logger = logging.getLogger(__name__)

_DELIMITERS = "\t;,|"  # in a tie, the one that text is least likely to hold
_HEAD = 200
_QUOTED = re.compile(r'"([^"]|"")*"')
_DECLARED = re.compile(r'"?sep=(.)"?', re.IGNORECASE)


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def _reader(lines: Iterable[str], delimiter: str, strict: bool) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
    ended = (line.replace("\r", " ").replace("\0", " ") + "\n" for line in lines)
    return csv.reader(ended, delimiter=delimiter, strict=strict, skipinitialspace=delimiter != "\t")


def _delimiter(lines: Sequence[str]) -> str:
    """The one that cuts the most rows into equally many cells."""
    head = list(itertools.islice(filter(str.strip, lines), _HEAD))

    def agreement(delimiter: str) -> float:
        widths = Counter(map(len, _reader(head, delimiter, strict=False)))
        return max((count for width, count in widths.items() if width > 1), default=0) / max(widths.total(), 1)

    return max(_DELIMITERS, key=agreement)


def _one_row_a_line(lines: Sequence[str]) -> list[Row] | None:
    """Tab-separated text often has bare quotes, which a CSV reader would pair up across rows and so lose those."""
    rows = [Row(number, line.split("\t")) for number, line in enumerate(lines, 1)]
    table = list(itertools.dropwhile(lambda row: len(row.cells) == 1, (row for row in rows if row.filled)))
    if len({len(row.cells) for row in table}) != 1:
        return None
    if all(_QUOTED.fullmatch(cell) for row in table for cell in row.cells if cell.startswith('"')):
        for row in table:
            row.cells[:] = (cell[1:-1].replace('""', '"') if cell.startswith('"') else cell for cell in row.cells)
    return rows


def _quoted_rows(lines: Sequence[str], delimiter: str, name: str) -> Iterator[Row]:
    reader, start = _reader(lines, delimiter, strict=True), 1
    try:
        for cells in reader:
            yield Row(start, cells)
            start = reader.line_num + 1
    except csv.Error:
        raise UserError(
            f"{name}, line {start}: a cell begins with a quote and does not end with one. Put such a cell in quotes, "
            "and double each quote inside it."
        ) from None


def _warn_of_swallowed_rows(rows: Sequence[Row], lines: Sequence[str], delimiter: str, name: str) -> None:
    """Two stray quotes make one cell of all the rows between them. Its first line then looks like the other rows."""
    long = {row.line: row for row in rows if any("\n" in cell for cell in row.cells)}
    usual = {place for row in rows if row.line not in long for place in enumerate(row.cells)} if long else set()
    for row in long.values():
        alone = lines[row.line - 1].split(delimiter)
        if len(alone) == len(row.cells) and (len(alone) == 1 or usual & {own for own in enumerate(alone) if own[1]}):
            remedy = "If those are rows of their own, put that cell in quotes, and double each quote inside it."
            logger.warning("%s, line %d: a quote opens a cell that runs over several lines. %s", name, row.line, remedy)
            return


def declares_delimiter(line: str) -> bool:
    return bool(_DECLARED.fullmatch(line))


def delimited_rows(lines: list[str], name: str) -> list[Row]:
    """Every row, titles and empty ones included."""
    if declared := _DECLARED.fullmatch(lines[0] if lines else ""):  # Excel's hint
        lines = ["", *lines[1:]]
    delimiter = declared[1] if declared else _delimiter(lines)
    rows = (_one_row_a_line(lines) if delimiter == "\t" else None) or list(_quoted_rows(lines, delimiter, name))
    _warn_of_swallowed_rows(rows, lines, delimiter, name)
    return rows


def undelimited_rows(lines: Sequence[str], name: str) -> list[Row]:
    """The rows of a table of one column."""
    try:
        rows = list(_quoted_rows(lines, "\x1f", ""))
    except UserError:  # its quotes are text
        rows = [Row(number, [line]) for number, line in enumerate(lines, 1)]
    _warn_of_swallowed_rows(rows, lines, "\x1f", name)
    return [Row(line, [" ".join(cells)]) for line, cells in rows]


def rough_cells(line: str) -> list[str]:
    """A line cut at every character that could be a delimiter."""
    return re.split(f"[{_DELIMITERS}]", line)


def is_json_object(line: str) -> bool:
    return bool(re.match(r'\s*\{\s*"', line))


def is_json_document(line: str) -> bool:
    """Whether this begins one value that takes the whole file."""
    return bool(re.match(r"\s*(\[\s*(\{|$)|\{\s*$)", line))


def json_records(lines: Iterable[str], name: str) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                record = json.loads(line, strict=False)
            except (ValueError, RecursionError):
                record = None
            if not isinstance(record, dict):
                raise UserError(f"{name}, line {number}: not a JSON object. Put one whole object on each line.")
            yield number, record
