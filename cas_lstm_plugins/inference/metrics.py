"""The result of an evaluation, in the form that commands print and comparisons read."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from cas_lstm_plugins.errors import UserError, unknown_choice


@dataclass(frozen=True)
class Metric:
    title: str
    higher_is_better: bool
    decimals: int

    def format(self, value: float, sign: str = "") -> str:
        return f"{value:{sign}.{self.decimals}f}"


# Every figure by which runs can be compared or checkpoints chosen, under its name in JSON.
METRICS = {
    "bleu": Metric("BLEU", higher_is_better=True, decimals=2),
    "tokenized_bleu": Metric("Tokenised BLEU", higher_is_better=True, decimals=2),
    "chrf": Metric("chrF", higher_is_better=True, decimals=2),
    "accuracy": Metric("Accuracy", higher_is_better=True, decimals=2),
    "macro_f1": Metric("Macro F1", higher_is_better=True, decimals=2),
    "exact_match": Metric("Exact match", higher_is_better=True, decimals=2),
    "f1": Metric("Sentence F1", higher_is_better=True, decimals=2),
    "corpus_f1": Metric("Corpus F1", higher_is_better=True, decimals=2),
    "continuation_probability": Metric("Probability of the continuation", higher_is_better=True, decimals=4),
    "first_word_probability": Metric("Probability of the first word", higher_is_better=True, decimals=4),
    "perplexity": Metric("Perplexity", higher_is_better=False, decimals=2),
    "bits_per_char": Metric("Bits per character", higher_is_better=False, decimals=4),
    "cross_entropy": Metric("Cross-entropy", higher_is_better=False, decimals=4),
    "cross_entropy_difference": Metric("Cross-entropy difference", higher_is_better=False, decimals=4),
    "calibration_error": Metric("Calibration error", higher_is_better=False, decimals=4),
}


def metric_named(name: str) -> Metric:
    """The name may have a method or a group after a colon, as in "perplexity:dynamic"."""
    return METRICS[name.partition(":")[0]]


def metric_title(name: str) -> str:
    """A metric's name as a heading shows it."""
    return METRICS[name].title


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[object]]


Summary = list[str | Table]  # lines of text and tables, in the order in which they are printed


@dataclass(frozen=True, kw_only=True)
class Metrics(ABC):
    """Each family has a subclass, whose fields are the keys that `casctl evaluate --json` prints."""

    higher_is_better: ClassVar[tuple[str, ...]] = ()  # the fields by which runs can be compared, with the next
    lower_is_better: ClassVar[tuple[str, ...]] = ()

    split: str | None  # None for the user's own files

    @abstractmethod
    def summary(self, source: str) -> Summary:
        """What `casctl evaluate` prints. `source` names the user's file, for when there is no split."""

    @abstractmethod
    def reported(self) -> list[str]:
        """The names of the metrics that a paper would give."""

    def main(self) -> str:
        """The metric that `casctl compare` takes by default."""
        return self.reported()[0]

    def values(self) -> dict[str, float]:
        """Every metric that runs can be compared by."""
        by_name = {name: getattr(self, name) for name in (*self.higher_is_better, *self.lower_is_better)}
        return {name: value for name, value in by_name.items() if value is not None}

    def value(self, metric: str) -> float:
        values = self.values()
        if metric not in values:
            raise unknown_choice("metric", metric, values)
        if not math.isfinite(values[metric]):
            raise UserError(
                f"A run's {metric} is {values[metric]}, which has no mean. Train that run again, at a lower rate."
            )
        return values[metric]

    @classmethod
    def best_of(cls, values: Sequence[float], metric: str) -> float:
        return max(values) if metric.partition(":")[0] in cls.higher_is_better else min(values)

    def basis(self) -> dict[str, Any]:
        """What must be the same, besides the text and the options, for two results to compare."""
        return {}

    def caveats(self, others: Sequence["Metrics"]) -> list[str]:
        """What a reader must know when this result stands beside `others` of the same task."""
        return []

    def signature_of(self, metric: str) -> str | None:
        """The settings that a report quotes under that metric's table."""
        return None

    def by_length_curve(self) -> dict[int, float] | None:
        """The points of `casctl plot --by-length`, if the task has them."""
        return None
