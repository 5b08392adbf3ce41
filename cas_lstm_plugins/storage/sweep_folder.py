"""Where things are in a sweep: a folder for each model, with a run for each trial and each seed."""

import logging
from dataclasses import dataclass
from pathlib import Path

from cas_lstm_plugins.errors import UserError, check_count
from cas_lstm_plugins.storage.manifest import FILE_NAME, RunManifest, SweepManifest, read_manifest

logger = logging.getLogger(__name__)

MOST_TRIALS = 10_000
MOST_SEEDS = 1000


def trial_names(model: str, count: int) -> list[str]:
    check_count("--trials", count, MOST_TRIALS, least=0)  # a manifest may hold any number
    return [f"{model}/trial-{number}" for number in range(1, count + 1)]


def seed_names(model: str, count: int) -> list[str]:
    check_count("--seeds", count, MOST_SEEDS)
    return [f"{model}/seed-{number}" for number in range(1, count + 1)]


def chosen_trial(sweep: SweepManifest, model: str) -> str | None:
    """The best on validation, unless all diverged. All of the model's trials must have finished."""
    losses = {}
    for name in trial_names(model, sweep.budget.trials):
        trial = sweep.finished[name]
        if trial.best is not None:
            losses[name] = -trial.best if trial.maximize else trial.best
    return min(losses, key=losses.__getitem__, default=None)


def reported_trial(folder: Path, sweep: SweepManifest, model: str) -> str | None:
    """The chosen trial, if it has been kept and was trained as far as the seeds."""
    trial = chosen_trial(sweep, model)
    return trial if trial and not sweep.budget.trial_updates and (folder / trial).is_dir() else None


def is_finished(sweep: SweepManifest) -> bool:
    return all(name in sweep.finished for model in sweep.models for name in seed_names(model, sweep.seeds))


def _diverged_seeds(sweep: SweepManifest, model: str) -> list[str]:
    return [name for name in seed_names(model, sweep.seeds) if sweep.finished[name].best is None]


def trained_seeds(sweep: SweepManifest, model: str) -> list[str]:
    """Those of a finished sweep that did not diverge."""
    diverged = _diverged_seeds(sweep, model)
    if len(diverged) == sweep.seeds:
        raise UserError(f"Every seed of '{model}' diverged. Sweep with a lower rate, and another --out.")
    return [name for name in seed_names(model, sweep.seeds) if name not in diverged]


def usable_runs(folder: Path, sweep: SweepManifest, models: list[str], with_trials: bool) -> list[str]:
    """The names of these models' trained seeds, and of their reported trials."""
    seeds = [name for model in models for name in trained_seeds(sweep, model)]
    trials = [reported_trial(folder, sweep, model) for model in models] if with_trials else []
    return seeds + [name for name in trials if name]


def divergence_note(sweep: SweepManifest, models: list[str]) -> list[str]:
    names = ", ".join(name for model in models for name in _diverged_seeds(sweep, model))
    return [f"Diverged and left out, which flatters the mean: {names}."] if names else []


@dataclass(frozen=True, kw_only=True)
class _Selection:
    """The models of a sweep that a path takes in."""

    folder: Path  # the sweep's
    sweep: SweepManifest
    model_folders: dict[str, Path]  # spelt as the user spelt the path


def _select(path: Path) -> _Selection | None:
    """None if the path is a run."""
    parent = path.absolute().parent
    if path.is_dir() and not (path / FILE_NAME).exists() and (parent / FILE_NAME).is_file():
        sweep = read_manifest(parent, SweepManifest)
        return _Selection(folder=parent, sweep=sweep, model_folders={path.absolute().name: path})
    manifest = read_manifest(path, RunManifest, SweepManifest)
    if not isinstance(manifest, SweepManifest):
        return None
    return _Selection(folder=path, sweep=manifest, model_folders={model: path / model for model in manifest.models})


def started_runs(path: Path) -> list[Path]:
    """A run itself, or those seeds of a sweep or of one of its models that have begun."""
    selection = _select(path)
    if selection is None:
        return [path]
    runs = [run for folder in selection.model_folders.values() for run in sorted(folder.glob("seed-*"))]
    if not runs:
        raise UserError(f"{path} has no seed's run yet. Name its trials, or wait.")
    return runs


def runs_in(path: Path, with_trials: bool = False) -> list[Path]:
    """A run itself, or the seeds of a sweep or of one of its models. `with_trials` adds the chosen ones."""
    selection = _select(path)
    if selection is None:
        return [path]
    models = list(selection.model_folders)
    if not is_finished(selection.sweep):
        raise UserError(
            f"{path} is from a sweep that has not finished. Run its `casctl sweep` again, or name its runs."
        )
    if len(models) > 1 and not with_trials:
        raise UserError(f"{path} holds several models. Name one, as in {path / models[0]}.")
    for note in divergence_note(selection.sweep, models):
        logger.warning("%s", note)
    names = usable_runs(selection.folder, selection.sweep, models, with_trials)
    return [selection.model_folders[model] / run for model, run in (name.split("/") for name in names)]
