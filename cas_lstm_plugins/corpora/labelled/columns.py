"""Which columns hold the text and the label."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from cas_lstm_plugins.errors import UserError

_PAIRS = [
    *((f"{stem}1", f"{stem}2") for stem in ("sentence", "question", "text")),
    *((f"{stem}a", f"{stem}b") for stem in ("sentence", "text")),
    ("premise", "hypothesis"),
    ("question", "sentence"),
]
# Of several in one table, only the first of these is taken unasked.
_TEXTS = ("text", "sentence", "review", "tweet", "comment", "message", "content", "body", "phrase", "utterance")
_LABELS = ("label", "goldlabel", "isduplicate", "class", "sentiment", "category", "target", "intent", "polarity")
_NUMBERING = ("", "id", "idx", "index", "no", "row", "unnamed0")


def key(name: str) -> str:
    """A column's name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())


@dataclass(frozen=True)
class Wanted:
    """What is known beforehand. A column is given by its name, or by its number from 1."""

    texts: Sequence[str] = ()
    label: str | None = None
    needs_label: bool = True
    sides: int | None = None  # texts in a row
    usual: Sequence[str] = ()  # names of the text columns and the label that are taken if they are all there
    kept: Sequence[str] = ()  # columns to pass through as they are

    def is_name(self, cell: str) -> bool:
        given = (name for name in (*self.texts, self.label, *self.usual, *self.kept) if name and not name.isdecimal())
        return key(cell) in {*_TEXTS, *_LABELS, *(name for pair in _PAIRS for name in pair), *map(key, given)} - {""}


@dataclass(frozen=True)
class Columns:
    texts: list[int]
    label: int | None
    kept: list[int]


def _listing(header: Sequence[str]) -> str:
    return ", ".join(f"{number} '{cell.strip():.30}'" for number, cell in enumerate(header[:15], 1))


def _given(column: str, header: Sequence[str], name: str) -> int:
    places = [n for n, cell in enumerate(header) if cell.strip() == column]
    if column.isdecimal():
        places = [int(column) - 1] if 1 <= int(column) <= len(header) else places
    places = places or [n for n, cell in enumerate(header) if key(cell) == key(column)]
    if len(places) != 1:
        raise UserError(f"{name} has {len(places) or 'no'} columns '{column}'. Give one of these: {_listing(header)}.")
    return places[0]


def _known(keys: Sequence[str], names: Sequence[str]) -> list[int]:
    places = [n for n, own in enumerate(keys) if own in names]
    return [n for n in places if keys[n] == names[0]] or places


def choose(header: Sequence[str], wanted: Wanted, name: str, named: bool = True) -> Columns:
    """`header` is the first row; unless `named`, only its width counts."""
    keys = [key(cell) if named else "?" for cell in header]
    texts = [_given(column, header, name) for column in wanted.texts]
    labels = [_given(wanted.label, header, name)] if wanted.label else []
    usual = [keys.index(key(column)) if keys.count(key(column)) == 1 else None for column in wanted.usual]
    if not texts and usual[:-1] and None not in usual[:-1]:
        texts = [n for n in usual[:-1] if n is not None]
    labels = labels or [n for n in usual[-1:] if n is not None] or [n for n in _known(keys, _LABELS) if n not in texts]
    if not texts:
        pairs = [[keys.index(side) for side in pair] for pair in _PAIRS if all(keys.count(side) == 1 for side in pair)]
        single = [n for n in _known(keys, _TEXTS) if n not in labels]
        texts = pairs[0] if pairs and wanted.sides != 1 else single if len(single) == 1 else []
    kept = [_given(column, header, name) for column in wanted.kept]
    others = [n for n, own in enumerate(keys) if n not in (*texts, *labels, *kept) and own not in _NUMBERING]
    if not texts and (len(labels) == 1 or not wanted.needs_label) and len(others) == (wanted.sides or 1):
        texts, others = others, []
    if texts and not labels and len(others) == 1:
        labels = others
    if not texts or (wanted.needs_label and len(labels) != 1):
        missing = ["--text-column (twice for pairs)"] * (not texts) + ["--label-column"] * (len(labels) != 1)
        raise UserError(
            f"{name}: it is not clear which columns to read. Give {' and '.join(missing[: 1 + wanted.needs_label])}, "
            f"by name or number: {_listing(header)}."
        )
    if len(texts) > 2 or len(texts) != (wanted.sides or len(texts)):
        need = {1: "one text", 2: "two texts", None: "one or two texts"}[wanted.sides]
        raise UserError(f"{name}: each row must give {need}, not {len(texts)}. Choose with --text-column.")
    if wanted.needs_label and labels[0] in texts:
        raise UserError(f"{name}: column {labels[0] + 1} cannot be both text and label. Change --label-column.")
    return Columns(texts, labels[0] if wanted.needs_label else None, kept)
