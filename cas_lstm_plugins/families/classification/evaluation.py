"""Evaluating a classifier: its options, its metrics, and measuring those on stored splits or on labelled text."""

from __future__ import annotations

import functools
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.families.base import Family
from cas_lstm_plugins.families.classification.info import ClassificationInfo, LabelledRows, labelled_rows, read_split
from cas_lstm_plugins.inference.evaluation import OWN_TEXT, EvalOptions, listed
from cas_lstm_plugins.inference.metrics import Metrics, Summary, Table
from cas_lstm_plugins.records import optional
from cas_lstm_plugins.storage.model_folder import ModelFolder
from cas_lstm_plugins.storage.splits import StoredSplit, choose_split, split_names
from cas_lstm_plugins.text.files.in_memory import Text, labelled_file
from cas_lstm_plugins.text.files.lines import rows_of
from cas_lstm_plugins.text.files.reading import name_of
from cas_lstm_plugins.text.labelled.columns import ColumnSpec
from cas_lstm_plugins.text.labelled.examples import BINARY_LABELS, read_labelled
from cas_lstm_plugins.text.labelled.labels import label_key

logger = logging.getLogger(__name__)

_WIDEST_MATRIX = 12  # labels; with more, only the commonest errors are printed
_ERRORS_SHOWN = 20
_CONFIDENCE_BINS = 10


@dataclass(frozen=True, kw_only=True)
class ClassMetrics:
    precision: float
    recall: float
    f1: float
    examples: int


@dataclass(frozen=True, kw_only=True)
class LabelAgreement:
    """How predicted labels agree with the true ones. Validation logs the metrics among these fields too."""

    accuracy: float
    macro_f1: float
    examples: int
    labels: list[str]
    classes: dict[str, ClassMetrics]
    confusion: list[list[int]]  # a row for each true label, and a column for each predicted one


def _percent(part: float, whole: float) -> float:
    return 100 * part / whole if whole else 0.0


def label_agreement(true: Sequence[str], predicted: Sequence[str], labels: Sequence[str]) -> LabelAgreement:
    """A share of nothing counts as 0, and a label that is neither true nor predicted stays out of macro F1."""
    pairs = Counter(zip(true, predicted, strict=True))
    true_counts = Counter(true)
    predicted_counts = Counter(predicted)
    classes = {
        label: ClassMetrics(
            precision=_percent(pairs[label, label], predicted_counts[label]),
            recall=_percent(pairs[label, label], true_counts[label]),
            f1=_percent(2 * pairs[label, label], predicted_counts[label] + true_counts[label]),
            examples=true_counts[label],
        )
        for label in labels
    }
    f1_scores = [classes[label].f1 for label in labels if true_counts[label] or predicted_counts[label]]
    return LabelAgreement(
        accuracy=_percent(sum(pairs[label, label] for label in labels), len(true)),
        macro_f1=sum(f1_scores) / len(f1_scores),
        examples=len(true),
        labels=list(labels),
        classes=classes,
        confusion=[[pairs[row, column] for column in labels] for row in labels],
    )


def calibration_error(confidences: Sequence[float], is_right: Sequence[bool]) -> float:
    """The mean gap, from 0 to 1, between confidence and accuracy, over rows in bins of like confidence."""
    excess_by_bin: defaultdict[int, float] = defaultdict(float)
    for confidence, right in zip(confidences, is_right, strict=True):
        excess_by_bin[min(int(confidence * _CONFIDENCE_BINS), _CONFIDENCE_BINS - 1)] += confidence - right
    return sum(map(abs, excess_by_bin.values())) / len(confidences)


