"""What every kind of table offers: named or numbered columns, and rows as a stream."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.text.tables.names import language_tag, name_key

_Item = TypeVar("_Item")
SAMPLE_ROWS = 200  # this many rows decide a table's separator, header and columns
_NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?%?")
_DATE = re.compile(r"\d+[-/.]\d+[-/.]\d+([ T][\d:.+Z-]+)?")
# After +, - or @, it takes an operator, a bracket or a cell's address to compute. Ids and handles have none of these.
_FORMULA = re.compile(r"(?=.*\w)\s*(=|[-+@](.*[^\w .,:@%-]|[A-Z]{1,3}\d+$))")


class Missing(str):
    """A cell such as R's NA. It is no label and no translation, but as a text it keeps its spelling."""


class Unusable(str):
    """A blank that stands for a JSON list or an absent key. Only a column that is read is refused for it."""


ABSENT = Unusable()
SEVERAL = Unusable()


def unless_missing(cell: str) -> str:
    """A cell as a label or a translation: blank if it is a missing value."""
    return "" if isinstance(cell, Missing) else cell


def peek(
    items: Iterable[_Item], counts: Callable[[_Item], object], size: int = SAMPLE_ROWS
) -> tuple[list[_Item], Iterator[_Item]]:
    """A sample of the first items that count, and all the items."""
    ahead, every = itertools.tee(items)
    return list(itertools.islice(filter(counts, ahead), size)), every


class Row(NamedTuple):
    """The cells of a row, and the line of the file that it starts at. A file with no lines numbers its rows."""

    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        """How many cells are not blank."""
        return sum(bool(cell.strip()) for cell in self.cells)


def is_number(cell: str) -> bool:
    """Whether a cell holds a number and nothing else."""
    return bool(_NUMBER.fullmatch(cell.strip()))


def spreadsheet_row(cells: Iterable[object]) -> str:
    """One line, with no line end, of any TSV that we write. Formulas stay text in a spreadsheet, and ids still join.

    Tabs and line breaks become spaces, quotes are escaped as in CSV, and a formula gets an apostrophe in front.

    Example:
        `=1+1` and `@SUM(A1)` get the apostrophe. `-3`, `-xKq3_Zw` and `@anna` are written as they are.
    """
    texts = (re.sub(r"[\t\r\n]", " ", str(cell)) for cell in cells)
    line = io.StringIO()
    writer = csv.writer(line, delimiter="\t", lineterminator="")
    writer.writerow(f"'{text}" if _FORMULA.match(text) and not is_number(text) else text for text in texts)
    return line.getvalue()


class Table:
    """A table whose first rows have been read. Columns count from 0 here, and from 1 for users.

    Attributes:
        name: The file's name, for messages.
        header: The names of the columns. Empty if the table has none.
        sample: The first rows that are not blank, each with a cell for every column.
    """

    def __init__(self, name: str, header: Sequence[str], rows: Iterable[Row], sample_size: int = SAMPLE_ROWS) -> None:
        self.name = name
        self.header = [cell.strip() for cell in header]
        self.sample, self._rows = peek(rows, lambda row: row.cells, sample_size)

    def rows(self, columns: Sequence[int], optional: Container[int] = ()) -> Iterator[Row]:
        """Every row below the header, the sample included, with the cells of `columns`. Call it once.

        A blank row has no cells at all. A JSON object may lack the key of an `optional` column.
        """
        for line, cells in self._rows:
            for column in columns if cells else ():
                if cells[column] is SEVERAL or (cells[column] is ABSENT and column not in optional):
                    fault = "is missing" if cells[column] is ABSENT else "has several labels or values"
                    raise UserError(f"{self.name}, line {line}: {self.column_title(column)} {fault}. Give exactly one.")
            yield Row(line, [cells[column] for column in columns] if cells else [])

    @property
    def width(self) -> int:
        """The number of columns."""
        return len(self._top_row())

    def values(self, column: int) -> list[str]:
        """The sample's cells in a column, less the blank and missing ones."""
        return [value for row in self.sample if (value := unless_missing(row.cells[column]).strip())]

    def has_words(self, column: int) -> bool:
        """Whether the sample has anything but numbers, dates and blanks in a column."""
        return not all(is_number(value) or _DATE.fullmatch(value) for value in self.values(column))

    def column_title(self, column: int) -> str:
        """A column as messages name it: by its name, or else by its number."""
        return f"'{self.header[column]}'" if self.header else str(column + 1)

    def list_columns(self) -> str:
        """The columns' numbers, each with its name or its first cell, for a user to choose from."""
        cells = (" ".join(cell.split()) for cell in self._top_row()[:15])
        return ", ".join(f"{number} '{cell:.30}'" for number, cell in enumerate(cells, 1))

    def columns_in_language(self, code: str) -> list[int]:
        """The columns that are named for a language. "pt" finds "Portuguese" or "por", and failing those "pt-BR"."""
        wanted = language_tag(code)
        if not wanted:
            return []
        tags = [language_tag(name) for name in self.header]
        exact = [column for column, tag in enumerate(tags) if tag == wanted]
        more_specific = [column for column, tag in enumerate(tags) if tag[: len(wanted)] == wanted]
        less_specific = [column for column, tag in enumerate(tags) if tag == wanted[:1]]
        return exact or more_specific or less_specific

    def find_column(self, given: str) -> int:
        """The column that a user means by a number from 1, a name in any case, or a language code."""
        if given.isdecimal() and 1 <= int(given) <= self.width:
            return int(given) - 1
        columns = (
            [column for column, name in enumerate(self.header) if name == given]
            or [column for column, name in enumerate(self.header) if name_key(name) == name_key(given)]
            or [column for column, name in enumerate(self.header) if name.endswith(f".{given}")]
            or self.columns_in_language(given)
        )
        if len(columns) != 1:
            count = len(columns) or "no"
            raise UserError(f"{self.name} has {count} columns '{given}'. Give one of these: {self.list_columns()}.")
        return columns[0]

    def _top_row(self) -> Sequence[str]:
        return self.header or (self.sample[0].cells if self.sample else ())
