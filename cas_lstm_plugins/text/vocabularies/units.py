"""The units that language models count in, and how each takes its text."""

import itertools
import logging
import re
from collections.abc import Iterator
from pathlib import Path

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.text.files.reading import name_of, peek_blocks, read_byte_blocks
from cas_lstm_plugins.text.files.segments import EVERY_LINE, TextLayout, read_segment_blocks, refuse_table
from cas_lstm_plugins.text.vocabularies.subwords import Subwords, tidy
from cas_lstm_plugins.text.vocabularies.symbols import Symbols

logger = logging.getLogger(__name__)

UNITS = ("word", "char", "byte", "subword")
Vocabulary = Subwords | Symbols
_SPACED_OUT = re.compile(r" *(\S( +|$))*")


def _joined(blocks: Iterator[list[str]], name: str) -> Iterator[list[str]]:
    """Mikolov's character files, with a space between characters and _ between words, as ordinary text."""
    head, blocks = peek_blocks(blocks)
    if not (all(map(_SPACED_OUT.fullmatch, head)) and any(" _ " in line for line in head)):
        yield from blocks
        return
    logger.warning("%s has a space between characters, so those are left out and each _ is read as a space.", name)
    lines_done = 0
    for block in blocks:
        for number, line in enumerate(block, lines_done + 1):
            if not _SPACED_OUT.fullmatch(line):
                raise UserError(
                    f"{name}, line {number}: is not spaced out like the first lines. Use one form throughout."
                )
        lines_done += len(block)
        yield [line.replace(" ", "").replace("_", " ") for line in block]


def _byte_blocks(path: Path, layout: TextLayout) -> Iterator[list[str]]:
    head, blocks = peek_blocks(read_byte_blocks(path))
    refuse_table(head, path, layout)
    yield from blocks


def read_lm_blocks(
    path: Path,
    unit: str,
    encoding: str = "utf-8",
    note_no_breaks: bool = False,
    *,
    layout: TextLayout = EVERY_LINE,
    compose: bool = True,
) -> Iterator[list[str]]:
    """A file's lines as a language model of this unit takes them. See `read_segment_blocks` for the arguments."""
    if unit == "byte" and layout.column is None:
        if encoding != "utf-8":
            raise UserError("A byte-level model takes every byte as it is. Leave out --encoding.")
        return _byte_blocks(path, layout)
    compose = compose and unit != "byte"
    blocks = read_segment_blocks(path, encoding, note_no_breaks=note_no_breaks, layout=layout, compose=compose)
    return _joined(blocks, name_of(path)) if unit == "char" else blocks


def read_lm_lines(path: Path, unit: str, encoding: str = "utf-8", *, layout: TextLayout = EVERY_LINE) -> Iterator[str]:
    """The text to train on or to measure. Warns of what is hard to see in a file, and changes a perplexity.

    A table's blank cells are left out, since they are gaps in the table and not in the text.
    """
    lines = itertools.chain.from_iterable(read_lm_blocks(path, unit, encoding, note_no_breaks=True, layout=layout))
    if layout.column is not None:
        yield from filter(str.strip, lines)
        return
    count = 0
    last_with_text = 0
    for count, line in enumerate(lines, 1):
        if line.strip():
            last_with_text = count
        yield line
    if 0 < last_with_text < count and unit != "byte":
        logger.warning("%s is blank after line %d. Each blank line counts as one token.", name_of(path), last_with_text)


def prepare(line: str, unit: str) -> str:
    """A line as the vocabulary of this unit encodes it."""
    return line if unit == "byte" else tidy(line, keep_markers=unit == "word")
