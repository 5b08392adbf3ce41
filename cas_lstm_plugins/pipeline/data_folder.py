"""Where things are in a data folder. Runs and exports keep their copies under the same names."""

import hashlib
import json
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from cas_lstm_plugins.corpora import subwords, word_classes
from cas_lstm_plugins.corpora.manifest import FILE_NAME, Manifest
from cas_lstm_plugins.corpora.symbols import Symbols
from cas_lstm_plugins.corpora.text import read_lines
from cas_lstm_plugins.corpora.units import Vocabulary
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.files import sha256

TEXT = "text"
_Languages = Sequence[str] | None  # None for a language model's single side


def dictionary_paths(folder: Path, languages: _Languages) -> list[Path]:
    return [folder / f"dict.{language}.txt" for language in languages] if languages else [folder / "dict.txt"]


def binary_prefixes(folder: Path, split: str, languages: Sequence[str]) -> list[Path]:
    """For each side, the path of its `.bin` and `.idx` files less that ending."""
    return [folder / f"{split}.{'-'.join(languages)}.{language}" for language in languages]


def text_paths(folder: Path, split: str, languages: _Languages) -> list[Path]:
    return [folder / TEXT / f"{split}.{language}" for language in languages or ["txt"]]


def is_part_of_a_folder(path: Path) -> bool:
    """Whether a data folder, a run or an export depends on this file."""
    path = path.resolve()
    if path.parent.name == TEXT and (path.parent.parent / FILE_NAME).is_file():
        return True
    ours = re.fullmatch(
        r"manifest\.json|metrics\.jsonl|dict(\.\w+)?\.txt|.*\.(pt|safetensors|model|bin|idx|npy)", path.name
    )
    return bool(ours) and (path.parent / FILE_NAME).is_file()


def _has_subwords(manifest: Manifest) -> bool:
    return manifest.get("unit", "subword") == "subword"


def load_vocabulary(folder: Path, manifest: Manifest) -> Vocabulary:
    path = folder / subwords.FILE_NAME if _has_subwords(manifest) else dictionary_paths(folder, None)[0]
    symbols = word_classes.ClassedWords if manifest.get("text_form") == word_classes.FORM else Symbols
    vocabulary = subwords.Subwords.load(folder) if _has_subwords(manifest) else symbols.load(path, manifest["unit"])
    if vocabulary.fingerprint != manifest["vocabulary"]:
        raise UserError(f"{path} is not the one this folder was made with. Put that one back.")
    return vocabulary


def copy_vocabulary(source: Path, target: Path, manifest: Manifest) -> None:
    paths = dictionary_paths(source, manifest.get("languages"))
    for path in [source / subwords.FILE_NAME, *paths] if _has_subwords(manifest) else paths:
        shutil.copyfile(path, target / path.name)


def stored_lines(path: Path) -> Iterator[str]:
    """The lines of a text file that we wrote, exactly as they were."""
    with path.open(encoding="utf-8", errors="surrogateescape", newline="\n") as file:
        yield from (line.removesuffix("\n") for line in file)


def stored_pairs(folder: Path, split: str, languages: Sequence[str]) -> Iterator[tuple[str, str]]:
    """The untouched text of an evaluation split."""
    source, target = (list(read_lines(path)) for path in text_paths(folder, split, languages))
    if len(source) != len(target):
        raise UserError(f"The two sides of '{split}' in {folder / TEXT} have been changed. Preprocess the text again.")
    return zip(source, target, strict=True)


def reference(folder: Path, manifest: Manifest) -> dict[str, str]:
    """How a run or an export remembers its data: where that was, and a hash of all its contents."""
    contents = json.dumps(manifest["sha256"], sort_keys=True)
    return {"path": str(folder.absolute()), "sha256": hashlib.sha256(contents.encode()).hexdigest()}


def verify(folder: Path, manifest: Manifest) -> None:
    for name, expected in manifest["sha256"].items():
        if not (folder / name).is_file() or sha256(folder / name) != expected:
            raise UserError(f"{folder / name} is missing or has changed. Copy the folder again, or preprocess again.")
