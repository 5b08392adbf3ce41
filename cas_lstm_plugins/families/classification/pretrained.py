"""Putting pretrained vectors in a data folder."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.families.classification.info import VectorCoverage
from cas_lstm_plugins.text.labelled import stored
from cas_lstm_plugins.text.vocabularies.subwords import SPECIALS
from cas_lstm_plugins.text.vocabularies.symbols import Symbols, cut
from cas_lstm_plugins.text.vocabularies.vectors import read_vectors


def add_vectors(
    path: Path,
    folder: Path,
    vocabulary: Symbols,
    lines: Mapping[str, Sequence[str]],
    cased: bool,
    seed: int,
    encoding: str,
) -> tuple[Symbols, VectorCoverage]:
    """Write the embeddings to start from. Returns the vocabulary with every word of any split that has a vector added,
    and the coverage. A word with no vector gets a random one of the same scale.
    """
    counts = {
        split: Counter(word for line in split_lines for word in cut(line, vocabulary.unit))
        for split, split_lines in lines.items()
    }
    wanted = set().union(*counts.values()) - set(vocabulary.pieces[:SPECIALS])
    try:  # published vectors are in UTF-8, whatever the user's own files are in
        found = read_vectors(path, wanted, cased)
    except UserError:
        if encoding == "utf-8":
            raise
        found = read_vectors(path, wanted, cased, encoding)
    words = [*vocabulary.pieces[SPECIALS:], *sorted(found.keys() - set(vocabulary.pieces))]
    known = np.stack(list(found.values()))
    table = np.random.default_rng(abs(seed)).standard_normal((SPECIALS + len(words), known.shape[1]), np.float32)
    table *= known.std()
    table[:SPECIALS] = 0
    for number, word in enumerate(words, SPECIALS):
        if word in found:
            table[number] = found[word]
    np.save(folder / stored.VECTORS, table)
    percentages = {
        split: 100 * sum(word_counts[word] for word in found) / max(word_counts.total(), 1)
        for split, word_counts in counts.items()
    }
    coverage = VectorCoverage(
        width=known.shape[1], words=len(found), of_words=len(words), percent_of_tokens=percentages
    )
    return Symbols(vocabulary.unit, words), coverage
