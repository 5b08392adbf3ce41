"""Cutting lines of CSV or TSV into rows of cells, and writing cells that a spreadsheet takes as text."""

import csv
import logging
import re
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from cas_lstm_plugins.corpora.tables.table import Row
from cas_lstm_plugins.corpora.text import MAX_LINE_BYTES
from cas_lstm_plugins.errors import UserError

logger = logging.getLogger(__name__)

DELIMITERS = "\t;,|"  # in a tie, the one that text is least likely to hold
EXCEL_HINT = re.compile(r'"?sep=(.)"?', re.IGNORECASE)  # a first line that names the delimiter
NO_DELIMITER = "\x1f"  # for a table of one column
_QUOTED_CELL = re.compile(r'"[^"]*(""[^"]*)*"')


def _csv_reader(lines: Iterable[str], delimiter: str, strict: bool) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
    ended = (line.replace("\r", " ").replace("\0", " ") + "\n" for line in lines)
    return csv.reader(ended, delimiter=delimiter, strict=strict, skipinitialspace=delimiter != "\t")


def rough_rows(lines: Sequence[str], delimiter: str) -> list[Row]:
    """The rows of a file's first lines, whatever is wrong with their quotes. Blank rows are left out."""
    reader = _csv_reader(lines, delimiter, strict=False)
    try:
        rows = [Row(reader.line_num, cells) for cells in reader]
    except csv.Error:  # a quote that is never closed, before very long lines
        return []
    return [row for row in rows if row.filled]


def find_delimiter(lines: Sequence[str]) -> str:
    """The delimiter that cuts the largest share of a file's first lines into equally many cells."""

    def agreement(delimiter: str) -> float:
        widths = Counter(len(row.cells) for row in rough_rows(lines, delimiter))
        agreeing = max((count for width, count in widths.items() if width > 1), default=0)
        return agreeing / max(widths.total(), 1)

    return max(DELIMITERS, key=agreement)


def _may_hold_other_rows(cells: Sequence[str], delimiter: str) -> bool:
    """Two stray quotes make one cell of all the rows between them. Its first and last lines are then whole rows."""
    for column, cell in enumerate(cells):
        if "\n" in cell:
            first, *_, last = cell.split("\n")
            if first.count(delimiter) == len(cells) - 1 - column and last.count(delimiter) == column:
                return True
    return False


def _quoted_rows(lines: Iterable[str], delimiter: str, name: str, advice: str = "") -> Iterator[Row]:
    reader = _csv_reader(lines, delimiter, strict=True)
    start = 1
    warned = False
    try:
        for cells in reader:
            if reader.line_num > start and not warned and _may_hold_other_rows(cells, delimiter):
                remedy = "If those are rows of their own, put that cell in quotes, and double each quote inside it."
                logger.warning(
                    "%s, line %d: a quote opens a cell that runs over several lines. %s", name, start, remedy
                )
                warned = True
            yield Row(start, cells)
            start = reader.line_num + 1
    except csv.Error:
        raise UserError(
            f"{name}, line {start}: a cell begins with a quote and does not end with one. Put such a cell in quotes, "
            f"and double each quote inside it.{advice}"
        ) from None


class _QuoteSurvey:
    """Whether the quotes in a TSV are a CSV writer's or part of the text, judged from every line."""

    def __init__(self) -> None:
        self.width = 0
        self.uneven_line = 0  # the first that has another width than the table
        self.bare_quote = False  # one that no CSV writer would leave
        self.needed_quotes = False  # round a cell that a CSV writer must or would quote
        self.quotes_in_every_row = True

    def add(self, number: int, line: str) -> None:
        cells = line.split("\t")
        is_title = not self.width and len(cells) == 1
        if is_title or not line.strip():
            return
        self.width = self.width or len(cells)
        if len(cells) != self.width and not self.uneven_line:
            self.uneven_line = number
        if '"' not in line:
            self.quotes_in_every_row = False
            return
        for cell in cells:
            if _QUOTED_CELL.fullmatch(cell):
                self.needed_quotes |= bool(re.fullmatch(r'""|".*[",;].*"', cell))
            elif '"' in cell:
                self.bare_quote = True

    @property
    def is_csv(self) -> bool:
        """A cell that holds a tab or a line break makes the lines uneven, so those need a CSV reader too."""
        return bool(self.uneven_line) or (not self.bare_quote and (self.needed_quotes or self.quotes_in_every_row))


def _tab_rows(lines: Iterable[str], name: str) -> Iterator[Row]:
    """TSV often has bare quotes, which a CSV reader would pair up across rows. A first pass looks for those."""
    survey = _QuoteSurvey()
    with tempfile.TemporaryFile("w+", encoding="utf-8", newline="\n") as spool:
        for number, line in enumerate(lines, 1):
            survey.add(number, line)
            spool.write(f"{line}\n")
        spool.seek(0)
        spooled = (line.removesuffix("\n") for line in spool)
        if survey.is_csv:
            advice = f" If quotes are only text here, mend line {survey.uneven_line}, which has another number of tabs."
            yield from _quoted_rows(spooled, "\t", name, advice if survey.uneven_line else "")
        else:
            yield from (Row(number, line.split("\t")) for number, line in enumerate(spooled, 1))


def _single_cell_rows(lines: Iterable[str], name: str) -> Iterator[Row]:
    """Commas need no quotes in a table of one column. Unless all its quotes pair up as in CSV, they are text."""
    lines = list(lines)
    try:
        rows = list(_quoted_rows(lines, NO_DELIMITER, name))
    except UserError:
        rows = [Row(number, [line]) for number, line in enumerate(lines, 1)]
    return (Row(line, [" ".join(cells)]) for line, cells in rows)


def split_rows(lines: Iterable[str], delimiter: str, name: str) -> Iterator[Row]:
    """Every row of a delimited file, titles and blank ones included. `name` is for messages."""
    if delimiter == NO_DELIMITER:
        return _single_cell_rows(lines, name)
    if delimiter == "\t":
        return _tab_rows(lines, name)
    return _quoted_rows(lines, delimiter, name)
