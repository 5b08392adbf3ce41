"""A user's test set: the sources, and one or more references for each."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.inference.evaluation import EvalInput
from cas_lstm_plugins.text.files.reading import STDIN, name_of
from cas_lstm_plugins.text.files.segments import TextLayout, read_columns, read_pairs, read_segments

logger = logging.getLogger(__name__)

References = Sequence[Sequence[str]]  # a line for each source, from each translator


def read_test_set(text: EvalInput) -> tuple[Sequence[str], References]:
    """One file of references goes with every column, and one column with every file."""
    source = text.source or STDIN
    files = list(text.references)
    columns: list[str | None] = [*text.reference_columns] or [None]
    if len(files) != len(columns) and min(len(files), len(columns)) > 1:
        raise UserError(f"There are {len(files)} references but {len(columns)} columns. Give one column, or one each.")
    count = max(len(files), len(columns))
    wanted = zip((files * count)[:count], (columns * count)[:count], strict=True)
    layouts = [(path, dataclasses.replace(text.text_layout(), reference_column=column)) for path, column in wanted]
    if count == 1:
        [(path, layout)] = layouts
        sides = list(zip(*read_pairs(source, path, text.encoding, layout=layout, compose=False), strict=True))
    else:
        for_references = [(path, layout.for_references()) for path, layout in layouts]
        sides = _read_sides([(source, text.text_layout()), *for_references], text.encoding)
    sources, *references = sides
    return _without_missing(sources, references) if text.reference_columns else (sources, references)


def _read_sides(wanted: Sequence[tuple[Path, TextLayout]], encoding: str) -> list[tuple[str, ...]]:
    """Each file is read once, since it may be a pipe, and since all its wanted columns together show its header."""
    found: dict[tuple[Path, TextLayout], Sequence[str]] = {}
    for path in dict(wanted):
        layouts = [layout for own, layout in wanted if own == path]
        if all(layout.column for layout in layouts):
            rows = list(read_columns(path, layouts, encoding))
        else:
            rows = [[line] * len(layouts) for line in read_segments(path, encoding, layout=layouts[0], compose=False)]
        found |= {(path, layout): [row[n] for row in rows] for n, layout in enumerate(layouts)}
    count = len(found[wanted[0]])
    for (path, _), lines in found.items():
        if not count or len(lines) < count or any(map(str.strip, lines[count:])):
            raise UserError(
                f"{name_of(wanted[0][0])} has {count} lines and {name_of(path)} has {len(lines)}. "
                "Give each reference a line for every source."
            )
    return [tuple(found[key][:count]) for key in wanted]


def _without_missing(sources: Sequence[str], references: References) -> tuple[Sequence[str], References]:
    """In a table an empty cell is no translation. Another of the row's stands in for it, which changes no score."""
    rows = []
    for source, *targets in zip(sources, *references, strict=True):
        present = next(filter(str.strip, targets), "")
        if present or not source.strip():
            rows.append([source, *(target if target.strip() else present for target in targets)])
    if not rows:
        raise UserError("No row has a reference translation. Check --reference-column.")
    if len(rows) < len(sources):
        logger.warning("%d of the %d rows have no reference, and are left out.", len(sources) - len(rows), len(sources))
    kept_sources, *kept_references = zip(*rows, strict=True)
    return kept_sources, kept_references
