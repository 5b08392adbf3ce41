"""SentencePiece models whose piece numbers are also the indices of fairseq's dictionary."""

import hashlib
import io
import itertools
import logging
import random
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence, Set
from pathlib import Path

from cas_lstm_plugins.corpora.text import NO_BREAK_SPACES
from cas_lstm_plugins.errors import UserError, unknown_choice

logger = logging.getLogger(__name__)

FILE_NAME = "sentencepiece.model"
BOS, PAD, EOS, UNK = range(4)
SPECIALS = 4
ALGORITHMS = ("bpe", "unigram")
_MOST_PIECES = 10_000_000  # SentencePiece counts in 32 bits
_LONGEST_SAMPLE_LINE = 4192  # bytes; SentencePiece skips longer ones
WORD_START = "\u2581"
_SPACES = re.compile(rf"(?:[^\S{NO_BREAK_SPACES}]|\x00)+")
# The two block characters are SentencePiece's own markers.
_SPACES_AND_MARKERS = re.compile(rf"(?:[^\S{NO_BREAK_SPACES}]|[\x00\u2581\u2585])+")


def check_algorithm(name: str) -> None:
    if name not in ALGORITHMS:
        raise unknown_choice("subword algorithm", name, ALGORITHMS)


def tidy(text: str, keep_markers: bool = False) -> str:
    """The only changes made to text: NFC, no byte-order marks, and each run of white space as one space."""
    spaces = _SPACES if keep_markers else _SPACES_AND_MARKERS
    return spaces.sub(" ", unicodedata.normalize("NFC", text.replace("\ufeff", ""))).strip()


def fingerprint(symbols: Iterable[str]) -> str:
    """Identifies a vocabulary, order included."""
    return hashlib.sha256("\n".join(symbols).encode()).hexdigest()


def sample_lines(lines: Iterable[str], size: int, seed: int) -> tuple[list[str], set[str]]:
    """Up to `size` random lines to learn from, and the characters of all lines."""
    sample: list[str] = []
    characters: set[str] = set()
    draw, seen = random.Random(seed), 0
    for line in lines:
        characters.update(line)
        if len(line.encode()) > _LONGEST_SAMPLE_LINE:
            continue
        seen += 1
        if len(sample) < size:
            sample.append(line)
        elif (slot := draw.randrange(seen)) < len(sample):
            sample[slot] = line
    return sample, characters


class Subwords:
    def __init__(self, serialized: bytes) -> None:
        import sentencepiece  # late: stock fairseq commands work without it

        self.serialized = serialized
        self._model = sentencepiece.SentencePieceProcessor(model_proto=serialized)
        used = [number for number in range(self._model.get_piece_size()) if not self._model.is_unused(number)]
        self.pieces: list[str] = self._model.id_to_piece(used)
        self.fingerprint = fingerprint(self.pieces)
        self._characters = {piece for piece in self.pieces if len(piece) == 1} | {" "}

    @classmethod
    def load(cls, folder: Path) -> "Subwords":
        try:
            return cls((folder / FILE_NAME).read_bytes())
        except (OSError, RuntimeError):
            raise UserError(f"{folder / FILE_NAME} is missing or damaged. Copy the whole folder again.") from None

    @classmethod
    def train(cls, sample: Sequence[str], characters: Set[str], size: int, algorithm: str) -> "Subwords":
        """Learn up to `size` pieces from tidy lines. Every one of `characters` gets a piece, in the sample or not."""
        import sentencepiece

        alphabet = sorted(characters - {" "})
        least = len(alphabet) + 1 + SPECIALS
        if size < least:
            raise UserError(
                f"--vocab-size {size} cannot hold the {len(alphabet)} different characters of the training text and "
                f"the special symbols. Give at least {least}."
            )
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([*sample, *alphabet]),
            model_writer=model,
            model_type=algorithm,
            vocab_size=min(size, _MOST_PIECES),
            hard_vocab_limit=False,
            character_coverage=1.0,
            required_chars="".join(alphabet),
            normalization_rule_name="identity",
            bos_id=BOS,
            pad_id=PAD,
            eos_id=EOS,
            unk_id=UNK,
            minloglevel=2,
        )
        subwords = cls(model.getvalue())
        if len(subwords.pieces) < size:
            logger.warning(
                "The text has only %d subwords, so the vocabulary is lowered from %d.", len(subwords.pieces), size
            )
        return subwords

    def frequent(self, sides: Iterable[Sequence[str]], count: int) -> "Subwords":
        """A BPE model with only the characters, and the pieces that occur `count` times in the lines of some side."""
        from sentencepiece.sentencepiece_model_pb2 import ModelProto

        counts = (Counter(itertools.chain.from_iterable(self.encode(lines))) for lines in sides)
        kept = {number for own in counts for number in own if own[number] >= count}
        model = ModelProto.FromString(self.serialized)
        for number, entry in enumerate(model.pieces):
            if number >= SPECIALS and len(entry.piece) > 1 and number not in kept:
                entry.type = entry.UNUSED  # merges still pass through it, and are undone if they end there
        model.pieces.sort(key=lambda entry: entry.type == entry.UNUSED)  # so that the rest have the first numbers
        return Subwords(model.SerializeToString())

    def encode(self, lines: Sequence[str]) -> list[list[int]]:
        """Tidy lines -> piece numbers, with no end-of-sentence."""
        return self._model.encode(list(lines), num_threads=1 if len(lines) < 1000 else -1)

    def decode(self, numbers: Iterable[int]) -> str:
        return tidy(self.surface(numbers))

    def surface(self, numbers: Iterable[int]) -> str:
        """The text that these pieces add to a line."""
        return "".join(self.pieces[number] for number in numbers if number >= SPECIALS).replace(WORD_START, " ")

    def unknown(self, line: str) -> list[str]:
        """The characters of a tidy line that are read as the unknown symbol."""
        return sorted(set(line) - self._characters)

    def starts_word(self, number: int) -> bool:
        return self.pieces[number].startswith(WORD_START)
