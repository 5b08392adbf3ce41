"""Training in float16 and bfloat16."""

import importlib.util
from typing import Any

import torch
from fairseq.optim.fp16_optimizer import _FP16OptimizerMixin

from cas_lstm_plugins.plugin.patches.patching import replace, require


def keep_bf16_off_the_tpu(args: Any) -> None:
    """fairseq's parser takes --bf16 to mean --tpu. An architecture is the first code of ours that sees the result."""
    if getattr(args, "bf16", False) and importlib.util.find_spec("torch_xla") is None:
        args.tpu = False


def _masters(optimizer: Any) -> list[torch.Tensor]:
    masters = optimizer.fp32_params
    return list(masters.values() if isinstance(masters, dict) else masters)


def save_master_weights() -> None:
    """fairseq updates a float32 copy of the weights but saves the rounded ones, and only part of its loss scaler."""
    stock_state_dict = require(_FP16OptimizerMixin, "state_dict")
    stock_load_state_dict = require(_FP16OptimizerMixin, "load_state_dict")

    def state_dict(self: Any) -> dict[str, Any]:
        scaler_fields = vars(self.scaler) if self.scaler else {}
        counters = {name: count for name, count in scaler_fields.items() if name.startswith("_")}
        masters = [master.detach() for master in _masters(self)]
        return stock_state_dict(self) | {"masters": masters, "scaler": counters}

    def load_state_dict(self: Any, state: dict[str, Any], optimizer_overrides: Any = None) -> None:
        stock_load_state_dict(self, state, optimizer_overrides)
        masters = _masters(self)
        saved_masters = state.get("masters", [])
        if [saved.shape for saved in saved_masters] == [master.shape for master in masters]:
            for master, saved in zip(masters, saved_masters, strict=True):
                master.data.copy_(saved)
        if self.scaler:
            vars(self.scaler).update(state.get("scaler", {}))

    replace(_FP16OptimizerMixin, "state_dict", state_dict)
    replace(_FP16OptimizerMixin, "load_state_dict", load_state_dict)
