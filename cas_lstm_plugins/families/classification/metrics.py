"""The result of evaluating a classifier: how right its labels are, in per cent, and how honest its probabilities."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from cas_lstm_plugins.inference.metrics import Metrics, Summary, Table
from cas_lstm_plugins.records import optional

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
    """How predicted labels agree with the true ones."""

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
    higher_is_better = ("accuracy", "macro_f1")
    lower_is_better = ("cross_entropy", "calibration_error")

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
