"""Case in any language: folding it, and bringing text in capitals to the case that a vocabulary knows."""

import functools
import math
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

import regex

from cas_lstm_plugins.text.vocabularies.subwords import BYTE_VALUES, WORD_START

_WORD = regex.compile(r"[\p{L}\p{M}]+")
_FIRST_WORD = regex.compile(r"[\p{L}\p{M}\p{N}]+")
_GREEK_ACCENT = regex.compile(r"(?<=\p{Greek}\u0308?)\u0301")
_GREEK = regex.compile(r"\p{Greek}[\p{Greek}\p{Mn}]*")
_ACCENTS = regex.compile(r"\p{Mn}+")
_DOTLESS_I = "\u0131"
_DOTTED_I = "i\u0307"  # what Unicode lowers Turkish's capital İ to
_DOTLESS_I_LANGUAGES = ("tr", "az", "tur", "aze")
_LONGEST_PIECE = 16  # characters, as SentencePiece has it
_LONGEST_WORD = 64
_REMEMBERED_WORDS = 20_000
_LONGEST_MINOR_WORD = 4  # letters; a title may leave these in lower case
# Costs are in nats.
_UNKNOWN_COST = 30.0
_COMMON_COST = math.log(5000)
_CAPITAL_COST = 2.0  # many of a capital's uses only began a sentence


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


def _folded(text: str) -> str:
    """`fold_case` for a part of a word, whose last sigma need not be a final one."""
    return fold_case(text).replace("\u03c2", "\u03c3")


def in_capitals(text: str, language: str) -> str:
    """`text.upper()`, as that language writes it."""
    if language.partition("_")[0].lower() in _DOTLESS_I_LANGUAGES:
        text = text.replace("i", "\u0130")
    return unicodedata.normalize("NFC", _GREEK_ACCENT.sub("", unicodedata.normalize("NFD", text)).upper())


def is_in_capitals(text: str) -> bool:
    """Whether a text has several letters, and nearly all are capitals. Some writers keep ß, or the s of "CDs"."""
    capitals = sum(map(str.isupper, text))
    return capitals > 1 and capitals >= 0.8 * sum(map(str.isalpha, text))


