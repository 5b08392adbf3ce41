"""Cell-aware stacked LSTMs, Mogrifiers and stack attention for fairseq and PyTorch.

Importing this package loads neither torch nor fairseq. Under `--user-dir`, where fairseq is already loaded, the
import registers the architectures and tasks; in any other order, call `register()`.
"""

from __future__ import annotations

import importlib
import os
import sys
from typing import Any

from cas_lstm_plugins.errors import UserError

__all__ = ["UserError", "load", "register"]
__version__ = "0.1.0"


def register() -> None:
    """Import fairseq, mend it, and register everything of ours with it. Safe to call again."""
    importlib.import_module("cas_lstm_plugins.compat").apply()
    for package in ("criterions", "models", "optim", "tasks"):
        importlib.import_module(f"cas_lstm_plugins.{package}")


def load(
    model: str | os.PathLike[str],
    *others: str | os.PathLike[str],
    checkpoint: str = "best",
    device: str = "auto",
    length_limit: int | None = None,
) -> Any:
    """Open a run or an exported model, as a `Translator`, `LanguageModel` or `Classifier`; several make an ensemble.

    `checkpoint` is "best" or "last", and matters for runs only. `device` is a torch device, or "auto" for a GPU when
    there is one. `length_limit` replaces that of a stack model. Raises `UserError` for anything that is not a usable
    model.
    """
    from cas_lstm_plugins.pipeline import loading

    loaders = {
        "translation": loading.load_translator,
        "lm": loading.load_language_model,
        "classification": loading.load_classifier,
    }
    folders = loading.open_ensemble([model, *others], checkpoint, *loaders)
    return loaders[folders[0].manifest["task"]](folders, device, length_limit)


if "fairseq" in sys.modules:
    register()
