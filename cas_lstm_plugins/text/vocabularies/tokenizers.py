"""Cutting raw text into words for a classifier."""

import functools
import itertools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import regex

from cas_lstm_plugins.errors import unknown_choice
from cas_lstm_plugins.processes import import_nltk
from cas_lstm_plugins.text.scripts import UNSPACED_LETTER, ScriptCounts, script_sample
from cas_lstm_plugins.text.sentences.casing import fold_case
from cas_lstm_plugins.text.sentences.splitting import split_sentences
from cas_lstm_plugins.text.vocabularies.subwords import tidy
from cas_lstm_plugins.text.vocabularies.units import STRAIGHT_QUOTES

TOKENIZERS = {
    "nltk": "into words by NLTK",
    "spaces": "at spaces",
    "characters": "into characters",
    "mixed": "into words by NLTK, at any script's punctuation, and into characters where a script has no spaces",
}
RULES = 2  # see `Tokenizer.rules`
_NO_BREAK = "\u00a0"
_STAND_IN = "\ufdd0"  # a noncharacter, which keeps NLTK from cutting at a no-break space
_IN_A_NUMBER = re.compile(rf"(?<=\d){_NO_BREAK}(?=\d)")  # elsewhere in raw text it is a space, as from a web page
_INNER_STOP = re.compile(r"\.\W* \W*\w")
# In a sentence of plain words, NLTK only parts the commas and the last mark. Its thirty rules take ten times as long.
_PLAIN_SENTENCE = regex.compile(r"(?:[\p{L}0-9]++(?:-[\p{L}0-9]++)*+(?: ?+,)?+(?: |(?=[.?!]?$)))++[.?!]?")
_CONTRACTION = re.compile("cannot|gimme|gonna|gotta|lemme|wanna", re.IGNORECASE)
# One emoji as a reader sees it: with its skin tone or all that is joined to it, a flag, or a keycap.
_EMOJI = regex.compile(r"((?=\p{Extended_Pictographic}|\p{Regional_Indicator}|[#*0-9]\ufe0f?\u20e3)\X)")
# What NLTK leaves joined to its neighbours: letters of unspaced scripts, and other scripts' commas and full stops.
_FOREIGN_PUNCTUATION = r"[^\P{Terminal_Punctuation}\p{ASCII}]"
_UNCUT_BY_NLTK = regex.compile(rf"{UNSPACED_LETTER}|{_FOREIGN_PUNCTUATION}")
_CHARACTERS_SHARE = 0.8  # of the words are in an unspaced script
_MIXED_SHARE = 0.02  # of the lines have something that NLTK leaves uncut


@functools.cache
def _nltk_tokenizers() -> tuple[Callable[[str], list[str]], Callable[[str], list[str]]]:
    """For the words of a sentence, and for the sentences of a text under rules 1."""
    import_nltk()
    from nltk.tokenize import NLTKWordTokenizer, PunktSentenceTokenizer

    return NLTKWordTokenizer().tokenize, PunktSentenceTokenizer().tokenize


def _sentences_in_any_case(text: str) -> list[str]:
    """Reviews and messages often begin a sentence with a small letter, so case is not taken as a clue."""
    lowered = text.replace("\u0130", "i").lower()  # the one letter that would become two
    ends = [0]
    for sentence in split_sentences(lowered):
        ends.append(lowered.index(sentence, ends[-1]) + len(sentence))
    return [text[start:end].strip() for start, end in itertools.pairwise(ends)]


def _words_of(sentence: str) -> list[str]:
    """`NLTKWordTokenizer`'s."""
    if _PLAIN_SENTENCE.fullmatch(sentence) and not _CONTRACTION.search(sentence):
        return (f"{sentence[:-1]} {sentence[-1]}" if sentence[-1] in ".?!" else sentence).replace(",", " ,").split()
    return _nltk_tokenizers()[0](sentence)


def _cut_with_nltk(text: str, rules: int) -> str:
    """NLTK parts a stop from its word only at the end of what it is given, so it gets a sentence at a time."""
    cut_sentences = _nltk_tokenizers()[1] if rules == 1 else _sentences_in_any_case
    # Phones and word processors curl quotes, and NLTK finds "n't" only with a straight one.
    text = _IN_A_NUMBER.sub(_STAND_IN, text).replace(_NO_BREAK, " ").translate(STRAIGHT_QUOTES)
    parts = [text] if rules == 1 or text.isascii() else _EMOJI.split(text)
    words = []
    for number, part in enumerate(parts):
        if number % 2:  # an emoji
            words.append(part)
            continue
        for sentence in cut_sentences(part) if _INNER_STOP.search(part) else [part]:
            words += _words_of(sentence)
    return " ".join(words).replace(_STAND_IN, _NO_BREAK)


def choose_tokenizer(texts: Iterable[str]) -> str:
    """The name of the tokeniser that suits these raw texts.

    Example:
        >>> choose_tokenizer(["很好看。"]), choose_tokenizer(["很好看。", "A fine film."])
        ('characters', 'mixed')
    """
    sample = script_sample(texts)
    counts = ScriptCounts.of(sample)
    if counts.has_unspaced_script and counts.is_segmented:
        return "nltk"
    if counts.unspaced_share >= _CHARACTERS_SHARE:
        return "characters"
    uncut = sum(bool(_UNCUT_BY_NLTK.search(text)) for text in sample)
    return "mixed" if uncut > _MIXED_SHARE * len(sample) else "nltk"


@dataclass(frozen=True)
class Tokenizer:
    """Turns raw text into the form that `Symbols` of its `unit` encodes.

    Args:
        name: One of `TOKENIZERS`.
        cased: Whether upper case is kept.
        rules: A vocabulary is read by the rules that made it. Those of release 0.1.0 are 1: they lower case and do not
            fold it, leave an emoji joined to its word, and end a sentence after "Dr.".

    Example:
        >>> Tokenizer("mixed")("My iPhone很好。")
        'my iphone 很 好 。'
    """

    name: str = "nltk"
    cased: bool = False
    rules: int = RULES

    def __post_init__(self) -> None:
        if self.name not in TOKENIZERS:
            raise unknown_choice("tokenizer", self.name, TOKENIZERS)

    @property
    def unit(self) -> str:
        """What a token is: "char" or "word"."""
        return "char" if self.name == "characters" else "word"

    def __call__(self, text: str) -> str:
        text = tidy(text, keep_markers=self.unit == "word")
        if not self.cased and self.rules > 1:
            text = fold_case(text)
        if self.name == "mixed":
            text = _UNCUT_BY_NLTK.sub(r" \g<0> ", text)
        if self.name in ("nltk", "mixed"):
            text = _cut_with_nltk(text, self.rules)
        return text.lower() if not self.cased and self.rules == 1 else text
