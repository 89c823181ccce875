"""Stop signals: how a process notes one, and when it acts on it.

Saving or communicating from inside a handler would tear a step in half. So during training a handler only sets
`received`. The ranks compare that between steps, and then save and stop together.
"""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

from lockstep.distributed.children import (
    die_with_parent,
)

STOP_SIGNALS: tuple[signal.Signals, ...] = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup, a hang-up stays ignored
    STOP_SIGNALS += (signal.SIGHUP,)
INTERRUPTED = 128  # plus the signal's number is the exit status, as in a shell
PATIENCE = 3.0  # seconds that a loader gets for a batch, once a stop signal has come

# Signals reach a process as a whole, so their state is the module's.
supervised = False  # under Lockstep's own launcher, which ends whatever is left
deferring = False  # training has begun, so a supervised rank stops only where all ranks do
saves_on_signal = False  # a script's training writes a checkpoint before it stops
received = 0  # the stop signal that the next step boundary will act on
_may_abandon: Callable[[], bool] | None = None  # set inside `abandonable`
_undo_alarm = ExitStack()  # puts back the alarm that the program had


class Interrupted(SystemExit):
    """The run was asked to stop. The status is not 0, or a scheduler would take the job for finished."""

    def __init__(self, number: int) -> None:
        super().__init__(INTERRUPTED + number)


def receive(number: int) -> None:
    """Note a stop signal. Every handler of one calls this."""
    global received
    received = number
    if _may_abandon is not None:
        _start_alarm()


def defer_stop_signals(ctrl_c: bool) -> None:
    """From now on, only note a stop signal. With `ctrl_c` that includes Ctrl-C, unless the launcher handles it."""
    global deferring, saves_on_signal
    deferring = True
    saves_on_signal = ctrl_c

    def note(number: int, _frame: FrameType | None) -> None:
        receive(number)
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C exits at once

    takes_ctrl_c = ctrl_c and not supervised
    for number in STOP_SIGNALS:
        if number != signal.SIGINT or takes_ctrl_c:
            signal.signal(number, note)


def stop_deferring_signals() -> None:
    """From now on, a stop signal ends this worker at once. Call it after the Trainer's runs, once all is saved."""
    global deferring
    deferring = False


def stop_unless_deferring(number: int, _frame: FrameType | None) -> None:
    """A supervised worker's handler of stop signals, while no Trainer runs."""
    global deferring
    receive(number)
    if not deferring:
        deferring = True  # the scheduler and the launcher may both send it, and the second must not cut the exit short
        raise Interrupted(number)


@contextmanager
def abandonable(may_leave: Callable[[], bool] = lambda: True) -> Iterator[None]:
    """Wrap a wait that may never end. `PATIENCE` seconds after a stop signal, it is left with `Interrupted`.

    If `may_leave` says no at that moment, it is asked again after as many seconds.
    """
    global _may_abandon
    is_main_thread = threading.current_thread() is threading.main_thread()  # handlers run on no other
    _may_abandon = may_leave if is_main_thread else None
    try:
        if received and is_main_thread:
            _start_alarm()
        yield
    finally:
        _may_abandon = None
        _undo_alarm.close()


def _start_alarm() -> None:
    def give_up(_number: int, _frame: FrameType | None) -> None:
        if _may_abandon is not None and _may_abandon():
            raise Interrupted(received)

    previous_handler = signal.signal(signal.SIGALRM, give_up)
    _undo_alarm.callback(signal.signal, signal.SIGALRM, previous_handler)
    previous_delay, previous_interval = signal.setitimer(signal.ITIMER_REAL, PATIENCE, PATIENCE)
    _undo_alarm.callback(signal.setitimer, signal.ITIMER_REAL, previous_delay, previous_interval)


@contextmanager
def stop_signals_held() -> Iterator[None]:
    """Block stop signals. Loader workers that start in here inherit that, until their `start_loader_worker`."""
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def start_loader_worker() -> None:
    """Shield this loader worker from stop signals, except those of its parent.

    Schedulers signal every process of a job, and the loaders must last until the checkpoint is written.
    """
    die_with_parent()
    knows_sender = sys.platform == "linux"
    # Only where there is a checkpoint to write, since the programs that a data set starts inherit the mask.
    is_shielded = supervised or (saves_on_signal and knows_sender)
    if not is_shielded:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        return
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    if knows_sender:
        threading.Thread(target=_exit_when_the_parent_asks, daemon=True).start()


def _exit_when_the_parent_asks() -> None:
    """A DataLoader ends its workers with SIGTERM too, and then waits for them."""
    parent = multiprocessing.parent_process()
    while True:
        sender = signal.sigwaitinfo(STOP_SIGNALS).si_pid
        if parent is not None and sender == parent.pid:
            os._exit(0)
