"""Writing the parts that every data folder has."""

import contextlib
import dataclasses
import itertools
import re
import struct
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cas_lstm_plugins.corpora.protocols import Dropped, note_dropped
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.files import sha256
from cas_lstm_plugins.records import to_json
from cas_lstm_plugins.storage import data_folder
from cas_lstm_plugins.storage.manifest import CorpusStats, DataManifest, SplitStats, write_manifest
from cas_lstm_plugins.text.copies import Fingerprints, Overlap, TrainingText, warn_of_overlap
from cas_lstm_plugins.text.files.lines import chunks
from cas_lstm_plugins.text.files.reading import STDIN
from cas_lstm_plugins.text.vocabularies import subwords
from cas_lstm_plugins.text.vocabularies.units import Vocabulary

_ROWS_AT_ONCE = 5000
_MOST_SYMBOLS_IN_16_BITS = 65_499  # as in fairseq


def check_splits(splits: Mapping[str, Sequence[Path]]) -> None:
    """Refuse a split's name that fairseq cannot use, or a file that does not exist."""
    for name, paths in splits.items():
        # fairseq takes train1 and valid1 for further parts of train and valid.
        if not re.fullmatch(r"[A-Za-z][\w-]*", name, re.ASCII) or re.match(r"(train|valid)\d", name):
            raise UserError(f"A split cannot be called '{name}'. Use a name such as newstest2016.")
        for path in paths:
            if not path.exists() and path != STDIN:
                raise UserError(f"{path} does not exist. Check the path.")


def keep_text(rows: Iterable[Sequence[str]], paths: Sequence[Path]) -> int:
    """Write each row's lines, one to each file. Returns how many rows are not blank."""
    paths[0].parent.mkdir(exist_ok=True)
    filled = 0
    with contextlib.ExitStack() as stack:
        files = [
            stack.enter_context(path.open("w", encoding="utf-8", errors="surrogateescape", newline="\n"))
            for path in paths
        ]
        for row in rows:
            for file, line in zip(files, row, strict=True):
                file.write(line + "\n")
            filled += any(map(str.strip, row))
    return filled


def keep_lines(lines: Iterable[str], path: Path) -> int:
    """`keep_text` for one file."""
    return keep_text(([line] for line in lines), [path])


@dataclasses.dataclass(frozen=True)
class Part:
    """The rows that one corpus gives to a split."""

    rows: Iterable[Sequence[str]]
    tag: Sequence[int] = ()  # tokens to put before each row's first side
    line_numbers: Sequence[int] | None = None  # of the rows in their file, if some of its lines went elsewhere


def _total(parts: Sequence[SplitStats]) -> SplitStats:
    """The numbers of dropped lines are those of the first part that has any."""
    dropped: Dropped = {}
    for part in parts:
        for reason, record in part.dropped.items():
            dropped.setdefault(reason, record | {"lines": 0})["lines"] += record["lines"]
    return SplitStats(
        read=sum(part.read for part in parts),
        kept=sum(part.kept for part in parts),
        dropped=dropped,
        tokens=list(map(sum, zip(*(part.tokens for part in parts), strict=True))),
        unknown=list(map(sum, zip(*(part.unknown for part in parts), strict=True))),
        longest=list(map(max, zip(*(part.longest for part in parts), strict=True))),
        byte_pieces=sum(part.byte_pieces or 0 for part in parts) or None,
    )


