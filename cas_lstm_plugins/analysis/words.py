"""Which of a line's tokens belong to which of the user's words."""

import difflib
import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from cas_lstm_plugins.architectures.base import NO_LIMIT
from cas_lstm_plugins.architectures.stacks import LINEAR_TIME_HINT
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.text.vocabularies.subwords import EOS, UNK, Subwords, split_words
from cas_lstm_plugins.text.vocabularies.symbols import ClassedWords
from cas_lstm_plugins.text.vocabularies.units import Vocabulary

logger = logging.getLogger(__name__)

MOST_UNKNOWN = 0.2  # a larger share draws a warning
UNKNOWN_WORDS_REMEDY = (
    "If a language model's text came lower-cased or tokenised, add --lowercase, --split-punctuation or --ptb-form. "
    "Otherwise train on subwords, and on text that has all of these characters."
)
_REMEMBERED_WORDS = 1 << 16


@dataclass(frozen=True, kw_only=True)
class WordLine:
    """A line as the user wrote it, and as a model reads it."""

    words: list[str]  # what stands between spaces
    tokens: list[int]  # with no end-of-sentence
    ends: list[int]  # for each word, the number of tokens up to its end; a word may have none
    unknown: list[bool]  # for each word

    def spans(self) -> list[tuple[int, int]]:
        """Where each word's tokens start and end."""
        return list(itertools.pairwise([0, *self.ends]))


def warning_of_unknown_words(blocks: Iterable[list[WordLine]]) -> Iterator[list[WordLine]]:
    """Passes on the blocks of one text. At its end, warns if many of its words were unknown."""
    words = unknown = 0
    for lines in blocks:
        words += sum(len(line.words) for line in lines)
        unknown += sum(sum(line.unknown) for line in lines)
        yield lines
    if unknown > MOST_UNKNOWN * words:
        logger.warning("%s of %s words are unknown. %s", f"{unknown:,}", f"{words:,}", UNKNOWN_WORDS_REMEDY)


def _realigned(ends: list[int], separately: list[int], together: list[int]) -> list[int]:
    """Move the words' `ends` from one tokenisation of a line to another, such as one that looks at context."""
    moved = {0: 0}
    for _, start, end, new_start, new_end in difflib.SequenceMatcher(None, separately, together, False).get_opcodes():
        moved |= {start + n: min(new_start + n, new_end) for n in range(1, end - start)}
        if end > start:
            moved[end] = new_end
    moved[len(separately)] = len(together)
    return [moved[end] for end in ends]