@dataclass(frozen=True, kw_only=True)
class ClassificationMetrics(LabelAgreement, Metrics):
    """A classifier's result: how right its labels are, in per cent, and how honest its probabilities."""

    tokens: int
    unknown: int
    cross_entropy: float  # the log loss, in nats a row
    calibration_error: float | None = optional()
    temperatures: list[float] | None = optional()  # of each model
    splits: dict[str, ClassificationMetrics] | None = optional()  # if there are several; the rest is of the first

    def reported(self) -> list[str]:
        return ["accuracy"]

    def summary(self, source: str) -> Summary:
        if self.splits:
            parts = [part for metrics in self.splits.values() for part in ("", *metrics.summary(source))]
            return parts[1:]
        counts = f"{self.examples:,} rows, {self.tokens:,} tokens, {self.unknown:,} of them unknown"
        rows = [
            (label, f"{scores.precision:.2f}", f"{scores.recall:.2f}", f"{scores.f1:.2f}", f"{scores.examples:,}")
            for label, scores in self.classes.items()
        ]
        return [
            f"{self.split or source}: {counts}",
            f"Accuracy {self.accuracy:.2f}%, macro F1 {self.macro_f1:.2f}",
            f"Log loss {self.cross_entropy:.4f}, calibration error {self.calibration_error:.4f}",
            "",
            Table(["Label", "Precision", "Recall", "F1", "Rows"], rows),
            "",
            self._confusion_table(),
        ]

    def _confusion_table(self) -> Table:
        by_true_label = list(zip(self.labels, self.confusion, strict=True))
        if len(self.labels) <= _WIDEST_MATRIX:
            return Table(["True \\ predicted", *self.labels], [[label, *row] for label, row in by_true_label])
        errors = [
            (count, true, predicted)
            for true, row in by_true_label
            for predicted, count in zip(self.labels, row, strict=True)
            if count and true != predicted
        ]
        commonest = sorted(errors, reverse=True)[:_ERRORS_SHOWN]
        rows = [(true, predicted, count) for count, true, predicted in commonest]
        return Table(["True", "Predicted", "Rows (the commonest errors; --json has all)"], rows)


@dataclass(frozen=True, eq=False)
class ClassificationEvalOptions(EvalOptions):
    """How to evaluate a classifier. `input` may also be a list of (text, label)."""

    labels: Text | None = field(default=None, metadata=OWN_TEXT)  # a list or a column, if `input` has only the texts
    _: KW_ONLY
    label_column: str | int | None = field(default=None, metadata=OWN_TEXT)

    @functools.cached_property
    def source(self) -> Path | None:
        if self.input is None:
            return None
        if self.labels is None:
            return labelled_file(self.input, "input")
        if isinstance(self.input, str | os.PathLike) or isinstance(self.labels, str | os.PathLike):
            raise UserError("With labels, give both those and the texts as lists or columns. A file must hold both.")
        return labelled_file((list(rows_of(self.input)), list(rows_of(self.labels))), "input")

    def columns(self) -> ColumnSpec:
        return ColumnSpec(listed(self.text_column), None if self.label_column is None else str(self.label_column))


def _read_file(path: Path, options: ClassificationEvalOptions, info: ClassificationInfo) -> LabelledRows:
    name = name_of(path)
    is_binary = set(map(label_key, info.labels)) == set(BINARY_LABELS.values())
    examples = read_labelled(path, info.with_known_columns(options.columns()), options.encoding, is_binary).examples
    labelled = [example for example in examples if example.label]
    if not labelled:
        raise UserError(f"{name} has no labelled rows. For text with no labels, use `casctl classify`.")
    if left_out := len(examples) - len(labelled):
        logger.warning("%d rows of %s have no label, or a neutral one, and are left out.", left_out, name)
    return labelled_rows(labelled, info.labels, None, name)


def _splits_to_read(first: StoredSplit, was_asked_for: bool) -> list[StoredSplit]:
    """With no test split and none asked for, all that there are, validation first."""
    if was_asked_for or first.name == "test":
        return [first]
    others = [name for name in split_names(first.folder, first.endings) if name != first.name]
    return [first, *(choose_split(first.folder, name, first.endings) for name in others)]


def read_test_sets(family: Family, folder: ModelFolder, options: ClassificationEvalOptions) -> list[LabelledRows]:
    info = folder.manifest.info(ClassificationInfo)
    if options.source:
        return [_read_file(options.source, options, info)]
    first = family.find_split(folder, options.split, options.data_folder)
    return [read_split(split, info) for split in _splits_to_read(first, was_asked_for=bool(options.split))]
