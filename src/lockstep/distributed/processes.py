"""Signals, and the lives of child processes."""

import ctypes
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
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
    """Have Linux kill this process when its parent dies, even if it is stuck or stopped. 0 calls that off."""
    if sys.platform == "linux":
        parent, set_death_signal = os.getppid(), 1
        ctypes.CDLL(None).prctl(set_death_signal, number)
        if os.getppid() != parent:
            os._exit(1)


def signal_main_thread(pid: int, number: int) -> None:
    if tgkill := getattr(ctypes.CDLL(None), "tgkill", None):
        tgkill(pid, pid, number)
    else:
        os.kill(pid, number)


@contextmanager
def patient_threads() -> Iterator[None]:
    """Threads that are started in here do not preempt others when they wake.

    gloo's network thread would, and then spin until its time is up, for a lock that the preempted thread holds.
    """
    with ExitStack() as stack:
        with suppress(AttributeError, OSError):  # not every system has this
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def start_loader_worker() -> None:
    die_with_parent()
    if supervised:
        # Schedulers signal every process of a job. The loaders must last until the checkpoint is written.
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
