"""A figure's distribution over seeds, and the difference between two models."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from cas_lstm_plugins.errors import UserError, unknown_choice

Figures = Mapping[str, Any]
_HIGHER_IS_BETTER = ("bleu", "tokenized_bleu", "chrf", "accuracy", "macro_f1", "exact_match")
_LOWER_IS_BETTER = ("cross_entropy_difference", "bits_per_char", "perplexity", "cross_entropy")
_CONFIDENCE = 0.95


def metrics_of(figures: Figures) -> list[str]:
    """Those that a paper would give. A language model's further methods are named as in "perplexity:dynamic"."""
    if "exact_match" in figures:
        return ["cross_entropy", "exact_match"]
    if "perplexity" not in figures:
        return [key for key in ("bleu", "tokenized_bleu", "accuracy") if key in figures]
    main = next(key for key in _LOWER_IS_BETTER if key in figures)
    return [
        main,
        *(f"{main}:{method}" for method in figures.get("methods", ()) if method not in ("plain", "temperature")),
    ]


def main_metric(figures: Figures) -> str:
    return metrics_of(figures)[-1 if "methods" in figures else 0]


def value_of(figures: Figures, metric: str) -> float:
    methods = {f":{name}": own for name, own in figures.get("methods", {}).items()}
    methods[""] = methods.get(":temperature", figures)
    keys = _HIGHER_IS_BETTER + _LOWER_IS_BETTER
    values = {f"{key}{method}": own[key] for method, own in methods.items() for key in keys if key in own}
    if metric not in values:
        raise unknown_choice("metric", metric, values)
    if not math.isfinite(values[metric]):
        raise UserError(
            f"A run's {metric} is {values[metric]}, which has no mean. Train that run again, at a lower rate."
        )
    return values[metric]


def describe(values: Sequence[float], metric: str) -> dict[str, Any]:
    return {
        "mean": statistics.fmean(values),
        "standard_deviation": statistics.stdev(values) if len(values) > 1 else None,
        "best": (max if metric in _HIGHER_IS_BETTER else min)(values),
    }


def difference(ours: Sequence[float], theirs: Sequence[float]) -> dict[str, Any]:
    """Of the means, with Welch's interval: runs are independent, and the two models may vary by different amounts."""
    from scipy import stats

    gap, interval = statistics.fmean(ours) - statistics.fmean(theirs), None
    if min(len(ours), len(theirs)) > 1:
        shares = [(statistics.variance(own) / len(own), len(own) - 1) for own in (ours, theirs)]
        if variance := sum(share for share, _ in shares):
            freedom = variance**2 / sum(share**2 / degrees for share, degrees in shares)
            interval = [float(end) for end in stats.t.interval(_CONFIDENCE, freedom, gap, math.sqrt(variance))]
    return {"difference": gap, "confidence_interval": interval}
