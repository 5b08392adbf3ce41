"""Cell-aware stacked LSTMs, Mogrifiers and stack attention for fairseq and PyTorch.

Importing this package loads neither torch nor fairseq. Under `--user-dir`, where fairseq is already loaded, the
import registers the architectures and tasks; in any other order, call `register()`.
"""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING

from cas_lstm_plugins.errors import UserError

if TYPE_CHECKING:
    from cas_lstm_plugins.api import Corpus, Preprocessed, Trained, preprocess, train
    from cas_lstm_plugins.families.classification.classifier import Classifier
    from cas_lstm_plugins.families.lm.language_model import LanguageModel
    from cas_lstm_plugins.families.translation.translator import Translator

__all__ = ["Corpus", "Preprocessed", "Trained", "UserError", "load", "preprocess", "register", "train"]
__version__ = "0.2.0"


def __getattr__(name: str) -> object:
    """Imports `api` at its first use, since stock fairseq commands work without the libraries that it needs."""
    if name not in __all__:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    from cas_lstm_plugins import api

    return getattr(api, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def register() -> None:
    """Import fairseq, mend it, and register this package's models, tasks and other parts with it.

    Call it before you use fairseq's registries from Python. It is safe to call again, and it leaves your program's
    logging and signal handlers as they are.

    Raises:
        UserError: The installed fairseq lacks something that this package patches.
    """
    from cas_lstm_plugins.plugin import calls

    calls.register()


def load(
    model: str | os.PathLike[str],
    *others: str | os.PathLike[str],
    checkpoint: str = "best",
    device: str = "auto",
    length_limit: int | None = None,
    precision: str = "fp32",
) -> Translator | LanguageModel | Classifier:
    """Open a trained model, to use it on raw text.

    Args:
        model: A run from `casctl train`, or a folder from `casctl export`.
        *others: More models of the same task and vocabulary, which make an ensemble.
        checkpoint: "best" or "last". It matters for runs only.
        device: A torch device, or "auto" for a GPU when there is one.
        length_limit: The most tokens that a stack model takes in a line, in place of the limit it was trained with.
        precision: "fp32", or "int8" for faster and slightly different results on a CPU.

    Returns:
        A `Translator`, a `LanguageModel` or a `Classifier`, by the model's task.

    Raises:
        UserError: For anything that is not a usable model.

    Example:
        >>> cas_lstm_plugins.load("run").translate(["Ein Hund rennt."])
        ['A dog runs.']
    """
    from cas_lstm_plugins.families import FAMILIES, Runtime, family_of
    from cas_lstm_plugins.families.loading import open_ensemble
    from cas_lstm_plugins.records import as_path, checked_options

    runtime = checked_options(Runtime, {"device": str(device), "length_limit": length_limit, "precision": precision})
    paths = [as_path(path, "model").absolute() for path in (model, *others)]  # the caller may change directory later
    usable = [family for family in FAMILIES.values() if family.has_python_api]
    folders = open_ensemble(paths, checkpoint, *usable)
    return family_of(folders[0].manifest).load(folders, runtime)


if sys.modules.get("fairseq"):
    register()
