"""The names that people give to columns, and the languages that such names stand for."""

import functools
import re
import unicodedata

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


@functools.cache
def _two_letter_codes() -> dict[str, str]:
    """ISO 639-1 codes, by themselves, by their three-letter forms and by the languages' English names."""
    import pycountry  # slow to load, and most files never need it

    codes = {"cmn": "zh", "greek": "el"}  # Tatoeba's code for Chinese; ISO says "Modern Greek"
    for language in pycountry.languages:
        if code := getattr(language, "alpha_2", None):
            english_name = language.name.partition(" (")[0].casefold()
            for name in (code, language.alpha_3, getattr(language, "bibliographic", code), english_name):
                codes[name] = code
    return codes


def language_tag(name: str) -> tuple[str, ...]:
    """The parts of a language code or of a column's name, with a known language as its two-letter code.

    Example:
        "translation.pt_BR" gives ("pt", "br"), and "German" and "deu" both give ("de",).
    """
    words = re.findall(r"[^\W_]+", name.casefold())
    words = [word for word in words if word not in _FILLER_WORDS]
    if not words:
        return ()
    return (_two_letter_codes().get(words[0], words[0]), *words[1:])


def language_of_column(name: str) -> str | None:
    """The two-letter code of the language that a column is named for, if there is one."""
    if not re.fullmatch(r"[\w ./()-]{1,39}[\w)]", name.strip()):  # a sentence is longer, or has punctuation
        return None
    tag = language_tag(name)
    if tag and tag[0] in _two_letter_codes() and all(map(_SUBTAG.fullmatch, tag[1:])):
        return tag[0]
    return None