class Recaser:
    """Respells words with the commonest pieces of a vocabulary that match them in all but case.

    Args:
        counts: How often each of the vocabulary's subwords occurred in training.
        case: "mixed", "lower" or "upper": that of the text which the model was trained to read, if it is known.
        spellings: Words whose case is known. A vocabulary of two languages would give the other one's.

    Example:
        >>> Recaser(counts, "mixed").recase("EIN HUND LÄUFT ÜBER DIE STRASSE.")
        'Ein Hund läuft über die Straße.'
    """

    def __init__(self, counts: Mapping[str, int], case: str | None, spellings: Iterable[str] = ()) -> None:
        self._counts = counts
        self._case = case
        self._known = {_folded(word): word for word in spellings}
        self._spellings: dict[str, str] = {}

    @functools.cached_property
    def _costs(self) -> dict[str, float]:
        counts = {piece: count + 0.5 for piece, count in self._counts.items() if piece not in BYTE_VALUES}
        total = sum(counts.values())
        return {
            piece: math.log(total / count) + _CAPITAL_COST * (piece != piece.lower()) for piece, count in counts.items()
        }

    @functools.cached_property
    def _pieces_by_fold(self) -> dict[str, list[str]]:
        by_fold = defaultdict(list)
        for piece in self._costs:
            by_fold[_folded(piece)].append(piece)
        return dict(by_fold)

    def is_shouted(self, sentence: str) -> bool:
        """Whether a sentence's capitals are the writer's emphasis, which its translation should have too."""
        return self._case != "upper" and is_in_capitals(sentence)

    def recase(self, sentence: str, keep: Iterable[str] = ()) -> str:
        """A sentence in NFC, as the model would have met it in training. An ordinary one is left as it is.

        The words of the strings in `keep` stay as they are.
        """
        kept = set(_WORD.findall(" ".join(keep)))
        others = _WORD.sub(lambda word: "" if word[0] in kept else word[0], sentence) if kept else sentence
        respell = self._remedy(others)
        if respell is None:
            return sentence
        respelt = _WORD.sub(lambda word: word[0] if word[0] in kept else respell(word[0]), sentence)
        first = _FIRST_WORD.search(respelt)
        # A model that knows no such capital was probably trained on lower case.
        if not first or first[0] in kept or self._case == "lower" or first[0][0].upper() not in self._costs:
            return respelt
        return respelt[: first.start()] + first[0][0].upper() + respelt[first.start() + 1 :]

    def _remedy(self, sentence: str) -> Callable[[str], str] | None:
        """What to do with each word of this sentence."""
        words = _WORD.findall(sentence)
        if not words or self._case == "upper":
            return None
        if self._case == "lower":
            return lambda word: self._respelt(word).lower() if word.isupper() else word.replace("\u0130", "i").lower()
        if is_in_capitals(sentence):
            return self._respelt
        if self._is_in_title_case(sentence) or (self._case == "mixed" and sentence.islower()):
            return self._if_known
        if any(map(self._is_emphasised, words)):
            return lambda word: self._respelt(word) if self._is_emphasised(word) else word
        return None

    def _is_in_title_case(self, sentence: str) -> bool:
        """German has many capitals too, so some must be on words that the vocabulary has in lower case."""
        words = [word[0] for word in map(_WORD.search, sentence.split()) if word]  # of "T-shirt", only the "T"
        minor = [word for word in words if not word[0].isupper()]
        if any(len(word) > _LONGEST_MINOR_WORD for word in minor):
            return False
        surprising = [word for word in words[1:] if word.istitle() and self._is_rarer(word, self._respelt(word))]
        return 2 * len(surprising) > len(minor)

    def _is_emphasised(self, word: str) -> bool:
        """A word in capitals may be an acronym, and a short one probably is, unless it spells a very common word."""
        if not word.isupper() or len(word) < 3 or not self._is_rarer(word, self._respelt(word)):
            return False
        return len(word) > 3 or self._costs[WORD_START + self._respelt(word)] < _COMMON_COST

    def _is_rarer(self, word: str, spelling: str) -> bool:
        """Whether the vocabulary has that spelling as a whole word, and far more often than this one."""
        return self._counts.get(WORD_START + spelling, 0) > 10 * self._counts.get(WORD_START + word, 0)

    def _if_known(self, word: str) -> str:
        """A word of a title, or of a line with no capitals. Its accents are as they were meant."""
        if word.isupper() and len(word) > 1:
            return self._respelt(word) if self._is_emphasised(word) else word
        spelling = self._respelt(word)
        return spelling if word.isupper() or spelling.lower() == word.replace("\u0130", "i").lower() else word

    def _respelt(self, word: str) -> str:
        if len(word) > _LONGEST_WORD:
            return word
        if len(self._spellings) > _REMEMBERED_WORDS:
            self._spellings.clear()
        if word not in self._spellings:
            self._spellings[word] = self._known.get(_folded(word)) or self._likeliest_spelling(word)
        return self._spellings[word]

    def _likeliest_spelling(self, word: str) -> str:
        """Viterbi's search over the pieces that spell the word in any case."""
        key = WORD_START + _folded(word)
        best = [(0.0, "")]  # the cost and the text of each prefix of the key
        for end in range(1, len(key) + 1):
            cost, text = best[-1]
            options = [(cost + _UNKNOWN_COST, text + key[end - 1])]
            for start in range(max(0, end - _LONGEST_PIECE), end):
                cost, text = best[start]
                pieces = self._pieces_by_fold.get(key[start:end], ())
                options += [(cost + self._costs[piece], text + piece) for piece in pieces]
            best.append(min(options))
        spelling = best[-1][1].removeprefix(WORD_START)
        return spelling if spelling.isupper() else spelling[:1] + spelling[1:].lower()
