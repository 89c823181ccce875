"""Runs a sweep's trials in processes on this machine."""

import os
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import NoReturn

from lockstep import UsageError, launch, notice
from lockstep.launch import STOP_SIGNALS
from lockstep.run.scripts import Stages
from lockstep.run.sweeps.jobs import Job, StoppedError
from lockstep.run.sweeps.slots import Slot

POLL_SECONDS = 0.05


class LocalLauncher:
    """Forks a process for each trial, as soon as a slot is free."""

    def __init__(self, slots: list[Slot], stages: Stages) -> None:
        self._stages = stages
        self._free = list(slots)
        self._writes_logs = len(slots) > 1  # side by side, the trials' lines would mix in the terminal
        self._running: dict[int, tuple[Job, Slot]] = {}  # by process id
        self._stop_signal: int | None = None

    def run(self, jobs: Iterator[Job]) -> Iterator[tuple[Job, int]]:
        """Yield each job with its exit status, as it ends."""
        previous = {number: signal.signal(number, self._on_signal) for number in STOP_SIGNALS}
        try:
            self._fill_slots(jobs)
            while self._running:
                job, status = self._wait_for_any()
                if status > launch.INTERRUPTED:  # a signal to one trial stops the sweep
                    self._stop(status - launch.INTERRUPTED)
                else:
                    yield job, status
                self._fill_slots(jobs)
        finally:
            self._terminate_all()
            for number, handler in previous.items():
                signal.signal(number, handler)
        if self._stop_signal:
            raise StoppedError("Stopped by a signal.", launch.INTERRUPTED + self._stop_signal)

    def _fill_slots(self, jobs: Iterator[Job]) -> None:
        while self._free and not self._stop_signal:
            job = next(jobs, None)
            if job is None:
                return
            self._start(job, self._free.pop(0))

    def _on_signal(self, number: int, _frame: FrameType | None) -> None:
        if number == self._stop_signal == signal.SIGINT:  # a second Ctrl-C does not wait for the trials
            raise KeyboardInterrupt
        self._stop(number)

    def _stop(self, number: int) -> None:
        self._stop_signal = self._stop_signal or number
        self._terminate_all()

    def _terminate_all(self) -> None:
        for pid in self._running:
            os.kill(pid, signal.SIGTERM)

    def _start(self, job: Job, slot: Slot) -> None:
        sys.stdout.flush()
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # until both sides know of each other
        if not self._stop_signal:
            pid = os.fork()
            if pid == 0:
                self._in_child(job, slot)
            self._running[pid] = (job, slot)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    def _in_child(self, job: Job, slot: Slot) -> NoReturn:
        status = launch.CRASHED
        try:
            launch.die_with_parent()
            for number in STOP_SIGNALS:  # which stay blocked until the run's launcher has its handlers
                signal.signal(number, signal.SIG_DFL)
            if self._writes_logs:
                job.write_output_to_log()
            status = job.train(self._stages, slot)
        except UsageError as error:  # the log cannot be written
            notice(f"Error: {error}")
            status = launch.BAD_INPUT
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(status)

    def _wait_for_any(self) -> tuple[Job, int]:
        while True:
            time.sleep(POLL_SECONDS)
            for pid in self._running:
                if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                    return self._reap(pid)

    def _reap(self, pid: int) -> tuple[Job, int]:
        job, slot = self._running.pop(pid)  # first, since once it is reaped its id can become another's
        self._free.append(slot)
        _, wait_status = os.waitpid(pid, 0)
        status = os.waitstatus_to_exitcode(wait_status)
        if status < 0:  # it was killed
            status = launch.CRASHED
        if self._writes_logs:
            job.say_how_it_ended(status)
        return job, status