class WordReader:
    """Encodes raw lines exactly as the model's other commands do, and keeps track of the words.

    Args:
        vocabulary: The model's.
        unit: What a token is. For characters and bytes, a space belongs to the word after it.
        prepare: From raw text to what the vocabulary encodes.
        limit: The most tokens that the model takes in a line, with its end.
        closed: Whether the model gives unknown tokens no probability, so that they must be refused.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        unit: str,
        prepare: Callable[[str], str],
        limit: int = NO_LIMIT,
        closed: bool = False,
    ) -> None:
        self.vocabulary = vocabulary
        self._prepare = prepare
        self._limit = limit
        self._closed = closed
        self.space = vocabulary.encode([" "])[0] if unit in ("char", "byte") else []
        # Subwords spell a character by its bytes only if training never had it.
        self._unknown_tokens = {UNK, *(vocabulary.byte_numbers if isinstance(vocabulary, Subwords) else ())}
        self._encode_word = functools.lru_cache(_REMEMBERED_WORDS)(self._encode_new_word)

    def word_starts(self) -> list[int] | None:
        """The tokens that show that the word before them is over. None if every token is a word."""
        vocabulary = self.vocabulary
        if isinstance(vocabulary, Subwords):
            return [EOS, *filter(vocabulary.starts_word, range(len(vocabulary.pieces)))]
        return [EOS, *(token for token in self.space if token != UNK)] if self.space else None

    def read(self, lines: Sequence[str], places: Sequence[str]) -> list[WordLine]:
        """`places` are what messages call the lines."""
        prepared = [self._prepare(line) for line in lines]
        encoded = self.vocabulary.encode(prepared)
        for place, text, tokens in zip(places, prepared, encoded, strict=True):
            self.check(place, text, tokens)
        return [self._with_words(line, tokens) for line, tokens in zip(lines, encoded, strict=True)]

    def read_parts(self, words: Sequence[Sequence[str]], place: str) -> WordLine:
        """A line whose words come in parts, such as "is", "n't" and ".". The parts are the words of the result."""
        [line] = self.read([" ".join(map("".join, words))], [place])
        ends = []
        unknown = []
        for parts, (start, end), is_unknown in zip(words, line.spans(), line.unknown, strict=True):
            tokens = line.tokens[start:end]
            if len(parts) == 1 or len(tokens) == 1:  # a lone token goes to the word, and not to a mark before it
                marks = next((n for n, part in enumerate(parts) if any(map(str.isalnum, part))), 0)
                ends += [start] * marks + [end] * (len(parts) - marks)
                unknown += [is_unknown] * len(parts)
                continue
            by_part = [self._encode_word(part)[0] for part in parts]
            separately = list(itertools.chain.from_iterable(by_part))
            cuts = [*_realigned(list(itertools.accumulate(map(len, by_part))), separately, tokens)[:-1], len(tokens)]
            ends += [start + cut for cut in cuts]
            unknown += [not self._unknown_tokens.isdisjoint(tokens[a:b]) for a, b in itertools.pairwise([0, *cuts])]
        all_parts = list(itertools.chain.from_iterable(words))
        return WordLine(words=all_parts, tokens=line.tokens, ends=ends, unknown=unknown)

    def read_numbered(self, blocks: Iterable[Sequence[str]]) -> Iterator[list[WordLine]]:
        """`read` for the blocks of one text, with a warning if many of its words are unknown."""
        numbers = itertools.count(1)
        return warning_of_unknown_words(self.read(block, [f"Line {next(numbers)}" for _ in block]) for block in blocks)

    def check(self, place: str, prepared: str, tokens: list[int]) -> None:
        """Refuse a line that the model cannot take."""
        if len(tokens) >= self._limit:
            raise UserError(
                f"{place} has {len(tokens) + 1} tokens with its end, above the model's limit of "
                f"{self._limit}. Split it, or raise --length-limit. {LINEAR_TIME_HINT}"
            )
        if self._closed and UNK in tokens:
            listing = ", ".join(map(repr, self.vocabulary.unknown(prepared)[:10]))
            raise UserError(f"{place} has {listing}, which this model cannot give. Remove that.")

    def _encode_new_word(self, word: str) -> tuple[list[int], bool]:
        """Its tokens, and whether it is read as a class of rare words."""
        prepared = self._prepare(word)
        is_classed = isinstance(self.vocabulary, ClassedWords) and self.vocabulary.needs_a_class(prepared)
        return self.vocabulary.encode([prepared])[0], is_classed

    def _with_words(self, line: str, tokens: list[int]) -> WordLine:
        words = split_words(line)
        encoded = list(map(self._encode_word, words))
        separately: list[int] = []
        ends = []
        for word_tokens, _ in encoded:
            if separately and word_tokens:
                separately += self.space
            separately += word_tokens
            ends.append(len(separately))
        if separately != tokens:
            ends = _realigned(ends, separately, tokens)
        spans = itertools.pairwise([0, *ends])
        unknown = [
            is_classed or not self._unknown_tokens.isdisjoint(tokens[start:end])
            for (_, is_classed), (start, end) in zip(encoded, spans, strict=True)
        ]
        return WordLine(words=words, tokens=tokens, ends=ends, unknown=unknown)
