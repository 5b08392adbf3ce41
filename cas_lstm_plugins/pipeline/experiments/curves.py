"""The curves of several runs, with those that differ only in their seed taken together."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cas_lstm_plugins.corpora.manifest import read_manifest
from cas_lstm_plugins.errors import UserError, unknown_choice
from cas_lstm_plugins.pipeline import run_folder
from cas_lstm_plugins.pipeline.evaluation import Request
from cas_lstm_plugins.pipeline.experiments import evaluations, results, sweep_folder
from cas_lstm_plugins.pipeline.measuring import Method

_Points = Mapping[int, float]
_UNITS = {"loss": "loss (bits)", "bleu": "BLEU", "accuracy": "accuracy (%)"}
_NOT_FIGURES = ("event", "updates", "epoch", "epochs_done", "split")


def _groups(paths: Sequence[Path]) -> dict[str, list[Path]]:
    alike: dict[str, list[Path]] = {}
    for run in dict.fromkeys(run for path in paths for run in sweep_folder.started_runs(path)):
        manifest = read_manifest(run, "run")
        alike.setdefault(str([manifest["data"]["sha256"], sorted(results.settings_of(manifest).items())]), []).append(
            run
        )
    names = [results.group_name(runs).removesuffix("/seed-*") for runs in alike.values()]
    unique = [
        name if names.count(name) == 1 else str(runs[0]) for name, runs in zip(names, alike.values(), strict=True)
    ]
    return dict(zip(unique, alike.values(), strict=True))


def _curves(paths: Sequence[Path], points_of: Callable[[Path], _Points]) -> list[dict[str, Any]]:
    """A group's curve ends where its shortest run does, so that every point is of the same seeds."""
    curves = []
    for name, runs in _groups(paths).items():
        each = [dict(sorted(points_of(run).items())) for run in runs]
        first, last = max(min(own) for own in each), min(max(own) for own in each)
        x = sorted({place for own in each for place in own if first <= place <= last})
        y = np.array([np.interp(x, list(own), list(own.values())) for own in each])
        band = {"mean": y.mean(0).tolist(), "least": y.min(0).tolist(), "most": y.max(0).tolist()}
        curves.append({"name": name, "runs": list(map(str, runs)), "x": x} | band)
    return curves


def learning_curves(paths: Sequence[Path], metric: str, training: bool) -> dict[str, Any]:
    kind = "training" if training else "validation"

    def points_of(run: Path) -> _Points:
        events = [own for own in run_folder.read_metrics(run) if own["event"] == ("train" if training else "valid")]
        events = [own for own in events if own.get("split") == events[0].get("split")]
        if not events:
            raise UserError(f"{run} has no {kind} figures yet. Train it further.")
        if not (points := {own["updates"]: own[metric] for own in events if own.get(metric) is not None}):
            raise unknown_choice(
                f"{kind} metric of {run}", metric, (key for key in events[0] if key not in _NOT_FIGURES)
            )
        return points

    return {
        "x": "updates",
        "y": f"{kind} {_UNITS.get(metric, metric.replace('_', ' '))}",
        "curves": _curves(paths, points_of),
    }


def length_curves(paths: Sequence[Path], split: str | None, announce: Callable[[str], None]) -> dict[str, Any]:
    def points_of(run: Path) -> _Points:
        if not read_manifest(run, "run").get("cfl"):
            raise UserError(f"{run} is not a model of a context-free task. Leave out --by-length.")
        record = evaluations.evaluate(run, evaluations.SCRATCH, Method(Request(split)), "best", announce)
        return {row["length"]: row["cross_entropy_difference"] for row in record["figures"]["by_length"]}

    return {"x": "length", "y": "cross-entropy difference (nats)", "curves": _curves(paths, points_of)}
