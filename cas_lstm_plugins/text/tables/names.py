"""The names that people give to columns, and the languages that such names stand for."""

import functools
import gettext
import io
import re
import unicodedata
from pathlib import Path

import regex

LABEL_PREFIX = "__label__"  # fastText's
# Each is a `name_key`.
TEXT_NAMES = ("text", "sentence", "review", "tweet", "comment", "message", "content", "body", "phrase", "utterance")
LABEL_NAMES = ("label", "goldlabel", "isduplicate", "class", "sentiment", "category", "target", "intent", "polarity")
TEXT_PAIR_NAMES = (
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("text1", "text2"),
    ("sentencea", "sentenceb"),
    ("texta", "textb"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
)
ID_NAMES = ("id", "idx", "index")
SOURCE_NAMES = ("source", "src", "sourcetext", "srctext", "sourcesentence", "input", "inputtext", "original")
TARGET_NAMES = (
    *("target", "tgt", "trg", "targettext", "tgttext", "trgtext", "targetsentence"),
    *("output", "outputtext", "translation", "reference", "ref"),
)
# What may stand beside a language in a column's name, as in "english_sentence" or "translation.en".
_FILLER_WORDS = {"text", "sentence", "sentences", "words", "translation", "source", "src", "target", "tgt", "trg"}
_SUBTAG = re.compile(r"[a-z]{2}|[a-z]{4}|\d{3}")  # a region or a script, as in pt-BR, zho_Hans or es-419


def name_key(name: str) -> str:
    """A column's name without its case, spaces and punctuation, so that "Gold label" matches "gold_label"."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())


def _words(name: str) -> list[str]:
    """Those that may name a language, in lower case."""
    folded = unicodedata.normalize("NFKC", name).replace("İ", "i").casefold()
    return [word for word in regex.findall(r"[^\W_]+", folded) if word not in _FILLER_WORDS]


@functools.cache
def _two_letter_codes() -> dict[str, str]:
    """ISO 639-1 codes, by themselves, by their three-letter forms and by the languages' names in many languages."""
    import pycountry  # slow to load, and most files never need it

    languages = [language for language in pycountry.languages if hasattr(language, "alpha_2")]
    catalogues = sorted(Path(pycountry.LOCALES_DIR).glob("*/LC_MESSAGES/iso639-3.mo"))
    translators = [gettext.GNUTranslations(io.BytesIO(path.read_bytes())).gettext for path in catalogues]
    codes = {"cmn": "zh", "greek": "el"}  # Tatoeba's code for Chinese; ISO says "Modern Greek"
    for language in languages:
        for name in {translate(language.name) for translate in translators}:
            for spelling in re.split("[;,]", name.partition("(")[0]):
                if len(spelling) > 3 or not spelling.isascii():  # shorter ones would pass for codes
                    codes[" ".join(_words(spelling))] = language.alpha_2
    for language in languages:
        english = " ".join(_words(language.name.partition("(")[0]))
        for name in (english, language.alpha_2, language.alpha_3, getattr(language, "bibliographic", english)):
            codes[name] = language.alpha_2
    return codes


@functools.lru_cache(maxsize=1000)
def language_tag(name: str) -> tuple[str, ...]:
    """The parts of a language code or of a column's name, with a known language as its two-letter code.

    Example:
        "translation.pt_BR" gives ("pt", "br"), and "German", "Deutsch" and "deu" all give ("de",).
    """
    words = _words(name)
    if not words:
        return ()
    codes = _two_letter_codes()
    if whole := codes.get(" ".join(words)):
        return (whole,)
    return (codes.get(words[0], words[0]), *words[1:])


def language_of_column(name: str) -> str | None:
    """The two-letter code of the language that a column is named for, if there is one."""
    if not regex.fullmatch(r"[\w ./()-]{1,39}[\w)]", name.strip()):  # a sentence is longer, or has punctuation
        return None
    tag = language_tag(name)
    return tag[0] if tag and tag[0] in _two_letter_codes() and all(map(_SUBTAG.fullmatch, tag[1:])) else None
