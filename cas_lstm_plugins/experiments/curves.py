"""The curves of several runs, with those that differ only in their seed taken together."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypedDict

import numpy as np

from cas_lstm_plugins.errors import UserError, unknown_choice
from cas_lstm_plugins.experiments import evaluations, results
from cas_lstm_plugins.inference.metrics import METRICS
from cas_lstm_plugins.processes import Announce
from cas_lstm_plugins.storage import run_folder, sweep_folder
from cas_lstm_plugins.storage.manifest import RunManifest, read_manifest

_Points = Mapping[int, float]
_NOT_METRICS = ("event", "updates", "epoch", "epochs_done", "split")


class Curve(TypedDict):
    """The mean and the range of a group of runs, at each `x`."""

    name: str
    runs: list[str]
    x: list[int]
    mean: list[float]
    least: list[float]
    most: list[float]


class Plot(TypedDict):
    x: str  # these two label the axes
    y: str
    curves: list[Curve]


def _groups(paths: Sequence[Path]) -> dict[str, list[Path]]:
    runs_by_settings = defaultdict(list)
    for run in dict.fromkeys(run for path in paths for run in sweep_folder.started_runs(path)):
        manifest = read_manifest(run, RunManifest)
        settings = sorted(results.settings_of(manifest).items())
        runs_by_settings[manifest.data.sha256, str(settings)].append(run)
    groups = list(runs_by_settings.values())
    names = [results.group_name(runs).removesuffix("/seed-*") for runs in groups]
    return {name if names.count(name) == 1 else str(runs[0]): runs for name, runs in zip(names, groups, strict=True)}


def _curve(name: str, runs: list[Path], points_of: Callable[[Path], _Points]) -> Curve:
    """A group's curve ends where its shortest run does, so that every point is of the same seeds."""
    by_run = [dict(sorted(points_of(run).items())) for run in runs]
    first = max(min(points) for points in by_run)
    last = min(max(points) for points in by_run)
    x = sorted({position for points in by_run for position in points if first <= position <= last})
    y = np.array([np.interp(x, list(points), list(points.values())) for points in by_run])
    return {
        "name": name,
        "runs": [str(run) for run in runs],
        "x": x,
        "mean": y.mean(0).tolist(),
        "least": y.min(0).tolist(),
        "most": y.max(0).tolist(),
    }


def _curves(paths: Sequence[Path], points_of: Callable[[Path], _Points]) -> list[Curve]:
    return [_curve(name, runs, points_of) for name, runs in _groups(paths).items()]


def _axis_label(name: str) -> str:
    if metric := METRICS.get(name):
        return f"{metric.label} ({metric.unit})" if metric.unit else metric.label
    return "loss (bits)" if name == "loss" else name.replace("_", " ")


def learning_curves(paths: Sequence[Path], metric: str, training: bool) -> Plot:
    stage = "training" if training else "validation"
    kind = "train" if training else "valid"

    def points_of(run: Path) -> _Points:
        events = [event for event in run_folder.read_metrics(run) if event["event"] == kind]
        if not events:
            raise UserError(f"{run} has no {stage} figures yet. Train it further.")
        of_first_split = [event for event in events if event.get("split") == events[0].get("split")]
        points = {event["updates"]: event[metric] for event in of_first_split if event.get(metric) is not None}
        if not points:
            logged = [key for key in events[0] if key not in _NOT_METRICS]
            raise unknown_choice(f"{stage} metric of {run}", metric, logged)
        return points

    return {"x": "updates", "y": f"{stage} {_axis_label(metric)}", "curves": _curves(paths, points_of)}


def length_curves(paths: Sequence[Path], split: str | None, announce: Announce) -> Plot:
    request = evaluations.Request(options={"split": split})

    def points_of(run: Path) -> _Points:
        points = results.fresh_result(run, request, announce).metrics.by_length_curve()
        if points is None:
            raise UserError(f"{run} is not a model of a context-free task. Leave out --by-length.")
        return points

    return {"x": "length", "y": "cross-entropy difference (nats)", "curves": _curves(paths, points_of)}
