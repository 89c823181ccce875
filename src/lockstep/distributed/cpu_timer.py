"""Ends a process whose thread computes, or spins, while no other thread gets to run Python."""

import ctypes
import faulthandler
import signal
import sys
import time
from typing import Self

SIGNAL = signal.SIGVTALRM  # by default it ends the process
MIN_SECONDS = 5


class _Event(ctypes.Structure):
    """C's `struct sigevent`. Its zeros ask for a signal."""

    _fields_ = (("value", ctypes.c_void_p), ("signal", ctypes.c_int), ("rest", ctypes.c_int * 14))


class _Setting(ctypes.Structure):
    """C's `struct itimerspec`. Without an interval, the timer fires once."""

    _fields_ = (
        ("interval_seconds", ctypes.c_long),
        ("interval_nanoseconds", ctypes.c_long),
        ("seconds", ctypes.c_long),
        ("nanoseconds", ctypes.c_long),
    )


class CpuTimer:
    """Prints the stacks and ends the process, once `thread` has used so many seconds of CPU time since `restart`.

    It needs no interpreter. It goes by CPU time so that a job which was suspended goes on afterwards. Linux only.
    """

    def __init__(self, thread: int, seconds: float) -> None:
        self._thread = thread
        self._setting = _Setting(seconds=max(int(seconds), MIN_SECONDS))
        self._timer = ctypes.c_void_p()
        self._library: ctypes.CDLL | None = None  # None if there is no timer

    def __enter__(self) -> Self:
        if sys.platform == "linux" and signal.getsignal(SIGNAL) == signal.SIG_DFL:  # else a profiler has the signal
            library = ctypes.CDLL("librt.so.1")
            clock = time.pthread_getcpuclockid(self._thread)
            event = _Event(signal=SIGNAL)
            status = library.timer_create(clock, ctypes.byref(event), ctypes.byref(self._timer))
            if status == 0:
                self._library = library
                # The stacks go to stderr's descriptor, and then the signal has its default effect.
                faulthandler.register(SIGNAL, file=2, chain=True)
        self.restart()
        return self

    def restart(self) -> None:
        if self._library is not None:
            self._library.timer_settime(self._timer, 0, ctypes.byref(self._setting), None)

    def __exit__(self, *_: object) -> None:
        if self._library is not None:
            self._library.timer_delete(self._timer)
            faulthandler.unregister(SIGNAL)
