"""From a corpus's published files to files that our commands read, where copying them is not enough."""

import contextlib
import io
import pickle
import re
from pathlib import Path
from typing import NoReturn

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.text.files.reading import read_lines
from cas_lstm_plugins.text.tables.opening import name_counter, open_table
from cas_lstm_plugins.text.trees import WSJ_TRAINING_TREES, read_leaves

UTTERANCES = "utterances"
WORDS = "words.tsv"
TREES = "trees.txt"
WSJ_SECTIONS = {"train": range(2, 22), "valid": range(24, 25), "test": range(23, 24)}

_PICKLE_STARTS = (b"(d", b"\x80")
# As in the database's own export, and then in plain words.
_UTTERANCE_COLUMNS = (("transcript_id", "type", "gloss"), ("transcript", "type", "utterance"))
_NOT_UNDERSTOOD = re.compile(r"\b(xxx|yyy|www)\b|\ufffd")
_HELD_OUT = {19: "valid", 39: "test"}  # by a transcript's place in each run of this many:
_TRANSCRIPTS_IN_A_RUN = 40
_WSJ_TREES = {"train": WSJ_TRAINING_TREES, "valid": 1346, "test": 2416}


class _PlainDataUnpickler(pickle.Unpickler):
    """Builds only dicts, lists and strings, so that a downloaded file can run no code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"{module}.{name} is not plain data")


def unpickle_suites(folder: Path) -> None:
    """Marvin and Linzen's pickles become rows of a subcase and its sentences. Files of such rows stay as they are."""
    for path in folder.iterdir():
        contents = path.read_bytes()
        if not contents.startswith(_PICKLE_STARTS):
            continue
        try:
            by_subcase = _PlainDataUnpickler(io.BytesIO(contents), encoding="utf-8").load()
            rows = ["\t".join([subcase, *item]) for subcase, items in by_subcase.items() for item in items]
        except (pickle.UnpicklingError, EOFError, ValueError, TypeError, AttributeError):
            raise UserError(f"The original of {path.name} is not a table of sentences. Fetch it again.") from None
        path.write_text("".join(f"{row}\n" for row in rows), encoding="utf-8", newline="\n")


def _as_sentence(utterance: str, kind: str) -> str:
    """Transcribers join compounds with _ or +, and give an utterance's kind in place of its final mark."""
    words = re.sub(r"[_+]", " ", utterance)
    if "question" in kind:
        return f"{words}?"
    return f"{words}!" if "emphatic" in kind else f"{words}."


def split_utterances(folder: Path) -> None:
    """CHILDES's table becomes {train,valid,test}.txt. No transcript is in two of them."""
    source = folder / UTTERANCES
    table = open_table(source, name_counter(name for names in _UTTERANCE_COLUMNS for name in names))
    names = _UTTERANCE_COLUMNS[0] if "gloss" in table.header else _UTTERANCE_COLUMNS[1]
    places: dict[str, int] = {}
    with contextlib.ExitStack() as stack:
        files = {
            split: stack.enter_context((folder / f"{split}.txt").open("w", encoding="utf-8", newline="\n"))
            for split in ("train", *_HELD_OUT.values())
        }
        for row in table.rows([table.find_column(name) for name in names]):
            if not row.cells:
                continue
            transcript, kind, utterance = row.cells
            place = places.setdefault(transcript, len(places))
            if utterance.strip() and not _NOT_UNDERSTOOD.search(utterance):
                split = _HELD_OUT.get(place % _TRANSCRIPTS_IN_A_RUN, "train")
                print(_as_sentence(utterance, kind), file=files[split])
    source.unlink()


def order_stories(folder: Path) -> None:
    """Put Natural Stories' words in the order of reading, and each of its trees on one line."""
    header, *rows = read_lines(folder / WORDS)
    columns = [header.split("\t").index(name) for name in ("item", "zone")]
    rows.sort(key=lambda row: [int(row.split("\t")[column]) for column in columns])
    (folder / WORDS).write_text("".join(f"{row}\n" for row in (header, *rows)), encoding="utf-8", newline="\n")
    trees = folder / TREES
    trees.write_bytes(re.sub(rb"\r?\n[ \t]+", b" ", trees.read_bytes()))


def gather_wsj(folder: Path, mirror: Path | None) -> list[str]:
    """Write a licensed treebank's splits as Dyer et al. (2016) had them. Returns why they are partial, if they are."""
    places = [mirror / "wsj", mirror] if mirror else []
    root = next((place for place in places if (place / "02").is_dir()), None)
    if not root:
        raise FileNotFoundError("wsj/02")
    reasons = []
    for split, sections in WSJ_SECTIONS.items():
        paths = [path for section in sections for path in sorted(root.glob(f"{section:02}/*.[mM][rR][gG]"))]
        if not paths:
            raise FileNotFoundError(f"wsj/{sections[0]:02}")
        count = sum(1 for path in paths for _ in read_leaves(path))
        if count != _WSJ_TREES[split]:
            reasons.append(f"{split}.mrg has {count:,} trees, and the original {_WSJ_TREES[split]:,}")
        # Their copy had file 2424 twice and no 2423, and the stack attention paper follows it.
        by_number = {path.stem[-4:]: path for path in paths}
        paths = [by_number.get("2424", path) if path.stem.endswith("2423") else path for path in paths]
        trees = b"".join(path.read_bytes() + b"\n" for path in paths)
        (folder / f"{split}.mrg").write_bytes(re.sub(rb"\r?\n[ \t]+", b" ", trees))  # a tree to a line, for --head
    return reasons
