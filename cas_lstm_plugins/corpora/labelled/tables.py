"""Delimited text and JSON lines as rows of cells."""

import csv
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from cas_lstm_plugins.corpora.text import MAX_LINE_BYTES
from cas_lstm_plugins.errors import UserError

DELIMITERS = "\t;,|"  # in a tie, the one that text is least likely to hold
_HEAD = 200
_QUOTED = re.compile(r'"([^"]|"")*"')
_DECLARED = re.compile(r'"?sep=(.)"?', re.IGNORECASE)


class Row(NamedTuple):
    line: int
    cells: list[str]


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

    return max(DELIMITERS, key=agreement)


def _one_row_a_line(lines: Sequence[str]) -> list[Row] | None:
    """Tab-separated text often has bare quotes, which a CSV reader would pair up across rows and so lose those."""
    rows = [Row(number, line.split("\t")) for number, line in enumerate(lines, 1) if line.strip()]
    table = list(itertools.dropwhile(lambda row: len(row.cells) == 1, rows))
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


def delimited_rows(lines: list[str], name: str) -> list[Row]:
    """Every row that has anything in it, titles included."""
    if declared := _DECLARED.fullmatch(lines[0] if lines else ""):  # Excel's hint
        lines = ["", *lines[1:]]
    delimiter = declared[1] if declared else _delimiter(lines)
    rows = (_one_row_a_line(lines) if delimiter == "\t" else None) or _quoted_rows(lines, delimiter, name)
    return [row for row in rows if any(map(str.strip, row.cells))]


def undelimited_rows(lines: Sequence[str]) -> list[Row]:
    """The rows of a table of one column."""
    try:
        rows = list(_quoted_rows(lines, "\x1f", ""))
    except UserError:  # its quotes are text
        rows = [Row(number, [line]) for number, line in enumerate(lines, 1)]
    return [Row(line, [" ".join(cells)]) for line, cells in rows if any(map(str.strip, cells))]


def rough_cells(line: str) -> list[str]:
    """A line cut at every character that could be a delimiter."""
    return re.split(f"[{DELIMITERS}]", line)


def is_json_object(line: str) -> bool:
    return bool(re.match(r'\s*\{\s*"', line))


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
