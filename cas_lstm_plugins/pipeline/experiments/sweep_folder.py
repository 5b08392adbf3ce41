"""Where things are in a sweep: a folder for each model, with a run for each trial and each seed."""

import logging
from pathlib import Path

from cas_lstm_plugins.corpora.manifest import FILE_NAME, Manifest, read_manifest
from cas_lstm_plugins.errors import UserError

logger = logging.getLogger(__name__)


def trial_names(model: str, count: int) -> list[str]:
    return [f"{model}/trial-{number}" for number in range(1, count + 1)]


def seed_names(model: str, count: int) -> list[str]:
    return [f"{model}/seed-{number}" for number in range(1, count + 1)]


def chosen_trial(sweep: Manifest, model: str) -> str | None:
    """The best on validation. All of the model's trials must have finished."""
    trials = {name: sweep["finished"][name] for name in trial_names(model, sweep["budget"]["trials"])}
    scores = {
        name: own["best"] * (-1 if own["maximize"] else 1) for name, own in trials.items() if own["best"] is not None
    }
    return min(scores, key=scores.__getitem__, default=None)


def is_finished(sweep: Manifest) -> bool:
    return all(name in sweep["finished"] for model in sweep["models"] for name in seed_names(model, sweep["seeds"]))


def _diverged_seeds(sweep: Manifest, model: str) -> list[str]:
    return [name for name in seed_names(model, sweep["seeds"]) if sweep["finished"][name]["best"] is None]


def trained_seeds(sweep: Manifest, model: str) -> list[str]:
    """Those of a finished sweep that did not diverge."""
    diverged = _diverged_seeds(sweep, model)
    if len(diverged) == sweep["seeds"]:
        raise UserError(f"Every seed of '{model}' diverged. Sweep with a lower rate, and another --out.")
    return [name for name in seed_names(model, sweep["seeds"]) if name not in diverged]


def usable_runs(folder: Path, sweep: Manifest, models: list[str], with_trials: bool) -> list[str]:
    """The names of these models' trained seeds, and of their chosen trials if those have been kept."""
    seeds = [name for model in models for name in trained_seeds(sweep, model)]
    trials = [name for model in models if with_trials and (name := chosen_trial(sweep, model))]
    return seeds + [name for name in trials if (folder / name).is_dir()]


def divergence_note(sweep: Manifest, models: list[str]) -> list[str]:
    names = ", ".join(name for model in models for name in _diverged_seeds(sweep, model))
    return [f"Diverged and left out, which flatters the mean: {names}."] if names else []


def _open(path: Path) -> tuple[Manifest, list[str], bool]:
    """The manifest of a run or a sweep, the sweep's models that the path takes in, and whether it is one's folder."""
    parent = path.absolute().parent
    if path.is_dir() and not (path / FILE_NAME).exists() and (parent / FILE_NAME).is_file():
        return read_manifest(parent, "sweep"), [path.absolute().name], True
    manifest = read_manifest(path, "run", "sweep")
    return manifest, list(manifest.get("models", ())), False


def started_runs(path: Path) -> list[Path]:
    """A run itself, or those seeds of a sweep or of one of its models that have begun."""
    manifest, models, one_model = _open(path)
    runs = [run for model in models for run in sorted((path if one_model else path / model).glob("seed-*"))]
    if not runs and manifest["kind"] == "sweep":
        raise UserError(f"{path} has no seed's run yet. Name its trials, or wait.")
    return runs or [path]


def runs_in(path: Path, with_trials: bool = False) -> list[Path]:
    """A run itself, or the seeds of a sweep or of one of its models. `with_trials` adds the chosen ones."""
    manifest, models, one_model = _open(path)
    if manifest["kind"] == "run":
        return [path]
    if not is_finished(manifest):
        raise UserError(
            f"{path} is from a sweep that has not finished. Run its `casctl sweep` again, or name its runs."
        )
    if len(models) > 1 and not with_trials:
        raise UserError(f"{path} holds several models. Name one, as in {path / models[0]}.")
    for note in divergence_note(manifest, models):
        logger.warning("%s", note)
    names = usable_runs(path.absolute().parent if one_model else path, manifest, models, with_trials)
    return [path / (Path(name).name if one_model else name) for name in names]
