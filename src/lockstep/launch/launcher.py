"""Forks this command's workers, passes signals on, and ends them all when one fails.

The launcher has imported torch but never used it, so a fork is safe, and a worker starts at once with its config.
"""

import multiprocessing
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from lockstep.distributed import rendezvous
from lockstep.distributed.processes import STOP_SIGNALS, die_with_parent, signal_main_thread
from lockstep.distributed.watchdog import Pulse
from lockstep.launch import worker
from lockstep.launch.topology import WorkerSpec

TICK = 0.05
START_UP_SILENCE = 300  # seconds for which loading a large file may hold the interpreter
WIND_DOWN = 30  # seconds for rank 0 to close its loggers after a stop signal


@dataclass
class _Child:
    """A worker process, and how long its heartbeat has been silent."""

    spec: WorkerSpec
    pid: int
    pulse: Pulse
    beats: int = 0
    silence: float = 0.0


def launch(work: Callable[[WorkerSpec], None], spec: WorkerSpec, timeout: float | None) -> int:
    """Returns the run's exit status."""
    listener = None
    if spec.tasks.starter == "torchrun":
        die_with_parent(signal.SIGTERM)  # a torchrun that is killed leaves its tasks running
    if spec.size > 1 and not spec.tasks.starter:
        listener = socket.create_server(("127.0.0.1", 0))
        spec = replace(spec, tasks=replace(spec.tasks, port=listener.getsockname()[1]))
    supervisor = _Supervisor(timeout)
    sys.stdout.flush()
    # Held back until both sides have their handlers.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    for each in spec.workers():
        pulse: Any = multiprocessing.RawValue(Pulse)
        if (pid := os.fork()) == 0:
            worker.main(work, each, pulse)
        supervisor.children.append(_Child(each, pid, pulse))
    # Here, so that it outlasts every worker, and after the forks, because it starts a thread.
    store = rendezvous.host(listener) if listener else None
    # A job runner such as submitit requeues the job on a signal of its choice. The workers must save first.
    borrowed = [number for number in (signal.SIGUSR1, signal.SIGUSR2) if callable(signal.getsignal(number))]
    previous = {number: signal.signal(number, supervisor.on_signal) for number in {*STOP_SIGNALS, *borrowed}}
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    try:
        status = supervisor.wait()
    finally:
        supervisor.end_all()
        del store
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

    def on_signal(self, number: int, _frame: Any) -> None:
        self.signals.append(number)
        if self.signals.count(signal.SIGINT) > 1:
            raise KeyboardInterrupt
        if number == signal.SIGINT:
            os.write(2, b"\nStopping at the next step. Press Ctrl-C again to exit at once, without saving.\n")
        self._send(signal.SIGTERM)

    def wait(self) -> int:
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
                return worker.CRASHED
        return worker.INTERRUPTED + self.signals[0] if self.signals else 0

    def _reap(self) -> list[int]:
        statuses = []
        for child in list(self.children):
            pid, raw = os.waitpid(child.pid, os.WNOHANG)
            if pid:
                self.children.remove(child)
                statuses.append(_explained(child, os.waitstatus_to_exitcode(raw)))
        return statuses

    def _frozen(self) -> bool:
        """A worker that is stopped, or stuck in code that holds the interpreter, cannot report itself."""
        for child in self.children:
            beats = child.pulse.beats
            child.beats, child.silence = beats, child.silence + TICK if beats == child.beats else 0.0
            if self.timeout and child.silence > max(self.timeout, 1 if child.pulse.under_way else START_UP_SILENCE):
                print(
                    f"\nError: no progress for {self.timeout:g} s. {_name(child)} is behind and does not answer: "
                    "it is stopped or frozen. Its stack follows, if it can be had.",
                    file=sys.stderr,
                    flush=True,
                )
                signal_main_thread(child.pid, worker.STACK_SIGNAL)  # which then cannot move on before the dump
                os.kill(child.pid, signal.SIGCONT)
                time.sleep(0.5)
                return True
        return False

    def _send(self, number: int) -> None:
        for child in self.children:
            with suppress(ProcessLookupError):
                os.kill(child.pid, number)

    def end_all(self) -> None:
        self._send(signal.SIGKILL)
        for child in self.children:
            os.waitpid(child.pid, 0)
        self.children = []


def _name(child: _Child) -> str:
    return f"Rank {child.spec.rank}" if child.spec.size > 1 else "The run"


def _explained(child: _Child, status: int) -> int:
    """A worker reports its own errors, but not its own death."""
    if status < 0:
        hint = " The system does this when memory runs out." if -status == signal.SIGKILL else ""
        print(f"\nError: {_name(child)} was killed by {signal.Signals(-status).name}.{hint}", file=sys.stderr)
    elif not child.pulse.ended:
        print(f"\nError: {_name(child)} exited early, with status {status}.", file=sys.stderr)
    else:
        return status
    return worker.CRASHED
