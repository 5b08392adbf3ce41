"""The C allocator's settings for training."""

import ctypes
import os
import platform

# From glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3

_USER_SETTINGS = ("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_")
_GIBIBYTE = 1 << 30


def keep_freed_memory() -> None:
    """glibc hands large buffers back to the kernel, so every update would fault its logits in again, page by page."""
    if platform.libc_ver()[0] != "glibc" or any(name in os.environ for name in _USER_SETTINGS):
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, _GIBIBYTE)
    libc.mallopt(_M_TRIM_THRESHOLD, _GIBIBYTE)
