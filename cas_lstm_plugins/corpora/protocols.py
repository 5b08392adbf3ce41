"""The papers' own rules for choosing sentences."""

import logging
import random
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cas_lstm_plugins.corpora.parse_trees import WSJ_TRAINING_TREES, read_leaves
from cas_lstm_plugins.corpora.text_forms import Compatible, Moses

logger = logging.getLogger(__name__)

Pair = tuple[str, str]
Splits = Mapping[str, Iterable[Pair]]
Prepare = Callable[[str, int], str]
Dropped = dict[str, dict[str, Any]]
DYER = "dyer"
_DYER_DROPS = 33_571  # it begins with #, which their parser took for a comment


def note_dropped(dropped: Dropped, reason: str, line: int) -> None:
    record = dropped.setdefault(reason, {"lines": 0, "first_lines": []})
    record["lines"] += 1
    record["first_lines"] = [*record["first_lines"], line][:5]


@dataclass
class Selection:
    """The pairs that are kept, and those that are not, by split."""

    pairs: dict[str, Iterable[Pair]]
    dropped: dict[str, Dropped] = field(default_factory=dict)

    def filter(self, split: str, fault: Callable[[Pair], str | None]) -> list[tuple[int, Pair]]:
        """Returns those that are kept, with their numbers."""
        kept = []
        for number, pair in enumerate(self.pairs[split], 1):
            if reason := fault(pair):
                note_dropped(self.dropped.setdefault(split, {}), reason, number)
            else:
                kept.append((number, pair))
        self.pairs[split] = [pair for _, pair in kept]
        return kept


def _iwslt14(splits: Splits, prepare: Prepare, size: int | None) -> Selection:
    """As in fairseq's example, which the CAS-LSTM paper follows."""

    def fault(pair: Pair) -> str | None:
        shorter, longer = sorted(len(prepare(line, side).split()) for side, line in enumerate(pair))
        return "empty" if not shorter else "too_long" if longer > 175 else "ratio" if longer > 1.5 * shorter else None

    selection = Selection(dict(splits))
    kept = [pair for _, pair in selection.filter("train", fault)]
    if "valid" not in splits:
        selection.pairs["valid"] = kept[22::23]
        selection.pairs["train"] = [pair for n, pair in enumerate(kept, 1) if n % 23]
    return selection


def _compatible(pairs: Iterable[Pair]) -> Iterator[Pair]:
    return ((unicodedata.normalize("NFKC", source), unicodedata.normalize("NFKC", target)) for source, target in pairs)


def _europarl_fault(pair: Pair, training: bool) -> str | None:
    shorter, longer = sorted(map(len, pair))
    if any(line.strip() in ("", ".") for line in pair):
        return "empty"
    return "ratio" if training and longer > 4 * shorter else "too_long" if longer > 150 else None


def _europarl(splits: Splits, prepare: Prepare, size: int | None) -> Selection:
    """The stack attention paper's, which filters the evaluation sets too."""
    selection = Selection({name: _compatible(pairs) for name, pairs in splits.items()})
    for name in splits.keys() - {"train"}:
        selection.filter(name, lambda pair: _europarl_fault(pair, training=False))
    kept = selection.filter("train", lambda pair: _europarl_fault(pair, training=True))
    if size and size > len(kept):
        logger.warning("Only %d training pairs pass the filter, so all are kept and not %d.", len(kept), size)
    sample = random.Random(123).sample(kept, min(size or len(kept), len(kept)))
    for number in sorted({number for number, _ in kept} - {number for number, _ in sample}):
        note_dropped(selection.dropped.setdefault("train", {}), "not_sampled", number)
    selection.pairs["train"] = [pair for _, pair in sample]
    return selection


@dataclass(frozen=True)
class Protocol:
    select: Callable[[Splits, Prepare, int | None], Selection]
    text_form: str | None
    vocab_size: int
    train_size: int | None = None  # pairs that are sampled
    subword_count: int = 0  # a rarer subword is split again
    titles: bool = False  # whether a talk's title and description are text
    makes_valid: bool = False


TRANSLATION: Mapping[str, Protocol] = {
    "iwslt14": Protocol(_iwslt14, Moses.name, 10_000, titles=True, makes_valid=True),
    "europarl": Protocol(_europarl, Compatible.name, 32_000, train_size=100_000, subword_count=50),
}


def dyer_lines(path: Path, split: str, encoding: str) -> list[str]:
    """The sentences of a file of trees."""
    lines = [" ".join(words) for words in read_leaves(path, encoding)]
    if split == "train" and len(lines) == WSJ_TRAINING_TREES:
        del lines[_DYER_DROPS - 1]
    return lines
