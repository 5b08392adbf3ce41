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

from cas_lstm_plugins.errors import UserError, unknown_choice
from cas_lstm_plugins.processes import call_in_child
from cas_lstm_plugins.text.files.reading import NO_BREAK_SPACES

logger = logging.getLogger(__name__)

FILE_NAME = "sentencepiece.model"
BOS, PAD, EOS, UNK = range(4)
SPECIALS = 4
ALGORITHMS = ("bpe", "unigram")
DEFAULT_SIZE = 8000
WORD_START = "\u2581"
BYTE_PIECES = [f"<0x{value:02X}>" for value in range(256)]
BYTE_VALUES = {piece: value for value, piece in enumerate(BYTE_PIECES)}

_TAG = re.compile(r"<tag:(\S+)>")
_MAX_PIECES = 10_000_000  # SentencePiece counts in 32 bits
_MAX_SAMPLE_LINE_BYTES = 4192  # SentencePiece skips longer lines
_MOST_KNOWN_WORDS = 20_000
_PROTECTED_MERGES = 1000  # byte pieces never take the place of the first this many longer subwords
_SPACES = re.compile(rf"(?:[^\S{NO_BREAK_SPACES}]|\x00)+")
# The two block characters are SentencePiece's markers for a word's start and for the unknown symbol.
_SPACES_AND_MARKERS = re.compile(rf"(?:[^\S{NO_BREAK_SPACES}]|[\x00\u2581\u2585])+")
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def check_algorithm(name: str) -> None:
    """Raise `UserError` unless `name` is one of `ALGORITHMS`."""
    if name not in ALGORITHMS:
        raise unknown_choice("subword algorithm", name, ALGORITHMS)


def tidy(text: str, keep_markers: bool = False) -> str:
    """Make the only changes that a model's text gets: NFC, no byte-order marks, and one space for each run of them.

    Args:
        text: A raw line.
        keep_markers: Whether SentencePiece's two marker characters are text. Otherwise they count as spaces.
    """
    spaces = _SPACES if keep_markers else _SPACES_AND_MARKERS
    composed = unicodedata.normalize("NFC", text.replace("\ufeff", ""))
    # The only printable whitespace is the plain space, so most lines can skip the slow search.
    if composed.isprintable() and not any(part in composed for part in ("  ", "\u2581", "\u2585")):
        return composed.strip()
    return spaces.sub(" ", composed).strip()


def split_words(text: str) -> list[str]:
    """What stands between the spaces of a raw line, as it was typed."""
    return [word for word in _SPACES.split(text.replace("\ufeff", "")) if word.strip()]


def fingerprint(symbols: Iterable[str]) -> str:
    """A hash that identifies a vocabulary, order included."""
    return hashlib.sha256("\n".join(symbols).encode()).hexdigest()


def tags_among(pieces: Iterable[str]) -> dict[str, int]:
    """The number of each tag's piece, by the tag's name."""
    return {match[1]: number for number, piece in enumerate(pieces) if (match := _TAG.fullmatch(piece))}


def join_pieces(pieces: Iterable[str]) -> str:
    """The text that subwords spell, with a space for each word's start.

    A model may write any bytes in any order. Those that make no character, or a control character, are left out, so
    the result is always valid text. Tags are left out too.

    Example:
        >>> join_pieces(["▁Ma", "<0xC3>", "<0x9F>", "<0xFF>", "."])
        ' Maß.'
    """
    parts = []
    for is_byte, run in itertools.groupby(pieces, key=lambda piece: piece in BYTE_VALUES):
        if is_byte:
            decoded = bytes(BYTE_VALUES[piece] for piece in run).decode(errors="ignore")
            parts.append(_CONTROL_CHARACTERS.sub("", decoded))
        else:
            parts.extend(piece for piece in run if not _TAG.fullmatch(piece))
    return "".join(parts).replace(WORD_START, " ")


