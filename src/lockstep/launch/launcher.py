"""Forks this command's workers, passes signals on, and ends them all when one fails.

The launcher has imported torch but never used it, so a fork is safe, and a worker starts at once with its config.
"""

import ctypes
import math
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from types import FrameType

from lockstep.distributed import security
from lockstep.distributed.activity import Meter
from lockstep.distributed.children import die_with_parent, how_it_died
from lockstep.distributed.failures import rank_name
from lockstep.distributed.stop_signals import STOP_SIGNALS
from lockstep.distributed.watchdog import GIL_TIMEOUTS, PROBES_PER_TIMEOUT, STOP_SECONDS, Heartbeat
from lockstep.launch import worker
from lockstep.launch.topology import WorkerSpec

TICK = 0.05  # seconds between two looks at the workers
WIND_DOWN = 30  # seconds for rank 0 to close its loggers after a stop signal


def launch(work: Callable[[WorkerSpec], None], spec: WorkerSpec, timeout: float | None, restarts: int = 0) -> int:
    """Call `work` in each of this command's workers, and return the run's exit status, which `worker` has names for.

    If a worker dies or stalls for `timeout` seconds, all are started again, at most `restarts` times.
    """
    if spec.tasks.starter == "torchrun":
        die_with_parent(signal.SIGTERM)  # a torchrun that is killed leaves its tasks running
    supervisor = _Supervisor(timeout)
    # A job runner such as submitit requeues the job on a signal of its choice. The workers must save first, so the
    # launcher takes that signal over, and raises it again at the end.
    requeue_signals = [number for number in (signal.SIGUSR1, signal.SIGUSR2) if callable(signal.getsignal(number))]
    with ExitStack() as undo:
        for number in {*STOP_SIGNALS, *requeue_signals}:
            previous_handler = signal.signal(number, supervisor.on_signal)
            undo.callback(signal.signal, number, previous_handler)
        for restart in range(restarts + 1):
            if restart > 0:
                _say(f"Starting the workers again (restart {restart} of {restarts}).")
            status = supervisor.run(work, spec)
            if supervisor.signals or not supervisor.may_restart:
                break
    for number in requeue_signals:
        if number in supervisor.signals:
            signal.raise_signal(number)
    return status


@dataclass
class _Child:
    """A worker process, and how long its heartbeat has been silent."""

    spec: WorkerSpec
    pid: int
    heartbeat: Heartbeat
    beats: int = 0  # at the last look
    silence: float = 0.0  # seconds since its last beat
    since_work: float = 0.0  # seconds of that silence since it was last seen to work
    since_signal: float = 0.0  # seconds of that silence since a stop signal
    meter: Meter | None = None

    @property
    def name(self) -> str:
        return rank_name(self.spec.rank, self.spec.size)


