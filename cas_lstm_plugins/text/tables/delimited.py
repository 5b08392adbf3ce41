"""Tables that are a grid of cells: how CSV, TSV and Markdown are cut into rows, and which row is the header."""

import csv
import itertools
import logging
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.text.files.reading import MAX_LINE_BYTES
from cas_lstm_plugins.text.tables.table import SAMPLE_ROWS, Missing, Row, Table, is_number, peek

logger = logging.getLogger(__name__)

NameCounter = Callable[[Sequence[str]], int]  # how many of some cells are names that a header would have
DELIMITERS = "\t;,|"  # in a tie, the one that text is least likely to hold
EXCEL_HINT = re.compile(r'"?sep=(.)"?', re.IGNORECASE)  # a first line that names the delimiter
_ONE_COLUMN = "\x1f"  # a delimiter that text does not hold
_MOST_TITLE_ROWS = 20
# As R, pandas, SQL and Excel write them.
_MISSING = {"NA", "NaN", "nan", "<NA>", "NULL", "\\N", "#N/A", "#NV", "#VALUE!", "#REF!", "#NAME?", "#DIV/0!"}
_MARKDOWN_RULE = re.compile(r"(?=.*\|)(?=\|.*-|.*--)[ |:-]+")
_QUOTES = re.compile(r'(?P<round>"[^"]+")|(?P<doubled>"(?:[^"]|"")*")|(?P<open>"(?:[^"]|"")*)|(?P<bare>.*)')
_QUOTING = "Put such a cell in quotes, and double each quote inside it, or save the table as .xlsx or JSON lines."


def with_missing(cells: list[str], written: str = "") -> list[str]:
    """`cells` with their missing values marked. R writes the text NA in quotes, which `written` would show."""
    if _MISSING.isdisjoint(cells):
        return cells
    return [Missing(cell) if cell in _MISSING and f'"{cell}"' not in written else cell for cell in cells]


def _csv_rows(lines: Iterable[str], delimiter: str, strict: bool) -> Iterator[tuple[Row, str]]:
    """Each row, and its text as it is written."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
    ended, written = itertools.tee(line.replace("\r", " ").replace("\0", " ") + "\n" for line in lines)
    reader = csv.reader(ended, delimiter=delimiter, strict=strict, skipinitialspace=delimiter != "\t")
    done = 0
    for cells in reader:
        yield Row(done + 1, cells), "".join(itertools.islice(written, reader.line_num - done))
        done = reader.line_num


def rough_rows(lines: Sequence[str], delimiter: str) -> list[Row]:
    """The rows of a file's first lines, whatever is wrong with their quotes. Blank rows are left out."""
    try:
        return [row for row, _ in _csv_rows(lines, delimiter, strict=False) if row.filled]
    except csv.Error:  # a quote that is never closed, before very long lines
        return []


def find_delimiter(lines: Sequence[str]) -> str:
    """The delimiter that cuts the largest share of a file's first lines into equally many cells."""

    def agreement(delimiter: str) -> float:
        widths = Counter(len(row.cells) for row in rough_rows(lines, delimiter))
        agreeing = max((count for width, count in widths.items() if width > 1), default=0)
        return agreeing / max(widths.total(), 1)

    return max(DELIMITERS, key=agreement)


def markdown_header(lines: Sequence[str], delimiter: str) -> list[str] | None:
    """The cells above the rule, if a file's first lines are a Markdown table's."""
    neighbours = itertools.pairwise(lines[:_MOST_TITLE_ROWS] if delimiter == "|" else [])
    above = [line for line, below in neighbours if _MARKDOWN_RULE.fullmatch(below)]
    return next((row.cells for row in _markdown_rows(above)), None)


def _markdown_rows(lines: Iterable[str]) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        if not _MARKDOWN_RULE.fullmatch(line):
            cells = re.split(r"(?<!\\)\|", re.sub(r"^\||(?<!\\)\|$", "", line.strip()))
            yield Row(number, with_missing([cell.strip().replace("\\|", "|") for cell in cells]))


