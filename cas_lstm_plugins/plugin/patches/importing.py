"""Importing fairseq quickly, and without letting it take over logging."""

import builtins
import contextlib
import gc
import importlib
import importlib.util
import logging
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from cas_lstm_plugins.plugin.patches.patching import replaced

# fairseq imports these at once for a few functions that few runs call. They take longer than the rest of it together.
_DEFERRED_MODULES = ("sklearn", "sklearn.metrics", "scipy.stats", "torch.utils.tensorboard")


class _Deferred:
    """Stands for a module, or a name in one, and imports it when it is first called."""

    def __init__(self, module: str, names: tuple[str, ...] = ()) -> None:
        self._module = module
        self._names = names

    def __getattr__(self, name: str) -> "_Deferred":
        if name.startswith("_"):  # `inspect`, `copy` and others probe for special attributes
            raise AttributeError(name)
        return _Deferred(self._module, (*self._names, name))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        found: Any = builtins.__import__(self._module, fromlist=self._names[:1])
        for name in self._names:
            found = getattr(found, name)
        return found(*args, **kwargs)


@contextlib.contextmanager
def _deferring_slow_imports() -> Iterator[None]:
    """Only fairseq's own `from ... import` statements get stand-ins. `sys.modules` never holds one."""
    stock_import = builtins.__import__
    deferred = set(_DEFERRED_MODULES)
    if importlib.util.find_spec("tensorboard") is None:  # fairseq finds that out from the import's failure
        deferred.remove("torch.utils.tensorboard")

    def import_or_defer(
        name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] = (), level: int = 0
    ) -> Any:
        if name in deferred and fromlist and (globals or {}).get("__name__", "").startswith("fairseq."):
            return _Deferred(name)
        return stock_import(name, globals, locals, fromlist, level)

    with replaced(builtins, "__import__", import_or_defer):
        yield


@contextlib.contextmanager
def pausing_garbage_collection() -> Iterator[None]:
    """For large imports, which make many objects and no garbage: the collector would scan them again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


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
    with pausing_garbage_collection():
        importlib.import_module("torch")  # first, since it adds warning filters that must last
        with _protecting_root_logger(), _deferring_slow_imports(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            importlib.import_module("fairseq")


def hide_deprecations() -> None:
    """fairseq uses hydra and torch in ways that they deprecate. The pins keep those working, and users cannot act."""
    warnings.filterwarnings("ignore", category=UserWarning, module=r"hydra\.")
    warnings.filterwarnings("ignore", message=r"\s*(The version_base parameter|'config' is validated against)")
    warnings.filterwarnings("ignore", message=r".*(deprecated|amp_C fused kernels)", module=r"fairseq(_cli)?\.")
    warnings.filterwarnings("ignore", message=r"Support for mismatched key_padding_mask and attn_mask")
    warnings.filterwarnings("ignore", message=r"'pin_memory' argument is set as true but no accelerator")
