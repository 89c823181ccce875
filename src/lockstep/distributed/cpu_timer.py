"""Ends a process whose thread computes, or spins, while no other thread gets to run Python."""

import ctypes
import faulthandler
import signal
import sys
import time
from typing import Self

SIGNAL = signal.SIGVTALRM  # by default it ends the process


class _Event(ctypes.Structure):
    """C's `struct sigevent`. Its zeros ask for a signal."""

    _fields_ = (("value", ctypes.c_void_p), ("signal", ctypes.c_int), ("rest", ctypes.c_int * 14))


class CpuTimer:
    """Prints the stacks and ends the process, once `thread` has used so many seconds of CPU time since `restart`.

    It needs no interpreter. It goes by CPU time so that a job which was suspended goes on afterwards. Linux only.
    """

    def __init__(self, thread: int, seconds: float) -> None:
        self._thread = thread
        self._setting = (ctypes.c_long * 4)(0, 0, max(int(seconds), 5), 0)  # C's `struct itimerspec`
        self._timer = ctypes.c_void_p()
        self._library: ctypes.CDLL | None = None

    def __enter__(self) -> Self:
        if sys.platform == "linux" and signal.getsignal(SIGNAL) == signal.SIG_DFL:  # else a profiler has the signal
            library = ctypes.CDLL("librt.so.1")
            clock = time.pthread_getcpuclockid(self._thread)
            if not library.timer_create(clock, ctypes.byref(_Event(signal=SIGNAL)), ctypes.byref(self._timer)):
                self._library = library
                faulthandler.register(SIGNAL, 2, chain=True)
        self.restart()
        return self

    def restart(self) -> None:
        if self._library is not None:
            self._library.timer_settime(self._timer, 0, self._setting, None)

    def __exit__(self, *_: object) -> None:
        if self._library is not None:
            self._library.timer_delete(self._timer)
            faulthandler.unregister(SIGNAL)
