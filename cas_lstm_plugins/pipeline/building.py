"""From model folders to torch models on a device."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import cas_lstm_plugins
from cas_lstm_plugins.corpora.manifest import Manifest
from cas_lstm_plugins.corpora.subwords import SPECIALS
from cas_lstm_plugins.corpora.units import Vocabulary
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.pipeline.model_folder import ModelFolder

if TYPE_CHECKING:
    import torch

    from cas_lstm_plugins.pipeline.ensemble import Ensemble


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


def _build_model(folder: ModelFolder, dictionary: Any, length_limit: int | None = None) -> torch.nn.Module:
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


def build_all(folders: Sequence[ModelFolder], device: str, length_limit: int | None) -> list[torch.nn.Module]:
    dictionary, where = fairseq_dictionary(folders[0].vocabulary), _device(device)
    return [_build_model(folder, dictionary, length_limit).to(where) for folder in folders]


def build_ensemble(folders: Sequence[ModelFolder], device: str, length_limit: int | None) -> Ensemble:
    models = build_all(folders, device, length_limit)
    from cas_lstm_plugins.pipeline.ensemble import Ensemble

    return Ensemble(models)
