"""Signals, and the lives of child processes."""

import ctypes
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import Any

_HANG_UP = () if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else (signal.SIGHUP,)  # nohup has its way
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, *_HANG_UP)
PATIENCE = 3.0  # seconds that a loader gets for a batch, once a stop signal has come
_LAUNCHER = "LOCKSTEP_LAUNCHER_PID"

supervised = False  # under Lockstep's own launcher, which ends whatever is left
deferring = False  # training has begun, so a supervised rank stops only where all ranks do
saves_on_signal = False  # a script's training writes a checkpoint before it stops
received = 0  # the stop signal that the next step boundary will act on
_abandonable: Callable[[], bool] | None = None
_alarm = ExitStack()  # puts back the alarm that the program had
_loader_workers: list[Any] = []


class Interrupted(SystemExit):
    """The run was asked to stop. The status is not 0, or a scheduler would take the job for finished."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)


def receive(number: int) -> None:
    """For the handlers of stop signals."""
    global received
    received = number
    if _abandonable:
        _start_alarm()


@contextmanager
def abandonable(may_leave: Callable[[], bool] = lambda: True) -> Iterator[None]:
    """For a wait that may never end. `PATIENCE` seconds after a stop signal, it is left with `Interrupted`."""
    global _abandonable
    _abandonable = may_leave if threading.current_thread() is threading.main_thread() else None
    try:
        if received and _abandonable:
            _start_alarm()
        yield
    finally:
        _abandonable = None
        _alarm.close()


def _start_alarm() -> None:
    def give_up(_number: int, _frame: FrameType | None) -> None:
        if _abandonable and _abandonable():
            raise Interrupted(received)

    _alarm.callback(signal.signal, signal.SIGALRM, signal.signal(signal.SIGALRM, give_up))
    _alarm.callback(signal.setitimer, signal.ITIMER_REAL, *signal.setitimer(signal.ITIMER_REAL, PATIENCE, PATIENCE))


def defer_stop_signals(ctrl_c: bool) -> None:
    """Only note a signal. Saving or communicating from inside a handler would tear a step in half."""
    global deferring, saves_on_signal
    deferring, saves_on_signal = True, ctrl_c

    def note(number: int, _frame: FrameType | None) -> None:
        receive(number)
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


def announce_as_launcher() -> None:
    """For rank 0 of a script, before it runs the script again for the other ranks."""
    os.environ[_LAUNCHER] = str(os.getpid())


def has_started_the_ranks() -> bool:
    return os.environ.get(_LAUNCHER) == str(os.getpid())


def die_with_launcher() -> None:
    """Rank 0 may have failed while this rank was still importing, and then nobody would ever come to meet it."""
    die_with_parent()
    if multiprocessing.parent_process() is None and os.environ.get(_LAUNCHER, str(os.getppid())) != str(os.getppid()):
        os._exit(1)


def signal_main_thread(pid: int, number: int) -> None:
    """An ordinary signal goes to whichever of the process's threads the system picks."""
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


def release_freed_memory() -> None:
    """Give the system what glibc has kept for later."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


@contextmanager
def stop_signals_held() -> Iterator[None]:
    """Start loader workers in here. They inherit the mask, so no signal ends them before `start_loader_worker`."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def noting_loader_workers() -> Iterator[None]:
    """Start loader workers in here, for `killed_loader_worker`."""
    before = multiprocessing.active_children()
    _loader_workers[:] = [worker for worker in _loader_workers if worker in before]
    try:
        yield
    finally:
        _loader_workers.extend(worker for worker in multiprocessing.active_children() if worker not in before)


def killed_loader_worker(error: BaseException) -> str:
    """A message, if that has caused the error. torch raises one of several, anywhere in the program."""
    if not _loader_workers or not isinstance(error, RuntimeError | OSError | EOFError):
        return ""
    time.sleep(0.2)  # its connections break a moment before it has a status
    statuses = [worker.exitcode or 0 for worker in _loader_workers]
    killed = [status for status in statuses if status < 0 and status != -signal.SIGTERM]  # that one is torch's own
    if not killed:
        return ""
    return f"A loader worker {how_it_died(killed[0])} Try fewer with data.num_workers, or 0 to load without them."


def how_it_died(status: int) -> str:
    hints = {
        signal.SIGKILL: " The system does this when memory runs out.",
        signal.SIGBUS: " That happens when /dev/shm is full.",
    }
    return f"was killed by {signal.Signals(-status).name}.{hints.get(-status, '')}"  # type: ignore[call-overload]


def start_loader_worker() -> None:
    """Schedulers signal every process of a job, and the loaders must last until the checkpoint is written."""
    die_with_parent()
    knows_sender = sys.platform == "linux"
    # Only where there is a checkpoint to write, since the programs that a data set starts inherit the mask.
    shielded = supervised or (saves_on_signal and knows_sender)
    signal.pthread_sigmask(signal.SIG_BLOCK if shielded else signal.SIG_UNBLOCK, STOP_SIGNALS)
    if shielded and knows_sender:
        threading.Thread(target=_exit_when_the_parent_asks, daemon=True).start()


def _exit_when_the_parent_asks() -> None:
    """A DataLoader ends its workers with SIGTERM too, and then waits for them."""
    parent = getattr(multiprocessing.parent_process(), "pid", None)
    while signal.sigwaitinfo(STOP_SIGNALS).si_pid != parent:
        pass
    os._exit(0)
