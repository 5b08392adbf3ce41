"""What the user asks of `casctl train`, and what its --precision means."""

import dataclasses
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from cas_lstm_plugins import devices
from cas_lstm_plugins.architectures import find_architecture
from cas_lstm_plugins.architectures.base import PRESET_REVISION
from cas_lstm_plugins.errors import check_count, unknown_choice
from cas_lstm_plugins.training.layout import Machines

logger = logging.getLogger(__name__)

_LARGEST_BATCH = 20_000_000  # tokens or rows in an update
PRECISIONS = ("fp32", "tf32", "bf16", "fp16")
AUTO = "auto"
PRECISION_FLAGS = frozenset(f"--{precision}" for precision in PRECISIONS if precision != "fp32")


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """The command's options. What is None comes from the run that is resumed, or else from the preset."""

    data: Path
    arch: str
    out: Path
    seed: int | None = None
    max_updates: int | None = None
    max_epochs: int | None = None
    max_minutes: float | None = None
    patience: int | None = None
    select_by: str | None = None
    init_from: Path | None = None
    fairseq_flags: Sequence[str] = ()  # what follows `--`
    global_batch: int | None = None
    precision: str | None = None
    machines: Machines = field(default_factory=Machines)
    preset_revision: int = PRESET_REVISION  # that of the sweep which the run belongs to

    def __post_init__(self) -> None:
        check_count("--global-batch", self.global_batch or 1, _LARGEST_BATCH)


def precision_settings(precision: str) -> dict[str, bool]:
    """fairseq's option for it. fp32 has none, and tf32 is an option of our tasks."""
    if precision not in PRECISIONS:
        raise unknown_choice("precision", precision, (*PRECISIONS, AUTO))
    return {precision: precision != "fp32"}


def _for_a_new_run(config: TrainConfig) -> str | None:
    """Mostly tf32, which has the tensor cores and keeps every stored number in float32. The largest take bf16."""
    if "--cpu" in config.fairseq_flags or PRECISION_FLAGS.intersection(config.fairseq_flags):
        return None
    if not devices.has_tf32_and_bf16(devices.usable_gpus()):
        return None
    precision = find_architecture(config.arch).auto_precision
    logger.info("Training in %s, which the GPU has. --precision chooses another.", precision)
    return precision


def resolve_auto(config: TrainConfig, has_begun: bool, stored: str | None = None) -> TrainConfig:
    """The same config, with a real precision in place of "auto".

    Args:
        config: Of a run, or of all runs of a sweep.
        has_begun: Whether its folder is in use already. Then it keeps its precision, whatever the GPU has.
        stored: The --precision that it began with, for a sweep. A run has that among its stored flags.
    """
    if config.precision != AUTO:
        return config
    return dataclasses.replace(config, precision=stored if has_begun else _for_a_new_run(config))
