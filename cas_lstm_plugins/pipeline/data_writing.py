"""Writing the parts that every data folder has."""

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import cas_lstm_plugins
from cas_lstm_plugins.corpora import subwords
from cas_lstm_plugins.corpora.manifest import Manifest, write_manifest
from cas_lstm_plugins.corpora.protocols import Dropped, note_dropped
from cas_lstm_plugins.corpora.text import STDIN
from cas_lstm_plugins.corpora.units import Vocabulary
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.files import sha256
from cas_lstm_plugins.pipeline import data_folder
from cas_lstm_plugins.pipeline.lines import windows

_BATCH = 5000


def check_splits(splits: Mapping[str, Sequence[Path]]) -> None:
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


def binarize(
    rows: Iterable[Sequence[str]],
    vocabulary: Vocabulary,
    prefixes: list[Path],
    fault: Callable[[list[int]], str | None] = lambda lengths: None,
    counts: Counter[int] | None = None,
) -> dict[str, Any]:
    """Write one split, whose rows have a prepared line for each prefix. Returns its part of the manifest.

    `fault` gives the reason to drop a row with these lengths, and `counts` gathers the pieces of the rest.
    """
    cas_lstm_plugins.register()
    import torch
    from fairseq.data.indexed_dataset import make_builder

    builders = [make_builder(f"{prefix}.bin", "mmap", len(vocabulary.pieces)) for prefix in prefixes]
    tokens, unknown, longest = ([0] * len(prefixes) for _ in range(3))
    dropped: Dropped = {}
    read = 0
    for batch in windows(rows, _BATCH):
        for sides in zip(*(vocabulary.encode(side) for side in zip(*batch, strict=True)), strict=True):
            read += 1
            if reason := fault([len(side) for side in sides]):
                note_dropped(dropped, reason, read)
                continue
            for n, side in enumerate(sides):
                builders[n].add_item(torch.tensor([*side, subwords.EOS]))
                if counts is not None:
                    counts.update(side)
                tokens[n] += len(side)
                unknown[n] += side.count(subwords.UNK)
                longest[n] = max(longest[n], len(side))
    for builder, prefix in zip(builders, prefixes, strict=True):
        builder.finalize(f"{prefix}.idx")
    kept = read - sum(record["lines"] for record in dropped.values())
    return {"read": read, "kept": kept, "dropped": dropped, "tokens": tokens, "unknown": unknown, "longest": longest}


def write_lines(
    folder: Path,
    lines: Mapping[str, Iterable[str]],
    vocabulary: Vocabulary,
    contents: Manifest,
    max_length: int | None = None,
) -> Manifest:
    """Encode prepared lines by split, and finish the folder. Only "train" is held to `max_length`."""

    def too_long(lengths: list[int]) -> str | None:
        return "too_long" if max_length and lengths[0] > max_length else None

    counts: Counter[int] = Counter()
    report = {}
    for name, own in lines.items():
        training = (too_long, counts) if name == "train" else ()
        report[name] = binarize(zip(own), vocabulary, [folder / name], *training)
    if not report["train"]["tokens"][0]:
        raise UserError(f"No training line has at most {max_length} tokens. Raise --max-length.")
    return finish(folder, vocabulary, counts, contents | {"splits": report})


def finish(folder: Path, vocabulary: Vocabulary, counts: Counter[int], contents: Manifest) -> Manifest:
    """Write the vocabulary and the manifest."""
    if isinstance(vocabulary, subwords.Subwords):
        (folder / subwords.FILE_NAME).write_bytes(vocabulary.serialized)
    entries = [f"{piece} {counts[n]}\n" for n, piece in enumerate(vocabulary.pieces)][subwords.SPECIALS :]
    for path in data_folder.dictionary_paths(folder, contents.get("languages")):
        path.write_bytes("".join(entries).encode())
    files = sorted(path for path in (*folder.iterdir(), *folder.glob(f"{data_folder.TEXT}/*")) if path.is_file())
    own = {
        "vocabulary": vocabulary.fingerprint,
        "vocab_size": len(vocabulary.pieces),
        "sha256": {path.relative_to(folder).as_posix(): sha256(path) for path in files},
    }
    return write_manifest(folder, "data", contents | own)
