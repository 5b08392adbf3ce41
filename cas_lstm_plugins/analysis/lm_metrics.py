"""Perplexity, and the distance from the best possible model of a context-free task."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from cas_lstm_plugins.corpora.cfl import find_language
from cas_lstm_plugins.errors import UserError


def perplexity_figures(log_prob: float, tokens: int, unit: str) -> dict[str, Any]:
    """From the total log-probability, in nats, of `tokens` tokens."""
    cross_entropy = -log_prob / tokens
    perplexity = math.exp(cross_entropy) if cross_entropy < 700 else math.inf
    figures = {"perplexity": perplexity, "cross_entropy": cross_entropy, "tokens": tokens, "unit": unit}
    return figures | ({"bits_per_char": cross_entropy / math.log(2)} if unit in ("char", "byte") else {})


class LowerBound:
    """The cross-entropy of the true distribution on `strings`, whose lengths were drawn evenly from `span`."""

    def __init__(self, grammar: str, strings: Sequence[str], span: Sequence[int] | None, source: str) -> None:
        language, self._lengths = find_language(grammar), [len(string) for string in strings]
        self._true = language.log_probs(strings)
        if -math.inf in self._true:
            raise UserError(
                f"{source}, line {self._true.index(-math.inf) + 1}: the {grammar} grammar cannot give this string, so "
                "there is no lower bound. Remove it, or use `casctl score`."
            )
        self._possible_lengths = len(language.lengths(*(span or (min(self._lengths), max(self._lengths)))))

    def figures(self, log_probs: Sequence[float]) -> dict[str, Any]:
        """From a model's log-probability of each string with its end. In nats a token."""
        tokens = sum(self._lengths) + len(self._lengths)
        bound = (len(self._true) * math.log(self._possible_lengths) - math.fsum(self._true)) / tokens
        gaps = defaultdict(list)
        for length, true, model in zip(self._lengths, self._true, log_probs, strict=True):
            gaps[length].append((true - model) / (length + 1))
        # Within one length the bound knows the length, so these also charge the model for not knowing it.
        by_length = [
            {"length": length, "strings": len(own), "cross_entropy_difference": math.fsum(own) / len(own)}
            for length, own in sorted(gaps.items())
        ]
        difference = -math.fsum(log_probs) / tokens - bound
        return {"lower_bound": bound, "cross_entropy_difference": difference, "by_length": by_length}
