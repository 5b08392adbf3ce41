"""The form that a language model's words have: lower case, punctuation split off, or the Penn Treebank's."""

import functools
from dataclasses import dataclass

import regex

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.text.sentences.casing import fold_case
from cas_lstm_plugins.text.vocabularies import units, word_classes

_STORED_NAMES = {"lowercase": "lowercase", "fold-case": "fold_case", "split-punctuation": "split_punctuation"}
_STRAIGHT_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
_LETTER = r"[^\p{P}\p{S}]"  # or a digit, or a mark
_ENDING = r"'(?:s|re|ve|ll|d|m)"
_ABBREVIATION = r"(?:\p{L}\.){2,}|(?:mr|mrs|ms|dr|prof|st|jr|sr|inc|corp|co|ltd|vs)\."
_TOKEN = regex.compile(
    rf"""
    <unk>
    | (?:{_ABBREVIATION})(?!{_LETTER})
    | {_ENDING}(?!{_LETTER})
    | {_LETTER}+ (?: (?: [-'&_/] | (?<=\d)[.,:](?=\d) ) {_LETTER}+ )*  # words and numbers, with what is inside them
    | (?P<mark>\X)(?P=mark)*  # a run of one mark, such as ... or --
    """,
    regex.VERBOSE | regex.IGNORECASE,
)
_CONTRACTION = regex.compile(rf"(?<={_LETTER})(?:n't|{_ENDING})$", regex.IGNORECASE)
_PTB_NUMBER = regex.compile(r"N|%|\d+(?:[-.,:/]\d+)*")
_PTB_PUNCTUATION = regex.compile(r"(?![#&]$)[\p{P}`]+")


def _split_punctuation(word: str) -> list[str]:
    tokens = (match[0] for match in _TOKEN.finditer(word.translate(_STRAIGHT_QUOTES)))
    return [part for token in tokens for part in _CONTRACTION.sub(r" \g<0>", token).split(" ")]


def _as_in_ptb(tokens: list[str]) -> list[str]:
    lowered = ("N" if _PTB_NUMBER.fullmatch(token) else token.lower() for token in tokens)
    return [token for token in lowered if not _PTB_PUNCTUATION.fullmatch(token)]


@dataclass(frozen=True, kw_only=True)
class WordForm:
    """Changes each word on its own, so that every token belongs to one of the user's words.

    Text that already has the form is left as it is.

    Attributes:
        lowercase: Whether to lower-case.
        fold_case: Whether to go on to `case_folding.fold_case`, as Turkish, Greek and German need.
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
        if name is None or name == word_classes.FORM:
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
        line = units.prepare(line, unit)
        if self == WordForm():
            return line
        changed = " ".join(_changed(word, self) for word in line.split(" "))
        return units.prepare(changed, unit)

    def prepare_prompt(self, line: str, unit: str) -> str:
        """`prepare` for the start of a line, where a last space is a character like any other."""
        prepared = self.prepare(line, unit)
        ends_in_space = unit == "char" and units.prepare(line + ".", unit).endswith(" .")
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
