"""Forks this command's workers, passes signals on, and ends them all when one fails.

The launcher has imported torch but never used it, so a fork is safe, and a worker starts at once with its config.
"""

import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lockstep.distributed import private
from lockstep.distributed.activity import Meter
from lockstep.distributed.processes import STOP_SIGNALS, die_with_parent, how_it_died, signal_main_thread
from lockstep.distributed.watchdog import HELD_TIMEOUTS, LOOKS, STOP_SECONDS, Pulse
from lockstep.launch import worker
from lockstep.launch.topology import WorkerSpec

TICK = 0.05
WIND_DOWN = 30  # seconds for rank 0 to close its loggers after a stop signal


@dataclass
class _Child:
    """A worker process, and how long its heartbeat has been silent."""

    spec: WorkerSpec
    pid: int
    pulse: Pulse
    beats: int = 0
    silence: float = 0.0
    idle: float = 0.0  # seconds of that since it was last seen to work
    since_signal: float = 0.0  # and since a stop signal
    meter: Meter | None = None


def launch(work: Callable[[WorkerSpec], None], spec: WorkerSpec, timeout: float | None, restarts: int = 0) -> int:
    """Returns the run's exit status. If a worker is lost, all are started again, at most `restarts` times."""
    if spec.tasks.starter == "torchrun":
        die_with_parent(signal.SIGTERM)  # a torchrun that is killed leaves its tasks running
    supervisor = _Supervisor(timeout)
    # A job runner such as submitit requeues the job on a signal of its choice. The workers must save first.
    borrowed = [number for number in (signal.SIGUSR1, signal.SIGUSR2) if callable(signal.getsignal(number))]
    previous = {number: signal.signal(number, supervisor.on_signal) for number in {*STOP_SIGNALS, *borrowed}}
    try:
        for restart in range(restarts + 1):
            if restart:
                _say(f"Starting the workers again (restart {restart} of {restarts}).")
            status = supervisor.run(work, spec)
            if not supervisor.lost or supervisor.signals:
                break
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    for number in borrowed:
        if number in supervisor.signals:
            signal.raise_signal(number)
    return status


class _Supervisor:
    """Watches the workers until all have ended, or one has failed."""

    def __init__(self, timeout: float | None) -> None:
        self.timeout = timeout
        self.children: list[_Child] = []
        self.signals: list[int] = []
        self.lost = False  # whether the workers ended because one died or stalled, and not by an error of theirs

    def run(self, work: Callable[[WorkerSpec], None], spec: WorkerSpec) -> int:
        with ExitStack() as stack:
            if len(spec.workers()) == spec.size > 1:
                spec = replace(spec, store_file=stack.enter_context(private.store_file()))
                stack.callback(Path(spec.store_file).unlink, missing_ok=True)
            stack.callback(self._end_all)
            sys.stdout.flush()
            signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # until the workers have their own handlers
            for each in spec.workers():
                pulse: Any = multiprocessing.RawValue(Pulse)
                if (pid := os.fork()) == 0:
                    worker.main(work, each, pulse, self.timeout)
                self.children.append(_Child(each, pid, pulse))
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
            if self.signals:  # one came just before the forks
                self._send(signal.SIGTERM)
            self.lost = False
            return self._wait()

    def on_signal(self, number: int, _frame: Any) -> None:
        self.signals.append(number)
        if self.signals.count(signal.SIGINT) > 1:
            raise KeyboardInterrupt
        if number == signal.SIGINT:
            _say("Stopping at the next step. Press Ctrl-C again to exit at once, without saving.")
        for child in self.children:
            child.pulse.signal = number  # its handler cannot run while it is in a call into C
        self._send(signal.SIGTERM)

    def _wait(self) -> int:
        deadline = None
        while self.children and (deadline is None or time.monotonic() < deadline):
            time.sleep(TICK)
            statuses = self._reap()
            failed = [status for status in statuses if 0 < status < worker.INTERRUPTED]
            if failed:
                return max(failed)
            if any(statuses):
                self.signals = self.signals or [max(statuses) - worker.INTERRUPTED]
                deadline = deadline or time.monotonic() + WIND_DOWN
            if self._frozen():
                self.lost = True
                return worker.INTERRUPTED + self.signals[0] if self.signals else worker.CRASHED
        return worker.INTERRUPTED + self.signals[0] if self.signals else 0

    def _reap(self) -> list[int]:
        statuses = []
        for child in list(self.children):
            pid, raw = os.waitpid(child.pid, os.WNOHANG)
            if pid:
                self.children.remove(child)
                statuses.append(_explained(child, os.waitstatus_to_exitcode(raw)))
                self.lost |= child.pulse.lost or not child.pulse.ended
        return statuses

    def _frozen(self) -> bool:
        """A worker that is stopped, or stuck in code that holds the interpreter, cannot report itself."""
        for child in self.children:
            self._listen(child)
            if child.since_signal > STOP_SECONDS:
                problem = f"no progress for {STOP_SECONDS:g} s after a stop signal."
            elif self.timeout and child.idle > max(self.timeout, 1):
                problem = f"no progress for {self.timeout:g} s."
            else:
                continue
            _say(
                f"Error: {problem} {_name(child)} is behind and does not answer: it is stopped, frozen, or waits for "
                "a GPU that never finishes. Its stack follows, if it can be had."
            )
            signal_main_thread(child.pid, worker.STACK_SIGNAL)  # which then cannot move on before the dump
            os.kill(child.pid, signal.SIGCONT)
            time.sleep(0.5)
            return True
        return False

    def _listen(self, child: _Child) -> None:
        """Count one more tick of a worker's silence, unless it has a heartbeat. See Note [Stalls]."""
        if child.pulse.beats != child.beats:
            child.beats = child.pulse.beats
            child.silence = child.idle = child.since_signal = 0.0
            child.meter = None
            return
        child.silence += TICK
        child.idle += TICK
        if self.signals:
            child.since_signal += TICK
        if not self.timeout:
            return
        period = max(self.timeout / LOOKS, 0.25)
        if child.silence // period > (child.silence - TICK) // period:
            may_spin = child.silence > (HELD_TIMEOUTS - 1) * self.timeout
            if child.meter and child.meter.shows_work(may_spin):
                child.idle = 0.0
            if child.meter and child.meter.shows_work():
                for each in self.children:  # so that the others leave the verdict to us, who can get its stack
                    each.pulse.vouched += 1
            child.meter = Meter(child.pid)

    def _send(self, number: int) -> None:
        for child in self.children:
            with suppress(ProcessLookupError):
                os.kill(child.pid, number)

    def _end_all(self) -> None:
        self._send(signal.SIGKILL)
        for child in self.children:
            os.waitpid(child.pid, 0)
        self.children = []


def _say(text: str) -> None:
    """Safe in a signal's handler, and when the terminal is gone."""
    with suppress(OSError):
        os.write(2, f"\n{text}\n".encode())


def _name(child: _Child) -> str:
    return f"Rank {child.spec.rank}" if child.spec.size > 1 else "The run"


def _explained(child: _Child, status: int) -> int:
    """A worker reports its own errors, but not its own death."""
    if status < 0:
        _say(f"Error: {_name(child)} {how_it_died(status)}")
    elif not child.pulse.ended:
        _say(f"Error: {_name(child)} exited early, with status {status}.")
    else:
        return status
    return worker.CRASHED
