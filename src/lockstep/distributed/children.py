"""The deaths of child processes: a child ends with its parent, and a parent can say what killed its child."""

import ctypes
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess

_PR_SET_PDEATHSIG = 1  # from Linux's prctl.h
_LAUNCHER_VARIABLE = "LOCKSTEP_LAUNCHER_PID"
_HINTS = {
    signal.SIGKILL: " The system does this when memory runs out.",
    signal.SIGBUS: " That happens when /dev/shm is full.",
}

# multiprocessing forgets a child once it has died, which is just when its exit code is needed.
_loader_workers: list[BaseProcess] = []


def die_with_parent(number: int = signal.SIGKILL) -> None:
    """Have Linux send this process the signal when its parent dies, even if it is stuck or stopped. 0 undoes that."""
    if sys.platform == "linux":
        parent = os.getppid()
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, number)
        if os.getppid() != parent:  # it died just before the call
            os._exit(1)


def announce_as_launcher() -> None:
    """Note that this process is rank 0 of a script, and is about to run the script again for the other ranks."""
    os.environ[_LAUNCHER_VARIABLE] = str(os.getpid())


def has_started_the_ranks() -> bool:
    """Whether this process has called `announce_as_launcher`."""
    return os.environ.get(_LAUNCHER_VARIABLE) == str(os.getpid())


def die_with_launcher() -> None:
    """As `die_with_parent`, for a script's other ranks. It also exits now if the rank that started this one is gone.

    Rank 0 may have failed while this rank was still importing, and then nobody would ever come to meet it.
    """
    die_with_parent()
    if multiprocessing.parent_process() is not None:  # not started by running the script again
        return
    launcher = os.environ.get(_LAUNCHER_VARIABLE)
    if launcher is not None and launcher != str(os.getppid()):
        os._exit(1)


@contextmanager
def noting_loader_workers() -> Iterator[None]:
    """Remember the loader workers that start in here, for `killed_loader_worker`."""
    alive_before = multiprocessing.active_children()
    _loader_workers[:] = [worker for worker in _loader_workers if worker in alive_before]
    try:
        yield
    finally:
        _loader_workers.extend(worker for worker in multiprocessing.active_children() if worker not in alive_before)


def killed_loader_worker(error: BaseException) -> str:
    """Return a message if the error comes from a loader worker that was killed, and else "".

    torch then raises one of several errors, anywhere in the program.
    """
    if not _loader_workers or not isinstance(error, RuntimeError | OSError | EOFError):
        return ""
    time.sleep(0.2)  # its connections break a moment before it has a status
    for worker in _loader_workers:
        status = worker.exitcode
        if status is not None and status < 0 and status != -signal.SIGTERM:  # that one is torch's own
            return f"A loader worker {how_it_died(status)} Try fewer with data.num_workers, or 0 to load without them."
    return ""


def how_it_died(status: int) -> str:
    """The end of a sentence about a process with a negative exit status, such as "was killed by SIGSEGV."."""
    killer = signal.Signals(-status)
    return f"was killed by {killer.name}.{_HINTS.get(killer, '')}"
