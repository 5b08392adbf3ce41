"""casctl sweep"""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from casctl import options, terminal


def sweep(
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
    trials: Annotated[int | None, Option(min=1, help="Settings to try for each model.", show_default="10")] = None,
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
    from cas_lstm_plugins.pipeline.experiments import sweep as sweeps
    from cas_lstm_plugins.pipeline.experiments.sweep_folder import seed_names
    from cas_lstm_plugins.pipeline.training.plan import Request

    limits = (max_updates, max_epochs, max_minutes, patience, select_by)
    base = Request(data, arch, out, None, *limits, None, fairseq_flags or (), global_batch, precision)
    tuning = (search or (), trials or (10 if search else 0), search_seed)
    wanted = sweeps.Sweep(base, sweeps.parse_models(model or ()), seeds, *tuning)
    if dry_run:
        print("\n".join(sweeps.commands(wanted, jobs)))
        return
    manifest, signal = sweeps.run_sweep(wanted, jobs, shlex.join(["casctl", *sys.argv[1:]]), terminal.note)
    if signal:
        terminal.note("Interrupted. Run the same command to resume.")
        raise typer.Exit(128 + signal)
    if as_json:
        terminal.print_json({key: manifest[key] for key in ("chosen", "finished")})
        return
    rows = []
    for name, chosen in manifest["chosen"].items():
        runs = [manifest["finished"][run] for run in seed_names(name, seeds)]
        scores = ("diverged" if run["best"] is None else f"{run['metric']} {run['best']:g}" for run in runs)
        rows.append([name, ", ".join(scores), " ".join(chosen)])
    columns = 3 if search else 2
    terminal.print_table(["Model", "Best validation, by seed", "Chosen"][:columns], [row[:columns] for row in rows])
