"""From model folders to torch models on a device."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import cas_lstm_plugins
from cas_lstm_plugins import devices
from cas_lstm_plugins.architectures import ARCHITECTURES, find_architecture
from cas_lstm_plugins.corpora.subwords import SPECIALS
from cas_lstm_plugins.corpora.units import Vocabulary
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.storage.manifest import Manifest
from cas_lstm_plugins.storage.model_folder import ModelFolder

if TYPE_CHECKING:
    import torch

_STREAM_TASK = "cas_stream_lm"


def _choose_device(name: str) -> torch.device:
    import torch

    if name == "all" or "," in name:
        raise UserError(f"Only translation can use several devices. Give one, not '{name}'.")
    if name == "auto":
        return torch.device(devices.default_device())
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


def model_config(arch: str, given: Mapping[str, Any] | None = None) -> Any:
    """An architecture's config dataclass, filled in with the defaults that go with the `given` options."""
    cas_lstm_plugins.register()
    from fairseq.models import MODEL_DATACLASS_REGISTRY

    architecture = find_architecture(arch)
    return MODEL_DATACLASS_REGISTRY[architecture.model](**architecture.settings_for(given or {}))


def stand_in_task(manifest: Manifest, dictionary: Any, **attributes: Any) -> Namespace:
    """As much of a fairseq task as building a model takes: the dictionary, and the family's keys of the manifest."""
    return Namespace(source_dictionary=dictionary, target_dictionary=dictionary, **manifest.details, **attributes)


def _build_model(folder: ModelFolder, dictionary: Any, length_limit: int | None) -> torch.nn.Module:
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


def is_trained_on_a_stream(arch: str, stock_task: Mapping[str, Any] | None = None) -> bool:
    """casctl trains with an architecture's own task. fairseq-train also takes another, or a model's bare name."""
    if stock_task:
        return stock_task["_name"] == _STREAM_TASK
    if arch in ARCHITECTURES:
        return ARCHITECTURES[arch].preset.get("task") == _STREAM_TASK
    return arch == "mogrifier_lm"


def build_models(folders: Sequence[ModelFolder], device: str, length_limit: int | None = None) -> list[Any]:
    """The folders' models, which share a vocabulary, ready for inference on `device`."""
    dictionary = fairseq_dictionary(folders[0].vocabulary)
    target = _choose_device(device)
    models: list[Any] = [_build_model(folder, dictionary, length_limit).to(target) for folder in folders]
    for folder, model in zip(folders, models, strict=True):
        if is_trained_on_a_stream(folder.manifest.arch, folder.stock_task):
            model.decoder.find_line_start()
    return models
