"""The lengths at which a grammar's strings are drawn."""

import numpy as np

from cas_lstm_plugins.corpora.grammars.cfl import Language
from cas_lstm_plugins.corpora.grammars.pcfg import MAX_LENGTH
from cas_lstm_plugins.errors import UserError

Span = tuple[int, int]  # the shortest and the longest length

_COVERED = 0.99  # of a grammar's own strings, by the lengths that are chosen for it
_LISTED = 8


def _all_lengths(language: Language) -> list[int]:
    lengths = language.lengths(1, MAX_LENGTH)
    if not lengths:
        raise UserError(f"The grammar has no string of 1 to {MAX_LENGTH} symbols. Give it shorter ones.")
    return lengths


def lengths_in(language: Language, span: Span, flag: str) -> list[int]:
    """The lengths in a span at which there are strings. If there are none, the error says which would do."""
    shortest, longest = span
    if shortest >= 1 and (lengths := language.lengths(shortest, longest)):
        return lengths
    lengths = _all_lengths(language)
    listed = list(map(str, lengths))
    if len(listed) > _LISTED:
        listed[_LISTED - 2 : -1] = ["..."]
    raise UserError(
        f"{flag} {shortest} {longest} will not do. Give the shortest and the longest, from 1 up, with at least one of "
        f"the grammar's lengths between them: {', '.join(listed)}."
    )


def _next_length(language: Language, length: int) -> int | None:
    """The first length above this one at which there are strings."""
    return next((longer for longer in range(length + 1, MAX_LENGTH + 1) if language.lengths(longer, longer)), None)


def usual_span(language: Language, paper: Span) -> Span:
    """The lengths to train on if the user names none.

    A formal language with long strings gets the paper's. Sentences of that length would be freaks, so other grammars
    get all their lengths if those are few, and otherwise the lengths that nearly all their strings have.
    """
    limit = paper[1]
    lengths = language.lengths(1, limit) or _all_lengths(language)[:1]
    if _next_length(language, lengths[-1]) is None:
        return lengths[0], lengths[-1]
    if language.unit == "char" and language.lengths(*paper):
        return paper
    log_weights = np.array([language.length_log_weight(length) for length in lengths])
    running_weights = np.exp(log_weights - log_weights.max()).cumsum()
    return lengths[0], lengths[np.searchsorted(running_weights, _COVERED * running_weights[-1])]


def longer_span(language: Language, span: Span) -> Span:
    """The lengths to test on: as in the paper, a quarter further than training, and at least one length further."""
    shortest, longest = span
    lengths_in(language, span, "--lengths")
    following = _next_length(language, longest)
    if following is None:
        return span
    return shortest, min(max(following, longest + longest // 4), MAX_LENGTH)
