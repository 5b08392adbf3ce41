"""Cutting raw text into words for a classifier."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass

from cas_lstm_plugins.corpora.subwords import tidy
from cas_lstm_plugins.errors import unknown_choice

TOKENIZERS = ("nltk", "spaces", "characters")
_NO_BREAK, _STAND_IN = "\u00a0", "\ufdd0"  # a noncharacter, which keeps NLTK from cutting there
_IN_A_NUMBER = re.compile(rf"(?<=\d){_NO_BREAK}(?=\d)")  # elsewhere in raw text it is a space, as from a web page
# Phones and word processors curl quotes, and NLTK finds "n't" only with a straight one.
_STRAIGHT = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
_INNER_STOP = re.compile(r"\.\W* \W*\w")


@functools.cache
def _nltk() -> Callable[[str], list[str]]:
    """`nltk.word_tokenize` with an untrained sentence splitter, since the trained one needs a download."""
    from nltk.tokenize import NLTKWordTokenizer, PunktSentenceTokenizer

    words, sentences = NLTKWordTokenizer().tokenize, PunktSentenceTokenizer().tokenize
    return lambda text: [
        word for part in (sentences(text) if _INNER_STOP.search(text) else [text]) for word in words(part)
    ]


@dataclass(frozen=True)
class Tokenizer:
    name: str = "nltk"
    cased: bool = False

    def __post_init__(self) -> None:
        if self.name not in TOKENIZERS:
            raise unknown_choice("tokenizer", self.name, TOKENIZERS)

    @property
    def unit(self) -> str:
        return "char" if self.name == "characters" else "word"

    def __call__(self, text: str) -> str:
        """The text as `Symbols` of this unit encodes it."""
        text = tidy(text, keep_markers=self.unit == "word")
        if self.name == "nltk":
            text = _IN_A_NUMBER.sub(_STAND_IN, text).replace(_NO_BREAK, " ").translate(_STRAIGHT)
            text = " ".join(_nltk()(text)).replace(_STAND_IN, _NO_BREAK)
        return text if self.cased else text.lower()
