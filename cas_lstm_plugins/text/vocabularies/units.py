"""A language model's text: the unit that it counts in, how its files are read, and the form that its words have."""

import functools
import itertools
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import regex

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.text.files.reading import name_of, peek_blocks, read_byte_blocks
from cas_lstm_plugins.text.files.segments import EVERY_LINE, TextLayout, read_segment_blocks, refuse_table
from cas_lstm_plugins.text.sentences.casing import fold_case
from cas_lstm_plugins.text.vocabularies.subwords import Subwords, tidy
from cas_lstm_plugins.text.vocabularies.symbols import WORD_CLASSES, Symbols

logger = logging.getLogger(__name__)

UNITS = ("word", "char", "byte", "subword")
Vocabulary = Subwords | Symbols
_SPACED_OUT = re.compile(r" *(\S( +|$))*")


def _joined(blocks: Iterator[list[str]], name: str) -> Iterator[list[str]]:
    """Mikolov's character files, with a space between characters and _ between words, as ordinary text."""
    head, blocks = peek_blocks(blocks)
    if not (all(map(_SPACED_OUT.fullmatch, head)) and any(" _ " in line for line in head)):
        yield from blocks
        return
    logger.warning("%s has a space between characters, so those are left out and each _ is read as a space.", name)
    lines_done = 0
    for block in blocks:
        for number, line in enumerate(block, lines_done + 1):
            if not _SPACED_OUT.fullmatch(line):
                raise UserError(
                    f"{name}, line {number}: is not spaced out like the first lines. Use one form throughout."
                )
        lines_done += len(block)
        yield [line.replace(" ", "").replace("_", " ") for line in block]


def _byte_blocks(path: Path, layout: TextLayout) -> Iterator[list[str]]:
    head, blocks = peek_blocks(read_byte_blocks(path))
    refuse_table(head, path, layout)
    yield from blocks


def read_lm_blocks(
    path: Path,
    unit: str,
    encoding: str = "utf-8",
    note_no_breaks: bool = False,
    *,
    layout: TextLayout = EVERY_LINE,
    compose: bool = True,
) -> Iterator[list[str]]:
    """A file's lines as a language model of this unit takes them. See `read_segment_blocks` for the arguments."""
    if unit == "byte" and layout.column is None:
        if encoding != "utf-8":
            raise UserError("A byte-level model takes every byte as it is. Leave out --encoding.")
        return _byte_blocks(path, layout)
    compose = compose and unit != "byte"
    blocks = read_segment_blocks(path, encoding, note_no_breaks=note_no_breaks, layout=layout, compose=compose)
    return _joined(blocks, name_of(path)) if unit == "char" else blocks


def read_lm_lines(path: Path, unit: str, encoding: str = "utf-8", *, layout: TextLayout = EVERY_LINE) -> Iterator[str]:
    """The text to train on or to measure. Warns of what is hard to see in a file, and changes a perplexity.

    A table's blank cells are left out, since they are gaps in the table and not in the text.
    """
    lines = itertools.chain.from_iterable(read_lm_blocks(path, unit, encoding, note_no_breaks=True, layout=layout))
    if layout.column is not None:
        yield from filter(str.strip, lines)
        return
    count = 0
    last_with_text = 0
    for count, line in enumerate(lines, 1):
        if line.strip():
            last_with_text = count
        yield line
    if 0 < last_with_text < count and unit != "byte":
        logger.warning("%s is blank after line %d. Each blank line counts as one token.", name_of(path), last_with_text)


def prepare(line: str, unit: str) -> str:
    """A line as the vocabulary of this unit encodes it."""
    return line if unit == "byte" else tidy(line, keep_markers=unit == "word")


# The form of words: lower case, punctuation split off, or the Penn Treebank's.

