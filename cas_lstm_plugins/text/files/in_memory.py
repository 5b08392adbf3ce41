"""A Python caller's text, as what the readers take for a file. So a list gives exactly what its file would.

Wherever a path may be given, so may a list, an iterator, an array, a column, a dict of columns, a list of dicts, or a
table of pandas, Polars, Arrow or Hugging Face. A `str` by itself is always a path. None of those libraries is imported.
"""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeAlias, cast

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.records import as_path
from cas_lstm_plugins.text.files.lines import checked_lines, rows_of
from cas_lstm_plugins.text.files.reading import InMemory
from cas_lstm_plugins.text.files.segments import one_line


class Frame(Protocol):
    """A data frame or a data set, which gives a column by its name."""

    def __getitem__(self, name: str, /) -> object: ...


PathLike: TypeAlias = str | os.PathLike[str]
Text: TypeAlias = PathLike | Iterable[object] | Frame
_Columns: TypeAlias = dict[str, list[object]]

_WIDEST_ROW = 3  # two texts and a label
_LABELLED = {2: ("text", "label"), 3: ("sentence1", "sentence2", "label")}


def _is_missing(value: object) -> bool:
    return value is None or type(value).__name__ in ("NAType", "NaTType") or (type(value) is float and value != value)


def _json_value(value: object) -> object:
    """For what JSON has no type for: numpy's numbers and arrays, pandas's missing values, dates."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return None if _is_missing(value) else str(value)


def is_sequence(value: object) -> bool:
    """Whether this holds several items, unlike a string or a record."""
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def _file_path(given: PathLike, name: str) -> Path:
    if "\n" in str(given) or len(str(given)) > 4096:
        raise UserError(f"{name} is one string, which would be a path. Give a list of lines, as from str.splitlines().")
    return as_path(given, name)


def _rows(given: object, name: str, feature: object = None) -> list[object]:
    """A Hugging Face class label is given by its name. `feature` is the column's type, if only its table knows that."""
    try:
        rows = list(rows_of(given))
    except UserError as error:
        raise UserError(f"{name}: {error}") from None
    feature = feature or getattr(given, "features", None)
    if not hasattr(feature, "int2str"):
        return rows
    classes: dict[object, str] = dict(enumerate(cast(Any, feature).names))  # -1 stands for no label
    return [classes.get(_json_value(row) if hasattr(row, "tolist") else row) for row in rows]


def _named_columns(given: object, name: str) -> _Columns | None:
    """The columns of a frame, a data set or a dict."""
    names = getattr(given, "column_names", None) or getattr(given, "columns", None)
    if isinstance(names, Mapping):
        raise UserError(f"{name} has the splits {', '.join(names)}. Give one of them, as in data['train'].")
    names = list(given if isinstance(given, Mapping) else () if names is None else names)
    if all(isinstance(column, int) for column in names):  # none, or the numbers of a frame that has no header
        return None
    features = getattr(given, "features", None)
    columns = {}
    for column in names:
        feature = features.get(column) if isinstance(features, Mapping) else None
        columns[str(column)] = _rows(cast(Frame, given)[column], f"Column '{column}' of {name}", feature)
    return columns


def _opened(given: object, name: str) -> _Columns | list[object]:
    """Named columns if it has any, and otherwise its items."""
    if columns := _named_columns(given, name):
        return columns
    items = _rows(given, name)
    records = [item for item in items if isinstance(item, Mapping)]
    if not records or len(records) < len(items):
        return items
    keys = dict.fromkeys(key for record in records for key in record)
    return {str(key): [record.get(key) for record in records] for key in keys}


def _check_lengths(columns: Iterable[Sequence[object]], name: str) -> None:
    lengths = [len(column) for column in columns]
    if len(set(lengths)) > 1:
        raise UserError(f"The columns of {name} have {' and '.join(map(str, lengths))} rows. Give each row all cells.")


def _line_bytes(items: Iterable[object], name: str) -> bytes:
    """An item is one line, as a table's cell is, and a missing one is blank."""
    try:
        lines = checked_lines(cast(list[str], ["" if _is_missing(item) else item for item in items]), any_bytes=True)
        return "".join(one_line(line.rstrip("\r\n")) + "\n" for line in lines).encode(errors="surrogateescape")
    except UserError as error:
        raise UserError(f"{name}: {error}") from None


