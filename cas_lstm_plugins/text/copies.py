"""Copies of a text: counting them within and between splits, and holding text out so that they stay on one side.

Two texts are copies if they differ only in case, spacing, the shape of quotes or Unicode form. Each row is known by
a hash of eight bytes, so the text itself can stream past.
"""

import logging
import math
import random
import re
import unicodedata
from array import array
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from cas_lstm_plugins.errors import UserError, unknown_choice
from cas_lstm_plugins.text.sentences.casing import fold_case

logger = logging.getLogger(__name__)

_Row = TypeVar("_Row")
HOLD_OUT_METHODS = ("end", "random")

_INVISIBLE = re.compile("[\u00ad\u200b-\u200f\u2060\ufeff]")
_QUOTES = re.compile("['\"`\u2018-\u201f\u00ab\u00bb]+")
_SHORT_LINE = 30  # bytes without the spaces; in running text, a shorter line such as "yes ." may recur by chance
_LARGE_OVERLAP = 0.05  # of a split's rows
_DUPLICATED_CORPUS = 0.25  # of its long lines have a copy
_LARGE_GROUP = 0.1  # of a held-out split; so many copies of one text would sway its score


def _bare(text: str) -> str:
    """What a text shares with its copies."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", _INVISIBLE.sub("", text))
    return "".join(_QUOTES.sub("'", fold_case(text)).split())


class Fingerprints:
    """What is kept of each row of a split to find its copies. The hashes hold within one process only."""

    def __init__(self, rows: Iterable[Sequence[str]] = ()) -> None:
        self._hashes = array("q")
        self._lengths = array("B")
        for texts in rows:
            self.add(texts)

    def add(self, texts: Sequence[str]) -> None:
        """Note a row by its one or two texts. A pair in the other order is a copy too."""
        bare = "".join(sorted(map(_bare, texts)))
        self._hashes.append(hash(bare))
        self._lengths.append(min(len(bare.encode(errors="replace")), _SHORT_LINE))

    @property
    def hashes(self) -> NDArray[np.int64]:
        return np.frombuffer(self._hashes, np.int64)

    @property
    def has_text(self) -> NDArray[np.bool_]:
        return np.frombuffer(self._lengths, np.uint8) > 0

    @property
    def is_long(self) -> NDArray[np.bool_]:
        return np.frombuffer(self._lengths, np.uint8) == _SHORT_LINE


# Counting


@dataclass(frozen=True, kw_only=True)
class Overlap:
    """How much of an evaluation split the training text has too."""

    rows: int  # that are not blank
    in_training: int
    by_chance: int  # how many of those are short lines, which running text repeats anyway

    @property
    def is_large(self) -> bool:
        return self.in_training - self.by_chance >= max(1, _LARGE_OVERLAP * self.rows)


class TrainingText:
    """The different texts of a training split, to look other splits up in.

    Args:
        rows: The split's fingerprints.
        running_text: Whether the rows are the lines of a text, and not separate examples.

    Attributes:
        copies: How many rows repeat an earlier one.
    """

    def __init__(self, rows: Fingerprints, running_text: bool) -> None:
        self._hashes = rows.hashes[rows.has_text]
        self._hashes.sort()
        self.copies = int(np.count_nonzero(self._hashes[1:] == self._hashes[:-1]))
        # Good and Turing's estimate: a new short line is in the text as often as one of its own is among the others.
        self._chance = 0.0
        if running_text:
            _, counts = np.unique(rows.hashes[rows.has_text & ~rows.is_long], return_counts=True)
            self._chance = counts[counts > 1].sum() / max(counts.sum(), 1)

    def overlap(self, rows: Fingerprints) -> Overlap:
        found = self._hashes.searchsorted(rows.hashes, "right") > self._hashes.searchsorted(rows.hashes, "left")
        is_short = rows.has_text & ~rows.is_long
        expected = self._chance * is_short.sum()
        plausible = math.ceil(expected + 3 * math.sqrt(expected))  # three standard deviations more
        return Overlap(
            rows=int(rows.has_text.sum()),
            in_training=int(found.sum()),
            by_chance=min(int(found[is_short].sum()), plausible),
        )


def warn_of_overlap(overlaps: Mapping[str, Overlap] | None, split: str | None) -> None:
    """Warn if much of a stored split is training text. `overlaps` is a manifest's `overlap`, which older ones lack."""
    overlap = (overlaps or {}).get(split or "")
    if overlap and overlap.is_large:
        logger.warning(
            "The '%s' split overlaps the training text: %s of its %s texts (%.0f%%) are also there, so a score on it "
            "is too good. Remove them from the training text, and preprocess again.",
            split,
            f"{overlap.in_training:,}",
            f"{overlap.rows:,}",
            100 * overlap.in_training / overlap.rows,
        )


# Holding out


