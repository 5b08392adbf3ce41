"""Weights on disk: fairseq checkpoints, read without running code, and safetensors files."""

import argparse
import json
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cas_lstm_plugins.errors import UserError

Weights = dict[str, Tensor]


class DamagedCheckpointError(UserError):
    """The file is cut short, has gone, or never was a checkpoint."""


def allow_fairseq_types() -> None:
    """torch loads with `weights_only=True`, but fairseq stores namespaces, and numpy arrays in its BLEU meters."""
    allowed: list[Any] = [argparse.Namespace, np.ndarray, np.dtype]
    allowed += [type(np.dtype(kind)) for kind in (np.int32, np.int64, np.float32, np.float64)]
    builders: dict[str, Any] = {"_reconstruct": np.zeros(1).__reduce__()[0], "scalar": np.float64(0).__reduce__()[0]}
    # The module was renamed in numpy 2, and a file may come from either side of that.
    for module in ("numpy.core.multiarray", "numpy._core.multiarray"):
        allowed += [(builder, f"{module}.{name}") for name, builder in builders.items()]
    torch.serialization.add_safe_globals(allowed)


def read_checkpoint(path: Path) -> dict[str, Any]:
    """The contents of a fairseq checkpoint. Tensors are mapped, so reading only the settings is cheap."""
    allow_fairseq_types()
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise UserError(
            f"{path} holds objects that could run code when loaded, so it is refused. "
            "Ask its author for the result of `casctl export`."
        ) from None
    except (RuntimeError, EOFError, ValueError, OSError):
        checkpoint = None
    if not isinstance(checkpoint, dict) or not {"model", "cfg", "optimizer_history"} <= checkpoint.keys():
        raise DamagedCheckpointError(
            f"{path} is damaged or is not a fairseq checkpoint. Copy it again, or use another checkpoint."
        )
    return checkpoint


def stored_task_state(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """What our tasks put in a checkpoint; empty if another task trained it."""
    parts = (checkpoint.get("extra_state") or {}).values()
    return next((part for part in parts if isinstance(part, dict) and "validations_since_best" in part), {})


def read_weights(path: Path) -> Weights:
    """The state dict in a checkpoint, or in a file from `write_weights`."""
    if path.suffix != ".safetensors":
        return read_checkpoint(path)["model"]
    import safetensors  # late: stock fairseq commands work without it

    try:
        with safetensors.safe_open(path, "pt") as file:
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
            tied = json.loads((file.metadata() or {}).get("tied", "{}"))
    except (safetensors.SafetensorError, OSError):
        raise UserError(f"{path} is missing or damaged. Copy or export the model again.") from None
    return weights | {name: weights[original] for name, original in tied.items()}


def write_weights(weights: Weights, path: Path) -> None:
    """Write a safetensors file. A tensor with several names is stored once."""
    import safetensors.torch

    first_names: dict[int, str] = {}
    originals = {name: first_names.setdefault(tensor.data_ptr(), name) for name, tensor in weights.items()}
    tied = {name: original for name, original in originals.items() if name != original}
    stored = {name: tensor.contiguous() for name, tensor in weights.items() if name not in tied}
    path.write_bytes(safetensors.torch.save(stored, metadata={"tied": json.dumps(tied)}))


def _mismatch(model: torch.nn.Module, weights: Weights) -> str | None:
    """The first reason why `weights` are not this model's, if there is one."""
    expected = model.state_dict(keep_vars=True)
    unmatched = expected.keys() ^ weights.keys()
    if unmatched:
        return f"only one of them has {min(unmatched)}"
    first_names: dict[int, str] = {}
    for name, tensor in expected.items():
        if tensor.shape != weights[name].shape:
            return f"{name} is {list(weights[name].shape)} in the file and {list(tensor.shape)} in the model"
        first = first_names.setdefault(id(tensor), name)
        if first != name and not torch.equal(weights[first], weights[name]):
            return f"{first} and {name} are tied in the model but differ in the file"
    return None


def _with_new_rows(weights: Weights, model: torch.nn.Module, most: int) -> Weights:
    """Gives a new symbol the mean of the other symbols' rows."""
    grown = dict(weights)
    for name, wanted in model.state_dict().items():
        stored = weights.get(name, wanted)
        if stored.dim() == wanted.dim() > 0 and 0 < (new := len(wanted) - len(stored)) <= most:
            grown[name] = torch.cat([stored, stored.mean(0).expand(new, *stored.shape[1:])])
    return grown


def load_weights(model: torch.nn.Module, path: Path, new_symbols: int = 0) -> None:
    """Put the weights of a checkpoint or safetensors file into `model`, whose last `new_symbols` they may lack."""
    weights = _with_new_rows(read_weights(path), model, new_symbols) if new_symbols else read_weights(path)
    if reason := _mismatch(model, weights):
        raise UserError(f"{path} does not fit this model: {reason}. Keep the sizes and cells it was trained with.")
    if not all(tensor.isfinite().all() for tensor in weights.values()):
        raise UserError(f"{path} holds NaN or infinite weights. Use another checkpoint, or train again.")
    model.load_state_dict(weights)
