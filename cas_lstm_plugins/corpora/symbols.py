"""Vocabularies of whole words, characters or bytes, numbered like fairseq's dictionary."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from cas_lstm_plugins.corpora.subwords import SPECIALS, UNK, WORD_START, fingerprint
from cas_lstm_plugins.errors import UserError

_SPECIAL_PIECES = ["<s>", "<pad>", "</s>", "<unk>"]
# In text these three are ordinary words, but fairseq's dictionary would take them for its own. They get a backslash.
_RESERVED = re.compile(r"\\*(<s>|<pad>|</s>)")
_BYTES = [f"<0x{value:02X}>" for value in range(256)]


def cut(line: str, unit: str) -> list[str]:
    """The pieces of a tidy line. For "byte" it need not be tidy, and holds undecodable bytes as surrogates."""
    if unit == "byte":
        return [_BYTES[value] for value in line.encode(errors="surrogateescape")]
    if unit == "char":
        return list(line.replace(" ", WORD_START))
    words = line.split(" ") if line else []
    return ["\\" + word if _RESERVED.fullmatch(word) else word for word in words] if "<" in line else words


class Symbols:
    def __init__(self, unit: str, pieces: Iterable[str]) -> None:
        self.unit, self.pieces = unit, [*_SPECIAL_PIECES, *pieces]
        self.fingerprint = fingerprint(self.pieces)
        self._numbers = {piece: number for number, piece in enumerate(self.pieces)}

    @classmethod
    def load(cls, dictionary: Path, unit: str) -> "Symbols":
        try:
            entries = dictionary.read_bytes().decode().replace("\r\n", "\n").split("\n")[:-1]
        except (OSError, UnicodeError):
            raise UserError(f"{dictionary} is missing or damaged. Copy the whole folder again.") from None
        return cls(unit, (entry.rpartition(" ")[0] for entry in entries))

    @classmethod
    def learn(cls, lines: Iterable[str], unit: str, size: int | None = None, min_count: int = 1) -> "Symbols":
        """The most frequent pieces, up to `size` with the special symbols. Bytes are always all there."""
        if unit == "byte":
            return cls(unit, (piece for value, piece in enumerate(_BYTES) if value != ord("\n")))
        if size is not None and size <= SPECIALS:
            raise UserError(f"--vocab-size {size} holds only the special symbols. Give at least {SPECIALS + 1}.")
        counts: Counter[str] = Counter()
        for line in lines:
            counts.update(cut(line, unit))
        del counts[_SPECIAL_PIECES[UNK]]
        ranked = sorted((piece for piece in counts if counts[piece] >= min_count), key=lambda p: (-counts[p], p))
        return cls(unit, ranked[: size and size - SPECIALS])

    def encode(self, lines: Sequence[str]) -> list[list[int]]:
        """Lines as for `cut` -> piece numbers, with no end-of-sentence."""
        return [[self._numbers.get(piece, UNK) for piece in cut(line, self.unit)] for line in lines]

    def unknown(self, line: str) -> list[str]:
        """The pieces of a line that are read as the unknown symbol, other than that symbol itself."""
        return sorted({piece for piece in cut(line, self.unit) if piece not in self._numbers})

    def surface(self, numbers: Iterable[int]) -> str:
        """The text that these pieces add to a line."""
        pieces = [self.pieces[number] for number in numbers]
        if self.unit == "byte":
            return bytes(int(piece[1:-1], 16) for piece in pieces).decode(errors="surrogateescape")
        if self.unit == "char":
            return "".join(pieces).replace(WORD_START, " ")
        return "".join(" " + (piece[1:] if _RESERVED.fullmatch(piece) else piece) for piece in pieces)
