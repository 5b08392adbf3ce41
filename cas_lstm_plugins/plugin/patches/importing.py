"""Importing fairseq quickly, and without letting it take over logging."""

import contextlib
import importlib
import importlib.util
import logging
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

from cas_lstm_plugins.processes import import_quickly

# fairseq imports these at once for a few functions that few runs call. They take longer than the rest of it together.
_DEFERRED_MODULES = ("sklearn", "sklearn.metrics", "scipy.stats")


@contextlib.contextmanager
def _protecting_root_logger() -> Iterator[None]:
    """Several of fairseq's modules call `logging.basicConfig`, which leaves a logger alone if it has a handler."""
    placeholder = logging.NullHandler()
    logging.root.addHandler(placeholder)
    try:
        yield
    finally:
        logging.root.removeHandler(placeholder)


def _is_fairseq_command() -> bool:
    """Whether this program is one such as `fairseq-generate` or `python -m fairseq_cli.generate`."""
    script = Path(getattr(sys.modules.get("__main__"), "__file__", None) or "")
    return script.name.startswith("fairseq-") or "fairseq_cli" in script.parts


def _undo_debug_logging() -> None:
    """A wav2vec module sets the level DEBUG. fairseq's commands log through its handler, so that has to stay."""
    formats = [getattr(handler.formatter, "_fmt", None) for handler in logging.root.handlers]
    if logging.root.level == logging.DEBUG and formats == [logging.BASIC_FORMAT]:
        logging.root.setLevel(logging.INFO)


def import_fairseq() -> None:
    """Import fairseq, unless that has happened already. The logging of a user's own program is never changed."""
    if "fairseq" in sys.modules:
        if _is_fairseq_command():
            _undo_debug_logging()
        return
    import_quickly("torch")  # first, since it adds warning filters that must last
    # fairseq finds out from the import's failure that tensorboard is missing.
    tensorboard = ["torch.utils.tensorboard"] if importlib.util.find_spec("tensorboard") else []
    with _protecting_root_logger(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import_quickly("fairseq", deferred=[*_DEFERRED_MODULES, *tensorboard])


def hide_deprecations() -> None:
    """fairseq uses hydra and torch in ways that they deprecate. The pins keep those working, and users cannot act."""
    warnings.filterwarnings("ignore", category=UserWarning, module=r"hydra\.")
    warnings.filterwarnings("ignore", message=r"\s*(The version_base parameter|'config' is validated against)")
    warnings.filterwarnings("ignore", message=r".*(deprecated|amp_C fused kernels)", module=r"fairseq(_cli)?\.")
    warnings.filterwarnings("ignore", message=r"Support for mismatched key_padding_mask and attn_mask")
    warnings.filterwarnings("ignore", message=r"'pin_memory' argument is set as true but no accelerator")
