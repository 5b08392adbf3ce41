"""How kernels are compiled and cached."""

import functools
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np

Array = np.ndarray[Any, Any]

# No other fast-math flag: NaN must come through, and the activations depend on the order of their sums.
OPTIONS: dict[str, Any] = {"fastmath": {"contract"}, "error_model": "numpy"}


@functools.cache
def _sources_digest() -> int:
    ops = Path(__file__).parent.parent
    files = sorted([*ops.glob("jit/*.py"), *ops.glob("*/*_numba.py"), ops / "recurrent/program.py"])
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
    """`kernel` for a function with a `numba.prange` loop. Call it through `threads.share_out`."""
    return kernel(function, parallel=True)