def _split_sizes(sizes: Mapping[str, float | None], total: int, given: Container[str]) -> dict[str, int]:
    """How many of `total` rows each split takes. `given` are the splits that have files of their own."""
    found = {}
    for name, size in sizes.items():
        if size is None:
            continue
        if name in given:
            raise UserError(f"Give either --{name} or --{name}-size, not both.")
        if not 0 < size < total or (size > 1 and size % 1):
            raise UserError(
                f"--{name}-size is {size:g}. Give a share such as 0.1, or fewer rows than the {total:,} there are."
            )
        found[name] = int(size) if size >= 1 else max(1, round(size * total))
    if sum(found.values()) >= total:
        raise UserError("--valid-size and --test-size leave nothing to train on. Lower them.")
    return found


def _group_numbers(rows: Fingerprints, running_text: bool) -> NDArray[np.intp]:
    """For each row, the number of its group of copies. Groups are numbered from the end, by their last rows."""
    _, from_end, text_numbers, counts = np.unique(
        rows.hashes[::-1], return_index=True, return_inverse=True, return_counts=True
    )
    text_numbers = text_numbers[::-1]
    stands_alone = ~rows.has_text
    long_copies = np.count_nonzero(counts[text_numbers][rows.is_long] > 1)
    if running_text and long_copies < _DUPLICATED_CORPUS * rows.is_long.sum():
        stands_alone = ~rows.is_long  # every "yes ." on one side would leave neither like the language
    own_place = np.arange(len(text_numbers))[::-1]
    return np.unique(np.where(stands_alone, own_place, from_end[text_numbers]), return_inverse=True)[1]


def _take(candidates: Sequence[int], group_sizes: Sequence[int], wanted: int) -> Iterator[int]:
    """The first groups that fit in `wanted` rows, large ones last. If none fits, the smallest."""
    room = wanted
    for group in sorted(candidates, key=lambda group: group_sizes[group] > max(1, _LARGE_GROUP * wanted)):
        if group_sizes[group] <= room:
            room -= group_sizes[group]
            yield group
    if room == wanted:
        yield min(candidates, key=group_sizes.__getitem__)


def hold_out(
    splits: Mapping[str, Iterable[_Row]],
    texts: Callable[[_Row], Sequence[str]],
    *,
    valid_size: float | None,
    test_size: float | None,
    method: str = "end",
    seed: int = 1,
    running_text: bool = False,
    label: Callable[[_Row], str] | None = None,
) -> dict[str, Iterable[_Row]]:
    """The splits, with validation and test rows taken out of "train", which is then held in memory.

    Copies of a text go to one split together, so a split may be a few rows off its size. The test rows are taken
    first, so they do not depend on `valid_size`. Every split keeps the file's order.

    Args:
        splits: The rows of each split, "train" among them.
        texts: The texts by which a row is a copy of another.
        valid_size: A number of rows, or below 1 a share of them. None takes none.
        test_size: Likewise.
        method: "end" takes the last rows, so that running text stays whole. "random" takes a sample, as a sorted
            file needs.
        seed: For the sample.
        running_text: Whether the rows are the lines of a text, in which short ones recur by chance and stay put.
        label: A row's label, if training must keep a row of each.
    """
    if method not in HOLD_OUT_METHODS:
        raise unknown_choice("--hold-out", method, HOLD_OUT_METHODS)
    if valid_size is None and test_size is None:
        if method != "end":
            raise UserError(f"--hold-out {method} has nothing to take. Give --valid-size or --test-size.")
        return dict(splits)
    rows = list(splits["train"])
    sizes = _split_sizes({"test": test_size, "valid": valid_size}, len(rows), splits)
    groups = _group_numbers(Fingerprints(map(texts, rows)), running_text)
    group_sizes = np.bincount(groups).tolist()
    order = list(range(len(group_sizes)))
    if method == "random":
        random.Random(seed).shuffle(order)

    # Training keeps the group that would be taken last, for each label.
    turns = np.argsort(order)[groups]
    last_rows = {label(rows[row]): row for row in turns.argsort()} if label else {"": turns.argmax()}
    unavailable = {int(groups[row]) for row in last_rows.values()}
    result = dict(splits)
    is_held_out = np.zeros(len(rows), bool)
    for name, size in sizes.items():
        candidates = [group for group in order if group not in unavailable]
        if sum(group_sizes[group] for group in candidates) < size:
            labels = f" and {len(last_rows):,} different labels" if label else ""
            needed = "every label (check --label-column)" if label else "some"
            raise UserError(
                f"The training text has {len(order):,} different texts{labels} in {len(rows):,} rows. It cannot spare "
                f"{size:,} for '{name}', since copies stay together and training needs {needed}. Hold out fewer, or "
                f"give --{name}."
            )
        taken = list(_take(candidates, group_sizes, size))
        unavailable.update(taken)
        is_taken = np.isin(groups, taken)
        result[name] = [rows[row] for row in np.flatnonzero(is_taken)]
        is_held_out |= is_taken
    result["train"] = [rows[row] for row in np.flatnonzero(~is_held_out)]
    return result
