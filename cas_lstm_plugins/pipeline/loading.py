"""From model folders to something that translates, scores, generates or classifies."""

from __future__ import annotations

import os
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cas_lstm_plugins
from cas_lstm_plugins.corpora.manifest import TASK_NAMES, Manifest
from cas_lstm_plugins.corpora.subwords import SPECIALS, Subwords
from cas_lstm_plugins.corpora.text_forms import text_form
from cas_lstm_plugins.corpora.units import Vocabulary
from cas_lstm_plugins.corpora.words import Tokenizer
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.pipeline.model_folder import ModelFolder, open_model

if TYPE_CHECKING:
    import torch

    from cas_lstm_plugins.pipeline.classifier import Classifier
    from cas_lstm_plugins.pipeline.ensemble import Ensemble
    from cas_lstm_plugins.pipeline.language_model import LanguageModel
    from cas_lstm_plugins.pipeline.translator import Translator

_SHARED = ("task", "vocabulary", "languages", "unit", "labels", "sides", "tokenizer", "cased", "text_form")
_MAIN_COMMAND = {"translation": "translate", "lm": "generate", "reverse-copy": "evaluate", "classification": "classify"}


def _device(name: str) -> torch.device:
    import torch

    if name == "all" or "," in name:
        raise UserError(f"Only translation can use several devices. Give one, not '{name}'.")
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.zeros(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError):
        raise UserError(f"The device '{name}' is not available. Use cpu, or see `casctl doctor` for GPUs.") from None
    return torch.device(name)


def fairseq_dictionary(vocabulary: Vocabulary) -> Any:
    cas_lstm_plugins.register()
    from fairseq.data import Dictionary

    dictionary = Dictionary()
    for piece in vocabulary.pieces[SPECIALS:]:
        dictionary.add_symbol(piece)
    return dictionary


def stand_in_task(manifest: Manifest, dictionary: Any, **more: Any) -> Namespace:
    """As much of a task as building a model takes."""
    classes = {key: manifest.get(key) for key in ("labels", "sides")}
    return Namespace(source_dictionary=dictionary, target_dictionary=dictionary, **classes, **more)


def build_model(folder: ModelFolder, dictionary: Any, length_limit: int | None = None) -> torch.nn.Module:
    """The folder's model on the CPU, ready for inference."""
    import torch
    from fairseq.models import ARCH_MODEL_REGISTRY

    from cas_lstm_plugins.models.weights import load_weights

    arch = folder.config["_name"]
    if arch not in ARCH_MODEL_REGISTRY:
        raise UserError(f"{folder.path} holds a '{arch}', which this release lacks. Upgrade cas-lstm-plugins.")
    if length_limit is not None and "length_limit" not in folder.config:
        raise UserError(f"{folder.path} is a {arch}, which has no length limit. Leave out --length-limit.")
    config = folder.config if length_limit is None else folder.config | {"length_limit": length_limit}
    task = stand_in_task(folder.manifest, dictionary)
    with torch.random.fork_rng(devices=[]):  # loading must not move the caller's random numbers
        model = ARCH_MODEL_REGISTRY[arch].build_model(Namespace(**config), task)
    load_weights(model, folder.weights)
    return model.eval()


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


def build_all(folders: Sequence[ModelFolder], device: str, length_limit: int | None) -> list[torch.nn.Module]:
    dictionary, where = fairseq_dictionary(folders[0].vocabulary), _device(device)
    return [build_model(folder, dictionary, length_limit).to(where) for folder in folders]


def load_ensemble(folders: Sequence[ModelFolder], device: str, length_limit: int | None) -> Ensemble:
    models = build_all(folders, device, length_limit)
    from cas_lstm_plugins.pipeline.ensemble import Ensemble

    return Ensemble(models)


def _devices(names: str) -> list[str]:
    import torch

    if names == "all":
        return [f"cuda:{index}" for index in range(torch.cuda.device_count())] or ["cpu"]
    return [name.strip() for name in names.split(",")]


def load_translator(folders: Sequence[ModelFolder], device: str, length_limit: int | None = None) -> Translator:
    from cas_lstm_plugins.pipeline.spreading import Spread

    subwords, (first, *others) = folders[0].vocabulary, _devices(device)
    ensemble = (
        Spread(folders, [first, *others], length_limit) if others else load_ensemble(folders, first, length_limit)
    )
    from cas_lstm_plugins.pipeline.translator import Translator

    assert isinstance(subwords, Subwords)
    limits = (min(folder.manifest[key] for folder in folders) for key in ("max_length", "longest_source"))
    form = text_form(folders[0].manifest.get("text_form"), folders[0].manifest["languages"])
    return Translator(ensemble, subwords, form, *limits)


def load_language_model(folders: Sequence[ModelFolder], device: str, length_limit: int | None = None) -> LanguageModel:
    models = build_all(folders, device, length_limit)
    from cas_lstm_plugins.pipeline.language_model import LanguageModel

    closed = all(folder.config["closed_vocabulary"] for folder in folders)
    return LanguageModel(models, folders[0].vocabulary, folders[0].manifest["unit"], closed)


def classifier_of(folder: ModelFolder, models: Sequence[Any]) -> Classifier:
    from cas_lstm_plugins.pipeline.classifier import Classifier

    manifest = folder.manifest
    tokenizer = Tokenizer(manifest["tokenizer"], manifest["cased"])
    return Classifier(models, folder.vocabulary, tokenizer, manifest["labels"], manifest["sides"])


def load_classifier(folders: Sequence[ModelFolder], device: str, length_limit: int | None = None) -> Classifier:
    return classifier_of(folders[0], build_all(folders, device, length_limit))
