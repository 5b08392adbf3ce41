"""Where output goes. Markup is off everywhere, so that a user's `[red]` stays text."""

import contextlib
import itertools
import logging
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NoReturn, TypeVar

from rich import box
from rich.console import Console
from rich.table import Table

from cas_lstm_plugins.inference.evaluation import results_file, warn_if_partial
from cas_lstm_plugins.inference.metrics import Metrics
from cas_lstm_plugins.processes import Announce
from cas_lstm_plugins.progress import Progress
from cas_lstm_plugins.records import json_text
from cas_lstm_plugins.text.files.reading import STDIN

_Item = TypeVar("_Item")
out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)
results = results_file


def note(message: str, style: str | None = None) -> None:
    err.print(message, style=style, soft_wrap=True)


def fail(message: str) -> NoReturn:
    note(f"Error: {message}", "red")
    sys.exit(1)


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(f"Warning: {record.getMessage()}", "yellow")


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.INFO:
            note(record.getMessage())


def show_warnings() -> None:
    """Print the package's warnings, and the choices that are made for the user: of what to read, and the precision."""
    logging.getLogger("cas_lstm_plugins").handlers = [_Warnings(logging.WARNING)]
    for name in ("text", "corpora", "analysis", "training.config"):
        chooser = logging.getLogger(f"cas_lstm_plugins.{name}")
        chooser.setLevel(logging.INFO)
        chooser.handlers = [_Notes()]


def print_json(value: object) -> None:
    print(json_text(value))


def print_table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for n, title in enumerate(header):
        table.add_column(title, no_wrap=n == 0, overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    out.print(table)


def print_metrics(metrics: Metrics, source: str, partial: Sequence[str] = (), as_json: bool = False) -> None:
    """`source` names what was measured, and `partial` has the reasons why that is not a whole corpus."""
    warn_if_partial(partial)
    if as_json:
        print_json(metrics)
        return
    for part in metrics.summary(source):
        if isinstance(part, str):
            print(part)
        else:
            print_table(part.header, part.rows)


def print_by_run(metrics_by_run: Mapping[str, Metrics], as_json: bool) -> None:
    if as_json:
        print_json(metrics_by_run)
        return
    for run, metrics in metrics_by_run.items():
        print(f"{run}: {', '.join(f'{metric} {metrics.value(metric):.4f}' for metric in metrics.reported())}")


def as_text(line: str) -> str:
    """A byte-level model's line, with a replacement character for what is not UTF-8."""
    return line.encode(errors="surrogateescape").decode(errors="replace")


def status(message: str, show: bool = True) -> contextlib.AbstractContextManager[Announce]:
    """A spinner on a terminal, and a function that changes its text."""
    return Progress(show and err).live(message)


def started(blocks: Iterator[list[_Item]], source: Path) -> Iterator[list[_Item]]:
    """Reads a file's first block now, so that a bad one is refused before a model loads."""
    return blocks if source == STDIN else itertools.chain([next(blocks, [])], blocks)
