"""The units that language models count in, and how each takes its text."""

import itertools
import logging
import re
from collections.abc import Iterator
from pathlib import Path

from cas_lstm_plugins.corpora.segments import read_segment_blocks
from cas_lstm_plugins.corpora.subwords import Subwords, tidy
from cas_lstm_plugins.corpora.symbols import Symbols
from cas_lstm_plugins.corpora.text import name_of, read_byte_blocks
from cas_lstm_plugins.errors import UserError

logger = logging.getLogger(__name__)

UNITS = ("word", "char", "byte", "subword")
Vocabulary = Subwords | Symbols
_SPACED_OUT = re.compile(r" *(\S( +|$))*")


def _joined(blocks: Iterator[list[str]], name: str) -> Iterator[list[str]]:
    """Mikolov's character files, with a space between characters and _ between words, as ordinary text."""
    first = next(blocks, [])
    if not (all(map(_SPACED_OUT.fullmatch, first)) and any(" _ " in line for line in first)):
        yield from itertools.chain([first] if first else [], blocks)
        return
    logger.warning("%s has a space between characters, so those are left out and each _ is read as a space.", name)
    numbers = itertools.count(1)
    for block in itertools.chain([first], blocks):
        for line, number in zip(block, numbers, strict=False):
            if not _SPACED_OUT.fullmatch(line):
                raise UserError(
                    f"{name}, line {number}: is not spaced out like the first lines. Use one form throughout."
                )
        yield [line.replace(" ", "").replace("_", " ") for line in block]


def read_lm_blocks(path: Path, unit: str, encoding: str = "utf-8", note_no_breaks: bool = False) -> Iterator[list[str]]:
    if unit == "byte" and encoding != "utf-8":
        raise UserError("A byte-level model takes every byte as it is. Leave out --encoding.")
    blocks = read_byte_blocks(path) if unit == "byte" else read_segment_blocks(path, encoding, False, note_no_breaks)
    return _joined(blocks, name_of(path)) if unit == "char" else blocks


def read_lm_lines(path: Path, unit: str, encoding: str = "utf-8") -> Iterator[str]:
    """Warns of what is hard to see in a file, and changes a perplexity all the same."""
    blocks, number, filled = read_lm_blocks(path, unit, encoding, note_no_breaks=True), 0, 0
    for number, line in enumerate(itertools.chain.from_iterable(blocks), 1):
        filled = number if line.strip() else filled
        yield line
    if 0 < filled < number and unit != "byte":
        logger.warning("%s is blank after line %d. Each blank line counts as one token.", name_of(path), filled)


def prepare(line: str, unit: str) -> str:
    """A line as the vocabulary of this unit encodes it."""
    return line if unit == "byte" else tidy(line, keep_markers=unit == "word")


def prepare_prompt(line: str, unit: str) -> str:
    """`prepare` for the start of a line, where a last space is a character like any other."""
    return prepare(line + ".", unit)[:-1] if unit == "char" else prepare(line, unit)
