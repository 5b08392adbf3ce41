"""The result of evaluating a language model."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cas_lstm_plugins.architectures.base import flag_name
from cas_lstm_plugins.inference.metrics import METRICS, Metrics, Summary, Table
from cas_lstm_plugins.records import optional

_METHOD_ROWS = {
    "plain": "Plain",
    "temperature": "With temperature",
    "mc_dropout": "and MC dropout",
    "dynamic": "and dynamic evaluation",
    "mc_dropout_and_dynamic": "and both",
}
_USUAL_METRICS = ("cross_entropy_difference", "bits_per_char", "perplexity")  # a paper gives the first that there is
_LARGEST_EXPONENT = 700  # above which exp overflows


@dataclass(frozen=True, kw_only=True)
class Perplexity:
    perplexity: float
    cross_entropy: float  # nats a token
    tokens: int  # with each line's end
    unit: str
    bits_per_char: float | None = optional()  # for characters and bytes

    def perplexity_line(self) -> str:
        bits = "" if self.bits_per_char is None else f", {self.bits_per_char:.4f} bits"
        return f"Perplexity {self.perplexity:.3f} per {self.unit} ({self.cross_entropy:.4f} nats{bits})"


def perplexity_of(log_prob: float, tokens: int, unit: str) -> Perplexity:
    """From the total log-probability, in nats, of `tokens` tokens."""
    cross_entropy = -log_prob / tokens
    return Perplexity(
        perplexity=math.exp(cross_entropy) if cross_entropy < _LARGEST_EXPONENT else math.inf,
        cross_entropy=cross_entropy,
        tokens=tokens,
        unit=unit,
        bits_per_char=cross_entropy / math.log(2) if unit in ("char", "byte") else None,
    )


@dataclass(frozen=True, kw_only=True)
class LengthMetrics:
    """Of a context-free task's strings of one length."""

    length: int
    strings: int
    cross_entropy_difference: float


@dataclass(frozen=True, kw_only=True)
class LMMetrics(Perplexity, Metrics):
    """The result of evaluating a language model."""

    unknown: int
    sentences: int
    state_across_lines: bool
    warm_start: bool | None = optional()  # if lines on their own start in the state that follows an end of line
    text_form: str | None = optional()  # if the text is lower-cased or has its punctuation split off

    # For lines with a marker: means over the lines, of what follows it.
    continuation_probability: float | None = optional()
    first_word_probability: float | None = optional()

    # For a context-free task.
    lower_bound: float | None = optional()
    cross_entropy_difference: float | None = optional()
    by_length: list[LengthMetrics] | None = optional()

    # For text read as one stream. The perplexity above is that of `method`, the last of `methods`.
    method: str | None = optional()
    settings: dict[str, Any] | None = optional()
    methods: dict[str, Perplexity] | None = optional()

    def values(self) -> dict[str, float]:
        """A method is named as in "perplexity:dynamic". A bare name means the temperature and no more."""
        if not self.methods:
            return super().values()
        by_suffix = {"": self.methods["temperature"]} | {f":{name}": result for name, result in self.methods.items()}
        return {
            name + suffix: value
            for suffix, result in by_suffix.items()
            for name, value in vars(result).items()
            if name in METRICS and value is not None
        }

    def reported(self) -> list[str]:
        if self.continuation_probability is not None:
            return ["continuation_probability", "first_word_probability"]
        first = next(name for name in _USUAL_METRICS if getattr(self, name) is not None)
        further_methods = [name for name in self.methods or () if name not in ("plain", "temperature")]
        return [first, *(f"{first}:{name}" for name in further_methods)]

    def main(self) -> str:
        return self.reported()[-1 if self.methods else 0]

    def basis(self) -> dict[str, object]:
        return {"unit": self.unit, "tokens": self.tokens, "unknown": self.unknown, "text form": self.text_form}

    def caveats(self, others: Sequence[Metrics]) -> list[str]:
        if all(other.state_across_lines == self.state_across_lines for other in others if isinstance(other, LMMetrics)):
            return []
        return ["Only some of the models carry state from line to line; `casctl evaluate --each-line` evens that out."]

    def by_length_curve(self) -> dict[int, float] | None:
        return {row.length: row.cross_entropy_difference for row in self.by_length} if self.by_length else None

    def summary(self, source: str) -> Summary:
        reading = "read as one stream" if self.state_across_lines else "each on its own"
        counts = f"{self.tokens:,} tokens with their ends, {self.unknown:,} of them unknown"
        heading = f"{self.split or source}: {self.sentences:,} lines, {reading}; {counts}"
        details = [*self._methods_summary(), *self._lengths_summary(), *self._continuation_summary()]
        return [heading, self.perplexity_line(), *details]

    def _continuation_summary(self) -> Summary:
        if self.continuation_probability is None:
            return []
        whole = f"Mean probability of all that follows the marker {self.continuation_probability:.4f}"
        return [f"{whole}, and of its first word {self.first_word_probability:.4f}"]

    def _methods_summary(self) -> Summary:
        if not self.methods or not self.settings:
            return []
        columns = {"Perplexity": "perplexity"}
        if self.bits_per_char is not None:
            columns["Bits"] = "bits_per_char"
        rows = [
            [_METHOD_ROWS[name], *(f"{getattr(result, field):.4f}" for field in columns.values())]
            for name, result in self.methods.items()
        ]
        table = Table(["Method", *columns], rows)
        if isinstance(self.settings["softmax_temperature"], list):  # an ensemble's cannot be given as options
            return ["", table]
        words = [word for name, value in self.settings.items() for word in (flag_name(name), str(value))]
        if "dynamic" in self.methods:
            words.append("--dynamic")
        return ["", table, f"Settings: {shlex.join(words)}"]

    def _lengths_summary(self) -> Summary:
        if not self.by_length:
            return []
        difference = f"Cross-entropy difference {self.cross_entropy_difference:.4f} nats"
        rows = [(row.length, row.strings, f"{row.cross_entropy_difference:.4f}") for row in self.by_length]
        return [
            f"{difference}, above a lower bound of {self.lower_bound:.4f}",
            "",
            Table(["Length", "Strings", "Difference, if the bound knows the length"], rows),
        ]
