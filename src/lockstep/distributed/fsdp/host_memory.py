"""Makes glibc return a large model's memory to the system."""

import ctypes
import platform

import torch
from torch import nn

LARGE_MODEL_BYTES = 2**28

# The numbers of mallopt's settings
_MMAP_THRESHOLD = -3  # from this size on, an allocation gets pages of its own
_MMAP_MAX = -4  # how many allocations may have that


def keep_out_of_the_heap(module: nn.Module, device: torch.device) -> None:
    """For a large model on the CPU, give each tensor pages of its own, which return to the system when it is freed.

    In glibc's heap the gathers would leave holes that add up to several models. Avoiding it costs time, since the
    system must clear each page again.
    """
    is_large = sum(parameter.nbytes for parameter in module.parameters()) > LARGE_MODEL_BYTES
    if is_large and device.type == "cpu" and _has_glibc():
        ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 2**20)
        ctypes.CDLL(None).mallopt(_MMAP_MAX, 2**16)


def trim_heap() -> None:
    """Return the heap's free pages. Call after freeing the weights that a model was built with."""
    if _has_glibc():
        ctypes.CDLL(None).malloc_trim(0)


def _has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"