def _holds_rows(cells: Sequence[str], column: int, delimiter: str, seen: set[tuple[int, str]], quoted: bool) -> bool:
    """Two stray quotes make one cell of all the rows between them. Unlike prose, rows have no space after a comma.

    `seen` has the first rows' cells by column, and `quoted` says whether any earlier cell was in quotes.
    """
    separator = re.compile("\t" if delimiter == "\t" else rf"{re.escape(delimiter)}(?! |$|\d{{3}}\b)")
    lines = [line for line in cells[column].split("\n") if line.strip()]
    rows = list(map(separator.split, lines))
    if len(rows) < 2:
        return False
    has_labels = seen & {*enumerate(rows[0][1:], column + 1), *enumerate(rows[-1][:-1][:column])}
    fit = len(rows) > 3 and all(line.count(delimiter) == len(cells) - 1 > 0 for line in lines[1:-1])
    are_separated = 2 * sum(len(row) > 1 for row in rows) >= len(rows)
    # A program that quotes cells leaves no stray quote, so in its files it takes more to show one.
    return bool(has_labels) or (fit and are_separated if quoted else fit or are_separated)


def _quoted_rows(lines: Iterable[str], delimiter: str, name: str) -> Iterator[Row]:
    next_line = 1
    seen: set[tuple[int, str]] = set()
    has_quotes = False
    try:
        for (line, cells), written in _csv_rows(lines, delimiter, strict=True):
            next_line = line + written.count("\n")
            spanning = range(len(cells)) if next_line > line + 1 else ()
            if any(_holds_rows(cells, column, delimiter, seen, has_quotes) for column in spanning):
                raise UserError(
                    f"{name}, line {line}: a cell begins with a quote, and takes in what look like rows of their own, "
                    f"down to line {next_line - 1}. {_QUOTING}"
                )
            has_quotes = has_quotes or written.startswith('"') or f'{delimiter}"' in written
            seen.update(enumerate(cells) if line <= SAMPLE_ROWS else ())
            yield Row(line, with_missing(cells, written))
    except csv.Error:
        raise UserError(
            f"{name}, line {next_line}: a cell begins with a quote and does not end with one. {_QUOTING}"
        ) from None


def _has_csv_quotes(lines: Iterable[str], delimiter: str, name: str) -> bool:
    """Whether a program put a file's quotes there. It quotes every text, or else exactly the cells that need it."""
    kinds: Counter[str | None] = Counter()
    widths: set[int] = set()
    marks = {",", ";"}  # those that every quoted cell has and no other, as when Excel saves a file
    first_quoted = 0
    for number, line in enumerate(lines, 1):
        cells = line.split(delimiter)
        if not line.strip() or (len(cells) == 1 and not widths and delimiter != _ONE_COLUMN):  # a title
            continue
        widths.add(len(cells))
        kinds["row with none"] += not any(cell.startswith('"') or cell == "NA" for cell in cells)
        for cell in cells:
            kind = quotes.lastgroup if '"' in cell and (quotes := _QUOTES.fullmatch(cell)) else None
            kinds[kind] += 1
            kinds["unlike speech"] += kind == "round" and not cell.endswith(',"')
            first_quoted = first_quoted or (number if kind else 0)
            if marks and (kind == "round" or not (kind or kinds["open"])):
                marks = {mark for mark in marks if (mark in cell) == bool(kind)}
    are_needed = kinds["doubled"] or (kinds["round"] and marks)
    # A tab or a line break inside a cell makes the lines uneven, unless there is only one column.
    if not kinds["row with none"] or (kinds["open"] and (len(widths) > 1 or (widths == {1} and are_needed))):
        return True
    is_csv = bool(are_needed and not kinds["open"] and not kinds["bare"])
    may_span_lines = widths == {1} and kinds["open"] and kinds["bare"] and marks
    may_be_speech = widths != {1} and is_csv and not kinds["doubled"] and kinds["unlike speech"] < 3
    if may_span_lines or may_be_speech:
        raise UserError(
            f"{name}, line {first_quoted}: the quotes may be part of the text, or may have been added when the file "
            "was saved. Save it as .xlsx, as JSON lines, or as CSV with several columns."
        )
    return is_csv


def _judged_rows(lines: Iterable[str], delimiter: str, name: str) -> Iterator[Row]:
    """TSV and single columns need no quotes, so theirs are often text. A first pass looks at them all."""
    with tempfile.TemporaryFile("w+", encoding="utf-8", newline="\n") as spool:

        def spooled() -> Iterator[str]:
            spool.seek(0)
            return (line.removesuffix("\n") for line in spool)

        spool.writelines(f"{line}\n" for line in lines)
        if _has_csv_quotes(spooled(), delimiter, name):
            yield from _quoted_rows(spooled(), delimiter, name)
        else:
            yield from (Row(number, with_missing(line.split(delimiter))) for number, line in enumerate(spooled(), 1))


