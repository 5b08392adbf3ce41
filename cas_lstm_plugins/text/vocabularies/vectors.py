"""Pretrained word vectors in the text form of GloVe, word2vec and fastText."""

import re
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.text.files.reading import name_of, read_lines
from cas_lstm_plugins.text.sentences.casing import fold_case

Vector = np.ndarray[Any, Any]
_HEADER = re.compile(r"(\d+) +(\d+)")


def _numbers(text: str, place: str) -> Vector:
    try:
        with np.errstate(over="ignore"):
            vector = np.array(text.split(" "), np.float32)
    except ValueError:
        vector = None
    if vector is None or not np.isfinite(vector).all():
        raise UserError(f"{place}: the word is not followed by finite numbers alone. Give GloVe or word2vec text.")
    return vector


def _entries(path: Path, encoding: str) -> Iterator[tuple[int, str, str]]:
    """Each vector's line, its word, and its numbers as text. Most are never needed, so they are only counted."""
    name = name_of(path)
    width = 0
    announced = 0  # by word2vec's first line
    count = 0
    for number, raw_line in enumerate(read_lines(path, encoding), 1):
        line = raw_line.replace("\t", " ").rstrip(" ")
        if not line:
            continue
        if not width and (header := _HEADER.fullmatch(line)):
            announced, width = map(int, header.groups())
            continue
        word, _, numbers = line.partition(" ")
        width = width or len(_numbers(numbers, f"{name}, line {number}"))
        count += 1
        spaces = line.count(" ")
        if spaces < width:
            raise UserError(f"{name}, line {number}: has {spaces} numbers, not {width}. The file may be cut short.")
        if spaces == width:  # more mean a token with spaces in it, which no word can be
            yield number, word, numbers
    if count < announced:
        raise UserError(
            f"{name} announces {announced:,} vectors and holds {count:,}. It may be cut short; copy it again."
        )


def read_vectors(path: Path, words: Container[str], cased: bool, encoding: str = "utf-8") -> dict[str, Vector]:
    """The vectors of those `words` that the file has. Only they are kept in memory.

    Args:
        path: A word and its numbers on each line, with or without word2vec's line of sizes above them.
        words: The vocabulary.
        cased: If False, the words have their case folded. Each takes the first vector that is spelt in small letters,
            or else the first in another case.
        encoding: The file's encoding, unless it has a byte-order mark.

    Returns:
        A float32 vector [width] for each word that was found.
    """
    name = name_of(path)
    if ".bin" in path.suffixes:
        raise UserError(f"{name} looks like word2vec's binary form. Give the text form.")
    vectors: dict[str, Vector] = {}
    settled: set[str] = set()
    for line, spelling, numbers in _entries(path, encoding):
        word = spelling if cased else fold_case(spelling)
        if word not in words or word in settled:
            continue
        if cased or spelling == spelling.lower():
            settled.add(word)
        if word in settled or word not in vectors:
            vectors[word] = _numbers(numbers, f"{name}, line {line}")
    if not vectors:
        raise UserError(f"{name} has no vector for any word of the text. Check its language and its form.")
    return vectors
