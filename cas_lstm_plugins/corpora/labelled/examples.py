"""A file of any of the labelled forms, as examples."""

import dataclasses
import itertools
import json
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from cas_lstm_plugins.corpora.labelled import tables, trees
from cas_lstm_plugins.corpora.labelled.columns import Columns, Wanted, choose, key
from cas_lstm_plugins.corpora.labelled.headers import header_place, looks_like_header
from cas_lstm_plugins.corpora.labelled.tables import Row
from cas_lstm_plugins.errors import UserError

logger = logging.getLogger(__name__)

BINARY_LABELS = {"0": "negative", "1": "negative", "3": "positive", "4": "positive"}


class Example(NamedTuple):
    line: int
    texts: tuple[str, ...]
    label: str  # empty if there is none
    parts: Sequence[tuple[str, str]] = ()  # a tree's other phrases, with their labels
    kept: tuple[str, ...] = ()  # the cells of `Wanted.kept`


class Labelled(NamedTuple):
    examples: list[Example]
    columns: list[str]  # the names of the text columns and of the label's, if they have any
    rows: Sequence[int] = ()  # the line that each row of a table starts at, even if it is empty


def label_key(label: str) -> str:
    """Labels with the same key are one label."""
    return re.sub(r"(?<=\w)\.$", "", unicodedata.normalize("NFKC", label).casefold())


def _label(cell: str, column: str) -> str:
    label = re.sub(r"^(-?\d+)[.,]0+$", r"\1", " ".join(cell.replace("\ufeff", "").split()))  # a spreadsheet's 1.0
    return "" if label == "-" and key(column) == "goldlabel" else label  # SNLI's annotators did not agree


def _from_rows(rows: Iterable[Row], header: Sequence[str], columns: Columns) -> Labelled:
    column = "" if columns.label is None or not header else header[columns.label]
    examples = []
    for line, cells in rows:
        label = "" if columns.label is None else _label(cells[columns.label], column)
        texts, kept = (tuple(cells[n] for n in own) for own in (columns.texts, columns.kept))
        examples.append(Example(line, texts, label, kept=kept))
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

    used = {*columns.texts, columns.label, *columns.kept}
    rows = (
        Row(number, [cell(number, record, n) if n in used else "" for n in range(len(header))])
        for number, record in itertools.chain([first], records)
    )
    return _from_rows(rows, header, columns)


def _unnamed_columns(rows: Sequence[Row], wanted: Wanted, name: str) -> Columns:
    first = rows[0].cells
    values = [Counter(label_key(row.cells[n].strip()) for row in rows) for n in range(len(first))]
    few = [n for n, own in enumerate(values) if len(own) <= len(rows) / 2]
    if not (wanted.texts or wanted.label) and len(first) == 2 and len(few) == 1 and wanted.sides != 2:
        wanted = dataclasses.replace(wanted, label=str(few[0] + 1))
    columns = choose(first, wanted, name, named=False)
    if columns.label in few and values[columns.label][label_key(first[columns.label].strip())] == 1:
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


def _is_one_column(lines: list[str], wanted: Wanted) -> bool:
    """Whether there is only a column's name and texts below it, whose commas then need no quotes."""
    first, second, *_ = [*itertools.islice(filter(str.strip, lines), 2), "", ""]
    return wanted.is_name(first) and len(tables.rough_cells(first)) == 1 and not looks_like_header(second, wanted)


def _without_header(rows: list[Row], name: str, wanted: Wanted) -> Labelled:
    rows = list(_even(rows, len(rows[0].cells), False, name))
    if _is_bimpm(rows) and not (wanted.texts or wanted.label) and wanted.sides != 1:
        columns = choose(rows[0].cells, dataclasses.replace(wanted, texts=("2", "3"), label="1"), name, named=False)
        return _from_rows((Row(line, list(map(trees.unescaped, cells))) for line, cells in rows), [], columns)
    columns = _unnamed_columns(rows, wanted, name)
    if not wanted.needs_label:
        logger.warning("%s has no known header, so line %d is a text. If not, use --text-column.", name, rows[0].line)
    return _from_rows(rows, [], columns)


def _from_table(lines: list[str], name: str, wanted: Wanted) -> Labelled:
    one_column = not wanted.needs_label and _is_one_column(lines, wanted)
    every = tables.undelimited_rows(lines, name) if one_column else tables.delimited_rows(lines, name)
    if not (rows := [row for row in every if row.filled]):
        return Labelled([], [])
    place = 0 if one_column else header_place(rows, wanted)
    usual = Counter(len(row.cells) for row in rows).most_common(1)[0][0]
    start = next(n for n, row in enumerate(rows) if len(row.cells) > 1 or usual == 1) if place is None else place
    top, header = rows[start]
    if start:
        logger.warning("%s: the table starts at line %d, and what is above that is left out.", name, top)
    if place is None:
        found = _without_header(rows[start:], name, wanted)
    else:  # files that were joined repeat the header
        body = (row for row in rows[start + 1 :] if one_column or row.cells != header)
        found = _from_rows(_even(body, len(header), True, name), header, choose(header, wanted, name))
    return found._replace(rows=[row.line for row in every if row.line >= top + (place is not None)])


def parse(lines: Iterable[str], name: str, wanted: Wanted, binary: bool = False) -> Labelled:
    """With `binary`, a tree's labels become negative, positive, or none if it is neutral."""
    lines, head = iter(lines), []
    for line in lines:
        head.append(line)
        if line.strip() and any(map(str.strip, head[:-1])):
            break
    first, second, *_ = [*filter(str.strip, head), "", ""]
    everything = itertools.chain(head, lines)
    if tables.is_json_object(first) or (first.startswith(("```", "#", "//")) and tables.is_json_object(second)):
        return _from_json(everything, name, wanted)
    if tables.is_json_document(first):
        raise UserError(f"{name} is one JSON value over the whole file. Give JSON lines: one object on each line.")
    if trees.is_tree(first):
        if wanted.sides == 2 or wanted.texts or wanted.label or wanted.kept:
            raise UserError(f"{name} holds trees, which have no columns and no pairs. Give a table instead.")
        return _from_trees(everything, name, binary)
    return _from_table(list(everything), name, wanted)
