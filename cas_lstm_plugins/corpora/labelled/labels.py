"""The set of labels, and the different spellings of one label."""

import difflib
import logging
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

from cas_lstm_plugins.corpora.labelled.example import Example
from cas_lstm_plugins.corpora.tables.names import LABEL_PREFIX
from cas_lstm_plugins.errors import UserError

logger = logging.getLogger(__name__)

_MANY = 50
# A spreadsheet's 1.0 or 1,00. Three zeros are left alone, since they may be thousands.
_WHOLE_NUMBER = re.compile(r"(-?\d+)[.,](0|00|0{4,})")
_SCIENTIFIC = re.compile(r"-?\d(\.\d+)?[eE]\+0\d")  # as NumPy writes 1.000e+00


def clean_label(cell: str) -> str:
    """A cell as a label: with single spaces, and a whole number without its decimal zeros."""
    label = " ".join(cell.replace("\ufeff", "").split())
    if _SCIENTIFIC.fullmatch(label):
        label = str(float(label))
    number = _WHOLE_NUMBER.fullmatch(label)
    return number[1] if number else label


def label_key(label: str) -> str:
    """Labels with the same key are one label, such as "Positive", "positive" and "positive."."""
    key = unicodedata.normalize("NFKC", label).casefold().removeprefix(LABEL_PREFIX)
    return re.sub(r"(?<=\w)\.$", "", key)


def _sort_key(label: str) -> tuple[float, str]:
    """Whole numbers come first, by value."""
    is_integer = label.removeprefix("-").isdecimal() and len(label) < 19
    return int(label) if is_integer else math.inf, label_key(label)


def learn_labels(labels: Iterable[str], name: str) -> list[str]:
    """Each label in its most frequent spelling, sorted. `name` is the file's, for messages."""
    counts = Counter(labels)
    spellings = {label_key(label): label for label, _ in reversed(counts.most_common())}
    if len(spellings) < 2:
        raise UserError(f"{name} has only the label '{next(iter(counts))}' to train on. Check --label-column.")
    if len(spellings) > max(_MANY, counts.total() / 2):
        raise UserError(
            f"{name} has {len(spellings):,} different labels in {counts.total():,} rows, so that column is hardly one "
            "of classes. Name the right one with --label-column."
        )
    rows_by_key = Counter(map(label_key, counts.elements()))
    rare = [spellings[key] for key, rows in rows_by_key.items() if rows == 1]
    if 0 < len(rare) < len(spellings) / 2:
        logger.warning("%s has only one row with the label '%.60s'. It may be a slip, or a total.", name, rare[0])
    return sorted(spellings.values(), key=_sort_key)


def no_labels(name: str, evidence: str) -> UserError:
    """The error for a file to be scored, whose labels are missing or hidden."""
    return UserError(
        f"{name} has no labels: {evidence}. Such text cannot be scored, so leave it out, and use `casctl classify` to "
        "label it."
    )


def _unknown_label(example: Example, examples: Sequence[Example], labels: Sequence[str], name: str) -> UserError:
    shown = labels if len(labels) <= 12 else difflib.get_close_matches(example.label, labels, n=3, cutoff=0)
    known = ", ".join(shown) + ("" if shown is labels else " and others")
    cause = f"the label '{example.label:.60}' is not in the training data, which has {known}"
    is_placeholder = len(examples) > 1 or example.label == "-1"  # GLUE's test sets have -1 in every row
    if is_placeholder and all(other.label == example.label for other in examples):
        return no_labels(name, f"every row has the same, and {cause}")
    return UserError(f"{example.place(name)}: {cause}. Correct or remove that row.")


def label_numbers(examples: Sequence[Example], labels: Sequence[str], name: str) -> list[int]:
    """The place of each example's label in `labels`. Raises for a label that is not there."""
    number_by_key = {label_key(label): number for number, label in enumerate(labels)}
    numbers = []
    for example in examples:
        number = number_by_key.get(label_key(example.label))
        if number is None:
            raise _unknown_label(example, examples, labels, name)
        numbers.append(number)
    return numbers
