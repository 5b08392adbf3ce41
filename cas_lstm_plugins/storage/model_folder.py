"""A run or an exported model, seen alike."""

import functools
import typing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cas_lstm_plugins.architectures import model_name
from cas_lstm_plugins.errors import UserError, unknown_choice
from cas_lstm_plugins.files import check_contained
from cas_lstm_plugins.records import has_type
from cas_lstm_plugins.storage import data_folder, run_folder
from cas_lstm_plugins.storage.manifest import (
    FILE_NAME,
    DataManifest,
    ExportManifest,
    ModelManifest,
    RunManifest,
    read_manifest,
)
from cas_lstm_plugins.text.vocabularies.units import Vocabulary

WEIGHTS = "model.safetensors"
CARD = "README.md"


def _check_config(config: dict[str, Any], path: Path) -> None:
    """Fine-tuning turns these into flags, so a stored folder may hold nothing here but its model's own options."""
    from cas_lstm_plugins.models import MODELS

    arch = str(config.get("_name"))
    if model_name(arch) not in MODELS:
        raise UserError(f"{path} holds a '{arch}', which this release lacks. Upgrade cas-lstm-plugins.")
    types = typing.get_type_hints(MODELS[model_name(arch)].config_type) | {"_name": str}
    for name, value in config.items():
        if name not in types:
            raise UserError(
                f"{path} gives its model '{name}', which is not an option of {arch}, so it is refused. "
                "Get an unchanged copy, or upgrade cas-lstm-plugins if a later release made it."
            )
        if not has_type(value, types[name]) or (isinstance(value, str) and value.startswith("--")):
            raise UserError(f"{path} gives its model's '{name}' the value {value!r:.200}. Get an unchanged copy.")


@dataclass(frozen=True, kw_only=True)
class ModelFolder:
    path: Path
    manifest: ModelManifest
    vocabulary_folder: Path
    vocabulary: Vocabulary
    weights: Path
    stored_config: dict[str, Any]  # as it was read; use `config`
    stock_task: dict[str, Any] | None = None  # the task's options, if fairseq-train alone made the run

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        """The model's options; `_name` is its architecture. Checked on first use, since that imports the models."""
        _check_config(self.stored_config, self.path)
        return self.stored_config


def _model_config(checkpoint: run_folder.CheckpointInfo) -> dict[str, Any]:
    if not isinstance(checkpoint.config["model"], dict):
        raise UserError(f"{checkpoint.path} holds one of fairseq's own models. Use it with fairseq-generate.")
    return checkpoint.config["model"]


def _read_stock_run(path: Path, which: str) -> ModelFolder:
    """fairseq-train copies no vocabulary into its folder, so that must still be with the data."""
    check_contained(path, names=[], subfolders=[run_folder.EVALUATIONS])
    checkpoint = run_folder.describe(run_folder.checkpoint_path(path, which))
    config = _model_config(checkpoint)
    if "vocabulary" not in checkpoint.task_state:
        raise UserError(f"{path} was trained without one of our `cas_` tasks. Use it with fairseq's commands.")
    task = checkpoint.config["task"]
    check_contained(path, names=filter(None, map(task.get, ("source_lang", "target_lang"))), subfolders=[])
    folder = Path(task["data"]).absolute()
    data = read_manifest(folder, DataManifest) if (folder / FILE_NAME).exists() else None
    if data is None or data.vocabulary != checkpoint.task_state["vocabulary"]:
        raise UserError(
            f"{path} was made by fairseq-train and needs the data folder from `casctl preprocess` that it was trained "
            f"on. Put that back at {folder}."
        )
    manifest = RunManifest(**data.inherited(), arch=config["_name"], data=data_folder.reference(folder, data), flags={})
    return ModelFolder(
        path=path,
        manifest=manifest,
        vocabulary_folder=folder,
        vocabulary=data_folder.load_vocabulary(folder, manifest),
        weights=checkpoint.path,
        stored_config=config,
        stock_task=task,
    )


def read_model_folder(path: Path, which: str) -> ModelFolder:
    """`which` is "best" or "last". `families.loading.open_model` adds the checks that depend on the task."""
    if which not in run_folder.CHECKPOINTS:
        raise unknown_choice("checkpoint", which, run_folder.CHECKPOINTS)
    if not (path / FILE_NAME).exists() and any(path.glob("checkpoint*.pt")):
        return _read_stock_run(path, which)
    manifest = read_manifest(path, ModelManifest)
    vocabulary = data_folder.load_vocabulary(path, manifest)
    if isinstance(manifest, ExportManifest):
        weights = path / WEIGHTS
        config = manifest.model
    else:
        checkpoint = run_folder.describe(run_folder.checkpoint_path(path, which))
        weights = checkpoint.path
        if checkpoint.task_state.get("vocabulary", vocabulary.fingerprint) != vocabulary.fingerprint:
            raise UserError(f"{weights} was trained with another vocabulary than {path}'s. Put it back in its own run.")
        config = _model_config(checkpoint)
    return ModelFolder(
        path=path,
        manifest=manifest,
        vocabulary_folder=path,
        vocabulary=vocabulary,
        weights=weights,
        stored_config=config,
    )
