"""Ends a run in which no rank is working, and says who is behind.

Note [Stalls]
A run has stalled when no rank has shown a sign of life for `timeout` seconds. A call of `progress` is one. Once those
calls stay away, a rank looks at itself several times per timeout, and tells the others through the store if it works:

- It works if it or its children use the CPU or move bytes, if its GPU gets through its queue, or while it is `held`.
- It does not while it waits for another rank, or for a GPU that never finishes, although CUDA spins in both cases.

These threads need the interpreter. For a process that is stopped, or in C code that keeps the interpreter to itself,
the launcher takes the same measurement from outside. But a wait for a stuck GPU can keep the interpreter and spin, so
there CPU time counts for only `HELD_TIMEOUTS`. A script has no such launcher, and a timer in the kernel ends it.

An endless loop that computes is work, so it only gets a notice. But after a stop signal, a rank has only so long to
get on: see `_patience`.
"""

import ctypes
import json
import math
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from lockstep.distributed import activity, parting, processes
from lockstep.distributed.cpu_timer import CpuTimer
from lockstep.distributed.group import Group

TICK = 0.25
LOOKS = 8  # in each timeout
HELD_TIMEOUTS = 3  # after so many, a rank that has kept the interpreter to itself has stalled, whatever CPU it uses
STOP_SECONDS = 15.0  # that a batch gets at least, after a stop signal
ROLL_CALL = 5.0  # seconds that the other ranks get to answer


class Pulse(ctypes.Structure):
    """What a worker and its launcher tell each other, in memory that they share."""

    _fields_ = (
        ("beats", ctypes.c_int64),  # rises while the worker's interpreter runs
        ("vouched", ctypes.c_int64),  # rises when the launcher sees a worker compute without beats
        ("signal", ctypes.c_int),  # the stop signal that the launcher has passed on
        ("ended", ctypes.c_bool),  # the worker has said why it exits
        ("lost", ctypes.c_bool),  # for a reason that a new start may cure
    )


pulse = Pulse()  # a worker replaces it with its launcher's
_running: list["Watchdog"] = []  # only the last one counts time: a Trainer's relieves its worker's
_holds: list[None] = []


@contextmanager
def held() -> Iterator[None]:
    """Counts as work. For a wait with a deadline of its own, or for the user."""
    _holds.append(None)
    try:
        yield
    finally:
        _holds.pop()