def sample_lines(lines: Iterable[str], size: int, seed: int) -> tuple[list[str], set[str]]:
    """Draw up to `size` lines to learn subwords from, in one pass, by reservoir sampling.

    Returns:
        The sample, and the characters of all the lines.
    """
    sample: list[str] = []
    characters: set[str] = set()
    generator = random.Random(seed)
    seen = 0
    for line in lines:
        characters.update(line)
        if len(line.encode()) > _MAX_SAMPLE_LINE_BYTES:
            continue
        seen += 1
        if len(sample) < size:
            sample.append(line)
        elif (slot := generator.randrange(seen)) < size:
            sample[slot] = line
    return sample, characters


def _size_with_bytes(size: int, alphabet_size: int) -> int:
    """The number of pieces to ask for. The byte pieces are part of a large `size`, and come on top of a small one."""
    smallest = SPECIALS + len(WORD_START) + alphabet_size
    if size < smallest:
        raise UserError(
            f"--vocab-size {size} cannot hold the {alphabet_size} different characters of the training text and "
            f"the special symbols. Give at least {smallest}."
        )
    protected = min(size, smallest + _PROTECTED_MERGES)
    return max(size, protected + len(BYTE_PIECES))


def _learn(sample: Sequence[str], alphabet: Sequence[str], size: int, algorithm: str) -> bytes:
    """The contents of a model file. This can take minutes."""
    import sentencepiece

    # `split_digits` knows only 0 to 9. SentencePiece never merges a user-defined symbol either.
    other_digits = [character for character in alphabet if character.isdecimal() and not character.isascii()]
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*sample, *alphabet]),
        model_writer=model,
        model_type=algorithm,
        vocab_size=size,
        hard_vocab_limit=False,
        character_coverage=1.0,
        required_chars="".join(character for character in alphabet if character not in other_digits),
        split_digits=True,
        user_defined_symbols=other_digits,
        byte_fallback=True,
        normalization_rule_name="identity",
        bos_id=BOS,
        pad_id=PAD,
        eos_id=EOS,
        unk_id=UNK,
        minloglevel=2,
    )
    return model.getvalue()


