"""The two programs that `launch` starts: a trainer, and torchrun, which starts several of those."""

import contextlib
import os
import signal
import sys

import psutil

from cas_lstm_plugins.plugin import calls
from cas_lstm_plugins.processes import STOP_SIGNALS, collect_garbage_rarely, die_with, python_command

PARENT = "CAS_PARENT_PID"


def command(program: str) -> list[str]:
    """Runs one of the functions below."""
    return python_command(__name__, program)


def trainer() -> None:
    """fairseq-train."""
    die_with(int(os.environ[PARENT]))
    collect_garbage_rarely()
    calls.train()
    for number in STOP_SIGNALS:  # the run has saved, so a late signal must not make it look like a failure
        signal.signal(number, signal.SIG_IGN)


def _ask_trainers_to_stop(number: int, frame: object) -> None:
    trainers = psutil.Process().children()
    if not trainers:
        os._exit(128 + number)
    for child in trainers:
        with contextlib.suppress(psutil.NoSuchProcess):
            child.terminate()


def launcher() -> None:
    """torchrun, except that a signal only asks the trainers to stop, and the failure of one ends the rest at once."""
    die_with(int(os.environ[PARENT]))
    os.environ[PARENT] = str(os.getpid())
    collect_garbage_rarely()
    for number in STOP_SIGNALS:
        signal.signal(number, _ask_trainers_to_stop)

    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    from cas_lstm_plugins.plugin.patches import torchrun

    torchrun.end_other_ranks_at_once()
    try:
        run.run(run.parse_args(["--signals-to-handle", "SIGHUP,SIGQUIT", *sys.argv[1:]]))
    except ChildFailedError as error:
        rank = torchrun.rank_to_blame(error.failures)
        sys.exit(f"rank {rank} ended with status {error.failures[rank].exitcode}")