class SplitFile:
    """One side of a split in fairseq's "mmap" form: the tokens in `prefix.bin`, and their places in `prefix.idx`.

    fairseq's own builder takes a tensor for each sentence, and takes longer to import than a small corpus to encode.
    """

    def __init__(self, prefix: Path, symbols: int) -> None:
        self._tokens = Path(f"{prefix}.bin")
        self._index = Path(f"{prefix}.idx")
        self._symbols = symbols
        self._dtype, self._dtype_code = ("<u2", 8) if symbols <= _MOST_SYMBOLS_IN_16_BITS else ("<u4", 9)
        self._sizes = array("i")
        self._tokens.write_bytes(b"")

    def add(self, sentences: Sequence[Sequence[int]], tag: Sequence[int] = ()) -> NDArray[np.int64]:
        """Write each sentence between the tag and an end-of-sentence. Returns how often each symbol is in them."""
        tokens = np.fromiter(itertools.chain.from_iterable(sentences), self._dtype)
        lengths = np.fromiter(map(len, sentences), np.int64)
        ends = lengths.cumsum()
        # What is inserted at one place keeps its order, so a sentence's end comes before the next one's tag.
        places = np.column_stack([*[ends - lengths] * len(tag), ends]).ravel()
        framed = np.insert(tokens, places, np.tile([*tag, subwords.EOS], len(sentences)))
        with self._tokens.open("ab") as file:
            file.write(framed.tobytes())
        self._sizes.extend((lengths + len(tag) + 1).tolist())
        return np.bincount(tokens, minlength=self._symbols)

    def write_index(self) -> None:
        """After the last sentence: a header, each sentence's size, and then its offset in bytes."""
        sizes = np.array(self._sizes, "<i4")
        offsets = (sizes.cumsum(dtype="<i8") - sizes) * np.dtype(self._dtype).itemsize
        header = b"MMIDIDX\0\0" + struct.pack("<QBQ", 1, self._dtype_code, len(sizes))
        with self._index.open("wb") as file:
            file.writelines([header, sizes.tobytes(), offsets.tobytes()])


