"""A file of any of the labelled forms, as examples."""

import dataclasses
import itertools
import json
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from cas_lstm_plugins.corpora.labelled import tables, trees
from cas_lstm_plugins.corpora.labelled.columns import Columns, Wanted, choose, key
from cas_lstm_plugins.corpora.labelled.tables import Row
from cas_lstm_plugins.errors import UserError

logger = logging.getLogger(__name__)

BINARY_LABELS = {"0": "negative", "1": "negative", "3": "positive", "4": "positive"}
_MOST_TITLE_ROWS = 20


class Example(NamedTuple):
    line: int
    texts: tuple[str, ...]
    label: str  # empty if there is none
    parts: Sequence[tuple[str, str]] = ()  # a tree's other phrases, with their labels


class Labelled(NamedTuple):
    examples: list[Example]
    columns: list[str]  # the names of the text columns and of the label's, if they have any


def label_key(label: str) -> str:
    """Labels with the same key are one label."""
    return label.casefold()


def _label(cell: str, column: str) -> str:
    label = re.sub(r"^(-?\d+)[.,]0+$", r"\1", " ".join(cell.replace("\ufeff", "").split()))  # a spreadsheet's 1.0
    return "" if label == "-" and key(column) == "goldlabel" else label  # SNLI's annotators did not agree


def _from_rows(rows: Iterable[Row], header: Sequence[str], columns: Columns) -> Labelled:
    column = "" if columns.label is None or not header else header[columns.label]
    examples = []
    for line, cells in rows:
        label = "" if columns.label is None else _label(cells[columns.label], column)
        examples.append(Example(line, tuple(cells[n] for n in columns.texts), label))
    return Labelled(examples, [*(header[n].strip() for n in columns.texts), column.strip()] if header else [])


def _from_trees(lines: Iterable[str], name: str, binary: bool) -> Labelled:
    examples = []
    for number, line in enumerate(lines, 1):
        if line.strip():
            nodes = trees.phrases(line, f"{name}, line {number}")
            *parts, (text, label) = [(text, BINARY_LABELS.get(own, "") if binary else own) for text, own in nodes]
            examples.append(Example(number, (text,), label, parts))
    return Labelled(examples, [])


def _from_json(lines: Iterable[str], name: str, wanted: Wanted) -> Labelled:
    records = tables.json_records(lines, name)
    first = next(records)
    header = list(first[1])
    columns = choose(header, wanted, name)

    def cell(number: int, record: dict[str, Any], n: int) -> str:
        value = record.get(header[n])
        if isinstance(value, list | dict) or (n in columns.texts and header[n] not in record):
            raise UserError(
                f"{name}, line {number}: '{header[n]}' is missing or is not a single value. Mend that line."
            )
        if isinstance(value, str):  # an escape may give half a character
            return value.encode(errors="replace").decode()
        return "" if value is None else json.dumps(value)

    used = {*columns.texts, columns.label}
    rows = (
        Row(number, [cell(number, record, n) if n in used else "" for n in range(len(header))])
        for number, record in itertools.chain([first], records)
    )
    return _from_rows(rows, header, columns)


def looks_like_header(line: str, wanted: Wanted) -> bool:
    cells = tables.rough_cells(line)
    return any(map(wanted.is_name, cells)) and all(len(cell.split()) <= 3 for cell in cells)


def _header_place(rows: Sequence[Row], wanted: Wanted) -> int | None:
    """The first row with a column's name in it. A name that other rows have in that column too is a label."""
    for place, (_, cells) in enumerate(rows[:_MOST_TITLE_ROWS]):
        if sum(map(bool, map(str.strip, cells))) >= 2:
            for n in (n for n, cell in enumerate(cells) if wanted.is_name(cell)):
                again = sum(row.cells[n : n + 1] == [cells[n]] and row.cells != cells for row in rows)
                if not again or all(map(wanted.is_name, cells)) or again < len(rows) / 1000:
                    return place
    return None