class Subwords:
    """A subword vocabulary.

    Args:
        serialized: The contents of a SentencePiece model file.

    Attributes:
        pieces: Every piece, by number. The first `SPECIALS` are fairseq's special symbols.
        byte_numbers: The numbers of the pieces that stand for one byte.
        tags: The number of each tag, by its name. No text is ever encoded as a tag.
        has_bytes: Whether a character with no piece is spelt by its UTF-8 bytes. If not, as in older vocabularies,
            it is read as the unknown symbol and can never be written.

    Example:
        >>> subwords = Subwords.train(["ein Hund", "eine Katze"], set("ein Hund Katze"), 20, "bpe")
        >>> subwords.decode(subwords.encode(["12 Füße"])[0])
        '12 Füße'
    """

    def __init__(self, serialized: bytes) -> None:
        import sentencepiece  # late: stock fairseq commands work without it

        self.serialized = serialized
        self._model = sentencepiece.SentencePieceProcessor(model_proto=serialized)
        used = [number for number in range(self._model.get_piece_size()) if not self._model.is_unused(number)]
        self.pieces: list[str] = self._model.id_to_piece(used)
        self.fingerprint = fingerprint(self.pieces)
        self.byte_numbers = frozenset(number for number, piece in enumerate(self.pieces) if piece in BYTE_VALUES)
        self.tags = tags_among(self.pieces)
        self.has_bytes = bool(self.byte_numbers)
        self._characters = {piece for piece in self.pieces if len(piece) == 1} | {" "}
        self._known_words: dict[str, list[int]] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return Subwords, (self.serialized,)  # without the words that it has met

    @classmethod
    def load(cls, folder: Path) -> "Subwords":
        """Read the vocabulary of a data folder, a run or an export."""
        try:
            return cls((folder / FILE_NAME).read_bytes())
        except (OSError, RuntimeError):
            raise UserError(f"{folder / FILE_NAME} is missing or damaged. Copy the whole folder again.") from None

    @classmethod
    def train(cls, sample: Sequence[str], characters: Set[str], size: int | None, algorithm: str) -> "Subwords":
        """Learn a vocabulary in which each digit is a piece by itself, and any character can be spelt.

        Args:
            sample: Tidy lines to learn from.
            characters: Each of these gets a piece, whether or not it is in the sample.
            size: The most pieces to learn. By default `DEFAULT_SIZE`, or more for a script with thousands of
                characters, which would leave no room for longer subwords.
            algorithm: One of `ALGORITHMS`.
        """
        alphabet = sorted(characters - {" "})
        size = size or max(DEFAULT_SIZE, 2 * len(alphabet))
        pieces = min(_size_with_bytes(size, len(alphabet)), _MAX_PIECES)
        subwords = cls(call_in_child(_learn, sample, alphabet, pieces, algorithm))
        count = len(subwords.pieces)
        if count < size:
            logger.warning("The text has only %d subwords, so the vocabulary is lowered from %d.", count, size)
        elif count > size:
            logger.info("The vocabulary is raised from %d to %d, for the bytes that spell any character.", size, count)
        return subwords

    def frequent(self, sides: Iterable[Sequence[str]], min_count: int) -> "Subwords":
        """A smaller BPE vocabulary: characters, bytes, and the pieces that occur `min_count` times on some side."""
        from sentencepiece.sentencepiece_model_pb2 import ModelProto

        kept = set()
        for lines in sides:
            counts = Counter(itertools.chain.from_iterable(self.encode(lines)))
            kept |= {number for number, count in counts.items() if count >= min_count}
        model = ModelProto.FromString(self.serialized)
        for number, entry in enumerate(model.pieces):
            if entry.type == entry.NORMAL and len(entry.piece) > 1 and number not in kept:
                entry.type = entry.UNUSED  # merges still pass through it, and are undone if they end there
        model.pieces.sort(key=lambda entry: entry.type == entry.UNUSED)  # so that the rest have the first numbers
        return Subwords(model.SerializeToString())

    def with_tags(self, names: Iterable[str]) -> "Subwords":
        """This vocabulary with a piece for each new tag at its end, so that every other piece keeps its number."""
        new = [name for name in dict.fromkeys(names) if name not in self.tags]
        if not new:
            return self
        from sentencepiece.sentencepiece_model_pb2 import ModelProto

        model = ModelProto.FromString(self.serialized)
        for name in new:
            model.pieces.add(piece=f"<tag:{name}>", type=ModelProto.SentencePiece.CONTROL)
        model.pieces.sort(key=lambda entry: entry.type == entry.UNUSED)
        return Subwords(model.SerializeToString())

    def encode(self, lines: Sequence[str]) -> list[list[int]]:
        """The piece numbers of each tidy line, with no end-of-sentence."""
        return self._model.encode(list(lines), num_threads=1 if len(lines) < 1000 else -1)

    def encode_by_word(self, line: str) -> list[int]:
        """`encode` for one tidy line, several times as fast where words recur. No piece reaches across a space."""
        if len(self._known_words) > _MOST_KNOWN_WORDS:
            self._known_words = {}
        known = self._known_words
        numbers: list[int] = []
        for word in line.split(" "):
            if word not in known:
                known[word] = self._model.encode(word)
            numbers += known[word]
        return numbers

    def decode(self, numbers: Iterable[int]) -> str:
        """The tidy line that these pieces spell."""
        return tidy(self.surface(numbers))

    def surface(self, numbers: Iterable[int]) -> str:
        """The text that these pieces add to a line. Special symbols add none."""
        return join_pieces(self.pieces[number] for number in numbers if number >= SPECIALS)

    def unknown(self, text: Iterable[str]) -> list[str]:
        """The characters of tidy text that have no piece, in order of code point. See `has_bytes`."""
        return sorted(set(text) - self._characters)

    def starts_word(self, number: int) -> bool:
        """Whether a space comes before this piece."""
        return self.pieces[number].startswith(WORD_START)

    def starts_character(self, number: int) -> bool:
        """False for the bytes that continue a character in UTF-8."""
        return not 0x80 <= BYTE_VALUES.get(self.pieces[number], 0) < 0xC0
