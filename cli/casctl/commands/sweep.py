"""casctl sweep"""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from cas_lstm_plugins.experiments.sweep import Sweep, commands, parse_models, run_sweep
from cas_lstm_plugins.storage.manifest import SweepManifest
from cas_lstm_plugins.storage.sweep_folder import seed_names
from cas_lstm_plugins.training.config import TrainConfig
from casctl.commands import options
from casctl.display import terminal

_DEFAULT_TRIALS = 10


def _print_validation(manifest: SweepManifest) -> None:
    header = ["Model", "Best validation, by seed"]
    if manifest.budget.trials:
        header.append("Chosen")
    rows = []
    for model, chosen in manifest.chosen.items():
        runs = [manifest.finished[name] for name in seed_names(model, manifest.seeds)]
        scores = ["diverged" if run.best is None else f"{run.metric} {run.best:g}" for run in runs]
        rows.append([model, ", ".join(scores), " ".join(chosen)][: len(header)])
    terminal.print_table(header, rows)


def sweep(
    context: typer.Context,
    data: options.Data,
    arch: options.Arch,
    out: Annotated[Path, Option(help="The sweep's folder. An existing sweep is resumed.")],
    fairseq_flags: options.FairseqFlags = None,
    model: Annotated[
        list[str] | None,
        Option(metavar="NAME[=FLAGS]", help="One for each model, the baseline first, as in 'lstm=--cell lstm'."),
    ] = None,
    seeds: Annotated[int, Option(min=1, help="Runs of each model, with its chosen settings.")] = 3,
    search: Annotated[
        list[str] | None,
        Option(metavar="FLAG=RANGE", help="Tune a flag over log:A:B, uniform:A:B, int:A:B or A,B,C. May be repeated."),
    ] = None,
    trials: Annotated[
        int | None, Option(min=1, help="Settings to try for each model.", show_default=str(_DEFAULT_TRIALS))
    ] = None,
    trial_updates: Annotated[
        int | None, Option(min=1, help="Stop each trial after this many updates.", show_default="as the seeds")
    ] = None,
    search_seed: Annotated[int, Option(help="For drawing the trials.")] = 1,
    jobs: Annotated[
        int | None,
        Option(
            min=1, help="Runs at once; they share out the GPUs or cores.", show_default="one for each GPU, or else one"
        ),
    ] = None,
    max_updates: options.MaxUpdates = None,
    max_epochs: options.MaxEpochs = None,
    max_minutes: options.MaxMinutes = None,
    patience: options.Patience = None,
    select_by: options.SelectBy = None,
    global_batch: options.GlobalBatch = None,
    precision: options.Precision = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the next runs' commands, and do nothing.")] = False,
    as_json: options.Json = False,
) -> None:
    """Train models over several seeds, after the same random search for each. Ctrl-C saves and stops."""
    base = TrainConfig(
        data=data,
        arch=arch,
        out=out,
        max_updates=max_updates,
        max_epochs=max_epochs,
        max_minutes=max_minutes,
        patience=patience,
        select_by=select_by,
        global_batch=global_batch,
        precision=precision,
        fairseq_flags=fairseq_flags or (),
    )
    config = Sweep(
        base=base,
        models=parse_models(model or ()),
        seeds=seeds,
        search=search or (),
        trials=trials or (_DEFAULT_TRIALS if search else 0),
        search_seed=search_seed,
        trial_updates=trial_updates,
    )
    if context.obj:  # a recipe's --estimate, which times the sweep in place of running it
        context.obj(config, jobs)
        return
    if dry_run:
        print("\n".join(commands(config, jobs)))
        return
    manifest, signal = run_sweep(config, jobs, shlex.join(["casctl", *sys.argv[1:]]), terminal.note)
    if signal:
        terminal.note("Interrupted. Run the same command to resume.")
        raise typer.Exit(128 + signal)
    if as_json:
        terminal.print_json({"chosen": manifest.chosen, "finished": manifest.finished})
    else:
        _print_validation(manifest)
