"""Showing the figures of a classifier."""

from typing import Any

from casctl import terminal

_WIDEST_MATRIX = 12


def _print_confusion(labels: list[str], matrix: list[list[int]]) -> None:
    if len(labels) <= _WIDEST_MATRIX:
        rows = ([label, *row] for label, row in zip(labels, matrix, strict=True))
        terminal.print_table(["True \\ predicted", *labels], rows)
        return
    errors = [(count, labels[n], labels[k]) for n, row in enumerate(matrix) for k, count in enumerate(row) if n != k]
    commonest = [(true, chosen, count) for count, true, chosen in sorted(errors, reverse=True)[:20] if count]
    terminal.print_table(["True", "Predicted", "Rows (the commonest errors; --json has all)"], commonest)


def print_figures(name: str, figures: dict[str, Any]) -> None:
    for n, own in enumerate(figures.get("splits", {None: figures}).values()):
        counts = f"{own['examples']:,} rows, {own['tokens']:,} tokens, {own['unknown']:,} of them unknown"
        print("\n" * bool(n) + f"{own['split'] or name}: {counts}")
        print(f"Accuracy {own['accuracy']:.2f}%, macro F1 {own['macro_f1']:.2f}\n")
        rows = [
            (label, *(f"{scores[key]:.2f}" for key in ("precision", "recall", "f1")), f"{scores['examples']:,}")
            for label, scores in own["classes"].items()
        ]
        terminal.print_table(["Label", "Precision", "Recall", "F1", "Rows"], rows)
        print()
        _print_confusion(own["labels"], own["confusion"])
