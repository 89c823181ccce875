"""Runs shards side by side, so that they can meet inside a step.

Note [Sync points]
Each shard of this process runs on a thread and a replica of its own. The calling thread hands out turns: a shard runs
until it reaches a sync point or the end of its step, one shard at a time on each device. When all have stopped, the
ranks exchange where each shard stands and what it brought. Every process then combines the values, in shard order, and
the shards go on with the answer. A backward pass meets at the same points, in reverse. It stays on the shard's thread,
because autograd's own threads are switched off.

A meeting's name has its line of code, so shards that part ways get an error with both lines, not a hang. A rank with
no rows must still come to each meeting. It runs a stand-in: a shard of weight zero that brings nothing and leaves
nothing.
"""

import random
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch

from lockstep.batches.randomness import seed_device, seed_host
from lockstep.batches.shards import Shard
from lockstep.distributed.group import Group
from lockstep.engine.context import Arrival, Meeting
from lockstep.engine.replicas import Replica
from lockstep.messages import UsageError

_END = "the end of its step"


class _Cancelled(BaseException):
    """Unwinds a waiting shard when another has failed."""


@dataclass(eq=False)
class Task:
    """A shard on its thread."""

    shard: Shard
    replica: Replica
    lane: int  # the device's number. The shards of a lane take turns.
    seed: int
    is_stand_in: bool = False
    state: Any = None  # the `Meeting` that it waits at, or what it returned or raised
    generators: tuple | None = None
    _answers: SimpleQueue = field(default_factory=SimpleQueue)
    _states: SimpleQueue = field(default_factory=SimpleQueue)

    def start(self, thread: Executor, work: Callable[["Task"], Any]) -> None:
        def run() -> None:
            try:
                self._wait()
                self._states.put(work(self))
            except BaseException as error:
                self._states.put(error)

        self.state = Meeting("the start", None, list)
        thread.submit(run)

    def arrive(self, meeting: Meeting) -> Any:
        self._states.put(meeting)
        return self._wait()

    def _wait(self) -> Any:
        if (answer := self._answers.get()) is _Cancelled:
            raise _Cancelled
        return answer

    def go_on(self, answer: Any) -> None:
        self.state = None
        self._answers.put(answer)

    def join(self) -> None:
        """Wait until it stops."""
        self.state = self._states.get()

    @property
    def waits(self) -> bool:
        return isinstance(self.state, Meeting)


class Meetings:
    """The turns and meetings of one batch. With `in_turn`, only one shard runs at a time, and may draw on the CPU."""

    def __init__(self, tasks: list[Task], group: Group, in_turn: bool) -> None:
        self.tasks, self.group, self.in_turn = tasks, group, in_turn
        self.around_turn: Callable[[Task], AbstractContextManager] = lambda task: nullcontext()

    def run(self) -> list[Any]:
        try:
            self.go_on(self.tasks, None)
            self.hold()
        finally:
            for task in self.tasks:
                if task.state is None:  # interrupted, and the shard is still running
                    task.go_on(_Cancelled)
                while task.waits:
                    task.go_on(_Cancelled)
                    task.join()
        return [task.state for task in self.tasks]

    def hold(self, until: str | None = None) -> Any:
        """Hold meetings until the shards have ended. The one named `until` is combined, and returned unanswered."""
        while True:
            own = [
                (task.shard.number, len(task.shard.indices), task.is_stand_in, *self._whereabouts(task))
                for task in self.tasks
            ]
            shards = [shard for rank in self.group.exchange("a sync point", own) for shard in rank]
            name = _next_meeting(shards)
            if name == _END:
                return None
            present = [task for task in self.tasks if task.waits and task.state.name == name]
            if not present:
                continue
            local = {task.shard.number: task.state.local for task in present if not task.is_stand_in}
            arrivals = [
                Arrival(number, rows, value, local.get(number))
                for number, rows, is_stand_in, at, _, value in shards
                if at == name and not is_stand_in
            ]
            answer = present[0].state.combine(arrivals)
            if name == until:
                return answer
            self.go_on(present, answer)

    def _whereabouts(self, task: Task) -> tuple[str, bool, Any]:
        if not task.waits:
            return _END, False, None
        return task.state.name, task.state.optional, None if task.is_stand_in else task.state.value

    def go_on(self, tasks: Sequence[Task], answer: Any) -> None:
        """The first shard goes last. It has the main replica, so the others do not see what it is about to change."""
        waiting = list(reversed(tasks))
        while waiting:
            wave = waiting[:1] if self.in_turn else list({task.lane: task for task in reversed(waiting)}.values())
            waiting = [task for task in waiting if task not in wave]
            before = _generators(wave[0].replica.device, True) if self.in_turn else None
            with self.around_turn(wave[0]):
                for task in wave:
                    self._seed(task)
                    task.go_on(answer)
                for task in wave:
                    task.join()
                    task.generators = _generators(task.replica.device, self.in_turn)
            if before is not None:
                _set_generators(wave[0].replica.device, before)
            if error := next((task.state for task in wave if isinstance(task.state, BaseException)), None):
                raise error

    def _seed(self, task: Task) -> None:
        """Each shard draws as if it had the generators to itself."""
        if task.generators is not None:
            _set_generators(task.replica.device, task.generators)
            return
        seed_device(task.replica.device, task.seed)
        if self.in_turn:
            seed_host(task.seed)


def _next_meeting(shards: list[tuple]) -> str:
    names = {name: (number, is_stand_in) for number, _, is_stand_in, name, *_ in reversed(shards)}
    optional = next((name for _, _, _, name, is_optional, _ in shards if is_optional), None)
    if optional is None and len(names) > 1:
        places = [
            f"{'a rank with no rows' if is_stand_in else f'shard {number}'} is at {name}"
            for name, (number, is_stand_in) in sorted(names.items(), key=lambda item: item[1][::-1])
        ]
        raise UsageError(
            f"The shards reached different sync points: {'; '.join(places)}. Every shard must reach the same ones in "
            "the same order, so branch only on values of the whole batch, such as lockstep.batch_sum gives."
        )
    return optional or next(iter(names))


def _generators(device: torch.device, host: bool) -> tuple:
    on_device = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
    return on_device, (torch.get_rng_state(), random.getstate(), np.random.get_state()) if host else None


def _set_generators(device: torch.device, states: tuple) -> None:
    if states[0] is not None:
        torch.cuda.set_rng_state(states[0], device)
    if states[1] is not None:
        torch.set_rng_state(states[1][0])
        random.setstate(states[1][1])
        np.random.set_state(states[1][2])
