"""When glibc gives the memory that a process has freed back to the system."""

import ctypes
import os
import platform

# The settings of `mallopt`, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_MAX = -4


def keep_freed_memory() -> None:
    """Have glibc keep freed memory for later, unless the user has tuned it.

    Otherwise it returns each step's activations to the system, and the next step waits for the same pages again.
    """
    if platform.libc_ver()[0] != "glibc" or "MALLOC_MMAP_MAX_" in os.environ:
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_TRIM_THRESHOLD, 1024 * 2**20)
    libc.mallopt(_M_TOP_PAD, 64 * 2**20)
    libc.mallopt(_M_MMAP_MAX, 0)


def release_freed_memory() -> None:
    """Give the system what glibc has kept for later."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)
