"""Warnings about text that a vocabulary does not cover."""

import logging
from collections.abc import Iterable, Sequence

from cas_lstm_plugins.text.vocabularies.subwords import Subwords

logger = logging.getLogger(__name__)

_LARGE_SHARE = 0.2  # of the tokens; word-level corpora such as WikiText-2 have about 0.06
_LISTED = 10


def listing(items: Sequence[str]) -> str:
    """The first few characters or words, quoted for a message, and how many more there are."""
    shown = ", ".join(map(repr, items[:_LISTED]))
    return f"{shown} and {len(items) - _LISTED:,} more" if len(items) > _LISTED else shown


def warn_if_many_unknown(name: str, unknown: int, tokens: int, remedy: str) -> None:
    """Warn if a large share of a text's tokens are unknown, since any result on it then says little.

    Args:
        name: What to call the text, as in "the 'test' split".
        unknown: How many of its tokens are not in the vocabulary.
        tokens: How many it has.
        remedy: What the user can do, as a sentence.
    """
    if unknown > _LARGE_SHARE * tokens:
        percent = 100 * unknown / tokens
        logger.warning("%.0f%% of the tokens in %s are unknown to the vocabulary. %s", percent, name, remedy)


def warn_of_unwritable(subwords: Subwords, name: str, lines: Iterable[str]) -> None:
    """Name the characters in these tidy lines that a model with this vocabulary can never write, if there are any."""
    if subwords.has_bytes:
        return
    characters: set[str] = set()
    for line in lines:
        characters.update(line)
    if missing := subwords.unknown(characters):
        logger.warning(
            "A model with this vocabulary can never write these characters of %s: %s. A new vocabulary can spell any "
            "character: preprocess without --vocab-from, and train afresh.",
            name,
            listing(missing),
        )