def _cells_seen_once(row: Row, rows: Sequence[Row]) -> list[str]:
    """A cell that other rows have in the same column is a value, such as a label, and not the column's name."""
    others = {pair for other in rows if other.cells != row.cells for pair in enumerate(other.cells)}
    return [cell for column, cell in enumerate(row.cells) if (column, cell) not in others]


def find_header(rows: Sequence[Row], count_names: NameCounter) -> Row | None:
    """The header among a file's first rows that are not blank, if it has one.

    The first row with two names is the header. One name is enough only where no example could be lost by it: below
    nothing but narrower rows, or below the first blank line.
    """
    if all(row.filled == 1 for row in rows):
        return rows[0] if rows and count_names(rows[0].cells) else None
    with_one_name = []
    for position, row in enumerate(rows[:_MOST_TITLE_ROWS]):
        if row.filled < 2 or not count_names(row.cells):
            continue
        names = count_names(_cells_seen_once(row, rows))
        if names > 1:
            return row
        above = rows[:position]
        if names and (all(title.filled < row.filled for title in above) or above[-1].line == position < row.line - 1):
            with_one_name.append(row)
    return max(with_one_name, key=lambda row: row.filled, default=None)


def _fitted(rows: Iterable[Row], top: Row, has_header: bool, name: str) -> Iterator[Row]:
    """The rows from `top` on that are not the header, each as wide as the table, or with no cells if it is blank."""
    width = len(top.cells)
    for line, cells in rows:
        # Files that were joined repeat the header. In a single column, that may as well be a text.
        if line < top.line or (has_header and cells == top.cells and (width > 1 or line == top.line)):
            continue
        # Some programs leave out a row's last empty cells, but a row of one cell is more likely a broken line.
        fewest = min(2, width) if has_header else width
        if not any(map(str.strip, cells)):
            yield Row(line, [])
        elif len(cells) >= fewest and not any(map(str.strip, cells[width:])):
            yield Row(line, cells[:width] + [""] * (width - len(cells)))
        elif cells[0].startswith("```"):
            raise UserError(f"{name}, line {line}: a code fence is no row of the table. Remove it.")
        else:
            raise UserError(
                f"{name}, line {line}: has {len(cells)} cells, and the table has {width} columns. "
                "Put quotes round any text that holds the separator or a line break."
            )


def grid_table(rows: Iterable[Row], name: str, count_names: NameCounter, one_column: bool) -> Table:
    """The table in rows of cells. Titles above it are left out. The arguments are those of `opening.open_table`."""
    sample, rows = peek(rows, lambda row: row.filled)
    if not sample:
        return Table(name, [], [])
    header = find_header(sample, count_names)
    # A spreadsheet pads a title with blank cells. Where one column would do, such a row may be an example.
    wide = [row for row in sample if (len(row.cells) if one_column else row.filled) > 1]
    top = header or (wide[0] if 2 * len(wide) >= len(sample) else sample[0])
    if top is not sample[0]:
        logger.warning("%s: the table starts at line %d, and what is above that is left out.", name, top.line)
    if header and count_names(header.cells) == 1:
        seen_once = _cells_seen_once(header, sample)
        if any(is_number(cell) or cell not in seen_once for cell in header.cells if cell.strip()):
            logger.warning("%s: line %d is read as the header. If it is an example, add a header.", name, top.line)
    return Table(name, header.cells if header else [], _fitted(rows, top, bool(header), name))


def delimited_table(lines: Iterable[str], name: str, count_names: NameCounter, one_column: bool) -> Table:
    """The table in CSV, TSV or Markdown. The arguments are those of `opening.open_table`."""
    head, lines = peek(lines, str.strip)
    delimiter = find_delimiter(head)
    if head and (hint := EXCEL_HINT.fullmatch(head[0])) and hint[1] not in '"\r ':
        delimiter = hint[1]
        lines = ("" if line is head[0] else line for line in lines)
    elif one_column and (rough := rough_rows(head, delimiter)):
        begins_with_name = len(rough[0].cells) == 1 and count_names(rough[0].cells)
        if begins_with_name and not any(row.filled > 1 and count_names(row.cells) for row in rough[1:2]):
            delimiter = _ONE_COLUMN
    if header := markdown_header(head, delimiter):
        return grid_table(_markdown_rows(lines), name, lambda cells: 2 * (cells == header), one_column)
    read = _judged_rows if delimiter in ("\t", _ONE_COLUMN) else _quoted_rows
    return grid_table(read(lines, delimiter, name), name, count_names, one_column)
