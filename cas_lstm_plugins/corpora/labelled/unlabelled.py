"""Text to classify: plain lines, or any of the labelled forms with or without its labels."""

import itertools
import logging
from collections.abc import Iterator
from pathlib import Path

from cas_lstm_plugins.corpora.labelled import examples, headers, tables, trees
from cas_lstm_plugins.corpora.labelled.columns import Wanted
from cas_lstm_plugins.corpora.labelled.examples import Example
from cas_lstm_plugins.corpora.text import name_of, read_blocks
from cas_lstm_plugins.errors import UserError

logger = logging.getLogger(__name__)


def _is_labelled_form(path: Path, first: str, wanted: Wanted) -> bool:
    if wanted.texts or wanted.kept or {".csv", ".tsv"} & {suffix.lower() for suffix in path.suffixes}:
        return True
    if any(
        test(first)
        for test in (tables.is_json_object, tables.is_json_document, tables.declares_delimiter, trees.is_tree)
    ):
        return True
    if header := headers.looks_like_header(first, wanted):
        logger.warning("%s is read as a table with a header. If every line is a text, pass --lines.", name_of(path))
    return header


def _may_be_table(lines: list[str], wanted: Wanted) -> bool:
    top = [tables.rough_cells(line) for line in lines[: headers.MOST_TITLE_ROWS]]
    named = any(len(cells) > 1 and any(map(wanted.is_name, cells)) for cells in top)
    return named or (wanted.sides == 1 and len(lines) > 1 and all("\t" in line for line in lines))


def read_rows(path: Path, wanted: Wanted, plain: bool, encoding: str = "utf-8") -> Iterator[list[Example | None]]:
    """Blocks of rows; None for an empty one. `plain` turns off the search for a table."""
    name, blocks = name_of(path), read_blocks(path, encoding)
    head = next(blocks, [])
    filled, blocks = list(filter(str.strip, head)), itertools.chain([head], blocks)
    if not plain and _is_labelled_form(path, next(iter(filled), ""), wanted):
        found = examples.parse(itertools.chain.from_iterable(blocks), name, wanted)
        by_line = {example.line: example for example in found.examples}
        yield [by_line.get(line) for line in found.rows or range(1, max(by_line, default=0) + 1)]
        return
    if not plain and _may_be_table(filled, wanted):
        logger.warning("%s may be a table, but each line is taken as a text. Pass --text-column, or --lines.", name)
    numbers = itertools.count(1)
    for block in blocks:
        rows: list[Example | None] = []
        for line, number in zip(block, numbers, strict=False):
            texts = tuple(line.split("\t")) if wanted.sides == 2 else (line,)
            if line.strip() and len(texts) != wanted.sides:
                raise UserError(
                    f"{name}, line {number}: this model takes pairs. Give two texts with one tab between them, or a "
                    "table and --text-column twice."
                )
            rows.append(Example(number, texts, "") if line.strip() else None)
        yield rows