class DataWriter:
    """Encodes one split after another into a folder, and then writes the vocabulary and the manifest.

    Args:
        folder: An empty folder.
        vocabulary: For every side.
        running_text: Whether rows are the lines of a text, in which short ones recur by chance.
        input_sides: How many of a row's sides a model is given, if not all. Rows that share those are copies.

    Attributes:
        splits: The counts of each split so far.
        overlap: What a caller has found of a split in the training text by other means. It is kept if it is large.
    """

    def __init__(
        self, folder: Path, vocabulary: Vocabulary, *, running_text: bool = True, input_sides: int | None = None
    ) -> None:
        self.folder = folder
        self.vocabulary = vocabulary
        self._running_text = running_text
        self._input_sides = input_sides
        self._fingerprints: dict[str, Fingerprints] = {}
        self.splits: dict[str, SplitStats] = {}
        self.overlap: dict[str, Overlap] = {}
        self._training_counts = np.zeros(len(vocabulary.pieces), np.int64)

    def write_split(
        self,
        name: str,
        rows: Iterable[Sequence[str]],
        prefixes: Sequence[Path],
        reason_to_drop: Callable[[list[int]], str | None] = lambda lengths: None,
    ) -> SplitStats:
        """Write rows of prepared lines, one line for each side.

        Args:
            name: The split's name.
            rows: Each has a line for each of `prefixes`.
            prefixes: For each side, the path of its `.bin` and `.idx` files less that ending.
            reason_to_drop: From the lengths of a row's sides in tokens, why it is left out, or None to keep it.
        """
        return self.write_parts(name, [Part(rows)], prefixes, reason_to_drop)[0]

    def write_parts(
        self,
        name: str,
        parts: Iterable[Part],
        prefixes: Sequence[Path],
        reason_to_drop: Callable[[list[int]], str | None] = lambda lengths: None,
    ) -> list[SplitStats]:
        """`write_split` for a split that has several parts, one after another. Returns the counts of each."""
        self._fingerprints[name] = Fingerprints()
        files = [SplitFile(prefix, len(self.vocabulary.pieces)) for prefix in prefixes]
        by_part = [self._write_part(name, part, files, reason_to_drop) for part in parts]
        for file in files:
            file.write_index()
        self.splits[name] = _total(by_part)
        return by_part

    def _write_part(
        self, name: str, part: Part, files: Sequence[SplitFile], reason_to_drop: Callable[[list[int]], str | None]
    ) -> SplitStats:
        """A tag counts in `longest`, which a model must have room for, and nowhere else."""
        counts = np.zeros((len(files), len(self.vocabulary.pieces)), np.int64)  # of each symbol on each side
        longest = [0] * len(files)
        dropped: Dropped = {}
        read = 0
        for chunk in chunks(part.rows, _ROWS_AT_ONCE):
            encoded = [self.vocabulary.encode(lines) for lines in zip(*chunk, strict=True)]
            kept = []
            for lines, row in zip(chunk, zip(*encoded, strict=True), strict=True):
                read += 1
                if reason := reason_to_drop(list(map(len, row))):
                    note_dropped(dropped, reason, part.line_numbers[read - 1] if part.line_numbers else read)
                else:
                    self._fingerprints[name].add(lines[: self._input_sides])
                    kept.append(row)
            for side, sentences in enumerate(zip(*kept, strict=True)):
                tag = () if side else part.tag
                counts[side] += files[side].add(sentences, tag)
                longest[side] = max(longest[side], len(tag) + max(map(len, sentences)))
        if name == "train":
            self._training_counts += counts.sum(0)
        byte_numbers = self.vocabulary.byte_numbers if isinstance(self.vocabulary, subwords.Subwords) else ()
        return SplitStats(
            read=read,
            kept=read - count_dropped(dropped),
            dropped=dropped,
            tokens=counts.sum(1).tolist(),
            unknown=counts[:, subwords.UNK].tolist(),
            longest=longest,
            byte_pieces=int(counts[:, list(byte_numbers)].sum()) or None,
        )

    def write_lines(self, splits: Mapping[str, Iterable[str]], max_length: int | None = None) -> None:
        """Write splits of prepared lines that have one side. Only "train" is held to `max_length`."""

        def too_long(lengths: list[int]) -> str | None:
            return "too_long" if max_length and lengths[0] > max_length else None

        for name, lines in splits.items():
            rows = ([line] for line in lines)
            if name != "train":
                self.write_split(name, rows, [self.folder / name])
            elif not self.write_split(name, rows, [self.folder / name], too_long).tokens[0]:
                raise UserError(f"No training line has at most {max_length} tokens. Raise --max-length.")

    def finish(
        self,
        *,
        task: str,
        unit: str,
        settings: Mapping[str, Any],
        info: object | None = None,
        text_form: str | None = None,
        partial: Sequence[str] = (),
        dictionaries: Sequence[str] = (data_folder.DICTIONARY,),
        corpora: dict[str, list[CorpusStats]] | None = None,
    ) -> DataManifest:
        """Write the vocabulary, under each name in `dictionaries`, and the manifest. `info` is the family's."""
        folder = self.folder
        self._write_vocabulary(dictionaries)
        overlap = self._count_copies()
        files = sorted(path for path in (*folder.iterdir(), *folder.glob(f"{data_folder.TEXT}/*")) if path.is_file())
        manifest = DataManifest(
            task=task,
            vocabulary=self.vocabulary.fingerprint,
            unit=unit,
            text_form=text_form,
            partial=list(partial),
            overlap=overlap,
            details=to_json(info) if info else {},
            vocab_size=len(self.vocabulary.pieces),
            settings=to_json(settings),
            splits=self.splits,
            corpora=corpora,
            sha256={path.relative_to(folder).as_posix(): sha256(path) for path in files},
        )
        write_manifest(folder, manifest)
        return manifest

    def _count_copies(self) -> dict[str, Overlap]:
        """Note the copies within the training split, and return how much of it each other split has."""
        training = TrainingText(self._fingerprints.pop("train"), self._running_text)
        self.splits["train"] = dataclasses.replace(self.splits["train"], copies=training.copies)
        overlap = {name: training.overlap(rows) for name, rows in self._fingerprints.items()}
        overlap |= {
            name: found for name, found in self.overlap.items() if found.is_large and not overlap[name].is_large
        }
        for name in overlap:
            warn_of_overlap(overlap, name)
        return overlap

    def _write_vocabulary(self, dictionaries: Sequence[str]) -> None:
        if isinstance(self.vocabulary, subwords.Subwords):
            (self.folder / subwords.FILE_NAME).write_bytes(self.vocabulary.serialized)
        entries = [f"{piece} {self._training_counts[n]}\n" for n, piece in enumerate(self.vocabulary.pieces)]
        for name in dictionaries:
            (self.folder / name).write_bytes("".join(entries[subwords.SPECIALS :]).encode())


def count_dropped(dropped: Dropped) -> int:
    return sum(record["lines"] for record in dropped.values())
