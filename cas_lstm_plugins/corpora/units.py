"""The units that language models count in, and how each takes its text."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from cas_lstm_plugins.corpora.segments import read_segment_blocks
from cas_lstm_plugins.corpora.subwords import Subwords, tidy
from cas_lstm_plugins.corpora.symbols import Symbols
from cas_lstm_plugins.corpora.text import read_byte_blocks
from cas_lstm_plugins.errors import UserError

UNITS = ("word", "char", "byte", "subword")
Vocabulary = Subwords | Symbols


def read_lm_blocks(path: Path, unit: str, encoding: str = "utf-8") -> Iterator[list[str]]:
    if unit == "byte" and encoding != "utf-8":
        raise UserError("A byte-level model takes every byte as it is. Leave out --encoding.")
    return read_byte_blocks(path) if unit == "byte" else read_segment_blocks(path, encoding)


def read_lm_lines(path: Path, unit: str, encoding: str = "utf-8") -> Iterator[str]:
    return itertools.chain.from_iterable(read_lm_blocks(path, unit, encoding))


def prepare(line: str, unit: str) -> str:
    """A line as the vocabulary of this unit encodes it."""
    return line if unit == "byte" else tidy(line, keep_markers=unit == "word")


def prepare_prompt(line: str, unit: str) -> str:
    """`prepare` for the start of a line, where a last space is a character like any other."""
    return prepare(line + ".", unit)[:-1] if unit == "char" else prepare(line, unit)