class Watchdog:
    """Threads that end the process once the run has stalled for `timeout` seconds. See Note [Stalls]."""

    def __init__(self, group: Group, timeout: float | None) -> None:
        self.group = group
        self.timeout = timeout
        self._doing = ""
        self._is_batch = False
        self._is_hurried = False  # a stop signal may end what the rank is doing
        self._quiet = 0.0  # seconds since `progress`
        self._idle = 0.0  # seconds since any sign of life on any rank
        self._longest_batch = 0.0
        self._worked = 0  # looks that found this rank at work
        self._stopped = threading.Event()
        self._threads: list[threading.Thread] = []

    def progress(self, doing: str, is_batch: bool = False) -> None:
        """Note a sign of life. The first one starts the clock."""
        if self._is_batch:
            self._longest_batch = max(self._longest_batch, self._quiet)
        self._quiet = self._idle = 0.0
        self._doing = doing
        self._is_batch = is_batch
        self._is_hurried = True
        if not self._threads:
            self._start()

    def take_time(self) -> None:
        """A checkpoint is being saved, which is what a stop signal asks for. It holds until the next `progress`."""
        self._is_hurried = False

    def _start(self) -> None:
        self._stopped = threading.Event()
        self._main = threading.get_ident()
        _running.append(self)
        # Apart, because a GPU's driver and the store can each block.
        jobs: list[Callable] = [self._count, self._end_if_parted] if self.group.size > 1 else [self._count]
        if self.timeout:
            jobs += [self._look, self._tell] if self.group.size > 1 else [self._look]
        arguments = (self._stopped, self.timeout or math.inf)
        self._threads = [threading.Thread(None, job, "watchdog", arguments, daemon=True) for job in jobs]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        if self._threads:
            self._stopped.set()
            self._threads[0].join()
            for thread in self._threads[1:]:
                thread.join(1)
            _running.remove(self)
        self._threads = []

    @contextmanager
    def watching(self, doing: str) -> Iterator[None]:
        """For all of a worker's life. Where no Trainer runs, a stop signal ends it at once or finds it saving."""
        self.progress(doing)
        self.take_time()
        try:
            yield
        finally:
            self.stop()

    def _count(self, stopped: threading.Event, timeout: float) -> None:
        # Ticks are counted and no clock is read, so a job that was suspended as a whole goes on afterwards.
        vouched = pulse.vouched
        since_signal = 0.0
        with ExitStack() as stack:
            timer = None
            if self.timeout and not processes.supervised:
                timer = stack.enter_context(CpuTimer(self._main, HELD_TIMEOUTS * timeout))
            while not stopped.wait(TICK):
                if timer is not None:
                    timer.restart()
                if _running[-1] is not self:
                    self._quiet = self._idle = 0.0
                    continue
                self._quiet += TICK
                self._idle += TICK
                if _holds or pulse.vouched > vouched:
                    vouched = pulse.vouched
                    self._note_work()
                if self._idle >= timeout:
                    self._end()
                number = processes.received or pulse.signal
                since_signal = since_signal + TICK if number and not _holds else 0.0
                if min(since_signal, self._quiet) > self._patience() and not self.group.waiting:
                    self._end_after_signal(number)

    def _patience(self) -> float:
        """Seconds that the rank gets, after a stop signal, to finish what it is doing."""
        if not self._is_hurried:
            return math.inf
        of_batch = max(STOP_SECONDS, 3 * self._longest_batch)
        return of_batch if self._is_batch else max(of_batch, self.timeout or math.inf)

    def _look(self, stopped: threading.Event, timeout: float) -> None:
        period = timeout / LOOKS
        while not stopped.wait(period / 2):
            looks, notice_at = 0, LOOKS
            while self._quiet >= period:
                meter = activity.Meter(os.getpid())
                if stopped.wait(period):
                    return
                gpu_works = activity.wait_for_gpus() > TICK  # first: if it never returns, no CPU time counts
                if not self.group.waiting and (gpu_works or meter.shows_work()):
                    self._note_work()
                    if (looks := looks + 1) == notice_at:
                        notice_at *= 2
                        self._say_still_working()

    def _end_if_parted(self, stopped: threading.Event, _timeout: float) -> None:
        if error := parting.watch(self.group, stopped):
            try:
                self.group.report_failure(str(error))
                pulse.ended = True
            finally:
                os._exit(1)

    def _note_work(self) -> None:
        self._idle, self._worked = 0.0, self._worked + 1

    def _tell(self, stopped: threading.Event, timeout: float) -> None:
        store, told, heard = None, 0, 0
        with suppress(RuntimeError):  # the store's host has ended, which the next collective reports
            while not stopped.wait(timeout / LOOKS / 2):
                if self._quiet >= timeout / LOOKS:
                    store, news = store or self.group.store.clone(), self._worked - told
                    total = store.add("work", news)
                    if total > heard:
                        self._idle = 0.0
                    told, heard = told + news, total

    @property
    def _name(self) -> str:
        return f"Rank {self.group.rank}" if self.group.size > 1 else "The run"

    def _say_still_working(self) -> None:
        place = traceback.extract_stack(sys._current_frames()[self._main], 1)[0]
        print(
            f"\n{self._name} has been at {self._doing} for {self._quiet:.0f} s, and is still working: "
            f"{place.filename}:{place.lineno}, in {place.name}.",
            file=sys.stderr,
            flush=True,
        )

    def _where(self) -> str:
        stack = traceback.format_stack(sys._current_frames()[self._main], 12)
        return f"{self._name} is behind, at {self._doing}:\n{''.join(stack)}"

    def _end_after_signal(self, number: int) -> None:
        try:
            self.group.report_failure(
                f"no progress for {self._patience():g} s after a stop signal.\n{self._where()}"
                "The run ends without saving. Its last checkpoint is as it was."
            )
            pulse.ended = True
        finally:
            os._exit(128 + number)

    def _end(self) -> None:
        own = self._where()
        report = [own]
        if self.group.size > 1:
            # In a thread, because the store blocks when its host is the one that froze, and so can a GPU's driver.
            caller = threading.Thread(target=self._roll_call, args=(own, report), daemon=True)
            caller.start()
            caller.join(3 * ROLL_CALL)
        try:
            self.group.report_failure(
                f"no progress for {self.timeout:g} s.\n{''.join(report)}"
                "Nothing was computed, read or written. If the run really has to wait this long, raise `timeout`."
            )
            pulse.ended = pulse.lost = True
        finally:
            os._exit(1)

    def _roll_call(self, own: str, report: list[str]) -> None:
        """All ranks run out of time together. Those that are not waiting for the others are behind."""
        with suppress(RuntimeError):
            if waiting := self.group.waiting:
                report[:] = ["Rank 0 or its machine does not answer: it is stopped, frozen or cut off.\n"]
            store = self.group.store.clone()
            store.set(f"stall {self.group.rank}", json.dumps("" if waiting else own))
            keys = [f"stall {rank}" for rank in range(self.group.size)]
            deadline = time.monotonic() + ROLL_CALL
            while not store.check(keys) and time.monotonic() < deadline:
                time.sleep(TICK)
            answers = [
                json.loads(store.get(key))
                if store.check([key])
                else f"Rank {rank} is behind and does not answer: it is stopped, frozen or cut off.\n"
                for rank, key in enumerate(keys)
            ]
            network = (
                f"Every rank waits for the network, at {self._doing}. Check the links between the machines, and "
                "between the GPUs: NCCL_DEBUG=INFO shows which ones NCCL uses.\n"
            )
            report[:] = answers if any(answers) else [network]
