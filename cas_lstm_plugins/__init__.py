"""Cell-aware stacked LSTMs for fairseq and PyTorch.

Importing this package loads neither torch nor fairseq. Under `--user-dir`, where fairseq is already loaded, the
import registers the architectures and tasks; in any other order, call `register()`.
"""

from __future__ import annotations

import importlib
import os
import sys
from typing import TYPE_CHECKING

from cas_lstm_plugins.errors import UserError

if TYPE_CHECKING:
    from cas_lstm_plugins.pipeline.translator import Translator

__all__ = ["UserError", "load", "register"]
__version__ = "0.1.0"


def register() -> None:
    """Import fairseq, mend it, and register everything of ours with it. Safe to call again."""
    importlib.import_module("cas_lstm_plugins.compat").apply()
    for package in ("models", "tasks"):
        importlib.import_module(f"cas_lstm_plugins.{package}")


def load(
    model: str | os.PathLike[str], *others: str | os.PathLike[str], checkpoint: str = "best", device: str = "auto"
) -> Translator:
    """Open a run or an exported model; several make an ensemble.

    `checkpoint` is "best" or "last", and matters for runs only. `device` is a torch device, or "auto" for a GPU when
    there is one. Raises `UserError` for anything that is not a usable model.
    """
    from cas_lstm_plugins.pipeline.loading import load_translator, open_ensemble

    return load_translator(open_ensemble([model, *others], checkpoint), device)


if "fairseq" in sys.modules:
    register()
