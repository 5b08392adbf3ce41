"""A comparison as rows of text, and those as Markdown or LaTeX."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

Row = Sequence[str]
Table = Mapping[str, Any]  # its metric, its split, and the summary of each group
LEGEND = (
    "SD is the standard deviation over seeds, and Best the best seed's figure. Differences are from the first row, "
    "with Welch's 95% confidence interval over seeds; an interval that holds 0 shows no difference."
)
_NAMES = {
    "bleu": "BLEU",
    "tokenized_bleu": "Tokenised BLEU",
    "chrf": "chrF",
    "macro_f1": "Macro F1",
    "bits_per_char": "Bits per character",
    "cross_entropy": "Cross-entropy",
    "cross_entropy_difference": "Cross-entropy difference",
    "mc_dropout": "MC dropout",
    "dynamic": "dynamic evaluation",
    "mc_dropout_and_dynamic": "MC dropout and dynamic evaluation",
    "plain": "no temperature",
}
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}


def title(table: Table) -> str:
    key, _, method = table["metric"].partition(":")
    how = f" with {_NAMES.get(method, method)}" if method else ""
    return f"{_NAMES.get(key, key.replace('_', ' ').capitalize())}{how}, on {table['split']}"


def cells(table: Table) -> tuple[Row, list[Row]]:
    """The header and the rows. Columns that no group has are left out."""
    places = 4 if table["metric"].startswith(("bits", "cross")) else 2

    def number(value: float | None, form: str = f".{places}f") -> str:
        return "" if value is None else format(value, form)

    rows = [
        {
            "Model": group["name"],
            "Parameters": number(group["parameters"], ","),
            "Updates": number(group["updates"], ","),
            "Tokens/s": number(group["tokens_per_second"], ",.0f"),
            "Seeds": str(len(group["values"])),
            "Mean": number(group["mean"]),
            "SD": number(group["standard_deviation"]),
            "Best": number(group["best"]),
            "Difference": number(group.get("difference"), f"+.{places}f"),
            "95% interval": " to ".join(number(end, f"+.{places}f") for end in group.get("confidence_interval") or ()),
            "Chosen trial": number(group.get("chosen_trial")),
            "Published": number(group.get("published"), ""),
        }
        for group in table["groups"]
    ]
    header = [name for name in rows[0] if any(row[name] for row in rows)]
    return header, [[row[name] for name in header] for row in rows]


def bootstrap_line(tests: Sequence[Mapping[str, Any]]) -> str:
    each = "; ".join(f"{test['difference']:+.2f} (p = {test['p']:.3f})" for test in tests)
    return f"sacreBLEU's paired bootstrap, run by run, gives {each}. It resamples the test sentences, not the seeds."


def markdown(header: Row, rows: Sequence[Row]) -> str:
    escaped = [[re.sub(r"([|*])", r"\\\1", cell) for cell in row] for row in (header, *rows)]
    first, *rest = (f"| {' | '.join(row)} |" for row in escaped)
    return "\n".join([first, f"|---|{'--:|' * (len(header) - 1)}", *rest])


def latex(header: Row, rows: Sequence[Row]) -> str:
    """A tabular for the booktabs package."""

    def line(row: Row) -> str:
        escaped = (re.sub(r"[\\~^&%$#_{}]", lambda own: _LATEX.get(own[0], f"\\{own[0]}"), cell) for cell in row)
        return " & ".join(re.sub(r"(?<!\S)-(?=\d)", "$-$", cell) for cell in escaped) + r" \\"

    start = rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}"
    return "\n".join(
        [start, r"\toprule", line(header), r"\midrule", *map(line, rows), r"\bottomrule", r"\end{tabular}"]
    )
