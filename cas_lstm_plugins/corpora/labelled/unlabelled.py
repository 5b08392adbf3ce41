"""Text to classify: plain lines, or any of the labelled forms with or without its labels."""

import itertools
import logging
from collections.abc import Iterator
from pathlib import Path

from cas_lstm_plugins.corpora.labelled import examples, tables, trees
from cas_lstm_plugins.corpora.labelled.columns import Wanted
from cas_lstm_plugins.corpora.text import name_of, read_blocks
from cas_lstm_plugins.errors import UserError

logger = logging.getLogger(__name__)

Texts = tuple[str, ...]


def read_rows(path: Path, wanted: Wanted, plain: bool, encoding: str = "utf-8") -> Iterator[list[Texts | None]]:
    """Blocks of rows; None for a blank line of plain text. `plain` turns off the search for a table."""
    name, blocks = name_of(path), read_blocks(path, encoding)
    head = next(blocks, [])
    first, blocks = next(filter(str.strip, head), ""), itertools.chain([head], blocks)
    declared = wanted.texts or {".csv", ".tsv"} & {suffix.lower() for suffix in path.suffixes}
    if not plain and (
        declared or tables.is_json_object(first) or trees.is_tree(first) or examples.looks_like_header(first, wanted)
    ):
        if not declared and examples.looks_like_header(first, wanted) and not tables.is_json_object(first):
            logger.warning("%s is read as a table with a header. If every line is a text, pass --lines.", name)
        yield [
            example.texts for example in examples.parse(itertools.chain.from_iterable(blocks), name, wanted).examples
        ]
        return
    numbers = itertools.count(1)
    for block in blocks:
        rows: list[Texts | None] = []
        for line, number in zip(block, numbers, strict=False):
            texts = tuple(line.split("\t")) if wanted.sides == 2 else (line,)
            if line.strip() and len(texts) != wanted.sides:
                raise UserError(
                    f"{name}, line {number}: this model takes pairs. Give two texts with one tab between them, or a "
                    "table and --text-column twice."
                )
            rows.append(texts if line.strip() else None)
        yield rows
