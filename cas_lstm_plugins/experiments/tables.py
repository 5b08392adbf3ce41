"""A comparison as rows of text, and those as Markdown or LaTeX."""

import re
from collections.abc import Sequence

from tabulate import tabulate

from cas_lstm_plugins.experiments.results import GroupSummary, MetricTable, RunTest
from cas_lstm_plugins.inference.metrics import metric_named, metric_title

Row = Sequence[str]
LEGEND = (
    "SD is the standard deviation over seeds, and Best the best seed's figure. Differences are from the first row, "
    "with Welch's 95% confidence interval over seeds; an interval that holds 0 shows no difference."
)
_METHOD_TITLES = {
    "mc_dropout": "MC dropout",
    "dynamic": "dynamic evaluation",
    "mc_dropout_and_dynamic": "MC dropout and dynamic evaluation",
    "plain": "no temperature",
    "temperature": "temperature",
}
# What Markdown would take for emphasis, code, a link, HTML, maths or a column's end. Inside a word, _ is plain.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>$|~]|&(?=#?\w+;)|(?<![^\W_])_|_(?![^\W_])")


def method_title(name: str) -> str:
    """The heading for a metric, with any method or group after its colon, as in "perplexity:dynamic"."""
    metric, _, method = name.partition(":")
    if method in _METHOD_TITLES:
        return f"{metric_title(metric)} with {_METHOD_TITLES[method]}"
    return f"{metric_title(metric)} for {method}" if method else metric_title(metric)


def title(table: MetricTable) -> str:
    return f"{method_title(table['metric'])}, on {table['split']}"


def _published_cell(group: GroupSummary) -> str:
    """Blank if the paper has no such figure, and "unknown" if it has one that the file of figures lacks."""
    figure = group.get("published", "")
    return "unknown" if figure is None else str(figure)


def cells(table: MetricTable) -> tuple[Row, list[Row]]:
    """The header and the rows. Columns that no group has are left out."""
    places = metric_named(table["metric"]).decimals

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
            "Published": _published_cell(group),
        }
        for group in table["groups"]
    ]
    header = [name for name in rows[0] if any(row[name] for row in rows)]
    return header, [[row[name] for name in header] for row in rows]


def bootstrap_line(tests: Sequence[RunTest]) -> str:
    by_run = "; ".join(f"{test['difference']:+.2f} (p = {test['p']:.3f})" for test in tests)
    return f"sacreBLEU's paired bootstrap, run by run, gives {by_run}. It resamples the test sentences, not the seeds."


def markdown_text(text: str) -> str:
    """`text` on one line, and escaped so that Markdown shows it as it is."""
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", " ".join(text.splitlines()))


def _tabulate(header: Row, rows: Sequence[Row], form: str) -> str:
    alignment = ["left", *["right"] * (len(header) - 1)]
    return tabulate(rows, header, tablefmt=form, colalign=alignment, disable_numparse=True)


def markdown(header: Row, rows: Sequence[Row]) -> str:
    escaped = [[markdown_text(cell) for cell in row] for row in (header, *rows)]
    return _tabulate(escaped[0], escaped[1:], "pipe")


def latex(header: Row, rows: Sequence[Row]) -> str:
    """A tabular for the booktabs package."""
    return re.sub(r"(?<!\S)-(?=\d)", "$-$", _tabulate(header, rows, "latex_booktabs"))  # a minus, not a hyphen
