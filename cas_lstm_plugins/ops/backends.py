"""Which implementation of an operator runs."""

import functools
import importlib
import logging
import os

import torch

from cas_lstm_plugins.errors import UserError, unknown_choice

BACKENDS = ("numba", "torch", "reference")
logger = logging.getLogger(__name__)


@functools.cache
def _numba_works() -> bool:
    try:
        importlib.import_module("numba")
    except ImportError as error:
        logger.warning("Numba cannot be imported (%s), so the slower 'torch' back end runs.", error)
        return False
    return True


def choose_backend(requested: str, device: torch.device) -> str:
    """One of `BACKENDS`. `CAS_BACKEND` replaces "auto"; a back end that was asked for by name runs or raises."""
    name = (os.environ.get("CAS_BACKEND") or "auto") if requested == "auto" else requested
    if name == "auto":
        return "numba" if device.type == "cpu" and _numba_works() else "torch"
    if name not in BACKENDS:
        raise unknown_choice("CAS_BACKEND" if requested == "auto" else "back end", name, ("auto", *BACKENDS))
    if name == "numba" and device.type != "cpu":
        raise UserError(f"The 'numba' back end runs on the CPU only, not on {device}. Use 'auto' or 'torch'.")
    if name == "numba" and not _numba_works():
        raise UserError("The 'numba' back end needs Numba. Install it, or use 'auto' or 'torch'.")
    return name
