"""casctl train"""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from cas_lstm_plugins import api
from cas_lstm_plugins.inference.metrics import METRICS
from casctl.commands import options
from casctl.display import terminal

_MACHINES = "Several machines"
_IN_JSON = ("updates", "epochs", "minutes", "metric", "best", "stopped_by")


def _print_run(run: api.Trained, as_json: bool) -> None:
    if not run.updates:  # nothing is saved yet, or another machine has it
        return
    if as_json:
        terminal.print_json({name: getattr(run, name) for name in _IN_JSON})
        return
    unit = METRICS[run.metric].unit if run.metric in METRICS else ""
    best = "" if run.best is None else f"; best validation {run.metric} {run.best:g}{unit}"
    print(f"{run.path}: {run.updates:,} updates in {run.minutes:.1f} minutes{best}.")


def train(
    context: typer.Context,
    data: options.Data,
    arch: options.Arch,
    out: Annotated[Path, Option(help="The run's folder. An existing run is resumed.")],
    fairseq_flags: options.FairseqFlags = None,
    seed: Annotated[int | None, Option(min=0, max=2**31, help="Random seed.", show_default="1")] = None,
    max_updates: options.MaxUpdates = None,
    max_epochs: options.MaxEpochs = None,
    max_minutes: options.MaxMinutes = None,
    patience: options.Patience = None,
    select_by: options.SelectBy = None,
    init_from: Annotated[Path | None, Option(help="Fine-tune this run or exported model.")] = None,
    global_batch: options.GlobalBatch = None,
    precision: options.Precision = None,
    processes: Annotated[
        int | None, Option(min=1, help="Trainers on this machine.", show_default="one for each GPU, or else one")
    ] = None,
    nnodes: Annotated[int, Option(min=1, help="Machines; run this command on each.", rich_help_panel=_MACHINES)] = 1,
    node_rank: Annotated[
        int | None, Option(min=0, help="This one's number, from 0.", rich_help_panel=_MACHINES)
    ] = None,
    rdzv_endpoint: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Where machine 0 listens.", rich_help_panel=_MACHINES)
    ] = None,
    rdzv_id: Annotated[
        str | None, Option(help="A name for the job, the same on each.", rich_help_panel=_MACHINES)
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the fairseq-train command, and do nothing.")] = False,
    as_json: options.Json = False,
) -> None:
    """Train a model, or resume a run. Ctrl-C saves and stops."""
    keywords = {name: value for name, value in context.params.items() if name != "as_json"}
    try:
        run = api.train(**keywords, progress=terminal.err)
    except api.TrainingInterrupted as interruption:
        _print_run(interruption.run, as_json)
        raise typer.Exit(128 + interruption.signal) from None
    if dry_run:
        print(run.command)
    else:
        _print_run(run, as_json)
