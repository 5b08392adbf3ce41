"""From model folders to torch models on a device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from cas_lstm_plugins import devices
from cas_lstm_plugins.architectures import ARCHITECTURES, find_architecture, model_name
from cas_lstm_plugins.errors import UserError, unknown_choice
from cas_lstm_plugins.storage.model_folder import ModelFolder

if TYPE_CHECKING:
    import torch

    from cas_lstm_plugins.models.base import Model

PRECISIONS = ("fp32", "int8")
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


def model_config(arch: str, given: Mapping[str, Any] | None = None) -> Any:
    """An architecture's config dataclass, filled in with the defaults that go with the `given` options."""
    from cas_lstm_plugins.models import MODELS

    architecture = find_architecture(arch)
    settings: Mapping[str, Any] = architecture.settings_for(given or {})
    return MODELS[architecture.model].config_type(**settings)


def is_trained_on_a_stream(arch: str, fairseq_task: str | None = None) -> bool:
    """casctl trains with an architecture's own task. fairseq-train also takes another, or a model's bare name."""
    if fairseq_task:
        return fairseq_task == _STREAM_TASK
    if arch in ARCHITECTURES:
        return ARCHITECTURES[arch].preset.get("task") == _STREAM_TASK
    return arch == "mogrifier_lm"


def _build_model(folder: ModelFolder, device: torch.device, length_limit: int | None) -> Model:
    import torch

    from cas_lstm_plugins.models import MODELS
    from cas_lstm_plugins.models.base import DataShape
    from cas_lstm_plugins.models.budget import NoInitialisation
    from cas_lstm_plugins.models.streaming import StreamDecoder
    from cas_lstm_plugins.models.weights import load_weights
    from cas_lstm_plugins.nn.multilayer_rnn import keep_packed

    options = dict(folder.config)
    arch = options.pop("_name")
    if length_limit is not None:
        if "length_limit" not in options:
            raise UserError(f"{folder.path} is a {arch}, which has no length limit. Leave out --length-limit.")
        options["length_limit"] = length_limit
    details = folder.manifest.details
    data = DataShape(
        len(folder.vocabulary.pieces), classes=len(details.get("labels", ())), sides=details.get("sides", 1)
    )
    model_type = MODELS[model_name(arch)]
    with torch.random.fork_rng(devices=[]), NoInitialisation():  # loading must not move the caller's random numbers
        model = model_type.build(model_type.config_type(**options), data)
    load_weights(model, folder.weights)
    keep_packed(model.to(device).eval())
    decoder = getattr(model, "decoder", None)
    fairseq_task = folder.stock_task["_name"] if folder.stock_task else details.get("fairseq_task")
    if isinstance(decoder, StreamDecoder) and is_trained_on_a_stream(folder.manifest.arch, fairseq_task):
        decoder.starts_warm = True
    return model


def build_models(
    folders: Sequence[ModelFolder], device: str, length_limit: int | None = None, precision: str = "fp32"
) -> list[Any]:
    """The folders' models, which share a vocabulary, ready for inference on `device`. Their type follows the task."""
    if precision not in PRECISIONS:
        raise unknown_choice("precision", precision, PRECISIONS)
    if precision == "int8" and device != "auto" and device.partition(":")[0] != "cpu":
        raise UserError(f"int8 runs on a CPU only, not on '{device}'. Use --device cpu, or --precision fp32.")
    target = _choose_device("cpu" if precision == "int8" else device)
    models = [_build_model(folder, target, length_limit) for folder in folders]
    if precision == "int8":
        for model in models:
            model.use_int8()
    return models
