"""Tells a process that works from one that is blocked."""

import os
import time
from collections.abc import Iterable
from contextlib import suppress

import psutil
import torch

# Heartbeats, gloo's threads and a loop that polls stay well below these.
CORE_SHARE = 0.05
BYTES_PER_SECOND = 8 * 2**10
CLOCK_ERROR = 0.025  # seconds: the system counts two kinds of CPU time, each in hundredths


class Meter:
    """Measures from now on what a process and its children use, such as loader workers or a compiler."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        family = []
        with suppress(psutil.Error):
            family = [(process := psutil.Process(pid)), *process.children(recursive=True)]
        self._before, self._start = _usage(family), time.monotonic()

    def shows_work(self, may_spin: bool = False) -> bool:
        """Whether they have computed, read or written more than a trickle. If it `may_spin`, its own CPU is no sign."""
        seconds = time.monotonic() - self._start
        cpu = 0.0
        moved = 0
        for process, (its_cpu, its_bytes) in _usage(self._before).items():
            cpu_before, bytes_before = self._before[process]
            moved += its_bytes - bytes_before
            if not (may_spin and process.pid == self._pid):
                cpu += its_cpu - cpu_before
        return cpu > max(CORE_SHARE * seconds, CLOCK_ERROR) or moved > BYTES_PER_SECOND * max(seconds, 1)


def _usage(family: Iterable[psutil.Process]) -> dict[psutil.Process, tuple[float, int]]:
    """Each one's CPU seconds and bytes, with those of its children that have ended."""
    found = {}
    for process in family:
        with suppress(psutil.Error, OSError):
            if os.getsid(process.pid) == os.getsid(0):  # a service such as W&B's leaves the session, and never rests
                found[process] = sum(process.cpu_times()[:4]), _bytes_moved(process)
    return found


def _bytes_moved(process: psutil.Process) -> int:
    with suppress(AttributeError, psutil.AccessDenied):  # not every system counts them
        counters = process.io_counters()
        return counters.read_chars + counters.write_chars
    return 0


def wait_for_gpus() -> float:
    """Sleeps until this process's GPUs have done what is queued now. Returns the seconds that it took."""
    start = time.monotonic()
    for index in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
        if torch.cuda.memory_reserved(index):  # else it is another rank's
            done = torch.cuda.Event(blocking=True)
            done.record(torch.cuda.default_stream(index))
            done.synchronize()
    return time.monotonic() - start
