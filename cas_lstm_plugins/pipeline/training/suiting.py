"""The settings of a new run that follow from its data."""

import logging
import math
from collections.abc import Mapping
from typing import Any

from cas_lstm_plugins.architectures import Architecture, Settings
from cas_lstm_plugins.architectures.base import validating_every
from cas_lstm_plugins.corpora.manifest import Manifest

logger = logging.getLogger(__name__)

_FEWEST_UPDATES = 20  # between validations within an epoch


def model_options(data: Manifest, architecture: Architecture) -> Settings:
    if data["task"] == "classification":
        return {"embed_dim": data["vectors"]["width"]} if data["vectors"] else architecture.without_vectors
    if cfl := data.get("cfl"):
        return {"closed_vocabulary": True, **architecture.by_grammar.get(cfl["grammar"], {})}
    return {"closed_vocabulary": data.get("unit") == "byte" or data["task"] == "reverse-copy"}


def _count(value: Any) -> int:
    return max(int(value), 1) if str(value).isdecimal() else 1  # fairseq refuses the rest


def _epoch(data: Manifest, given: Mapping[str, Any]) -> int:
    """In updates."""
    rows = _count(given.get("batch_size")) * _count(given.get("update_freq"))
    return math.ceil(data["splits"]["train"]["kept"] / rows)


def _limit(given: Mapping[str, Any], epoch: int) -> int:
    """The last update, or 0 if only time limits the run."""
    steps = {"max_update": 1, "max_epoch": epoch}
    return min((_count(given[name]) * size for name, size in steps.items() if name in given), default=0)


def schedule(data: Manifest, architecture: Architecture, given: Mapping[str, Any]) -> Settings:
    """What an architecture gives in epochs and fairseq takes in updates, at the `given` batch size and limits."""
    if not architecture.validations_per_epoch:
        return {}
    epoch = _epoch(data, given)
    between = max(math.ceil(epoch / architecture.validations_per_epoch), _FEWEST_UPDATES)
    period = max(epoch * architecture.epochs, _limit(given, epoch))
    cosine = {"lr_period_updates": period} if given.get("lr_scheduler") == "cosine" else {}
    own = given.keys() & {"validate_interval", "save_interval", "validate_interval_updates", "save_interval_updates"}
    return {**({} if own or between >= epoch else validating_every(between)), **cosine}


def warn_of_restart(data: Manifest, architecture: Architecture, given: Mapping[str, Any]) -> None:
    """A resumed run keeps its cosine, which a higher limit or a smaller batch may outlast."""
    if architecture.validations_per_epoch and given.get("lr_scheduler") == "cosine":
        period, last = _count(given.get("lr_period_updates")), _limit(given, _epoch(data, given))
        if last > period:
            remedy = f"To stretch it, add `-- --lr-period-updates {last}`."
            logger.warning("The rate's cosine ends at update %d, and then restarts at a tenth. %s", period, remedy)
