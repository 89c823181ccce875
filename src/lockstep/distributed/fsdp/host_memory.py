"""Makes glibc return a large model's memory to the system."""

import ctypes
import platform

import torch
from torch import nn

LARGE_MODEL_BYTES = 2**28
_MMAP_THRESHOLD = -3  # the numbers of mallopt's settings
_MMAP_MAX = -4


def keep_out_of_the_heap(module: nn.Module, device: torch.device) -> None:
    """In glibc's heap the gathers leave holes that add up to several models. So a large one's tensors stay out of it.

    That costs time, since the system must clear each page again.
    """
    is_large = sum(parameter.nbytes for parameter in module.parameters()) > LARGE_MODEL_BYTES
    if is_large and device.type == "cpu" and _has_glibc():
        ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 2**20)
        ctypes.CDLL(None).mallopt(_MMAP_MAX, 2**16)


def trim_heap() -> None:
    """Call after freeing the weights that a model was built with."""
    if _has_glibc():
        ctypes.CDLL(None).malloc_trim(0)


def _has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"
