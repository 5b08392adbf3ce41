"""Compiles Numba kernels, caches them on disk, and runs them on as many threads as torch uses."""

import functools
import os
import threading
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch

Array = np.ndarray[Any, Any]
# No other fast-math flag: NaN must come through, and the activations depend on the order of their sums.
OPTIONS: dict[str, Any] = {"fastmath": {"contract"}, "error_model": "numpy"}
helper = numba.njit(**OPTIONS)  # for a function that only kernels call, and that is cached as part of them

# Numba aborts the process if its pool is used after a fork or, with some threading layers, by two threads at once.
_OWNER = os.getpid()
_POOL = threading.Lock()


@functools.cache
def _sources_digest() -> int:
    """Of the files whose functions or constants are compiled into kernels in other files."""
    ops = Path(__file__).parent.parent
    files = sorted([*ops.glob("jit/*.py"), *ops.glob("**/numba_backend.py"), ops / "recurrent/program.py"])
    return zlib.crc32(b"".join(file.read_bytes() for file in files))


def kernel(function: Callable[..., Any], parallel: bool = False) -> Callable[..., Any]:
    """Compile on first use, and keep the result on disk."""
    # Numba would reuse a cached kernel after a change to a helper in another file; a new name prevents that.
    function.__qualname__ += f"_{_sources_digest():08x}"
    try:
        return numba.njit(cache=True, nogil=True, parallel=parallel, **OPTIONS)(function)
    except RuntimeError:  # no folder is writable for the cache
        return numba.njit(nogil=True, parallel=parallel, **OPTIONS)(function)


def parallel_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """`kernel` for a function with a `numba.prange` loop. Call it through `parallel_for`."""
    return kernel(function, parallel=True)


def parallel_for(serial: Callable[..., None], parallel: Callable[..., None], most: int, *arguments: Any) -> None:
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
