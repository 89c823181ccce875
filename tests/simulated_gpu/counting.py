"""What this process has asked of its GPUs."""

import contextlib
import os
import sys
import threading
from collections import Counter, defaultdict

from .library import variable

_by_device = defaultdict(Counter)
_by_place = defaultdict(Counter)
_thread = threading.local()


def counts(device=None):
    """The totals so far, as a Counter, so that `counts() - before` is what happened in between.

    For one GPU, given its index, or for all:
        kernels      operators and copies that ran; a real GPU needs several kernels for some
        drawn        random elements, with those of attention's masks in the forward pass
        attention    scores that fused attention computed, forward and backward
        peer_bytes   bytes that were copied to it from another GPU
    For the whole process only:
        waits        times that the host waited for a GPU
        nccl_calls   collectives, sends and receives
        nccl_bytes   the size of this rank's input to them
        races        uses of memory that another stream also uses, in no fixed order
    """
    if device is not None:
        return _by_device[device].copy()
    total = sum(_by_device.values(), Counter())
    total["waits"] = _by_place["waits"].total()
    for name in ("nccl_calls", "nccl_bytes", "races"):
        total[name] = variable(f"sim_{name}").value
    return total


def places(name):
    """The lines of code that caused "waits" or "races". Races inside NCCL's calls have none."""
    return _by_place[name].copy()


def add(name, device, amount=1):
    _by_device[device][name] += amount


def add_kernel(device):
    if not getattr(_thread, "depth", 0):
        add("kernels", device)


@contextlib.contextmanager
def already_counted():
    """For operators that run as parts of another."""
    _thread.depth = getattr(_thread, "depth", 0) + 1
    try:
        yield
    finally:
        _thread.depth -= 1


def note_place(name):
    frame = sys._getframe(1)
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", __package__):
        frame = frame.f_back
    _by_place[name][f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "the backward pass"] += 1


def forget():
    """Start counting anew, as a forked child must, which has not done its parent's work."""
    _by_device.clear()
    _by_place.clear()
    variable("sim_races").value = 0


def has_raced():
    return variable("sim_races").value > 0


def report():
    """Races are always reported, and the rest with SIM_REPORT=1."""
    total = counts()
    names = ["races", "waits"] if os.environ.get("SIM_REPORT") else ["races"]
    if not total["kernels"] or not (total["races"] or "waits" in names):
        return
    lines = [", ".join(f"{name} {number}" for name, number in total.items())]
    for name in names:
        lines += [f"{number} {name} at {place}" for place, number in places(name).most_common(8)]
    for line in lines:
        print(f"[simulated_gpu {os.getpid()}] {line}", file=sys.stderr, flush=True)
