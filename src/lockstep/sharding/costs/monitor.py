"""Watches the first batches of a run: counts the work of one, and times some more."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from lockstep.messages import notice
from lockstep.sharding.costs.work_counter import WorkCounter
from lockstep.sharding.mesh import Mesh

COUNTED_BATCH = 3
TIMED_BATCHES = range(5, 25)
LEAST_CALLS = 200  # in a step. With fewer, Python's time is not worth a notice.
PYTHON_SECONDS = 150e-6  # A call costs about half of this in Python, with its part of the backward pass.


class Costs:
    """Call `begin_batch` and `end_batch` around each batch, and run its step inside `counting`."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._batch_number = 0  # counts from 1
        self._counter: WorkCounter | None = None
        self._timing_started = 0.0
        self._timed_calls = 0

    def begin_batch(self, data: object) -> None:
        self._batch_number += 1
        batch = self._mesh.batch
        if self._batch_number == TIMED_BATCHES.start:
            self._timing_started = time.perf_counter()
        if self._batch_number == COUNTED_BATCH and not batch.model.is_compiled:  # Dynamo would trace the counter
            counter = WorkCounter(self._mesh, data)
            if counter.has_whole_inputs or batch.gathered:  # otherwise there is nothing to find
                self._counter = counter

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Count the work of the code inside, if this is the batch that is counted."""
        with self._counter or nullcontext():
            yield

    def end_batch(self) -> None:
        if self._counter is not None:
            self._counter.report()
            self._counter = None
        if self._batch_number in TIMED_BATCHES:
            self._timed_calls += self._mesh.sync.calls
        if self._batch_number == TIMED_BATCHES[-1] and self._is_mostly_python():
            calls = self._timed_calls // len(TIMED_BATCHES)
            notice(
                f"A step makes {calls} small calls on the batch, so its time is mostly "
                "Python's. compile=true would help, or torch.compile(model) in a script.",
                once=True,
            )

    def _is_mostly_python(self) -> bool:
        if self._mesh.batch.model.is_compiled or self._mesh.ordered:  # the advice to compile would not help
            return False
        if self._timed_calls < LEAST_CALLS * len(TIMED_BATCHES):
            return False
        elapsed = time.perf_counter() - self._timing_started
        return elapsed < PYTHON_SECONDS * self._timed_calls
