"""What a recipe's --estimate prints."""

from cas_lstm_plugins.experiments.estimate.recipe import RecipeEstimate, SweepEstimate
from casctl.display import terminal

_HEADER = ("Model", "Parameters", "Updates", "An update", "A run", "Evaluation", "Disk")


def _duration(seconds: float) -> str:
    if seconds >= 3600:
        return f"{seconds / 3600:,.1f} h"
    return f"{seconds / 60:.1f} min" if seconds >= 60 else f"{seconds:.2g} s"


def _hours(seconds: float) -> str:
    hours = seconds / 3600
    if hours < 1:
        return f"{hours:.2f} hours ({seconds / 60:.1f} minutes)"
    return f"{hours:,.1f} hours" if hours < 48 else f"{hours:,.0f} hours ({hours / 24:,.1f} days)"


def _size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _print_sweep(sweep: SweepEstimate) -> None:
    runs = _counted(sweep.seeds, "seed")
    if sweep.trials:
        trials = _counted(sweep.trials, "short trial" if sweep.has_short_trials else "trial")
        runs = f"{trials} and {runs}"
    print(f"{sweep.folder.name}: {runs} of each model, {sweep.jobs} at a time, each on {sweep.hardware}")
    rows = []
    for model in sweep.models:
        bound = "<= " if model.run.may_stop_early else ""
        rows.append(
            [
                model.name,
                f"{model.parameters:,}",
                f"{bound}{model.run.updates:,}",
                _duration(model.pace.update),
                bound + _duration(model.run.seconds),
                _duration(model.evaluation_seconds),
                _size(sweep.disk(model)),
            ]
        )
    terminal.print_table(_HEADER, rows)
    print()


def print_estimate(total: RecipeEstimate) -> None:
    for sweep in total.sweeps:
        _print_sweep(sweep)
    print(f"Preprocessing and the other commands take {_duration(total.other_seconds)}. Downloading is not counted.")
    for omission in dict.fromkeys(total.omissions):
        print(omission)
    stopping = [sweep.folder.name for sweep in total.sweeps if any(model.run.may_stop_early for model in sweep.models)]
    if stopping:
        print(
            f"The time is an upper bound, because runs of {', '.join(stopping)} stop early once validation stops "
            f"improving. If each stopped at its first chance, it would be {_hours(total.seconds(stopping_early=True))}."
        )
    print(f"Time: {'at most' if stopping else 'about'} {_hours(total.seconds())}")
    print(f"Disk: about {_size(total.disk())}, of which {_size(total.corpus_bytes)} is downloads, text and data")