class _Supervisor:
    """Starts the workers, and watches them until all have ended or one has failed."""

    def __init__(self, timeout: float | None) -> None:
        self.timeout = timeout
        self.children: list[_Child] = []  # that are still running
        self.signals: list[int] = []  # the stop signals so far
        self.may_restart = False  # the workers ended because one died or stalled, and not by an error of theirs

    def run(self, work: Callable[[WorkerSpec], None], spec: WorkerSpec) -> int:
        """Start the workers once, and return their exit status. None of them outlasts the call."""
        with ExitStack() as cleanup:
            starts_all_ranks = len(spec.workers()) == spec.size
            if spec.size > 1 and starts_all_ranks:
                store_file = cleanup.enter_context(security.store_file())
                cleanup.callback(Path(store_file).unlink, missing_ok=True)
                spec = replace(spec, store_file=store_file)
            cleanup.callback(self._kill_all)
            self._fork_workers(work, spec)
            self.may_restart = False
            return self._wait()

    def on_signal(self, number: int, _frame: FrameType | None) -> None:
        self.signals.append(number)
        if self.signals.count(signal.SIGINT) > 1:
            raise KeyboardInterrupt
        if number == signal.SIGINT:
            _say("Stopping at the next step. Press Ctrl-C again to exit at once, without saving.")
        for child in self.children:
            child.heartbeat.signal = number  # for its watchdog: its handler cannot run during a call into C
        self._signal_all(signal.SIGTERM)

    def _fork_workers(self, work: Callable[[WorkerSpec], None], spec: WorkerSpec) -> None:
        sys.stdout.flush()  # or each worker would print what is in the buffer
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # until the workers have their own handlers
        for worker_spec in spec.workers():
            heartbeat = multiprocessing.RawValue(Heartbeat)
            pid = os.fork()
            if pid == 0:
                worker.main(work, worker_spec, heartbeat, self.timeout)
            self.children.append(_Child(worker_spec, pid, heartbeat))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        if self.signals:  # one came just before the forks
            self._signal_all(signal.SIGTERM)

    def _wait(self) -> int:
        """Return the run's exit status, as soon as it is known."""
        deadline = math.inf
        while self.children and time.monotonic() < deadline:
            time.sleep(TICK)
            statuses = self._reap()
            failures = [status for status in statuses if 0 < status < worker.INTERRUPTED]
            if failures:
                return max(failures)
            if any(statuses):  # a worker has acted on a stop signal, and the others get some time to follow
                deadline = min(deadline, time.monotonic() + WIND_DOWN)
                if not self.signals:  # it went to the worker alone
                    self.signals.append(max(statuses) - worker.INTERRUPTED)
            if self._report_frozen_worker():
                self.may_restart = True
                return self._unless_interrupted(worker.CRASHED)
        return self._unless_interrupted(0)

    def _unless_interrupted(self, status: int) -> int:
        """Return `status`, or that of the first stop signal if one has come."""
        if self.signals:
            return worker.INTERRUPTED + self.signals[0]
        return status

    def _reap(self) -> list[int]:
        """Forget the workers that have ended, and return their exit statuses."""
        statuses = []
        for child in list(self.children):
            pid, wait_status = os.waitpid(child.pid, os.WNOHANG)
            if pid == 0:  # still running
                continue
            self.children.remove(child)
            statuses.append(_explain_exit(child, os.waitstatus_to_exitcode(wait_status)))
            if child.heartbeat.may_restart or not child.heartbeat.has_reported:
                self.may_restart = True
        return statuses

    def _report_frozen_worker(self) -> bool:
        """Report a worker that cannot report itself, since it is stopped or holds the GIL. Says if there is one."""
        for child in self.children:
            self._count_silence(child)
            if child.since_signal > STOP_SECONDS:
                problem = f"no progress for {STOP_SECONDS:g} s after a stop signal."
            elif self.timeout and child.since_work > max(self.timeout, 1):
                problem = f"no progress for {self.timeout:g} s."
            else:
                continue
            _say(
                f"Error: {problem} {child.name} is behind and does not answer: it is stopped, frozen, or waits for "
                "a GPU that never finishes. Its stack follows, if it can be had."
            )
            _signal_main_thread(child.pid, worker.STACK_SIGNAL)  # which then cannot move on before the dump
            os.kill(child.pid, signal.SIGCONT)
            time.sleep(0.5)
            return True
        return False

    def _count_silence(self, child: _Child) -> None:
        """Count one more tick of a worker's silence, unless it has a heartbeat. See Note [Stalls]."""
        if child.heartbeat.beats != child.beats:
            child.beats = child.heartbeat.beats
            child.silence = 0.0
            child.since_work = 0.0
            child.since_signal = 0.0
            child.meter = None
            return
        child.silence += TICK
        child.since_work += TICK
        if self.signals:
            child.since_signal += TICK
        if self.timeout:
            self._probe_for_work(child, self.timeout)

    def _probe_for_work(self, child: _Child, timeout: float) -> None:
        """Measure a silent worker from outside, a few times in each timeout."""
        period = max(timeout / PROBES_PER_TIMEOUT, 0.25)
        begins_period = child.silence // period > (child.silence - TICK) // period
        if not begins_period:
            return
        if child.meter is not None:
            may_spin = child.silence > (GIL_TIMEOUTS - 1) * timeout
            if child.meter.shows_work(may_spin):
                child.since_work = 0.0
            if child.meter.shows_work():
                # Even spinning holds off the workers' watchdogs, since only the launcher can get this one's stack.
                for other in self.children:
                    other.heartbeat.work_seen += 1
        child.meter = Meter(child.pid)

    def _signal_all(self, number: int) -> None:
        for child in self.children:
            with suppress(ProcessLookupError):
                os.kill(child.pid, number)

    def _kill_all(self) -> None:
        self._signal_all(signal.SIGKILL)
        for child in self.children:
            os.waitpid(child.pid, 0)
        self.children = []


def _explain_exit(child: _Child, status: int) -> int:
    """Say how a worker has died, unless it has said why itself. Returns the status that counts for the run."""
    if status < 0:
        _say(f"Error: {child.name} {how_it_died(status)}")
        return worker.CRASHED
    if not child.heartbeat.has_reported:
        _say(f"Error: {child.name} exited early, with status {status}.")
        return worker.CRASHED
    return status


def _signal_main_thread(pid: int, number: int) -> None:
    """As `os.kill`, whose signal goes to whichever of the process's threads the system picks."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "tgkill"):
        libc.tgkill(pid, pid, number)
    else:
        os.kill(pid, number)


def _say(text: str) -> None:
    """Print to stderr, in a way that is safe in a signal's handler and when the terminal is gone."""
    with suppress(OSError):
        os.write(2, f"\n{text}\n".encode())
