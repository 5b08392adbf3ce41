"""Evaluations that are kept in a run, under a name, for as long as its weights stay the same."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cas_lstm_plugins.analysis.parsing import ParseMetrics
from cas_lstm_plugins.analysis.suites.scoring import SuiteMetrics
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.families import Family, Runtime, family_of
from cas_lstm_plugins.families.base import options_for
from cas_lstm_plugins.families.loading import open_model, origin_of
from cas_lstm_plugins.files import atomic_write, sha256
from cas_lstm_plugins.inference.evaluation import Evaluation
from cas_lstm_plugins.inference.metrics import Metrics
from cas_lstm_plugins.processes import Announce
from cas_lstm_plugins.records import from_json, json_text, optional, to_json
from cas_lstm_plugins.storage import run_folder
from cas_lstm_plugins.storage.manifest import FORMAT_VERSION, Manifest, RunManifest, read_manifest
from cas_lstm_plugins.storage.model_folder import ModelFolder

SCRATCH = "_compare"  # what `casctl compare` keeps for its next call; no report shows it
_METRICS_BY_COMMAND: dict[str, type[Metrics]] = {"syntax": SuiteMetrics, "parse": ParseMetrics}


@dataclass(frozen=True, kw_only=True)
class Request:
    """How to evaluate runs on a stored split, whatever their task."""

    options: Mapping[str, object] = field(default_factory=dict)  # fields of the family's options
    runtime: Runtime = field(default_factory=Runtime)
    checkpoint: str = "best"


def _changes(method: Mapping[str, object], family: Family) -> dict[str, object]:
    """The part of a saved result's key that is not the family's default.

    So an option that was added later counts as not given. Older results also list other tasks' options, which are
    ignored.
    """
    defaults = family.options_type().key() | Runtime().key() | {"precision": Runtime.precision}
    return {name: value for name, value in method.items() if value != defaults.get(name, value)}


@dataclass(frozen=True, kw_only=True)
class SavedEvaluation:
    """The contents of one file in a run's `evaluations` folder."""

    format_version: int
    checkpoint: str  # "best" or "last"
    weights: str  # a hash, as is the next
    text: str
    method: dict[str, Any]  # the options that can change the result
    figures: dict[str, Any]  # the family's metrics, as JSON
    translations: list[str]
    references: list[str]
    partial: list[str] = field(default_factory=list)
    side_files: str | None = optional()  # a hash of the split's other files, such as its tags, if it has any
    command: str | None = optional()  # that made it, unless that was `evaluate`

    def evaluation(self, family: Family) -> Evaluation:
        metrics_type = _METRICS_BY_COMMAND[self.command] if self.command else family.metrics_type
        metrics = from_json(metrics_type, self.figures)
        return Evaluation(metrics=metrics, outputs=self.translations, references=self.references)

    def has_method(self, method: Mapping[str, object], family: Family) -> bool:
        """Whether it was made with options that amount to those."""
        return self.method == method if self.command else _changes(self.method, family) == _changes(method, family)

    def is_outdated(self, manifest: Manifest) -> bool:
        """Whether this release would measure the model that `manifest` describes in another way."""
        family = family_of(manifest)
        return family.is_outdated(manifest, self.evaluation(family), self.method)


def _path(run: Path, name: str) -> Path:
    if not re.fullmatch(r"\w[\w.+-]*", name):
        raise UserError(f"An evaluation cannot be called '{name}'. Use letters, digits and -, as in test-beam10.")
    return run / run_folder.EVALUATIONS / f"{name}.json"


def names_in(run: Path) -> list[str]:
    return sorted(path.stem for path in (run / run_folder.EVALUATIONS).glob("*.json") if path.stem != SCRATCH)


def _read_file(run: Path, name: str) -> SavedEvaluation | None:
    path = _path(run, name)
    if not path.exists():
        return None
    try:
        saved = from_json(SavedEvaluation, json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        saved = None
    if saved is None or saved.format_version > FORMAT_VERSION:
        raise UserError(f"{path} is damaged, or from a later release. Remove it, and it is made again.")
    return saved


def read(run: Path, name: str) -> SavedEvaluation | None:
    """None if there is none, if the run has trained since, or if it is outdated."""
    saved = _read_file(run, name)
    if not saved or saved.weights != sha256(run_folder.checkpoint_path(run, saved.checkpoint)):
        return None
    return None if saved.is_outdated(read_manifest(run, RunManifest)) else saved


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """How to evaluate a model, with all that tells whether a saved result still holds."""

    measure: Callable[[ModelFolder], Evaluation]
    text: str  # a hash of what the model is tested on
    method: dict[str, object]
    partial: list[str]
    side_files: str | None = None
    command: str | None = None


def keep(model: ModelFolder, name: str, checkpoint: str, measurement: Measurement) -> SavedEvaluation:
    """Measures a run and saves the result, unless the run holds just that already."""
    weights = sha256(model.weights)
    kept = _read_file(model.path, name)
    if kept and kept.command != measurement.command:
        maker = f"`casctl {kept.command or 'evaluate'}`"
        raise UserError(f"{model.path} has a result '{name}' from {maker}. Save this one under another name.")
    wanted = (checkpoint, weights, measurement.text, measurement.side_files)
    if (
        kept
        and (kept.checkpoint, kept.weights, kept.text, kept.side_files) == wanted
        and kept.has_method(measurement.method, family_of(model.manifest))
        and not kept.is_outdated(model.manifest)
    ):
        return kept

    evaluation = measurement.measure(model)
    saved = SavedEvaluation(
        format_version=FORMAT_VERSION,
        checkpoint=checkpoint,
        weights=weights,
        text=measurement.text,
        method=measurement.method,
        figures=to_json(evaluation.metrics),
        translations=evaluation.outputs,
        references=evaluation.references,
        partial=measurement.partial,
        side_files=measurement.side_files,
        command=measurement.command,
    )
    with atomic_write(_path(model.path, name)) as file:
        file.write(json_text(saved) + "\n")
    return saved


def _hash_of(paths: Sequence[Path]) -> str:
    return hashlib.sha256(" ".join(map(sha256, paths)).encode()).hexdigest()


def evaluate(model: ModelFolder, name: str, request: Request, announce: Announce) -> SavedEvaluation:
    """`keep` for an evaluation on a stored split. `model` has been opened at the request's checkpoint."""
    origin = origin_of([model], request.runtime)
    options = options_for(origin.family, request.options)
    split = origin.family.find_split(model, options.split, options.data_folder)
    options = dataclasses.replace(options, split=split.name)

    side_files = sorted(
        path for path in split.paths[0].parent.iterdir() if path.stem == split.name and path not in split.paths
    )

    def measure(model: ModelFolder) -> Evaluation:
        announce(f"Evaluating {model.path}")
        return origin.measure(options, lambda stage: announce(f"{model.path}: {stage}"))

    measurement = Measurement(
        measure=measure,
        text=_hash_of(split.paths),
        side_files=_hash_of(side_files) if side_files else None,
        method=options.key() | request.runtime.key(),
        partial=origin.partial_text(options.data_folder),
    )
    return keep(model, name, request.checkpoint, measurement)


def ensure_default(run: Path, announce: Announce) -> None:
    """Evaluates on the default split, unless the run holds any evaluation under that split's name."""
    model = open_model(run)
    split = family_of(model.manifest).find_split(model, name=None, data=None)
    if not read(run, split.name):
        evaluate(model, split.name, Request(), announce)
