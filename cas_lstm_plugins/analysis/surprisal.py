"""The surprisal of whole words, whatever a model's tokens are (Pimentel and Meister, 2024; Oh and Schuler, 2024).

A word's pieces do not say that it is over: "the" is also the start of "theory". That is known only when the next token
starts a word or ends the line. So each word is charged for that event after it, and let off the same event before it,
for which the word before has paid.
"""

import itertools
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cas_lstm_plugins.analysis.stories import PUNCTUATION, Passage, Stimulus, joined_words
from cas_lstm_plugins.analysis.words import WordLine, WordReader, warning_of_unknown_words
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.inference.scoring import TokenScorer
from cas_lstm_plugins.models.base import DecoderOnly
from cas_lstm_plugins.text.vocabularies.subwords import EOS, split_words

logger = logging.getLogger(__name__)

_TRIED_SENTENCES = 50
_CLEAR_GAIN = 3.0  # bits at each joint; a model that never saw a space there, or always did, loses 10 or more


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

    def __init__(
        self, models: Sequence[DecoderOnly], reader: WordReader, batch_size: int, continuous: bool = False
    ) -> None:
        word_starts = reader.word_starts()
        self.tokens = TokenScorer(models, batch_size, continuous, word_starts)
        self._word_starts = set(word_starts or ())
        self._first_word_is_marked = not reader.space  # no space comes before a line's first character

    def __call__(self, lines: Sequence[WordLine]) -> list[ScoredWords]:
        scores = self.tokens([line.tokens for line in lines])
        return [self._by_word(line, *columns) for line, columns in zip(lines, scores, strict=True)]

    def _by_word(self, line: WordLine, log_probs: list[float], boundaries: list[float] | None = None) -> ScoredWords:
        """`boundaries[t]` is the log-probability that a word ends after t tokens."""
        # Where one ends and no other starts, as in "do" + "n't", the tokens' own surprisals tell all.
        by_token = zip(boundaries or [0.0] * len(log_probs), [*line.tokens, EOS], strict=True)
        boundaries = [boundary if token in self._word_starts else 0.0 for boundary, token in by_token]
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


class WordRow(NamedTuple):
    stimulus: Stimulus
    position: int  # in the sentence or line that the model read, from 1
    word: str
    surprisal: float  # bits
    unknown: bool


def _rows_of(passage: Passage, scored: ScoredWords) -> Iterator[WordRow]:
    origins = [stimulus for stimulus in passage for _ in split_words(stimulus.text)]
    for n, stimulus in enumerate(origins):
        yield WordRow(stimulus, n + 1, scored.words[n], scored.surprisals[n], scored.unknown[n])


class _RowJoiner:
    """Reads a passage's rows with the spaces that the model's training text would have had between them.

    A mark in a row of its own is joined to its word. But that text may have been tokenised, or French, and a stored
    model does not say so. Each kind of joint is therefore tried both ways, on the first sentences that have it.
    """

    def __init__(self, reader: WordReader, scorer: WordScorer) -> None:
        self._reader = reader
        self._scorer = scorer
        self._is_joined: dict[str, bool] = {}  # by the kind of joint

    def read(self, passages: Sequence[Passage]) -> list[WordLine]:
        new_kinds = {row.joint for passage in passages for row in passage[1:] if row.joint} - self._is_joined.keys()
        for kind in sorted(new_kinds, key=lambda kind: (kind != PUNCTUATION, kind)):
            with_kind = (passage for passage in passages if any(row.joint == kind for row in passage[1:]))
            self._is_joined[kind] = self._choose(kind, list(itertools.islice(with_kind, _TRIED_SENTENCES)))
            if not self._is_joined[kind]:
                logger.info("The model expects spaces round %s, so such rows are not joined to their words.", kind)
        return [self._read(passage, self._is_joined) for passage in passages]

    def _read(self, passage: Passage, is_joined: dict[str, bool]) -> WordLine:
        usual = is_joined.get(PUNCTUATION, True)
        words = joined_words(passage, lambda kind: is_joined.get(kind, usual))
        return self._reader.read_parts(words, f"Line {passage[0].line}")

    def _choose(self, kind: str, passages: Sequence[Passage]) -> bool:
        """As for most punctuation, unless the model knows the words the other way, and clearly prefers it."""
        usual = self._is_joined.get(PUNCTUATION, True)
        joints = sum(row.joint == kind for passage in passages for row in passage[1:])
        unknown, bits = self._cost(kind, usual, passages)
        other_unknown, other_bits = self._cost(kind, not usual, passages)
        knows_more = 2 * other_unknown < unknown
        is_likelier = other_unknown <= unknown and other_bits < bits - _CLEAR_GAIN * joints
        return not usual if other_unknown < joints and (knows_more or is_likelier) else usual

    def _cost(self, kind: str, is_joined: bool, passages: Sequence[Passage]) -> tuple[float, float]:
        """How many words beside such joints are unknown, and the passages' surprisal."""
        try:
            lines = [self._read(passage, self._is_joined | {kind: is_joined}) for passage in passages]
        except UserError:  # too long, or outside a closed vocabulary
            return math.inf, math.inf
        unknown = 0
        for passage, line in zip(passages, lines, strict=True):
            starts = itertools.accumulate(len(split_words(row.text)) for row in passage)
            joints = [start for start, row in zip(starts, passage[1:], strict=False) if row.joint == kind]
            unknown += sum(line.unknown[n] for n in {*joints, *(start - 1 for start in joints)})
        return unknown, -sum(scored.log_prob for scored in self._scorer(lines)) / math.log(2)


def word_rows(
    blocks: Iterable[list[Passage]],
    models: Sequence[DecoderOnly],
    reader: WordReader,
    batch_size: int,
    continuous: bool,
) -> Iterator[list[WordRow]]:
    """The rows of `casctl score --per-word`.

    Each block is answered before the next is read. With `continuous`, only a new story starts afresh.
    """
    blocks, blocks_to_read = itertools.tee(blocks)
    joiner = _RowJoiner(reader, WordScorer(models, reader, batch_size))
    read_blocks = warning_of_unknown_words(map(joiner.read, blocks_to_read))
    scorer = WordScorer(models, reader, batch_size, continuous)
    current_story: tuple[str, ...] = ()
    for lines, block in zip(read_blocks, blocks, strict=True):
        scored: list[ScoredWords] = []
        for story, passages in itertools.groupby(block, key=lambda passage: passage[0].story if continuous else ()):
            if story != current_story:
                scorer.tokens.start_text()
                current_story = story
            scored += scorer(lines[len(scored) : len(scored) + len(list(passages))])
        yield [row for passage, words in zip(block, scored, strict=True) for row in _rows_of(passage, words)]
