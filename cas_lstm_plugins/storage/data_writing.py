"""Writing the parts that every data folder has."""

import contextlib
import dataclasses
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from cas_lstm_plugins.corpora.protocols import Dropped, note_dropped
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.files import sha256
from cas_lstm_plugins.plugin import calls
from cas_lstm_plugins.records import to_json
from cas_lstm_plugins.storage import data_folder
from cas_lstm_plugins.storage.manifest import CorpusStats, DataManifest, SplitStats, write_manifest
from cas_lstm_plugins.text.copies import Fingerprints, Overlap, TrainingText, warn_of_overlap
from cas_lstm_plugins.text.files.lines import chunks
from cas_lstm_plugins.text.files.reading import STDIN
from cas_lstm_plugins.text.vocabularies import subwords
from cas_lstm_plugins.text.vocabularies.units import Vocabulary

_ROWS_AT_ONCE = 5000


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
        self._training_counts: Counter[int] = Counter()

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
        builders = [calls.split_builder(f"{prefix}.bin", len(self.vocabulary.pieces)) for prefix in prefixes]
        self._fingerprints[name] = Fingerprints()
        by_part = [self._write_part(name, part, builders, reason_to_drop) for part in parts]
        for builder, prefix in zip(builders, prefixes, strict=True):
            builder.finalize(f"{prefix}.idx")
        self.splits[name] = _total(by_part)
        return by_part

    def _write_part(
        self, name: str, part: Part, builders: Sequence[Any], reason_to_drop: Callable[[list[int]], str | None]
    ) -> SplitStats:
        """A tag counts in `longest`, which a model must have room for, and nowhere else."""
        import torch

        tokens = [0] * len(builders)
        unknown = [0] * len(builders)
        longest = [0] * len(builders)
        byte_numbers = self.vocabulary.byte_numbers if isinstance(self.vocabulary, subwords.Subwords) else frozenset()
        byte_pieces = 0
        dropped: Dropped = {}
        read = 0
        for lines, row in self._encoded(part.rows):
            read += 1
            if reason := reason_to_drop([len(sentence) for sentence in row]):
                note_dropped(dropped, reason, part.line_numbers[read - 1] if part.line_numbers else read)
                continue
            self._fingerprints[name].add(lines[: self._input_sides])
            for side, sentence in enumerate(row):
                tag = () if side else part.tag
                builders[side].add_item(torch.tensor([*tag, *sentence, subwords.EOS]))
                if name == "train":
                    self._training_counts.update(sentence)
                tokens[side] += len(sentence)
                unknown[side] += sentence.count(subwords.UNK)
                byte_pieces += sum(map(byte_numbers.__contains__, sentence))
                longest[side] = max(longest[side], len(tag) + len(sentence))
        return SplitStats(
            read=read,
            kept=read - count_dropped(dropped),
            dropped=dropped,
            tokens=tokens,
            unknown=unknown,
            longest=longest,
            byte_pieces=byte_pieces or None,
        )

    def _encoded(self, rows: Iterable[Sequence[str]]) -> Iterable[tuple[Sequence[str], Sequence[list[int]]]]:
        for chunk in chunks(rows, _ROWS_AT_ONCE):
            sides = [self.vocabulary.encode(lines) for lines in zip(*chunk, strict=True)]
            yield from zip(chunk, zip(*sides, strict=True), strict=True)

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
