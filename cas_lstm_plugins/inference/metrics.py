"""The result of an evaluation, in the form that commands print and comparisons read."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cas_lstm_plugins.errors import UserError, unknown_choice


@dataclass(frozen=True)
class Metric:
    title: str
    higher_is_better: bool
    decimals: int
    unit: str = ""

    @property
    def label(self) -> str:
        """The title as it stands inside a sentence."""
        return self.title if self.title.isupper() else self.title[0].lower() + self.title[1:]

    def format(self, value: float, sign: str = "") -> str:
        return f"{value:{sign}.{self.decimals}f}"


# Every figure by which runs can be compared or checkpoints chosen, under its name in JSON.
METRICS = {
    "bleu": Metric("BLEU", higher_is_better=True, decimals=2),
    "tokenized_bleu": Metric("Tokenised BLEU", higher_is_better=True, decimals=2),
    "chrf": Metric("chrF", higher_is_better=True, decimals=2),
    "accuracy": Metric("Accuracy", higher_is_better=True, decimals=2, unit="%"),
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


class PairedTest(NamedTuple):
    """How two systems differ on the same test examples."""

    difference: float
    p: float


@dataclass(frozen=True, kw_only=True)
class Metrics(ABC):
    """Each family has a subclass, whose fields are the keys that `casctl evaluate --json` prints.

    Runs can be compared by those of its fields that are in `METRICS`.
    """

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
        return {name: value for name, value in vars(self).items() if name in METRICS and value is not None}

    def value(self, metric: str) -> float:
        values = self.values()
        if metric not in values:
            raise unknown_choice("metric", metric, values)
        if not math.isfinite(values[metric]):
            raise UserError(
                f"A run's {metric} is {values[metric]}, which has no mean. Train that run again, at a lower rate."
            )
        return values[metric]

    @staticmethod
    def best_of(values: Sequence[float], metric: str) -> float:
        return max(values) if metric_named(metric).higher_is_better else min(values)

    def basis(self) -> dict[str, object]:
        """What must be the same, besides the text and the options, for two results to compare."""
        return {}

    def caveats(self, others: Sequence["Metrics"]) -> list[str]:
        """What a reader must know when this result stands beside `others` of the same task."""
        return []

    def signature_of(self, metric: str) -> str | None:
        """The settings that a report quotes under that metric's table."""
        return None

    def of_outputs(self, outputs: Sequence[str], references: Sequence[str]) -> "Metrics | None":
        """Another system's output, measured as this result was. None unless the task is to write text."""
        return None

    def paired_test(
        self, metric: str, ours: Sequence[str], theirs: Sequence[str], references: Sequence[str]
    ) -> PairedTest | None:
        """Of two systems' outputs, if the metric has such a test."""
        return None

    def by_length_curve(self) -> dict[int, float] | None:
        """The points of `casctl plot --by-length`, if the task has them."""
        return None
