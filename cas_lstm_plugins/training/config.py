"""What the user asks of `casctl train`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from cas_lstm_plugins.errors import check_count
from cas_lstm_plugins.training.layout import Machines

_LARGEST_BATCH = 20_000_000  # tokens or rows in an update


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

    def __post_init__(self) -> None:
        check_count("--global-batch", self.global_batch or 1, _LARGEST_BATCH)
