"""Showing the figures of a language model."""

from typing import Any

from cas_lstm_plugins.pipeline.training import flags
from casctl import terminal

_METHODS = {
    "plain": "Plain",
    "temperature": "With temperature",
    "mc_dropout": "and MC dropout",
    "dynamic": "and dynamic evaluation",
    "mc_dropout_and_dynamic": "and both",
}


def _print_methods(figures: dict[str, Any]) -> None:
    measures = {"perplexity": "Perplexity", "bits_per_char": "Bits"}
    shown = [key for key in measures if key in figures]
    rows = [(_METHODS[name], *(f"{own[key]:.4f}" for key in shown)) for name, own in figures["methods"].items()]
    print()
    terminal.print_table(["Method", *(measures[key] for key in shown)], rows)
    settings = figures["settings"] | {"dynamic": "dynamic" in figures["methods"]}
    if not isinstance(settings["softmax_temperature"], list):
        print(f"Settings: {flags.spelt(settings)}")


def print_figures(name: str, figures: dict[str, Any]) -> None:
    reading = "read as one stream" if figures.get("state_across_lines") else "each on its own"
    unknown = f", {figures['unknown']:,} of them unknown" if "unknown" in figures else ""
    print(f"{name}: {figures['sentences']:,} lines, {reading}; {figures['tokens']:,} tokens with their ends{unknown}")
    bits = f", {figures['bits_per_char']:.4f} bits" if "bits_per_char" in figures else ""
    print(f"Perplexity {figures['perplexity']:.3f} per {figures['unit']} ({figures['cross_entropy']:.4f} nats{bits})")
    if "exact_match" in figures:
        print(f"Right: {figures['accuracy']:.2f}% of tokens, and {figures['exact_match']:.2f}% of whole lines")
    if "methods" in figures:
        _print_methods(figures)
    if "by_length" in figures:
        difference, bound = figures["cross_entropy_difference"], figures["lower_bound"]
        print(f"Cross-entropy difference {difference:.4f} nats, above a lower bound of {bound:.4f}\n")
        rows = [
            (row["length"], row["strings"], f"{row['cross_entropy_difference']:.4f}") for row in figures["by_length"]
        ]
        terminal.print_table(["Length", "Strings", "Difference, if the bound knows the length"], rows)
