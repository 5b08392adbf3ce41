"""fairseq's start-up noise."""

import importlib
import logging
import sys
import warnings


def import_fairseq() -> None:
    """A wav2vec module calls `logging.basicConfig(level=DEBUG)` on import, which takes over the root logger."""
    root = logging.getLogger()
    if "fairseq" in sys.modules:
        # Too late to prevent it, and the stock commands now log through that handler: only the level can be undone.
        formats = [getattr(handler.formatter, "_fmt", None) for handler in root.handlers]
        if root.level == logging.DEBUG and formats == [logging.BASIC_FORMAT]:
            root.setLevel(logging.INFO)
        return
    placeholder = logging.NullHandler()  # basicConfig leaves a logger alone if it has a handler
    root.addHandler(placeholder)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            importlib.import_module("fairseq")
    finally:
        root.removeHandler(placeholder)


def hide_deprecations() -> None:
    """fairseq uses hydra and torch in ways that they deprecate. The pins keep those working, and users cannot act."""
    warnings.filterwarnings("ignore", category=UserWarning, module=r"hydra\.")
    warnings.filterwarnings("ignore", message=r"\s*(The version_base parameter|'config' is validated against)")
    warnings.filterwarnings("ignore", message=r".*(deprecated|amp_C fused kernels)", module=r"fairseq(_cli)?\.")
    warnings.filterwarnings("ignore", message=r"Support for mismatched key_padding_mask and attn_mask")
    warnings.filterwarnings("ignore", message=r"'pin_memory' argument is set as true but no accelerator")