_STORED_NAMES = {"lowercase": "lowercase", "fold-case": "fold_case", "split-punctuation": "split_punctuation"}
# hugging_face/tokenizer.py rewrites the public ones of these for another engine, and its tests compare the two.
STRAIGHT_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
LETTER = r"[^\p{P}\p{S}]"  # or a digit, or a mark
_ENDING = r"'(?:s|re|ve|ll|d|m)"
_ABBREVIATION = r"(?:\p{L}\.){2,}|(?:mr|mrs|ms|dr|prof|st|jr|sr|inc|corp|co|ltd|vs)\."
TOKEN = regex.compile(
    rf"""
    <unk>
    | (?:{_ABBREVIATION})(?!{LETTER})
    | {_ENDING}(?!{LETTER})
    | {LETTER}+ (?: (?: [-'&_/] | (?<=\d)[.,:](?=\d) ) {LETTER}+ )*  # words and numbers, with what is inside them
    | (?P<mark>\X)(?P=mark)*  # a run of one mark, such as ... or --
    """,
    regex.VERBOSE | regex.IGNORECASE,
)
CONTRACTION = regex.compile(rf"(?<={LETTER})(?:n't|{_ENDING})$", regex.IGNORECASE)
_PTB_NUMBER = regex.compile(r"N|%|\d+(?:[-.,:/]\d+)*")
_PTB_PUNCTUATION = regex.compile(r"(?![#&]$)[\p{P}`]+")


def _split_punctuation(word: str) -> list[str]:
    tokens = (match[0] for match in TOKEN.finditer(word.translate(STRAIGHT_QUOTES)))
    return [part for token in tokens for part in CONTRACTION.sub(r" \g<0>", token).split(" ")]


def _as_in_ptb(tokens: list[str]) -> list[str]:
    lowered = ("N" if _PTB_NUMBER.fullmatch(token) else token.lower() for token in tokens)
    return [token for token in lowered if not _PTB_PUNCTUATION.fullmatch(token)]


@dataclass(frozen=True, kw_only=True)
class WordForm:
    """Changes each word on its own, so that every token belongs to one of the user's words.

    Text that already has the form is left as it is.

    Attributes:
        lowercase: Whether to lower-case.
        fold_case: Whether to go on to `casing.fold_case`, as Turkish, Greek and German need.
        split_punctuation: Whether punctuation and English contractions become words of their own.
        ptb: Both of those, and then as in Mikolov's Penn Treebank: N for each number, and no punctuation.

    Example:
        >>> WordForm(lowercase=True, split_punctuation=True).prepare("Mr. Li didn't pay $3.50.", "word")
        "mr. li did n't pay $ 3.50 ."
    """

    lowercase: bool = False
    fold_case: bool = False
    split_punctuation: bool = False
    ptb: bool = False

    @classmethod
    def from_name(cls, name: str | None) -> "WordForm":
        """The form that a manifest names. Word classes are a vocabulary's business, and change no word here."""
        if name is None or name == WORD_CLASSES:
            return cls()
        parts = name.split("+")
        if not _STORED_NAMES.keys() >= set(parts):
            raise UserError(f"This release lacks the text form '{name}'. Upgrade cas-lstm-plugins.")
        return cls(**{_STORED_NAMES[part]: True for part in parts})

    @property
    def name(self) -> str | None:
        """What a manifest calls this form. `ptb` is only for reading, and is never stored."""
        return "+".join(name for name, field in _STORED_NAMES.items() if getattr(self, field)) or None

    def __or__(self, other: "WordForm") -> "WordForm":
        return WordForm(
            lowercase=self.lowercase or other.lowercase,
            fold_case=self.fold_case or other.fold_case,
            split_punctuation=self.split_punctuation or other.split_punctuation,
            ptb=self.ptb or other.ptb,
        )

    def prepare(self, line: str, unit: str) -> str:
        """A raw line as a vocabulary of this unit encodes it."""
        line = prepare(line, unit)
        if self == WordForm():
            return line
        changed = " ".join(_changed(word, self) for word in line.split(" "))
        return prepare(changed, unit)

    def prepare_prompt(self, line: str, unit: str) -> str:
        """`prepare` for the start of a line, where a last space is a character like any other."""
        prepared = self.prepare(line, unit)
        ends_in_space = unit == "char" and prepare(line + ".", unit).endswith(" .")
        return prepared + " " if ends_in_space and prepared else prepared


@functools.lru_cache(maxsize=1 << 16)
def _changed(word: str, form: WordForm) -> str:
    tokens = _split_punctuation(word) if form.split_punctuation or form.ptb else [word]
    if form.ptb:
        return " ".join(_as_in_ptb(tokens))
    text = " ".join(tokens)
    if form.fold_case:
        return fold_case(text)
    return text.lower() if form.lowercase else text
