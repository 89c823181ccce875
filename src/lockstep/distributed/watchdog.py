"""Ends a run in which no rank is working, and says who is behind.

Note [Stalls]
A run has stalled when no rank has shown a sign of life for `timeout` seconds. A call of `progress` is one. Once those
calls stay away, a rank measures itself several times per timeout, and tells the others through the store if it works:

- It works if it or its children use the CPU or move bytes, if its GPU gets through its queue, or while it is `held`.
- It does not while it waits for another rank, or for a GPU that never finishes, although CUDA spins in both cases.

These threads need the GIL. For a process that is stopped, or in C code that holds the GIL, the launcher takes the same
measurement from outside. But a wait for a stuck GPU can hold the GIL and spin, so there CPU time counts for only
`GIL_TIMEOUTS` timeouts. A script has no such launcher, and a timer in the kernel ends it: see cpu_timer.py.

An endless loop that computes is work, so it only gets a notice. But after a stop signal, a rank has only so long to
finish what it is doing: see `_patience`.
"""

import ctypes
import math
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NoReturn

from lockstep.distributed import activity, desync, stop_signals
from lockstep.distributed.cpu_timer import CpuTimer
from lockstep.distributed.failures import rank_name, report_failure
from lockstep.distributed.group import Group
from lockstep.distributed.roll_call import who_is_behind

TICK = 0.25  # seconds
PROBES_PER_TIMEOUT = 8  # how often a quiet rank is measured
GIL_TIMEOUTS = 3  # after so many timeouts, a rank that has held the GIL has stalled, whatever CPU it uses
STOP_SECONDS = 15.0  # that a batch gets at least, after a stop signal


class Heartbeat(ctypes.Structure):
    """What a worker and its launcher tell each other, in memory that they share."""

    _fields_ = (
        ("beats", ctypes.c_int64),  # rises while the worker's interpreter runs
        ("work_seen", ctypes.c_int64),  # rises when the launcher sees a worker compute without beats
        ("signal", ctypes.c_int),  # the stop signal that the launcher has passed on
        ("has_reported", ctypes.c_bool),  # the worker has said why it exits
        ("may_restart", ctypes.c_bool),  # it exits for a reason that a new start may cure
    )


heartbeat = Heartbeat()  # a worker replaces it with its launcher's
_running: list["Watchdog"] = []  # only the last one counts time: a Trainer's relieves its worker's
_holds: list[None] = []  # an item for each open `held`. A list, since several threads may change it.


@contextmanager
def held() -> Iterator[None]:
    """Count this block as work. For a wait with a deadline of its own, or for the user."""
    _holds.append(None)
    try:
        yield
    finally:
        _holds.pop()