def _unnamed_columns(rows: Sequence[Row], wanted: Wanted, name: str) -> Columns:
    first = rows[0].cells
    values = [Counter(label_key(row.cells[n].strip()) for row in rows) for n in range(len(first))]
    few = [n for n, own in enumerate(values) if len(own) <= len(rows) / 2]
    if not (wanted.texts or wanted.label) and len(first) == 2 and len(few) == 1 and wanted.sides != 2:
        wanted = dataclasses.replace(wanted, label=str(few[0] + 1))
    columns = choose(first, wanted, name, named=False)
    if columns.label in few and values[columns.label][label_key(first[columns.label].strip())] == 1 and len(rows) > 20:
        raise UserError(
            f"{name}, line {rows[0].line}: may be a header or an example. If it is a header, give the names in it as "
            "--text-column and --label-column; if not, add the header text,label in the columns' order."
        )
    return columns


def _is_bimpm(rows: Sequence[Row]) -> bool:
    return all(len(cells) == 4 and cells[0] in ("0", "1") and cells[3].strip().isdecimal() for _, cells in rows)


def _even(rows: Iterable[Row], width: int, named: bool, name: str) -> Iterator[Row]:
    for line, cells in rows:
        # Some programs leave out a row's last empty cells, but a row of one cell is more likely a broken line.
        if any(map(str.strip, cells[width:])) or (len(cells) < width and not (named and len(cells) > 1)):
            raise UserError(
                f"{name}, line {line}: has {len(cells)} cells, and the table has {width} columns. "
                "Put quotes round any text that holds the separator or a line break."
            )
        yield Row(line, [*cells, *[""] * (width - len(cells))])


def _one_column(lines: list[str], wanted: Wanted) -> list[Row]:
    """The rows, if there is only a column's name and texts below it, whose commas then need no quotes."""
    first, second, *_ = [*itertools.islice(filter(str.strip, lines), 2), "", ""]
    alone = wanted.is_name(first) and len(tables.rough_cells(first)) == 1 and not looks_like_header(second, wanted)
    return tables.undelimited_rows(lines) if alone else []


def _from_table(lines: list[str], name: str, wanted: Wanted) -> Labelled:
    if not wanted.needs_label and (rows := _one_column(lines, wanted)):
        return _from_rows(rows[1:], rows[0].cells, choose(rows[0].cells, wanted, name))
    rows = tables.delimited_rows(lines, name)
    place = _header_place(rows, wanted)
    if place is None:
        usual = Counter(len(row.cells) for row in rows).most_common(1)[0][0] if rows else 0
        start = next((n for n, row in enumerate(rows) if len(row.cells) > 1 or usual == 1), 0)
    else:
        start = place
    if start:
        logger.warning("%s: the table starts at line %d, and what is above that is left out.", name, rows[start].line)
    if not (rows := rows[start:]):
        return Labelled([], [])
    if place is not None:
        header = rows[0].cells
        body = (row for row in rows[1:] if row.cells != header)  # files that were joined repeat it
        return _from_rows(_even(body, len(header), True, name), header, choose(header, wanted, name))
    rows = list(_even(rows, len(rows[0].cells), False, name))
    if _is_bimpm(rows) and not (wanted.texts or wanted.label) and wanted.sides != 1:
        return _from_rows(
            (Row(line, list(map(trees.unescaped, cells))) for line, cells in rows), [], Columns([1, 2], 0)
        )
    return _from_rows(rows, [], _unnamed_columns(rows, wanted, name))


def parse(lines: Iterable[str], name: str, wanted: Wanted, binary: bool = False) -> Labelled:
    """With `binary`, a tree's labels become negative, positive, or none if it is neutral."""
    lines, head = iter(lines), []
    for line in lines:
        head.append(line)
        if line.strip():
            break
    first, everything = head[-1] if head else "", itertools.chain(head, lines)
    if tables.is_json_object(first):
        return _from_json(everything, name, wanted)
    if re.match(r"\s*(\[\s*(\{|$)|\{\s*$)", first):
        raise UserError(f"{name} is one JSON value over the whole file. Give JSON lines: one object on each line.")
    if trees.is_tree(first):
        if wanted.sides == 2 or wanted.texts or wanted.label:
            raise UserError(f"{name} holds trees, which have no columns and no pairs. Give a table instead.")
        return _from_trees(everything, name, binary)
    return _from_table(list(everything), name, wanted)
