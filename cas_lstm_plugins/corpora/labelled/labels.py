"""The set of labels."""

import difflib
from collections import Counter
from collections.abc import Iterable, Sequence

from cas_lstm_plugins.corpora.labelled.examples import Example, label_key
from cas_lstm_plugins.errors import UserError

_MANY = 50


def _order(label: str) -> tuple[float, str]:
    return (int(label) if label.removeprefix("-").isdecimal() and len(label) < 19 else float("inf")), label_key(label)


def learn_labels(labels: Iterable[str], name: str) -> list[str]:
    """Each label in its most frequent spelling, sorted."""
    counts = Counter(labels)
    spellings = {label_key(label): label for label, _ in reversed(counts.most_common())}
    if len(spellings) < 2:
        raise UserError(f"{name} has only the label '{next(iter(counts))}' to train on. Check --label-column.")
    if len(spellings) > max(_MANY, counts.total() / 2):
        raise UserError(
            f"{name} has {len(spellings):,} different labels in {counts.total():,} rows, so that column is hardly one "
            "of classes. Name the right one with --label-column."
        )
    return sorted(spellings.values(), key=_order)


def label_numbers(examples: Iterable[Example], labels: Sequence[str], name: str) -> list[int]:
    numbers, found = {label_key(label): number for number, label in enumerate(labels)}, []
    for example in examples:
        if (own := label_key(example.label)) not in numbers:
            nearest = labels if len(labels) <= 12 else difflib.get_close_matches(example.label, labels, 3, 0)
            raise UserError(
                f"{name}, line {example.line}: the label '{example.label:.60}' is not in the training data, which has "
                f"{', '.join(nearest)}{'' if nearest == labels else ' and others'}. Correct or remove that row."
            )
        found.append(numbers[own])
    return found
