"""The surprisal of whole words, whatever a model's tokens are (Pimentel and Meister, 2024; Oh and Schuler, 2024).

A word's pieces do not say that it is over: "the" is also the start of "theory". That is known only when the next token
starts a word or ends the line. So each word is charged for that event after it, and let off the same event before it,
for which the word before has paid.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cas_lstm_plugins.families.lm.scorer import TokenScorer
from cas_lstm_plugins.inference.words import WordLine, WordReader


@dataclass(frozen=True)
class ScoredWords:
    """One line, word by word. Surprisals are in bits."""

    words: list[str]  # as they were written
    surprisals: list[float]
    unknown: list[bool]
    end_surprisal: float  # of the line's ending where it does
    log_prob: float  # of the whole line with its end, as a natural logarithm


def _bits(log_prob: float) -> float:
    return max(0.0, -log_prob / math.log(2))  # rounding may take a certain word below 0


class WordScorer:
    """Scores lines that `reader` has read. The other arguments are those of `TokenScorer`."""

    def __init__(self, models: Sequence[Any], reader: WordReader, batch_size: int, continuous: bool = False) -> None:
        self.tokens = TokenScorer(models, batch_size, continuous, reader.word_starts())
        self._first_word_is_marked = not reader.space  # no space comes before a line's first character

    def __call__(self, lines: Sequence[WordLine]) -> list[ScoredWords]:
        scores = self.tokens([line.tokens for line in lines])
        return [self._by_word(line, *columns) for line, columns in zip(lines, scores, strict=True)]

    def _by_word(self, line: WordLine, log_probs: list[float], boundaries: list[float] | None = None) -> ScoredWords:
        """`boundaries[t]` is the log-probability that a word ends after t tokens."""
        boundaries = boundaries or [0.0] * len(log_probs)
        if not self._first_word_is_marked:
            boundaries = [0.0, *boundaries[1:]]
        by_word = [math.fsum(log_probs[start:end]) + boundaries[end] - boundaries[start] for start, end in line.spans()]
        last = line.ends[-1] if line.ends else 0
        return ScoredWords(
            words=line.words,
            surprisals=list(map(_bits, by_word)),
            unknown=line.unknown,
            end_surprisal=_bits(math.fsum(log_probs[last:]) - boundaries[last]),
            log_prob=math.fsum(log_probs),
        )
