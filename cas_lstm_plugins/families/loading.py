"""Opening runs and exported models, alone or as an ensemble."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.families import Family, Runtime, family_of
from cas_lstm_plugins.families.loaded import Origin
from cas_lstm_plugins.storage.model_folder import ModelFolder, read_model_folder


def open_model(path: Path, checkpoint: str = "best") -> ModelFolder:
    """A run, with its "best" or "last" checkpoint, or an exported model. No weights are read yet."""
    folder = read_model_folder(path, checkpoint)
    family = family_of(folder.manifest)
    if folder.stock_task is None:
        return folder
    details = family.stock_run_details(folder.manifest, folder.stock_task)
    return dataclasses.replace(folder, manifest=dataclasses.replace(folder.manifest, details=details))


def _ensemble_key(folder: ModelFolder) -> object:
    manifest = folder.manifest
    shared = family_of(manifest).ensemble_key(manifest)
    return manifest.task, manifest.vocabulary, manifest.unit, manifest.text_form, shared


def open_ensemble(paths: Sequence[str | os.PathLike[str]], checkpoint: str, *accepted: Family) -> list[ModelFolder]:
    """Models that can work together. If any families are given as `accepted`, they must be of one of those."""
    folders = [open_model(Path(path), checkpoint) for path in paths]
    first = folders[0]
    family = family_of(first.manifest)
    if accepted and family not in accepted:
        raise UserError(f"{first.path} is a model for {family.title}. Use `casctl {family.main_command}`.")
    for other in folders[1:]:
        if _ensemble_key(other) != _ensemble_key(first):
            raise UserError(
                f"{first.path} and {other.path} differ in task, vocabulary, languages or labels, so they cannot be an "
                "ensemble. Train both on one data folder, or preprocess with --vocab-from."
            )
    return folders


def origin_of(folders: Sequence[ModelFolder], runtime: Runtime) -> Origin:
    """An opened model or ensemble, ready to be evaluated."""
    return Origin(family_of(folders[0].manifest), folders, runtime)
