"""Pretrained word vectors in the text form of GloVe, word2vec and fastText."""

import re
from collections.abc import Container
from pathlib import Path
from typing import Any

import numpy as np

from cas_lstm_plugins.corpora.text import name_of, read_lines
from cas_lstm_plugins.errors import UserError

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


def read_vectors(path: Path, words: Container[str], cased: bool, encoding: str = "utf-8") -> dict[str, Vector]:
    """The vectors of those `words` that the file has. Only they are kept in memory.

    Unless `cased`, a word that is not there as it stands takes the first vector in another case.
    """
    name = name_of(path)
    if ".bin" in path.suffixes:
        raise UserError(f"{name} looks like word2vec's binary form. Give the text form.")
    found: dict[str, Vector] = {}
    exact: set[str] = set()
    width = promised = count = 0
    for number, raw in enumerate(read_lines(path, encoding), 1):
        if not (line := raw.replace("\t", " ").rstrip(" ")):
            continue
        if not width and (header := _HEADER.fullmatch(line)):
            promised, width = int(header[1]), int(header[2])
            continue
        word, _, rest = line.partition(" ")
        width, count = width or len(_numbers(rest, f"{name}, line {number}")), count + 1
        if (spaces := line.count(" ")) < width:
            raise UserError(f"{name}, line {number}: has {spaces} numbers, not {width}. The file may be cut short.")
        if spaces > width:  # a token with spaces in it, which no word can be
            continue
        own = word if cased else word.lower()
        if own in words and own not in exact and (own == word or own not in found):
            found[own] = _numbers(rest, f"{name}, line {number}")
            exact |= {own} if own == word else set()
    if count < promised:
        raise UserError(
            f"{name} announces {promised:,} vectors and holds {count:,}. It may be cut short; copy it again."
        )
    if not found:
        raise UserError(f"{name} has no vector for any word of the text. Check its language and its form.")
    return found
