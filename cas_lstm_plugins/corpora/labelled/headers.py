"""Telling a table's header from its titles and its examples."""

from collections.abc import Sequence

from cas_lstm_plugins.corpora.labelled.columns import Wanted
from cas_lstm_plugins.corpora.labelled.tables import Row, rough_cells

MOST_TITLE_ROWS = 20


def looks_like_header(line: str, wanted: Wanted) -> bool:
    cells = rough_cells(line)
    return any(map(wanted.is_name, cells)) and all(len(cell.split()) <= 3 for cell in cells)


def _is_a_value(rows: Sequence[Row], cells: list[str], n: int) -> bool:
    """Whether other rows have this cell in its column too, as they would a label."""
    again = sum(row.cells[n : n + 1] == [cells[n]] and row.cells != cells for row in rows)
    return bool(cells[n].strip()) and again >= len(rows) / 1000


def header_place(rows: Sequence[Row], wanted: Wanted) -> int | None:
    """Of the first rows, the one with the most names of columns in it."""
    found = []
    for place, row in enumerate(rows[:MOST_TITLE_ROWS]):
        names = [n for n, cell in enumerate(row.cells) if wanted.is_name(cell)]
        if not names or row.filled < 2:
            continue
        values = {n for n in range(len(row.cells)) if _is_a_value(rows, row.cells, n)}
        # A column may be named for one of its labels, but that is too weak a reason to leave out the rows above.
        if not values or (not place and (len(names) == len(row.cells) or set(names) - values)):
            found.append((len(names), row.filled, -place))
    return -max(found)[2] if found else None