class Watchdog:
    """Threads that end the process once the run has stalled for `timeout` seconds. See Note [Stalls].

    Without a timeout, they still end it if the ranks are out of sync, or if it ignores a stop signal.
    """

    def __init__(self, group: Group, timeout: float | None) -> None:
        self.group = group
        self.timeout = timeout
        self._doing = ""
        self._is_batch = False
        self._is_hurried = False  # a stop signal may end what the rank is doing
        self._since_progress = 0.0  # seconds since this rank called `progress`
        self._since_life = 0.0  # seconds since any sign of life on any rank
        self._longest_batch = 0.0  # seconds
        self._work_count = 0  # how often this rank was found at work
        self._stopped = threading.Event()
        self._threads: list[threading.Thread] = []

    def progress(self, doing: str, is_batch: bool = False) -> None:
        """Note that the rank begins `doing` something, such as "the set-up". The first call starts the threads."""
        if self._is_batch:
            self._longest_batch = max(self._longest_batch, self._since_progress)
        self._since_progress = 0.0
        self._since_life = 0.0
        self._doing = doing
        self._is_batch = is_batch
        self._is_hurried = True
        if not self._threads:
            self._start()

    def take_time(self) -> None:
        """Lift a stop signal's deadline until the next `progress`. For saving, which is what the signal asks for."""
        self._is_hurried = False

    def stop(self) -> None:
        if not self._threads:
            return
        self._stopped.set()
        clock, *others = self._threads
        clock.join()
        for thread in others:
            thread.join(1)  # it may be blocked
        _running.remove(self)
        self._threads = []

    @contextmanager
    def watching(self, doing: str) -> Iterator[None]:
        """Watch a block, such as a worker's whole life, with no deadline after a stop signal.

        It needs none: where no Trainer runs, a stop signal ends the worker at once or finds it saving.
        """
        self.progress(doing)
        self.take_time()
        try:
            yield
        finally:
            self.stop()

    def _start(self) -> None:
        self._stopped = threading.Event()  # a new one, since a blocked thread of the last start may still be there
        self._watched_thread = threading.get_ident()
        _running.append(self)
        # Each job has its own thread, because a GPU's driver and the store can each block.
        jobs = [self._run_clock]
        if self.group.size > 1:
            jobs.append(self._watch_for_desync)
        if self.timeout:
            jobs.append(self._probe_for_work)
        if self.timeout and self.group.size > 1:
            jobs.append(self._share_work_count)
        self._threads = [
            threading.Thread(target=job, name="watchdog", args=(self._stopped,), daemon=True) for job in jobs
        ]
        for thread in self._threads:
            thread.start()

    @property
    def _stall_seconds(self) -> float:
        return self.timeout or math.inf

    # The threads

    def _run_clock(self, stopped: threading.Event) -> None:
        """Count the time, and end the process when it is up."""
        # Ticks are counted and no clock is read, so a job that was suspended as a whole goes on afterwards.
        work_seen = heartbeat.work_seen
        since_signal = 0.0
        with ExitStack() as stack:
            cpu_timer = None
            if self.timeout and not stop_signals.supervised:
                cpu_timer = stack.enter_context(CpuTimer(self._watched_thread, GIL_TIMEOUTS * self.timeout))
            while not stopped.wait(TICK):
                if cpu_timer is not None:
                    cpu_timer.restart()
                if _running[-1] is not self:
                    self._since_progress = 0.0
                    self._since_life = 0.0
                    continue

                self._since_progress += TICK
                self._since_life += TICK
                if _holds or heartbeat.work_seen > work_seen:
                    work_seen = heartbeat.work_seen
                    self._note_work()
                if self._since_life >= self._stall_seconds:
                    self._end_after_stall()

                stop_signal = stop_signals.received or heartbeat.signal
                if stop_signal and not _holds:
                    since_signal += TICK
                else:
                    since_signal = 0.0
                if min(since_signal, self._since_progress) > self._patience() and not self.group.waiting:
                    self._end_after_signal(stop_signal)

    def _patience(self) -> float:
        """Seconds that the rank gets, after a stop signal, to finish what it is doing."""
        if not self._is_hurried:
            return math.inf
        for_a_batch = max(STOP_SECONDS, 3 * self._longest_batch)
        if self._is_batch:
            return for_a_batch
        return max(for_a_batch, self._stall_seconds)

    def _probe_for_work(self, stopped: threading.Event) -> None:
        """While the calls of `progress` stay away, measure whether this rank works."""
        period = self._stall_seconds / PROBES_PER_TIMEOUT
        while not stopped.wait(period / 2):
            busy_probes = 0
            next_notice = PROBES_PER_TIMEOUT  # after one timeout of work, then after two, four and so on
            while self._since_progress >= period:
                meter = activity.Meter(os.getpid())
                if stopped.wait(period):
                    return
                gpu_works = activity.wait_for_gpus() > TICK  # first: if it never returns, no CPU time counts
                if self.group.waiting:
                    continue
                if gpu_works or meter.shows_work():
                    self._note_work()
                    busy_probes += 1
                    if busy_probes == next_notice:
                        next_notice *= 2
                        self._say_still_working()

    def _note_work(self) -> None:
        self._since_life = 0.0
        self._work_count += 1

    def _share_work_count(self, stopped: threading.Event) -> None:
        """While the calls of `progress` stay away, add this rank's work to a counter in the store, and see it rise."""
        period = self._stall_seconds / PROBES_PER_TIMEOUT
        store = None
        already_added = 0
        last_total = 0
        with suppress(RuntimeError):  # the store's host has ended, which the next collective reports
            while not stopped.wait(period / 2):
                if self._since_progress < period:
                    continue
                if store is None:
                    store = self.group.store.clone()
                work_count = self._work_count
                total = store.add("work", work_count - already_added)
                if total > last_total:
                    self._since_life = 0.0
                already_added = work_count
                last_total = total

    def _watch_for_desync(self, stopped: threading.Event) -> None:
        error = desync.watch(self.group, stopped)
        if error is not None:
            self._exit(1, str(error))

    # What they say

    def _say_still_working(self) -> None:
        place = traceback.extract_stack(sys._current_frames()[self._watched_thread], limit=1)[0]
        print(
            f"\n{self._name} has been at {self._doing} for {self._since_progress:.0f} s, and is still working: "
            f"{place.filename}:{place.lineno}, in {place.name}.",
            file=sys.stderr,
            flush=True,
        )

    def _end_after_stall(self) -> NoReturn:
        behind = who_is_behind(self.group, self._place(), self._doing)
        self._exit(
            1,
            f"no progress for {self.timeout:g} s.\n{behind}"
            "Nothing was computed, read or written. If the run really has to wait this long, raise `timeout`.",
            may_restart=True,
        )

    def _end_after_signal(self, number: int) -> NoReturn:
        self._exit(
            stop_signals.INTERRUPTED + number,
            f"no progress for {self._patience():g} s after a stop signal.\n{self._place()}"
            "The run ends without saving. Its last checkpoint is as it was.",
        )

    def _exit(self, status: int, error: str, may_restart: bool = False) -> NoReturn:
        """Report the error, and end the process without waiting for its main thread."""
        try:
            report_failure(self.group, error)
            heartbeat.has_reported = True
            if may_restart:
                heartbeat.may_restart = True
        finally:
            os._exit(status)

    @property
    def _name(self) -> str:
        return rank_name(self.group.rank, self.group.size)

    def _place(self) -> str:
        """Where this rank is, with its stack."""
        frame = sys._current_frames().get(self._watched_thread)  # None if that thread has ended
        stack = traceback.format_stack(frame, limit=12) if frame else []
        return f"{self._name} is behind, at {self._doing}:\n{''.join(stack)}"
