"""The form that a translation model's text has between raw lines and subwords."""

import functools
import unicodedata
from collections.abc import Sequence
from typing import Any

from cas_lstm_plugins.corpora.subwords import tidy
from cas_lstm_plugins.errors import UserError


class TextForm:
    """Text as it is. Side 0 is the source."""

    name: str | None = None
    tokenised = False  # and lower-cased

    def __init__(self, languages: Sequence[str]) -> None:
        self._languages = [language.partition("_")[0] for language in languages]

    def prepare(self, line: str, side: int) -> str:
        """A raw line as the subword model takes it."""
        return tidy(line)

    def restore(self, text: str) -> str:
        """A translation as raw text, so far as that can be done."""
        return text


class Compatible(TextForm):
    name = "nfkc"

    def prepare(self, line: str, side: int) -> str:
        return tidy(unicodedata.normalize("NFKC", line))


class Moses(TextForm):
    name, tokenised = "moses-lowercase", True

    @functools.cached_property
    def _tools(self) -> list[Any]:
        from sacremoses import MosesDetokenizer, MosesTokenizer

        return [*map(MosesTokenizer, self._languages), MosesDetokenizer(self._languages[1])]

    def prepare(self, line: str, side: int) -> str:
        return tidy(self._tools[side].tokenize(tidy(line).replace("\u2019", "'"), return_str=True).lower())

    def restore(self, text: str) -> str:
        return self._tools[2].detokenize(text.split(" "))


def text_form(name: str | None, languages: Sequence[str]) -> TextForm:
    for form in (TextForm, Compatible, Moses):
        if form.name == name:
            return form(languages)
    raise UserError(f"This release lacks the text form '{name}'. Upgrade cas-lstm-plugins.")