def _lines_file(items: list[object], name: str) -> InMemory:
    # Path.is_file would raise for a line that is too long to be a file's name.
    if items and all(isinstance(item, str | os.PathLike) and os.path.isfile(item) for item in items):  # noqa: PTH113
        raise UserError(
            f"{name} is a list of files, and a list must hold the text itself. Give one file, or its lines."
        )
    return InMemory.holding(name, lines=_line_bytes(items, name))


def _table_file(columns: _Columns, name: str) -> InMemory:
    _check_lengths(columns.values(), name)
    records = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    table = "".join(json.dumps(record, ensure_ascii=False, default=_json_value) + "\n" for record in records)
    [first, *others] = columns.values()
    is_text = not others and all(isinstance(cell, str) or _is_missing(cell) for cell in first)
    lines = _line_bytes(first, name) if is_text else None
    return InMemory.holding(name, lines=lines, table=table.encode(errors="replace"))


def _unnamed_columns(items: list[object], is_tuple: bool, name: str) -> list[list[object]]:
    """From a list of rows, or a tuple of columns. The kind of container counts only where the shape allows both."""
    parts = [_rows(item, name) if is_sequence(item) else [item] for item in items]
    if len(parts) <= _WIDEST_ROW and (is_tuple or max(map(len, parts)) > _WIDEST_ROW):
        _check_lengths(parts, name)
        parts = [list(row) for row in zip(*parts, strict=True)]
    # A pair of texts may be one cell, as in ((premise, hypothesis), label).
    rows = [
        [*first, *rest] if isinstance(first, list | tuple) else [first, *rest] for first, *rest in filter(None, parts)
    ]
    for number, row in enumerate(rows, 1):
        if len(row) != len(rows[0]):
            raise UserError(
                f"{name}: row {number} has {len(row)} cells, and row 1 has {len(rows[0])}. Make them alike."
            )
    return [list(column) for column in zip(*rows, strict=True)]


def text_file(given: Text, name: str) -> Path:
    """Running text: a path, lines, or a table whose column is named elsewhere. `name` is the keyword's, for messages.

    Example:
        list(read_lines(text_file(["A dog runs.", None], "train"))) is ["A dog runs.", ""].
    """
    if isinstance(given, str | os.PathLike):
        return _file_path(given, name)
    opened = _opened(given, name)
    return _table_file(opened, name) if isinstance(opened, dict) else _lines_file(opened, name)


def pair_files(given: Text, name: str) -> tuple[Path, Path] | Path:
    """Parallel text, as a file for each side or as one table.

    It is `(sources, targets)`, each of which is a path or lines, or a list of pairs, or a table or a table's path.
    """
    if isinstance(given, str | os.PathLike):
        return _file_path(given, name)
    opened = _opened(given, name)
    if isinstance(opened, dict):
        return _table_file(opened, name)
    sides: Sequence[object] = opened
    if isinstance(given, tuple) and len(given) == 2:
        sides = given
    elif any(map(is_sequence, opened)):
        sides = _unnamed_columns(opened, isinstance(given, tuple), name)
    elif len(opened) != 2 or any("\t" in str(item) for item in opened):
        return _lines_file(opened, name)  # each has a tab between the two
    if len(sides) != 2:
        raise UserError(f"{name} has {len(sides)} columns. Give (sources, targets), or a list of such pairs.")
    return text_file(cast(Text, sides[0]), f"{name} sources"), text_file(cast(Text, sides[1]), f"{name} targets")


def labelled_file(given: Text, name: str) -> Path:
    """Examples: a path, a table, `(texts, labels)`, or a list of `(text, label)`. The label comes last."""
    if isinstance(given, str | os.PathLike):
        return _file_path(given, name)
    opened = _opened(given, name)
    if isinstance(opened, dict):
        return _table_file(opened, name)
    if not any(map(is_sequence, opened)):
        return _lines_file(opened, name)  # fastText's, or trees
    columns = _unnamed_columns(opened, isinstance(given, tuple), name)
    if len(columns) not in _LABELLED:
        raise UserError(f"{name} has {len(columns)} columns. Give (texts, labels), or a list of (text, label).")
    return _table_file(dict(zip(_LABELLED[len(columns)], columns, strict=True)), name)
