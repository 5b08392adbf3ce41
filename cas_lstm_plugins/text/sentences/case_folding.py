"""Text without its case."""

import unicodedata

import regex

_GREEK = regex.compile(r"\p{Greek}[\p{Greek}\p{Mn}]*")
_ACCENTS = regex.compile(r"\p{Mn}+")
_DOTLESS_I = "\u0131"
_DOTTED_I = "i\u0307"  # what Unicode lowers Turkish's capital İ to


def _as_greek_capitals_read(word: regex.Match[str]) -> str:
    """Capitals have no accents, and one sigma. Lowering them gives a word its final sigma back."""
    return _ACCENTS.sub("", unicodedata.normalize("NFD", word[0])).upper().lower()


def fold_case(text: str) -> str:
    """Lower-case text that is the same for a word in capitals as for the word in small letters, in any language.

    `str.lower` is not: capitals lose what tells Turkish's two i's apart, German's ß from ss, and Greek's accents.
    So small letters lose it here too.

    Example:
        >>> fold_case("İYİ STRASSE"), fold_case("iyi Straße")
        ('iyi strasse', 'iyi strasse')
    """
    if text.isascii():
        return text.lower()
    folded = text.casefold().replace(_DOTLESS_I, "i").replace(_DOTTED_I, "i")
    return unicodedata.normalize("NFC", _GREEK.sub(_as_greek_capitals_read, folded))
