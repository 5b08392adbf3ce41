"""The papers' own rules for choosing and preparing sentences, which `preprocess --protocol` names."""

import functools
import logging
import random
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cas_lstm_plugins.text.trees import WSJ_TRAINING_TREES, read_leaves
from cas_lstm_plugins.text.vocabularies.text_forms import Compatible, Moses

logger = logging.getLogger(__name__)

Pair = tuple[str, str]  # source and target
Splits = Mapping[str, Iterable[Pair]]
Prepare = Callable[[str, int], str]  # `TextForm.prepare` or `prepare_training`
Dropped = dict[str, dict[str, Any]]  # for each reason, how many lines were dropped, and the first of them
DYER = "dyer"

_DYER_DROPPED_TREE = 33_571  # it begins with #, which their parser took for a comment
_LISTED_LINES = 5
_IWSLT_MAX_WORDS = 175
_IWSLT_MAX_RATIO = 1.5
_IWSLT_VALID_EVERY = 23
_EUROPARL_MAX_CHARACTERS = 150
_EUROPARL_MAX_RATIO = 4
_EUROPARL_SEED = 123


def note_dropped(dropped: Dropped, reason: str, line: int) -> None:
    """Record in `dropped` that the line with this number was left out."""
    record = dropped.setdefault(reason, {"lines": 0, "first_lines": []})
    record["lines"] += 1
    if len(record["first_lines"]) < _LISTED_LINES:
        record["first_lines"].append(line)


@dataclass
class Selection:
    """The pairs that are kept, and a record of those that are not, by split."""

    pairs: dict[str, Iterable[Pair]]
    dropped: dict[str, Dropped] = field(default_factory=dict)

    def filter(self, split: str, reason_to_drop: Callable[[Pair], str | None]) -> dict[int, Pair]:
        """Drop the pairs of a split for which there is a reason. Returns the rest, by their line numbers."""
        kept = {}
        for number, pair in enumerate(self.pairs[split], 1):
            if reason := reason_to_drop(pair):
                note_dropped(self.dropped.setdefault(split, {}), reason, number)
            else:
                kept[number] = pair
        self.pairs[split] = list(kept.values())
        return kept


def _iwslt14_reason_to_drop(pair: Pair, prepare: Prepare) -> str | None:
    shorter, longer = sorted(len(prepare(line, side).split()) for side, line in enumerate(pair))
    if shorter == 0:
        return "empty"
    if longer > _IWSLT_MAX_WORDS:
        return "too_long"
    if longer > _IWSLT_MAX_RATIO * shorter:
        return "ratio"
    return None


def _select_iwslt14(splits: Splits, prepare: Prepare, train_size: int | None) -> Selection:
    """As in fairseq's example, which the CAS-LSTM paper follows."""
    selection = Selection(dict(splits))
    kept = selection.filter("train", functools.partial(_iwslt14_reason_to_drop, prepare=prepare))
    if "valid" not in splits:
        numbered = list(enumerate(kept.values(), 1))
        selection.pairs["valid"] = [pair for number, pair in numbered if number % _IWSLT_VALID_EVERY == 0]
        selection.pairs["train"] = [pair for number, pair in numbered if number % _IWSLT_VALID_EVERY != 0]
    return selection


def _in_nfkc(pairs: Iterable[Pair]) -> Iterator[Pair]:
    for source, target in pairs:
        yield unicodedata.normalize("NFKC", source), unicodedata.normalize("NFKC", target)


def _europarl_reason_to_drop(pair: Pair, is_training: bool) -> str | None:
    shorter, longer = sorted(map(len, pair))
    if any(line.strip() in ("", ".") for line in pair):
        return "empty"
    if is_training and longer > _EUROPARL_MAX_RATIO * shorter:
        return "ratio"
    if longer > _EUROPARL_MAX_CHARACTERS:
        return "too_long"
    return None


def _select_europarl(splits: Splits, prepare: Prepare, train_size: int | None) -> Selection:
    """As in the stack attention paper, which filters the evaluation sets too."""
    selection = Selection({name: _in_nfkc(pairs) for name, pairs in splits.items()})
    for name in splits.keys() - {"train"}:
        selection.filter(name, functools.partial(_europarl_reason_to_drop, is_training=False))
    kept = selection.filter("train", functools.partial(_europarl_reason_to_drop, is_training=True))
    if train_size and train_size > len(kept):
        logger.warning("Only %d training pairs pass the filter, so all are kept and not %d.", len(kept), train_size)
    sample_size = min(train_size or len(kept), len(kept))
    sampled = random.Random(_EUROPARL_SEED).sample(list(kept), sample_size)
    for number in sorted(kept.keys() - set(sampled)):
        note_dropped(selection.dropped.setdefault("train", {}), "not_sampled", number)
    selection.pairs["train"] = [kept[number] for number in sampled]
    return selection


@dataclass(frozen=True)
class Protocol:
    """How a paper prepared its parallel text.

    Attributes:
        select: Chooses the pairs, given the splits, the text form's `prepare_training` and the number to sample.
        text_form: The name of a `TextForm`.
        vocab_size: The number of subwords.
        train_size: The number of training pairs that are sampled, if the protocol samples.
        subword_count: A subword that is rarer than this is split again.
        titles: Whether a talk's title and description are text.
        keep_entities: Whether `&amp;` and its like in XML stay as they are written.
        makes_valid: Whether it splits validation text off the training text.
    """

    select: Callable[[Splits, Prepare, int | None], Selection]
    text_form: str | None
    vocab_size: int
    train_size: int | None = None
    subword_count: int = 0
    titles: bool = False
    keep_entities: bool = False
    makes_valid: bool = False


TRANSLATION: Mapping[str, Protocol] = {
    "iwslt14": Protocol(
        select=_select_iwslt14,
        text_form=Moses.name,
        vocab_size=10_000,
        titles=True,
        keep_entities=True,
        makes_valid=True,
    ),
    "europarl": Protocol(
        select=_select_europarl, text_form=Compatible.name, vocab_size=32_000, train_size=100_000, subword_count=50
    ),
}


def dyer_lines(path: Path, split: str, encoding: str) -> list[str]:
    """The sentences in a file of parse trees, as Dyer et al. (2016) have them for this split."""
    lines = [" ".join(words) for words in read_leaves(path, encoding)]
    if split == "train" and len(lines) == WSJ_TRAINING_TREES:
        del lines[_DYER_DROPPED_TREE - 1]
    return lines
