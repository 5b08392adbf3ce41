"""The form that a translation model's text has between raw lines and subwords."""

import functools
import unicodedata
from collections.abc import Sequence
from typing import Any

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.text.vocabularies.subwords import tidy


class TextForm:
    """Leaves text as it is. The subclasses are for the papers' protocols.

    Args:
        languages: The codes of the source and the target language.

    Attributes:
        name: What a manifest calls this form.
        tokenised: Whether the model's text is tokenised and lower-cased.
    """

    name: str | None = None
    tokenised = False

    def __init__(self, languages: Sequence[str]) -> None:
        self._languages = [language.partition("_")[0] for language in languages]

    def prepare(self, line: str, side: int) -> str:
        """A raw line as the subword model takes it. `side` is 0 for the source and 1 for the target."""
        return tidy(line)

    def prepare_training(self, line: str, side: int) -> str:
        """`prepare` for a protocol's training text, which a paper may have treated otherwise than its test text."""
        return self.prepare(line, side)

    def restore(self, text: str) -> str:
        """A translation as raw text, so far as that can be done."""
        return text


class Compatible(TextForm):
    """Unicode's compatibility form, NFKC, in which "ﬁ" is "fi" and "²" is "2"."""

    name = "nfkc"

    def prepare(self, line: str, side: int) -> str:
        return tidy(unicodedata.normalize("NFKC", line))


class Moses(TextForm):
    """Tokenised by Moses' rules, and lower-cased."""

    name = "moses-lowercase"
    tokenised = True

    @functools.cached_property
    def _tokenizers(self) -> list[Any]:
        from sacremoses import MosesTokenizer  # late: it is slow to import

        return [MosesTokenizer(language) for language in self._languages]

    @functools.cached_property
    def _detokenizer(self) -> Any:
        from sacremoses import MosesDetokenizer

        return MosesDetokenizer(self._languages[1])

    def prepare(self, line: str, side: int) -> str:
        return self.prepare_training(line.replace("\u2019", "'"), side)

    def prepare_training(self, line: str, side: int) -> str:
        """fairseq's prepare-iwslt14.sh straightens curly apostrophes in the test text alone."""
        tokenised = self._tokenizers[side].tokenize(tidy(line), return_str=True)
        return tidy(tokenised.lower())

    def restore(self, text: str) -> str:
        return self._detokenizer.detokenize(text.split(" "))


_FORMS = {form.name: form for form in (TextForm, Compatible, Moses)}


def text_form(name: str | None, languages: Sequence[str]) -> TextForm:
    """The form that a manifest names, for these source and target languages."""
    if name not in _FORMS:
        raise UserError(f"This release lacks the text form '{name}'. Upgrade cas-lstm-plugins.")
    return _FORMS[name](languages)
