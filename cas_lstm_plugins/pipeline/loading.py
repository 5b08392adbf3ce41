"""From model folders to something that translates, scores, generates or classifies."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cas_lstm_plugins.corpora.manifest import TASK_NAMES
from cas_lstm_plugins.corpora.subwords import Subwords
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.pipeline.building import build_all, build_ensemble
from cas_lstm_plugins.pipeline.model_folder import ModelFolder, open_model

if TYPE_CHECKING:
    from cas_lstm_plugins.pipeline.classifier import Classifier
    from cas_lstm_plugins.pipeline.language_model import LanguageModel
    from cas_lstm_plugins.pipeline.translator import Translator

_SHARED = ("task", "vocabulary", "languages", "unit", "labels", "sides", "tokenizer", "cased", "text_form")
_MAIN_COMMAND = {"translation": "translate", "lm": "generate", "reverse-copy": "evaluate", "classification": "classify"}


def open_ensemble(paths: Sequence[str | os.PathLike[str]], checkpoint: str, *tasks: str) -> list[ModelFolder]:
    """Models that can work together; if `tasks` are given, at one of them."""
    first, *others = folders = [open_model(Path(path), checkpoint) for path in paths]
    if tasks and (found := first.manifest["task"]) not in tasks:
        raise UserError(f"{first.path} is a model for {TASK_NAMES[found]}. Use `casctl {_MAIN_COMMAND[found]}`.")
    for other in others:
        if any(other.manifest.get(key) != first.manifest.get(key) for key in _SHARED):
            raise UserError(
                f"{first.path} and {other.path} differ in task, vocabulary, languages or labels, so they cannot be an "
                "ensemble. Train both on one data folder, or preprocess with --vocab-from."
            )
    return folders


def _devices(names: str) -> list[str]:
    import torch

    if names == "all":
        return [f"cuda:{index}" for index in range(torch.cuda.device_count())] or ["cpu"]
    return [name.strip() for name in names.split(",")]


def load_translator(folders: Sequence[ModelFolder], device: str, length_limit: int | None = None) -> Translator:
    from cas_lstm_plugins.pipeline.spreading import Spread

    subwords, (first, *others) = folders[0].vocabulary, _devices(device)
    ensemble = (
        Spread(folders, [first, *others], length_limit) if others else build_ensemble(folders, first, length_limit)
    )
    from cas_lstm_plugins.pipeline.translator import Translator

    assert isinstance(subwords, Subwords)
    limits = (min(folder.manifest[key] for folder in folders) for key in ("max_length", "longest_source"))
    return Translator(ensemble, subwords, folders[0].text_form, *limits)


def load_language_model(folders: Sequence[ModelFolder], device: str, length_limit: int | None = None) -> LanguageModel:
    models = build_all(folders, device, length_limit)
    from cas_lstm_plugins.pipeline.language_model import LanguageModel

    closed = all(folder.config["closed_vocabulary"] for folder in folders)
    return LanguageModel(models, folders[0].vocabulary, folders[0].manifest["unit"], closed)


def classifier_of(folder: ModelFolder, models: Sequence[Any]) -> Classifier:
    from cas_lstm_plugins.pipeline.classifier import Classifier

    return Classifier(models, folder.vocabulary, folder.tokenizer, folder.manifest["labels"], folder.manifest["sides"])


def load_classifier(folders: Sequence[ModelFolder], device: str, length_limit: int | None = None) -> Classifier:
    return classifier_of(folders[0], build_all(folders, device, length_limit))
