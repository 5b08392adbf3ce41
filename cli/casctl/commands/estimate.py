"""casctl estimate, which is hidden: it is the second half of a recipe's --estimate."""

from __future__ import annotations

import contextlib
import io
import itertools
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context

from cas_lstm_plugins.experiments.sweep import Sweep
from casctl.display import terminal

if TYPE_CHECKING:
    from cas_lstm_plugins.experiments.estimate import ModelEstimate, Sample

_MOST_GENERATED = {"train_size": 20_000, "valid_size": 50, "test_size": 2}  # rows of a task that reads no text


def _parsed_commands(path: Path, casctl: Any) -> Iterator[tuple[str, Context]]:
    """In the file, each is its number of words and then the words, with a NUL after every one."""
    fields = iter(os.fsdecode(path.read_bytes()).split("\0")[:-1])
    lines = dict.fromkeys(tuple(itertools.islice(fields, int(count))) for count in fields)  # a recipe skips repeats
    for line in lines:
        command = casctl
        words = list(line)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        yield line[0], command.make_context(line[0], words)


def _preprocess(call: Context, samples: dict[Path, Sample]) -> Sample:
    """Really preprocesses the stand-in text, or generates a little of a task that reads none."""
    from cas_lstm_plugins.experiments.estimate import data_sample

    options = call.params
    train_size = options.get("train_size")
    if train := options.get("train"):
        text = samples.get(Path(train[0] if isinstance(train, tuple | list) else train).parent)
    else:
        text = None
        options.update({name: min(options[name], most) for name, most in _MOST_GENERATED.items() if name in options})
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        call.command.invoke(call)
    given_splits = [name for name in ("valid", "test") if options.get(name)]
    return data_sample(Path(options["out"]), text.scale if text else 1, given_splits, train_size)


def _duration(seconds: float) -> str:
    return f"{seconds / 3600:,.1f} hours" if seconds >= 3600 else f"{seconds / 60:.1f} minutes"


def _size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"


def _print_estimate(models: Sequence[tuple[str, ModelEstimate]], corpus_bytes: float) -> None:
    rows = [
        [
            f"{sweep}/{model.name}",
            f"{model.parameters:,}",
            f"{model.update_seconds:.3g} s",
            f"{'<= ' if model.may_stop_early else ''}{model.updates:,}",
            model.runs,
            _duration(model.seconds),
            _size(model.disk),
        ]
        for sweep, model in models
    ]
    terminal.print_table(("Model", "Parameters", "An update", "Updates", "Runs", "Time", "Disk"), rows)
    print("\nOnly the updates are timed, and not downloads, preprocessing, start-up, validation or evaluation.")
    early = ", or less if runs stop early" if any(model.may_stop_early for _, model in models) else ""
    print(f"Time: about {_duration(sum(model.seconds for _, model in models))}{early}")
    disk = corpus_bytes + sum(model.disk for _, model in models)
    print(f"Disk: about {_size(disk)}, of which {_size(corpus_bytes)} is downloads, text and data")


def estimate(
    context: Context,
    commands: Annotated[Path, Argument(metavar="FILE", help="A recipe's commands, as recipes/lib.sh lists them.")],
) -> None:
    """Print the time and disk that these commands need, from a few updates of each model."""
    from cas_lstm_plugins.experiments.estimate import estimate_sweep, write_sample

    samples: dict[Path, Sample] = {}  # by folder
    models: list[tuple[str, ModelEstimate]] = []

    def time_sweep(sweep: Sweep, jobs: int | None) -> None:
        terminal.note(f"Timing the models of {sweep.base.out.name}")
        models.extend((sweep.base.out.name, model) for model in estimate_sweep(sweep, jobs, samples[sweep.base.data]))

    logging.disable(logging.WARNING)  # they would be about the stand-in text
    try:
        for name, call in _parsed_commands(commands, context.find_root().command):
            options = call.params
            if name == "download":
                out = Path(options["out"])
                samples[out] = write_sample(options["corpus"], out, options["head"], bool(options["mirror"]))
            elif name == "preprocess":
                samples[Path(options["out"])] = _preprocess(call, samples)
            elif name == "sweep":
                call.obj = time_sweep
                call.command.invoke(call)
    finally:
        logging.disable(logging.NOTSET)
    _print_estimate(models, sum(sample.disk for sample in samples.values()))
