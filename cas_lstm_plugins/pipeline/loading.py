"""From model folders to something that translates."""

from __future__ import annotations

import os
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cas_lstm_plugins
from cas_lstm_plugins.corpora.subwords import SPECIALS, Subwords
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.pipeline.model_folder import ModelFolder, open_model

if TYPE_CHECKING:
    import torch

    from cas_lstm_plugins.pipeline.translator import Translator


def _device(name: str) -> torch.device:
    import torch

    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.zeros(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError):
        raise UserError(f"The device '{name}' is not available. Use cpu, or see `casctl doctor` for GPUs.") from None
    return torch.device(name)


def fairseq_dictionary(subwords: Subwords) -> Any:
    cas_lstm_plugins.register()
    from fairseq.data import Dictionary

    dictionary = Dictionary()
    for piece in subwords.pieces[SPECIALS:]:
        dictionary.add_symbol(piece)
    return dictionary


def build_model(folder: ModelFolder, dictionary: Any) -> torch.nn.Module:
    """The folder's model on the CPU, ready for inference."""
    import torch
    from fairseq.models import ARCH_MODEL_REGISTRY

    from cas_lstm_plugins.models.weights import load_weights

    arch = folder.config["_name"]
    if arch not in ARCH_MODEL_REGISTRY:
        raise UserError(f"{folder.path} holds a '{arch}', which this release lacks. Upgrade cas-lstm-plugins.")
    task = Namespace(source_dictionary=dictionary, target_dictionary=dictionary)
    with torch.random.fork_rng(devices=[]):  # loading must not move the caller's random numbers
        model = ARCH_MODEL_REGISTRY[arch].build_model(Namespace(**folder.config), task)
    load_weights(model, folder.weights)
    return model.eval()


def open_ensemble(paths: Sequence[str | os.PathLike[str]], checkpoint: str) -> list[ModelFolder]:
    first, *others = folders = [open_model(Path(path), checkpoint) for path in paths]
    for other in others:
        if any(other.manifest[key] != first.manifest[key] for key in ("vocabulary", "languages")):
            raise UserError(
                f"{first.path} and {other.path} differ in vocabulary or languages, so they cannot be an ensemble. "
                "Train both on one data folder, or preprocess with --vocab-from."
            )
    return folders


def load_translator(folders: Sequence[ModelFolder], device: str) -> Translator:
    dictionary, where = fairseq_dictionary(folders[0].subwords), _device(device)
    from cas_lstm_plugins.pipeline.ensemble import Ensemble
    from cas_lstm_plugins.pipeline.translator import Translator

    ensemble = Ensemble([build_model(folder, dictionary).to(where) for folder in folders], dictionary, where)
    limits = (min(folder.manifest[key] for folder in folders) for key in ("max_length", "longest_source"))
    return Translator(ensemble, folders[0].subwords, *limits)
