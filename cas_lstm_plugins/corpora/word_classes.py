"""Classes by spelling for unknown words, as in Dyer et al.'s (2016) Penn Treebank."""

from collections import Counter
from collections.abc import Container, Iterable, Sequence

from cas_lstm_plugins.corpora.subwords import SPECIALS, UNK
from cas_lstm_plugins.corpora.symbols import Symbols

FORM = "word-classes"
_ENDINGS = ("ed", "ing", "ion", "er", "est", "ly", "ity", "y", "al")  # the first that fits counts


def word_class(word: str, known: Container[str]) -> str:
    """Such as UNK-INITC or UNK-LC-ing."""
    lower, capitals = word.lower(), sum(map(str.isupper, word))
    digit, dash = any(map(str.isdigit, word)), "-" in word
    if word[0].isupper() and capitals == 1:
        marks = ["INITC", "KNOWNLC"] if lower in known else ["INITC"]
    elif capitals and (word[0].isupper() or not word[0].isalpha()):
        marks = ["CAPS"]
    else:
        marks = ["LC"] * any(map(str.islower, word))
    marks += ["NUM"] * digit + ["DASH"] * dash
    if len(word) >= 3 and lower.endswith("s"):
        marks += ["s"] * (lower[-2] not in "siu")
    elif len(word) >= 5 and not dash and not (digit and capitals):
        marks += [ending for ending in _ENDINGS if lower.endswith(ending)][:1]
    return "-".join(["UNK", *marks])


def _classed(line: str, known: Container[str]) -> str:
    return " ".join(word if word in known else word_class(word, known) for word in line.split(" ") if word)


class ClassedWords(Symbols):
    """Reads a word that it lacks as that word's class."""

    @classmethod
    def of(cls, lines: Iterable[str]) -> "ClassedWords":
        """The words that occur twice, and the classes of the rest."""
        lines = list(lines)
        counts = Counter(word for line in lines for word in line.split(" "))
        known = {word for word, count in counts.items() if count > 1}
        return cls("word", Symbols.learn((_classed(line, known) for line in lines), "word").pieces[SPECIALS:])

    def encode(self, lines: Sequence[str]) -> list[list[int]]:
        return super().encode([_classed(line, self._numbers) for line in lines])

    def unknown(self, line: str) -> list[str]:
        words = sorted(set(line.split(" ")))
        return [word for word, numbers in zip(words, self.encode(words), strict=True) if UNK in numbers]
