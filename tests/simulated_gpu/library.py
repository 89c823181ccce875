"""The functions and variables of the preloaded C library."""

import ctypes
import functools
import os
from ctypes import c_int, c_size_t, c_uint64, c_void_p

from .launch import LIBRARY, is_active


@functools.cache
def native():
    if not is_active():
        raise RuntimeError("This process has no simulated GPUs. Start it with `python -m simulated_gpu`.")
    # These calls are short, so they keep the interpreter's lock.
    library = ctypes.PyDLL(os.path.join(os.environ["SIM_CACHE"], LIBRARY))
    library.sim_touch.argtypes = [c_void_p, c_int, c_void_p, c_size_t, c_int]
    library.sim_order.argtypes = [c_void_p, c_int, c_void_p, c_int]
    library.sim_given.argtypes = [c_void_p, c_int]
    library.sim_awaited.argtypes = [c_void_p, c_int]
    library.sim_philox.argtypes = [c_uint64, c_void_p, c_void_p, c_void_p, c_size_t]
    return library


@functools.cache
def variable(name):
    """A number or a pointer, to be read or set through `.value`."""
    return ctypes.c_long.in_dll(native(), name)
