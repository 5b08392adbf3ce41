"""Where things are in a data folder. Runs and exports keep their copies under the same names."""

import functools
import hashlib
import json
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.files import sha256
from cas_lstm_plugins.storage.manifest import (
    FILE_NAME,
    DataManifest,
    DataReference,
    Manifest,
    ModelManifest,
    read_manifest,
)
from cas_lstm_plugins.text.vocabularies import subwords
from cas_lstm_plugins.text.vocabularies.symbols import WORD_CLASSES, ClassedWords, Symbols
from cas_lstm_plugins.text.vocabularies.units import Vocabulary

TEXT = "text"  # the folder that keeps the evaluation splits as the user wrote them
DICTIONARY = "dict.txt"
_OUR_FILES = re.compile(r"manifest\.json|metrics\.jsonl|dict(\.\w+)?\.txt|.*\.(pt|safetensors|model|bin|idx|npy)")


def text_path(folder: Path, split: str, ending: str = "txt") -> Path:
    return folder / TEXT / f"{split}.{ending}"


def text_paths(folder: Path, split: str, endings: Sequence[str]) -> list[Path]:
    return [text_path(folder, split, ending) for ending in endings]


def stored_lines(path: Path) -> Iterator[str]:
    """The lines of a text file that we wrote, exactly as they were."""
    with path.open(encoding="utf-8", errors="surrogateescape", newline="\n") as file:
        yield from (line.removesuffix("\n") for line in file)


def is_part_of_a_folder(path: Path) -> bool:
    """Whether a data folder, a run or an export depends on this file."""
    path = path.resolve()
    if path.parent.name == TEXT and (path.parent.parent / FILE_NAME).is_file():
        return True
    return bool(_OUR_FILES.fullmatch(path.name)) and (path.parent / FILE_NAME).is_file()


def load_vocabulary(folder: Path, manifest: Manifest) -> Vocabulary:
    vocabulary: Vocabulary
    if manifest.unit == "subword":
        path = folder / subwords.FILE_NAME
        vocabulary = subwords.Subwords.load(folder)
    else:
        path = folder / DICTIONARY
        symbols_type = ClassedWords if manifest.text_form == WORD_CLASSES else Symbols
        vocabulary = symbols_type.load(path, manifest.unit)
    if vocabulary.fingerprint != manifest.vocabulary:
        raise UserError(f"{path} is not the one this folder was made with. Put that one back.")
    return vocabulary


def reused_vocabulary(source: Path) -> tuple[Manifest, Vocabulary]:
    """The manifest and the vocabulary of the folder that --vocab-from names."""
    manifest = read_manifest(source, DataManifest, ModelManifest)
    return manifest, load_vocabulary(source, manifest)


def copy_vocabulary(source: Path, target: Path) -> None:
    for pattern in (subwords.FILE_NAME, DICTIONARY, "dict.*.txt"):
        for path in source.glob(pattern):
            shutil.copyfile(path, target / path.name)


def reference(folder: Path, manifest: DataManifest) -> DataReference:
    """How a run, a sweep or an export remembers this data folder."""
    contents = json.dumps(manifest.sha256, sort_keys=True)
    return DataReference(path=str(folder.absolute()), sha256=hashlib.sha256(contents.encode()).hexdigest())


@functools.lru_cache(maxsize=256)
def _hash_of_version(path: Path, inode: int, size: int, changed: int) -> str:
    """A sweep checks its data for each run, and reads it only once."""
    return sha256(path)


def is_intact(path: Path, expected: str) -> bool:
    if not path.is_file():
        return False
    status = path.stat()
    return _hash_of_version(path.absolute(), status.st_ino, status.st_size, status.st_ctime_ns) == expected


def text_hashes(manifest: DataManifest) -> dict[str, str]:
    """Of the files that a run copies."""
    return {name: digest for name, digest in manifest.sha256.items() if name.startswith(f"{TEXT}/")}


def verify(folder: Path, manifest: DataManifest) -> None:
    """Refuse a data folder in which any file differs from its hash."""
    for name, expected in manifest.sha256.items():
        if not is_intact(folder / name, expected):
            raise UserError(f"{folder / name} is missing or has changed. Copy the folder again, or preprocess again.")
