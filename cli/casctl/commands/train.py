"""casctl train"""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from cas_lstm_plugins.families import family_of
from cas_lstm_plugins.storage.manifest import DataManifest, read_manifest
from cas_lstm_plugins.training import launch
from cas_lstm_plugins.training.config import TrainConfig
from cas_lstm_plugins.training.layout import Machines
from cas_lstm_plugins.training.plan import Plan, plan_training
from cas_lstm_plugins.training.settings import check_given_once
from cas_lstm_plugins.training.validations import warn_about_best
from casctl.commands import options
from casctl.display import terminal
from casctl.display.training import TrainingDisplay

_MACHINES = "Several machines"


def _print_outcome(plan: Plan, outcome: launch.Outcome, as_json: bool) -> None:
    if not outcome.trained:
        terminal.note(f"Nothing to do: the run has reached {outcome.limit}. Raise that to train further.")
    elif outcome.signal:
        terminal.note("Interrupted. Run the same command to resume.")
    elif outcome.limit:
        terminal.note(f"Stopped by {outcome.limit}.")
    saved = outcome.saved
    if saved is None:
        return
    metric = plan.args.best_checkpoint_metric
    if as_json:
        progress = {"updates": saved.updates, "epochs": saved.epochs, "minutes": saved.minutes}
        terminal.print_json({**progress, "metric": metric, "best": saved.best, "stopped_by": outcome.limit})
        return
    unit = "%" if metric == "accuracy" else ""
    best = "" if saved.best is None else f"; best validation {metric} {saved.best:g}{unit}"
    print(f"{plan.config.out}: {saved.updates:,} updates in {saved.minutes:.1f} minutes{best}.")


def train(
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
    config = TrainConfig(
        data=data,
        arch=arch,
        out=out,
        seed=seed,
        max_updates=max_updates,
        max_epochs=max_epochs,
        max_minutes=max_minutes,
        patience=patience,
        select_by=select_by,
        init_from=init_from,
        global_batch=global_batch,
        precision=precision,
        fairseq_flags=fairseq_flags or (),
        machines=Machines(
            processes=processes, nnodes=nnodes, node_rank=node_rank, rdzv_endpoint=rdzv_endpoint, rdzv_id=rdzv_id
        ),
    )
    check_given_once(config)
    with terminal.status("Checking"):
        plan = plan_training(config)
    family_of(plan.manifest).warn_of_unknown_text(read_manifest(data, DataManifest))
    if dry_run:
        print(plan.command)
        return
    with TrainingDisplay(plan) as display:
        outcome = launch.train(plan, display.show)
    if outcome.trained and outcome.saved:
        warn_about_best(plan)
    _print_outcome(plan, outcome, as_json)
    if outcome.signal:
        raise typer.Exit(128 + outcome.signal)
