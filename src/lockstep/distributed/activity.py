"""Tells a process that works from one that is blocked."""

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import psutil
import torch

# More than these counts as work. Heartbeats, gloo's threads and a loop that polls stay well below them.
CORE_SHARE = 0.05
BYTES_PER_SECOND = 8 * 2**10
CLOCK_ERROR = 0.025  # seconds: the system counts two kinds of CPU time, each in hundredths


class _Usage(NamedTuple):
    """What a process has used since it began, with those of its children that have ended."""

    cpu_seconds: float
    bytes_moved: int


class Meter:
    """Measures from now on what a process and its children use, such as loader workers or a compiler."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        family = []
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            family = [process, *process.children(recursive=True)]
        self._usage_at_start = _measure(family)
        self._start = time.monotonic()

    def shows_work(self, may_spin: bool = False) -> bool:
        """Whether they have computed, read or written more than a trickle.

        If the process `may_spin` in a wait, only its children's CPU time counts.
        """
        seconds = time.monotonic() - self._start
        cpu_seconds = 0.0
        bytes_moved = 0
        for process, now in _measure(self._usage_at_start).items():
            at_start = self._usage_at_start[process]
            bytes_moved += now.bytes_moved - at_start.bytes_moved
            if not may_spin or process.pid != self._pid:
                cpu_seconds += now.cpu_seconds - at_start.cpu_seconds
        has_computed = cpu_seconds > max(CORE_SHARE * seconds, CLOCK_ERROR)
        has_moved_bytes = bytes_moved > BYTES_PER_SECOND * max(seconds, 1)
        return has_computed or has_moved_bytes


def _measure(family: Iterable[psutil.Process]) -> dict[psutil.Process, _Usage]:
    """Return the usage of those processes that are still there."""
    usages = {}
    for process in family:
        with suppress(psutil.Error, OSError):
            if os.getsid(process.pid) != os.getsid(0):  # a service such as W&B's leaves the session, and never rests
                continue
            times = process.cpu_times()
            cpu_seconds = times.user + times.system + times.children_user + times.children_system
            usages[process] = _Usage(cpu_seconds, _bytes_moved(process))
    return usages


def _bytes_moved(process: psutil.Process) -> int:
    with suppress(AttributeError, psutil.AccessDenied):  # not every system counts them
        counters = process.io_counters()
        return counters.read_chars + counters.write_chars
    return 0


def wait_for_gpus() -> float:
    """Sleep until this process's GPUs have done what is queued now. Returns the seconds that it took."""
    if not torch.cuda.is_initialized():
        return 0.0
    start = time.monotonic()
    for index in range(torch.cuda.device_count()):
        if torch.cuda.memory_reserved(index):  # else it is another rank's
            done = torch.cuda.Event(blocking=True)  # which sleeps, where other waits spin
            done.record(torch.cuda.default_stream(index))
            done.synchronize()
    return time.monotonic() - start
