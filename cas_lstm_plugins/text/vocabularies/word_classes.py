"""Classes by spelling for unknown words, as in Dyer et al.'s (2016) Penn Treebank."""

from collections import Counter
from collections.abc import Container, Iterable, Sequence

from cas_lstm_plugins.text.vocabularies.subwords import SPECIALS, UNK
from cas_lstm_plugins.text.vocabularies.symbols import Symbols

FORM = "word-classes"
_ENDINGS = ("ed", "ing", "ion", "er", "est", "ly", "ity", "y", "al")  # the first that fits counts


def _case_marks(word: str, known: Container[str]) -> list[str]:
    capitals = sum(map(str.isupper, word))
    if word[0].isupper() and capitals == 1:
        return ["INITC", "KNOWNLC"] if word.lower() in known else ["INITC"]
    if capitals and (word[0].isupper() or not word[0].isalpha()):
        return ["CAPS"]
    return ["LC"] if any(map(str.islower, word)) else []


def _ending(word: str) -> str | None:
    lower = word.lower()
    if len(word) >= 3 and lower.endswith("s"):
        return None if lower.endswith(("ss", "is", "us")) else "s"
    is_code = any(map(str.isdigit, word)) and any(map(str.isupper, word))
    if len(word) < 5 or "-" in word or is_code:
        return None
    return next((ending for ending in _ENDINGS if lower.endswith(ending)), None)


def word_class(word: str, known: Container[str]) -> str:
    """The class of a word that is not among the `known` ones.

    Example:
        >>> word_class("Walking", known={"walking"})
        'UNK-INITC-KNOWNLC-ing'
    """
    marks = ["UNK", *_case_marks(word, known)]
    if any(map(str.isdigit, word)):
        marks.append("NUM")
    if "-" in word:
        marks.append("DASH")
    if ending := _ending(word):
        marks.append(ending)
    return "-".join(marks)


def _with_classes(line: str, known: Container[str]) -> str:
    return " ".join(word if word in known else word_class(word, known) for word in line.split(" ") if word)


class ClassedWords(Symbols):
    """A vocabulary of words that reads any word that it lacks as that word's class."""

    @classmethod
    def of(cls, lines: Iterable[str]) -> "ClassedWords":
        """Learn the words that occur at least twice in these tidy lines, and the classes of the rest."""
        lines = list(lines)
        counts = Counter(word for line in lines for word in line.split(" "))
        known = {word for word, count in counts.items() if count > 1}
        symbols = Symbols.learn((_with_classes(line, known) for line in lines), "word")
        return cls("word", symbols.pieces[SPECIALS:])

    def encode(self, lines: Sequence[str]) -> list[list[int]]:
        return super().encode([_with_classes(line, self._numbers) for line in lines])

    def needs_a_class(self, line: str) -> bool:
        """Whether any word of a tidy line is not in the vocabulary itself."""
        return _with_classes(line, self._numbers) != line

    def unknown(self, line: str) -> list[str]:
        """The words of a line whose class is unknown too."""
        words = sorted(set(line.split(" ")))
        return [word for word, numbers in zip(words, self.encode(words), strict=True) if UNK in numbers]
