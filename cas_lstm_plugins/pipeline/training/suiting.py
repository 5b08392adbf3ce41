"""The settings of a new run that follow from its data."""

import math
from collections.abc import Mapping
from typing import Any

from cas_lstm_plugins.architectures import Architecture, Settings
from cas_lstm_plugins.architectures.base import validating_every
from cas_lstm_plugins.corpora.manifest import Manifest

_FEWEST_UPDATES = 20  # between validations within an epoch


def model_options(data: Manifest, architecture: Architecture) -> Settings:
    if data["task"] == "classification":
        return {"embed_dim": data["vectors"]["width"]} if data["vectors"] else architecture.without_vectors
    if cfl := data.get("cfl"):
        return {"closed_vocabulary": True, **architecture.by_grammar.get(cfl["grammar"], {})}
    return {"closed_vocabulary": data.get("unit") == "byte" or data["task"] == "reverse-copy"}


def _count(value: Any) -> int:
    return max(int(value), 1) if str(value).isdecimal() else 1  # fairseq refuses the rest


def schedule(data: Manifest, architecture: Architecture, given: Mapping[str, Any]) -> Settings:
    """What an architecture gives in epochs and fairseq takes in updates, at the `given` batch size."""
    if not architecture.validations_per_epoch:
        return {}
    rows = _count(given.get("batch_size")) * _count(given.get("update_freq"))
    epoch = math.ceil(data["splits"]["train"]["kept"] / rows)
    between = max(math.ceil(epoch / architecture.validations_per_epoch), min(epoch, _FEWEST_UPDATES))
    cosine = {"lr_period_updates": epoch * architecture.epochs} if given.get("lr_scheduler") == "cosine" else {}
    own = given.keys() & {"validate_interval", "save_interval", "validate_interval_updates", "save_interval_updates"}
    return {**({} if own else validating_every(between)), **cosine}
