"""Evaluations that are kept in a run, under a name, for as long as its weights stay the same."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.families import Family, family_of
from cas_lstm_plugins.families.loading import open_model
from cas_lstm_plugins.files import atomic_write, sha256
from cas_lstm_plugins.inference.evaluation import EvalConfig, EvalInput, Evaluation
from cas_lstm_plugins.processes import Announce
from cas_lstm_plugins.records import from_json, json_text, optional, to_json
from cas_lstm_plugins.storage import run_folder
from cas_lstm_plugins.storage.data_folder import reference
from cas_lstm_plugins.storage.manifest import FORMAT_VERSION, DataManifest, Manifest, RunManifest, read_manifest
from cas_lstm_plugins.storage.model_folder import ModelFolder
from cas_lstm_plugins.text.copies import warn_of_overlap

SCRATCH = "_compare"  # what `casctl compare` keeps for its next call; no report shows it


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
    command: str | None = optional()  # that made it, unless that was `evaluate`

    def evaluation(self, family: Family) -> Evaluation:
        metrics_type = family.other_metrics[self.command] if self.command else family.metrics_type
        metrics = from_json(metrics_type, self.figures)
        return Evaluation(metrics=metrics, outputs=self.translations, references=self.references)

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


def _method(config: EvalConfig) -> dict[str, Any]:
    """All that can change the result, besides the text and the weights."""
    return {
        "beam": config.decoding.beam_for(1),
        "length_penalty": config.decoding.length_penalty,
        "max_length": config.decoding.max_length,
        **dataclasses.asdict(config.streaming),
        "tokenize": config.tokenize,
        "lowercase": config.lowercase,
        "length_limit": config.length_limit,
        **({"markers": sorted(config.markers)} if config.markers else {}),
    }


def partial_text(model: ModelFolder, data: Path | None) -> list[str]:
    """Why the text that a model was trained on, or the data that it is evaluated on, is not a whole corpus."""
    of_data = read_manifest(data, DataManifest).partial if data else []
    return list(dict.fromkeys([*model.manifest.partial, *of_data]))


def warn_if_seen_in_training(model: ModelFolder, text: EvalInput) -> None:
    """Repeats what preprocessing found, if the text is a split of the model's own data."""
    if text.source or text.references:
        return
    if text.data and reference(text.data, read_manifest(text.data, DataManifest)).sha256 != model.manifest.data.sha256:
        return
    warn_of_overlap(model.manifest.overlap, family_of(model.manifest).find_split(model, text).name)


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """How to evaluate a model, with all that tells whether a saved result still holds."""

    measure: Callable[[ModelFolder], Evaluation]
    text: str  # a hash of what the model is tested on
    method: dict[str, Any]
    partial: list[str]
    command: str | None = None


def keep(model: ModelFolder, name: str, checkpoint: str, measurement: Measurement) -> SavedEvaluation:
    """Measures a run and saves the result, unless the run holds just that already."""
    weights = sha256(model.weights)
    kept = _read_file(model.path, name)
    if kept and kept.command != measurement.command:
        maker = f"`casctl {kept.command or 'evaluate'}`"
        raise UserError(f"{model.path} has a result '{name}' from {maker}. Save this one under another name.")
    wanted = (checkpoint, weights, measurement.text, measurement.method)
    if (
        kept
        and (kept.checkpoint, kept.weights, kept.text, kept.method) == wanted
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
        command=measurement.command,
    )
    with atomic_write(_path(model.path, name)) as file:
        file.write(json_text(saved) + "\n")
    return saved


def evaluate(run: Path, name: str, config: EvalConfig, checkpoint: str, announce: Announce) -> SavedEvaluation:
    """`keep` for an evaluation on a stored split."""
    model = open_model(run, checkpoint)
    family = family_of(model.manifest)
    split = family.find_split(model, config.text)
    config = dataclasses.replace(config, text=dataclasses.replace(config.text, split=split.name))

    def measure(model: ModelFolder) -> Evaluation:
        announce(f"Evaluating {run}")
        return family.evaluate([model], config, lambda stage: announce(f"{run}: {stage}"))

    measurement = Measurement(
        measure=measure,
        text=hashlib.sha256(" ".join(map(sha256, split.paths)).encode()).hexdigest(),
        method=_method(config),
        partial=partial_text(model, config.text.data),
    )
    return keep(model, name, checkpoint, measurement)


def ensure_default(run: Path, announce: Announce) -> None:
    """Evaluates on the default split, unless the run holds any evaluation under that split's name."""
    model = open_model(run)
    split = family_of(model.manifest).find_split(model, EvalInput())
    if not read(run, split.name):
        evaluate(run, split.name, EvalConfig(), "best", announce)
