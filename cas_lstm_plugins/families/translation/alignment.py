"""Word alignments: from attention between subwords to links between the words of the user's text."""

import bisect
import codecs
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import regex

from cas_lstm_plugins.text.scripts import UNSPACED_LETTER, ScriptCounts
from cas_lstm_plugins.text.sentences.spans import Fragment
from cas_lstm_plugins.text.vocabularies.subwords import BYTE_VALUES, UNK, WORD_START, Subwords
from cas_lstm_plugins.text.vocabularies.text_forms import TextForm

_UNSPACED_CHARACTER = regex.compile(rf"(?={UNSPACED_LETTER})\X")  # with any marks that sit on it


@dataclass(frozen=True)
class Alignment:
    """Which source word each word of a translation comes from. As a string, it is its links in the form `0-0 1-2`."""

    text: str  # the translation
    source_words: list[str]
    target_words: list[str]
    links: list[tuple[int, int]]  # (source word, target word), counted from 0; in the order of the target

    def __str__(self) -> str:
        return " ".join(f"{source}-{target}" for source, target in self.links)


@dataclass(frozen=True)
class AttendedPart:
    """A line, or one part of a split line, with its translation."""

    source: list[int]
    target: list[int]
    attention: np.ndarray  # [target, source], with no end-of-sentence on either side


def _count_letters(text: str) -> int:
    """A letter is any character but white space. Tokenising moves only the spaces, so letters tell where a piece is."""
    return sum(map(len, text.split()))


def word_starts(line: str, characters: bool) -> list[int]:
    """The offset of each word. With `characters`, each character of a script with no spaces is one."""
    starts = []
    end = 0
    for word in _words(line, characters):
        starts.append(line.index(word, end))
        end = starts[-1] + len(word)
    return starts


def _words(line: str, characters: bool) -> list[str]:
    return (_UNSPACED_CHARACTER.sub(r" \g<0> ", line) if characters else line).split()


def traced_alignment(source: str, fragments: Sequence[Fragment], characters: bool) -> Alignment:
    """The alignment of a line with the translation that these fragments spell, from where each came from."""
    target = "".join(fragment.text for fragment in fragments)
    fragment_ends = list(itertools.accumulate(len(fragment.text) for fragment in fragments))
    source_starts = word_starts(source, characters)
    origins = (fragments[bisect.bisect_right(fragment_ends, start)].origin for start in word_starts(target, characters))
    links = [(max(bisect.bisect_right(source_starts, origin) - 1, 0), word) for word, origin in enumerate(origins)]
    return Alignment(
        text=target,
        source_words=_words(source, characters),
        target_words=_words(target, characters),
        links=links if source_starts else [],
    )


class WordAligner:
    """Links each target word to the source word that its subwords attend to most, in all.

    Args:
        subwords: The model's vocabulary.
        form: The model's text form.
        characters: Whether each character of a script with no spaces is a word. Otherwise only spaces part words.
    """

    def __init__(self, subwords: Subwords, form: TextForm, characters: bool) -> None:
        self._subwords = subwords
        self._form = form
        self._characters = characters

    def misses_words(self, line: str) -> bool:
        """Whether what counts as a word of this line is really a phrase or a sentence."""
        if self._characters or not _UNSPACED_CHARACTER.search(line):
            return False
        return ScriptCounts.of([line]).lacks_spaces

    def align(self, source: str, target: str, parts: Sequence[AttendedPart]) -> Alignment:
        """The alignment of two raw lines, whose subwords are those of the `parts` in order."""
        source_words = _words(source, self._characters)
        target_words = _words(target, self._characters)
        words_of_source = self._words_of_pieces([token for part in parts for token in part.source], source_words, 0)
        words_of_target = self._words_of_pieces([token for part in parts for token in part.target], target_words, 1)

        # Attention never leaves a part, so a long line needs no matrix of all its words against all.
        best: dict[int, tuple[float, int]] = {}  # for each target word: the most attention, and its source word
        for part in parts:
            source_numbers, source_shares = _shares(list(itertools.islice(words_of_source, len(part.source))))
            target_numbers, target_shares = _shares(list(itertools.islice(words_of_target, len(part.target))))
            if not source_numbers:
                continue
            by_word = target_shares.T @ part.attention @ source_shares
            for target_word, row in zip(target_numbers, by_word, strict=True):
                candidate = (row.max(), source_numbers[row.argmax()])
                best[target_word] = max(candidate, best.get(target_word, candidate))
        links = [(best[target_word][1], target_word) for target_word in sorted(best)]
        return Alignment(text=target, source_words=source_words, target_words=target_words, links=links)

    def _words_of_pieces(self, tokens: list[int], words: list[str], side: int) -> Iterator[list[int]]:
        """For each subword, the number of the word of each of its letters."""
        prepared = [self._form.prepare(word, side) for word in words]
        word_of_letter = [number for number, word in enumerate(prepared) for _ in range(_count_letters(word))]
        unknown = set(self._subwords.unknown("".join(prepared)))
        unknown_runs = (
            _count_letters("".join(run))
            for is_unknown, run in itertools.groupby(" ".join(prepared), key=unknown.__contains__)
            if is_unknown
        )
        utf8 = codecs.getincrementaldecoder("utf-8")(errors="ignore")
        start = 0
        for token in tokens:
            piece = self._subwords.pieces[token]
            if token == UNK:  # in a vocabulary with no bytes, it stands for a whole run of characters
                letters = next(unknown_runs, 0)
            elif piece in BYTE_VALUES:
                letters = _count_letters(utf8.decode(bytes([BYTE_VALUES[piece]])))
            else:
                letters = _count_letters(piece.replace(WORD_START, ""))
            # A lone space, or a character's first byte, goes with the letter that follows.
            yield word_of_letter[start : start + max(letters, 1)]
            start += letters


def _shares(words_of_pieces: list[list[int]]) -> tuple[list[int], np.ndarray]:
    """The words that these subwords touch, and [subwords, those words]: the share of each subword in each word."""
    numbers = sorted({word for words in words_of_pieces for word in words})
    columns = {word: column for column, word in enumerate(numbers)}
    shares = np.zeros((len(words_of_pieces), len(numbers)))
    for row, words in enumerate(words_of_pieces):
        for word in words:
            shares[row, columns[word]] += 1 / len(words)
    return numbers, shares
