"""Reading fairseq-train's output: its metrics, and why it failed."""

import json
import math
import re
import signal
from typing import Any

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.inference.metrics import METRICS

Event = dict[str, Any]

TRAINING_BEGINS = "Start iterating over samples"  # by then a trainer saves before it obeys a signal
_DIVERGED = re.compile(r"gradients are Nan/Inf|Minimum loss scale reached")
_RECORD = re.compile(r".*? \| INFO \| (\S+) \| (\{\"epoch\": .*\})$")
_WARNING = re.compile(r".*? \| WARNING \| cas_lstm_plugins\.\S+ \| (.*)")
_RANK_ENDED = re.compile(r"rank (\d+) ended with status (-?\d+)")
_ERROR = re.compile(r"(?:\[rank\d+\]: )?([\w.]*(Error|Exception)\b.*)")
_LOST_PEER = re.compile(r"Connection (closed|reset)|Broken pipe|DistNetworkError|DistStoreError|remote process exited")
# NCCL's watchdog prints one of these and aborts, so there is no Python exception.
_NCCL_TIMEOUT = re.compile(r"Watchdog caught collective operation timeout.*?(?:OpType=(\w+).*?)?ran for (\d+) milli")
_NCCL_PEER = re.compile(r"(?:closed by remote peer|completion from peer) ([^\s<]+)")
_NCCL_LOST_PEER = re.compile(r"ncclRemoteError|remote process exited or there was a network error")
_LOOK_ELSEWHERE = "Look for the cause on the other machines."
_LOGGED = {  # fairseq's name, and ours
    "loss": "loss",
    "ppl": "perplexity",
    **{name: name for name in METRICS},
    "wps": "tokens_per_second",
    "lr": "learning_rate",
    "gnorm": "gradient_norm",
}
_ADVICE = {
    r"No space left on device|Disk quota exceeded|File too large|file write failed|unexpected pos": (
        "A checkpoint could not be written: the disk is full. Free some space and run again."
    ),
    r"MemoryError|out of memory|can't allocate memory": (
        "Training ran out of memory. Run again with smaller batches: `{smaller_batches}`."
    ),
}


class TrainingError(UserError):
    """A trainer ended with a failure."""


class DivergenceError(TrainingError):
    """The loss or its gradient stopped being finite. A sweep notes that, and goes on."""


def parse_event(line: str) -> Event | None:
    """The metrics in a log line. "event" is "train" (recent updates), "epoch" (the epoch so far) or "valid"."""
    if not (match := _RECORD.match(line.rstrip())):
        return None
    tag = match[1]
    record = {key.removeprefix(f"{tag}_"): value for key, value in json.loads(match[2]).items()}
    if "num_updates" not in record:
        return None
    kind = {"train_inner": "train", "train": "epoch"}.get(tag, "valid")
    event = {"event": kind, "updates": int(float(record["num_updates"])), "epoch": record["epoch"]}
    if kind == "valid":
        event["split"] = tag
    if "update" in record:
        event["epochs_done"] = record["update"]
    for theirs, ours in _LOGGED.items():
        if record.get(theirs) is not None:
            value = float(record[theirs])
            event[ours] = value if math.isfinite(value) else None  # JSON has no NaN
    return event


def package_warning(line: str) -> str | None:
    """The text of a warning from this package, such as that of a back end that fell back."""
    return match[1] if (match := _WARNING.match(line)) else None


def explain_failure(status: int, last_lines: list[str], smaller_batches: str) -> TrainingError:
    """The cause and the remedy, from the exit status and the end of the output."""
    if any(_DIVERGED.search(line) for line in last_lines):
        return DivergenceError(
            "The loss or its gradient became NaN or infinite. Run again with a lower rate: `-- --lr RATE`."
        )
    return TrainingError(_failure_message(status, last_lines, smaller_batches))


def _first_match(pattern: re.Pattern[str], lines: list[str]) -> re.Match[str] | None:
    return next(filter(None, map(pattern.search, lines)), None)


def _nccl_message(last_lines: list[str]) -> str | None:
    """Why NCCL gave up, if it did."""
    if peer := _first_match(_NCCL_PEER, last_lines):
        return f"NCCL lost its connection to the peer {peer[1]}, which has died or cannot be reached. {_LOOK_ELSEWHERE}"
    if timeout := _first_match(_NCCL_TIMEOUT, last_lines):
        operation = timeout[1] or "an exchange"
        seconds = int(timeout[2]) // 1000
        return (
            f"NCCL timed out after waiting {seconds} s in {operation}: another process of this run has died, hangs or "
            f"cannot be reached. {_LOOK_ELSEWHERE}"
        )
    if _first_match(_NCCL_LOST_PEER, last_lines):
        return f"NCCL lost a peer: another process of this run has died, or cannot be reached. {_LOOK_ELSEWHERE}"
    return None


def _failure_message(status: int, last_lines: list[str], smaller_batches: str) -> str:
    for pattern, advice in _ADVICE.items():
        if any(re.search(pattern, line) for line in last_lines):
            return advice.format(smaller_batches=smaller_batches)
    who = "The trainer"
    if rank_ended := _first_match(_RANK_ENDED, last_lines[::-1]):
        who = f"Rank {rank_ended[1]}"
        status = int(rank_ended[2])
    if status == -signal.SIGKILL:  # the cause, whatever the other ranks went on to say about losing this one
        return f"{who} was stopped by SIGKILL. That often means too little memory: try `{smaller_batches}`."
    nccl_message = _nccl_message(last_lines)
    if status == -signal.SIGABRT and nccl_message:
        return nccl_message
    if status < 0:
        return f"{who} was stopped by {signal.Signals(-status).name}."
    errors = [match[1] for line in last_lines if (match := _ERROR.match(line))]
    causes = [error for error in errors if not (_LOST_PEER.search(error) or _nccl_message([error]))]
    if errors and not causes:
        return nccl_message or f"Another process of this run has died, or cannot be reached. {_LOOK_ELSEWHERE}"
    return f"fairseq-train failed with: {(causes or last_lines or ['no output'])[-1].strip()}"
