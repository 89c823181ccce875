"""Signals, and the lives of child processes."""

import ctypes
import os
import platform
import signal
import sys
from types import FrameType

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)

supervised = False  # under Lockstep's own launcher, which ends whatever is left
received = 0  # the stop signal that the next step boundary will act on


class Interrupted(SystemExit):
    """The run was asked to stop. The status is not 0, or a scheduler would take the job for finished."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)


def defer_stop_signals(ctrl_c: bool) -> None:
    """Only note a signal. Saving or communicating from inside a handler would tear a step in half."""

    def note(number: int, _frame: FrameType | None) -> None:
        global received
        received = number
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C exits at once

    for number in STOP_SIGNALS:
        if number != signal.SIGINT or (ctrl_c and not supervised):
            signal.signal(number, note)


def die_with_parent(number: int = signal.SIGKILL) -> None:
    """Have Linux kill this process when its parent dies, even if it is stuck or stopped."""
    if sys.platform == "linux":
        parent, set_death_signal = os.getppid(), 1
        ctypes.CDLL(None).prctl(set_death_signal, number)
        if os.getppid() != parent:
            os._exit(1)


def keep_freed_memory() -> None:
    """glibc returns each step's activations to the system, and the next step waits for the same pages again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        for setting, megabytes in ((trim_threshold, 1024), (top_pad, 64), (mmap_threshold, 32)):
            ctypes.CDLL(None).mallopt(setting, megabytes << 20)


def start_loader_worker() -> None:
    die_with_parent()
    if supervised:
        # Schedulers signal every process of a job. The loaders must last until the checkpoint is written.
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
