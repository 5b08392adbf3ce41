"""Running a kernel on torch's share of the cores."""

import os
import threading
from collections.abc import Callable
from typing import Any

import numba
import torch

# Numba aborts the process if its pool is used after a fork or, with some threading layers, by two threads at once.
_OWNER = os.getpid()
_POOL = threading.Lock()


def share_out(serial: Callable[..., None], parallel: Callable[..., None], most: int, *arguments: Any) -> None:
    """Call `parallel(parts, *arguments)` with up to `most` parts, or else `serial(0, 1, *arguments)`."""
    threads = torch.get_num_threads()
    parts = min(most, threads, numba.config.NUMBA_NUM_THREADS)
    if parts < 2 or os.getpid() != _OWNER or not _POOL.acquire(blocking=False):
        serial(0, 1, *arguments)
        return
    try:
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
        parallel(parts, *arguments)
    finally:
        _POOL.release()
        if torch.get_num_threads() != threads:  # starting Numba's pool resets OpenMP's count
            torch.set_num_threads(threads)
