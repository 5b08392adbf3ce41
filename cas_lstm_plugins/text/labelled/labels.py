"""Labelled examples, the set of their labels, and the different spellings of one label."""

import difflib
import functools
import logging
import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.text.sentences.casing import fold_case
from cas_lstm_plugins.text.tables.names import LABEL_PREFIX

logger = logging.getLogger(__name__)


class Example(NamedTuple):
    """One labelled text, or pair of texts."""

    line: int  # in a folder, the file's number
    texts: tuple[str, ...]
    label: str  # empty if there is none
    parts: Sequence[tuple[str, str]] = ()  # a tree's other phrases, with their labels
    kept: tuple[str, ...] = ()  # the cells of `ColumnSpec.kept`
    file: str = ""  # if it has a file to itself

    def place(self, name: str) -> str:
        """Where it is in the file or folder called `name`, for messages."""
        return self.file or f"{name}, line {self.line}"


class Labelled(NamedTuple):
    """The contents of a labelled file or folder."""

    examples: list[Example]
    columns: list[str]  # the names of the text columns and then of the label's, if they have any
    rows: Sequence[int] = ()  # the line that each row starts at, even if it is blank


_MANY = 50
# A spreadsheet's 1.0 or 1,00. Three zeros are left alone, since they may be thousands.
_WHOLE_NUMBER = re.compile(r"(-?\d+)[.,](0|00|0{4,})")
_SCIENTIFIC = re.compile(r"-?\d(\.\d+)?[eE]\+0\d")  # as NumPy writes 1.000e+00
_FRACTION = re.compile(r"[-+]?(\d*[.,]\d+(e[-+]?\d+)?|\de-\d+)")
_MANY_SCORES = 20  # whole numbers; unless each has the next many rows on average, they are no ids of classes
_FEWEST_ROWS = 3
_MOST_GRADES = 10  # such as half stars; more numbers than this, with fractions, are a scale
_LIST_MARKS = "#|;,\uff0c\u3001\uff1b\u060c"
_JOINING_MARKS = "/+&: "  # these also occur in the name of one class, such as "science fiction"
_TAKE_AS_CLASSES = "or give --labels-as-classes to make a class of each"


def clean_label(cell: str) -> str:
    """A cell as a label, with single spaces."""
    return " ".join(cell.replace("\ufeff", "").split())


def _without_decimal_zeros(label: str) -> str:
    if _SCIENTIFIC.fullmatch(label):
        label = str(float(label))
    number = _WHOLE_NUMBER.fullmatch(label)
    return number[1] if number else label


@functools.lru_cache(maxsize=4096)
def label_key(label: str) -> str:
    """Labels with the same key are one label, such as "Positive", "positive" and "positive.", or "1" and "1.0"."""
    key = fold_case(unicodedata.normalize("NFKC", label)).removeprefix(LABEL_PREFIX)
    return re.sub(r"(?<=\w)\.$", "", _without_decimal_zeros(key))


def _combinations(keys: Collection[str], marks: str) -> list[str]:
    """The keys that join other labels by these marks.

    A part is a label if it also stands alone, or in a list both first and later. The levels of "food#price" do not.
    """
    separator = re.compile(f"[{re.escape(marks)}]")
    parts = {key: [name for part in separator.split(key) if (name := part.strip(" []{}()'\""))] for key in keys}
    labels = {names[0] for names in parts.values() if len(names) == 1}
    if marks == _LIST_MARKS:
        firsts = {name for names in parts.values() for name in names[:1]}
        labels |= firsts & {name for names in parts.values() for name in names[1:]}
    return [key for key, names in parts.items() if len(set(names)) > 1 and labels.issuperset(names)]


def check_classes(examples: Sequence[Example], name: str) -> None:
    """Refuse labels that are scores on a scale, or lists of labels. `name` is the file's, for messages."""
    first_rows = {label_key(example.label): example for example in reversed(examples) if example.label}
    fractions = [key for key in first_rows if _FRACTION.fullmatch(key)]
    whole_numbers = [key for key in first_rows if key.removeprefix("-").isdecimal()]
    is_spread_thin = _MANY_SCORES < len(whole_numbers) < len(examples) < _FEWEST_ROWS * len(whole_numbers)
    if (fractions or is_spread_thin) and len(fractions) + len(whole_numbers) > max(_MOST_GRADES, 0.9 * len(first_rows)):
        example_number = (fractions or whole_numbers)[-1]
        raise UserError(
            f"{name} has {len(first_rows):,} different numbers as labels, such as {example_number:.30}. Predicting "
            f"such scores is a regression, and a classifier knows nothing of their order. Group them into a few "
            f"classes, {_TAKE_AS_CLASSES}."
        )
    combinations = _combinations(first_rows, _LIST_MARKS)
    if not combinations and len(joined := _combinations(first_rows, _JOINING_MARKS)) > 1:
        combinations = joined
    if combinations:
        example = min(first_rows[key] for key in combinations)
        raise UserError(
            f"{example.place(name)}: seems to have several labels ('{example.label:.60}'), and a classifier gives each "
            f"text one. Keep one label in each row, train a classifier for each label, {_TAKE_AS_CLASSES} combination."
        )


def warn_of_merged(labels: Iterable[str]) -> None:
    """Name the different spellings that are taken for one label."""
    spellings = defaultdict(list)
    for label in dict.fromkeys(labels):
        spellings[label_key(label)].append(f"'{label:.60}'")
    if merged := [" and ".join(group) for group in spellings.values() if len(group) > 1]:
        logger.warning(
            "These spellings are merged into one label each: %s. If they are different classes, rename them.",
            "; ".join(merged),
        )


def _sort_key(label: str) -> tuple[float, str]:
    """Whole numbers come first, by value."""
    is_integer = label.removeprefix("-").isdecimal() and len(label) < 19
    return int(label) if is_integer else math.inf, label_key(label)


def learn_labels(labels: Iterable[str], name: str) -> list[str]:
    """Each label in its most frequent spelling, sorted. `name` is the file's, for messages."""
    counts = Counter(labels)
    spellings = {label_key(label): _without_decimal_zeros(label) for label, _ in reversed(counts.most_common())}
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
    for key in sorted(spellings.keys() & {"n/a", "null", "none"}):
        logger.warning("%s has the class '%s'. If it means that a row has no label, empty it.", name, spellings[key])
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
    is_placeholder = len(examples) > 1 or label_key(example.label) == "-1"  # GLUE's test sets have -1 in every row
    if is_placeholder and all(other.label == example.label for other in examples):
        return no_labels(name, f"every row has the same, and {cause}")
    return UserError(f"{example.place(name)}: {cause}. Correct or remove that row.")


def label_numbers(examples: Sequence[Example], labels: Sequence[str], name: str) -> list[int]:
    """The place of each example's label in `labels`. Raises for a label that is not there."""
    number_by_key = {label_key(label): number for number, label in enumerate(labels)}
    number_by_spelling = {label: number for number, label in enumerate(labels)}  # stored labels may share a key
    numbers = []
    for example in examples:
        number = number_by_spelling.get(example.label, number_by_key.get(label_key(example.label)))
        if number is None:
            raise _unknown_label(example, examples, labels, name)
        numbers.append(number)
    return numbers
