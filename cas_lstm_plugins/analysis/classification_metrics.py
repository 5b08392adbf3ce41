"""Accuracy, and each class's precision, recall and F1, all in percent."""

from collections import Counter
from collections.abc import Sequence
from typing import Any


def _percent(part: float, whole: float) -> float:
    return 100 * part / whole if whole else 0.0


def classification_figures(true: Sequence[str], predicted: Sequence[str], labels: Sequence[str]) -> dict[str, Any]:
    """A row of "confusion" is a true label and a column a predicted one. A share of nothing counts as 0."""
    pairs, support, chosen = Counter(zip(true, predicted, strict=True)), Counter(true), Counter(predicted)
    classes = {
        label: {
            "precision": _percent(pairs[label, label], chosen[label]),
            "recall": _percent(pairs[label, label], support[label]),
            "f1": _percent(2 * pairs[label, label], chosen[label] + support[label]),
            "examples": support[label],
        }
        for label in labels
    }
    present = [classes[label]["f1"] for label in labels if support[label] or chosen[label]]
    return {
        "accuracy": _percent(sum(pairs[label, label] for label in labels), len(true)),
        "macro_f1": sum(present) / len(present),
        "examples": len(true),
        "labels": list(labels),
        "classes": classes,
        "confusion": [[pairs[row, column] for column in labels] for row in labels],
    }
