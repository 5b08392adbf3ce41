"""Vocabularies of whole words, characters or bytes, numbered like fairseq's dictionary."""

import re
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from pathlib import Path

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.text.vocabularies.subwords import BYTE_PIECES, BYTE_VALUES, SPECIALS, UNK, WORD_START, fingerprint

_SPECIAL_PIECES = ["<s>", "<pad>", "</s>", "<unk>"]
# In text these three are ordinary words, but fairseq would take them for its symbols. They get a backslash.
_RESERVED = re.compile(r"\\*(<s>|<pad>|</s>)")


def cut(line: str, unit: str) -> list[str]:
    """The pieces of a line.

    Args:
        line: A tidy line. For "byte" it need not be tidy, and holds undecodable bytes as surrogates.
        unit: "word", "char" or "byte".

    Example:
        >>> cut("a b", "char")
        ['a', '▁', 'b']
    """
    if unit == "byte":
        return [BYTE_PIECES[value] for value in line.encode(errors="surrogateescape")]
    if unit == "char":
        return list(line.replace(" ", WORD_START))
    words = line.split(" ") if line else []
    if "<" not in line:  # spares most lines a match for each word
        return words
    return ["\\" + word if _RESERVED.fullmatch(word) else word for word in words]


class Symbols:
    """A vocabulary with one symbol for each word, character or byte.

    Args:
        unit: "word", "char" or "byte".
        pieces: The symbols, in order. fairseq's special symbols are put before them.

    Example:
        >>> Symbols.learn(["a b a"], "word").encode(["a c"])
        [[4, 3]]
    """

    def __init__(self, unit: str, pieces: Iterable[str]) -> None:
        self.unit = unit
        self.pieces = [*_SPECIAL_PIECES, *pieces]
        self.fingerprint = fingerprint(self.pieces)
        self._numbers = {piece: number for number, piece in enumerate(self.pieces)}

    @classmethod
    def load(cls, dictionary: Path, unit: str) -> "Symbols":
        """Read fairseq's `dict.txt`, in which each line has a symbol and its count."""
        try:
            text = dictionary.read_bytes().decode()
        except (OSError, UnicodeError):
            raise UserError(f"{dictionary} is missing or damaged. Copy the whole folder again.") from None
        entries = text.replace("\r\n", "\n").split("\n")[:-1]
        return cls(unit, (entry.rpartition(" ")[0] for entry in entries))

    @classmethod
    def learn(cls, lines: Iterable[str], unit: str, size: int | None = None, min_count: int = 1) -> "Symbols":
        """A vocabulary of the most frequent pieces. One of bytes always has them all, but for the line end.

        Args:
            lines: As for `cut`.
            unit: As for `cut`.
            size: The most symbols to keep, the special ones included.
            min_count: Rarer pieces are left out.
        """
        if unit == "byte":
            return cls(unit, (piece for value, piece in enumerate(BYTE_PIECES) if value != ord("\n")))
        if size is not None and size <= SPECIALS:
            raise UserError(f"--vocab-size {size} holds only the special symbols. Give at least {SPECIALS + 1}.")
        counts: Counter[str] = Counter()
        for line in lines:
            counts.update(cut(line, unit))
        del counts[_SPECIAL_PIECES[UNK]]
        frequent = [piece for piece, count in counts.items() if count >= min_count]
        frequent.sort(key=lambda piece: (-counts[piece], piece))
        return cls(unit, frequent if size is None else frequent[: size - SPECIALS])

    @classmethod
    def of_tokens(cls, tokens: Iterable[str], unit: str) -> "Symbols":
        """A vocabulary of these different words or characters, in this order."""
        pieces = (piece for token in tokens for piece in cut(token, unit))
        return cls(unit, (piece for piece in pieces if piece != _SPECIAL_PIECES[UNK]))

    def encode(self, lines: Sequence[str]) -> list[list[int]]:
        """The piece numbers of each line, with no end-of-sentence. Lines are as for `cut`."""
        return [[self._numbers.get(piece, UNK) for piece in cut(line, self.unit)] for line in lines]

    def unknown(self, line: str) -> list[str]:
        """The pieces of a line that are read as the unknown symbol, other than that symbol itself."""
        return sorted({piece for piece in cut(line, self.unit) if piece not in self._numbers})

    def surface(self, numbers: Iterable[int]) -> str:
        """The text that these pieces add to a line. Only words get a space before them."""
        pieces = [self.pieces[number] for number in numbers]
        if self.unit == "byte":
            return bytes(BYTE_VALUES[piece] for piece in pieces).decode(errors="surrogateescape")
        if self.unit == "char":
            return "".join(pieces).replace(WORD_START, " ")
        words = (piece.removeprefix("\\") if _RESERVED.fullmatch(piece) else piece for piece in pieces)
        return "".join(" " + word for word in words)


# Classes by spelling for unknown words, as in Dyer et al.'s (2016) Penn Treebank.

WORD_CLASSES = "word-classes"  # what a manifest calls this form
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
