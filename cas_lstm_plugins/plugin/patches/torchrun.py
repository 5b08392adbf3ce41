"""torchrun's handling of a rank that fails. Only the launcher's process applies this, and it needs no fairseq."""

import signal
from collections.abc import Mapping
from typing import Any

from torch.distributed.elastic.multiprocessing.api import SubprocessContext

from cas_lstm_plugins.plugin.patches.patching import replace, require

# Nothing handles or sends this signal otherwise, so a rank that died of it was not the cause of the failure.
_BYSTANDER_SIGNAL = signal.SIGUSR2


def end_other_ranks_at_once() -> None:
    """Ranks that wait in NCCL cannot act on torchrun's SIGTERM, and its later SIGKILL would look like the cause."""
    stock = require(SubprocessContext, "close")

    def close(self: Any, *args: Any, **kwargs: Any) -> None:
        stock(self, _BYSTANDER_SIGNAL)

    replace(SubprocessContext, "close", close)


def rank_to_blame(failures: Mapping[int, Any]) -> int:
    """Of torchrun's failures by rank, the likely cause. It would name the first that it noticed."""

    def innocence(rank: int) -> tuple[bool, bool, float, int]:
        failure = failures[rank]
        was_bystander = failure.exitcode == -_BYSTANDER_SIGNAL
        exited_by_itself = failure.exitcode > 0  # a rank that was killed takes others down, and may be noticed later
        return was_bystander, exited_by_itself, failure.timestamp, rank

    return min(failures, key=innocence)
