"""The devices of one process, and the threads that run shards on them."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from functools import partial
from threading import get_ident
from typing import Any

import torch

from lockstep.batches.randomness import host_state, seed_device, seed_host
from lockstep.batches.shards import Shard, cut
from lockstep.distributed import copies, gradients
from lockstep.distributed.group import Group
from lockstep.distributed.threads import use_cores
from lockstep.engine.meetings import Meetings, Task
from lockstep.engine.replicas import Replica, ReplicaCopy
from lockstep.engine.steps import Attempt, Outcome, run_shard
from lockstep.messages import UsageError, notice


class DrewTogether(BaseException):
    """The step has begun to draw on the CPU, so the threads got each other's numbers. The batch is run again."""


class DeviceThreads:
    """Owns the replicas. A device runs its shards in turn, unless they meet. The executor calls `run`."""

    def __init__(
        self, main: Replica, devices: Sequence[torch.device], ordered: bool, busy: dict[int, str], alone: bool
    ) -> None:
        copies.check_round_trip(devices)
        self.main, self.devices, self.ordered, self.busy = main, devices, ordered, busy
        self.alone = alone  # the run's only process
        self.draws: dict[str, bool] = {}  # by hook: whether it uses the generators that the threads share
        self._replicas: dict[tuple[int, int], Replica] = {(0, 0): main}  # by device, and by shard on it if they meet
        self._threads: dict[tuple[int, int], ThreadPoolExecutor] = {}

    def close(self) -> None:
        for thread in self._threads.values():
            thread.shutdown(wait=False)
        self._threads = {}

    def run(
        self, attempt: Attempt, shards: list[Shard], count: int, group: Group, stand_in: bool = False
    ) -> list[Outcome]:
        """`count` is the number of the batch's shards. A rehearsal stays on the first device."""
        devices = 1 if attempt.is_rehearsal else len(self.devices)
        owned = cut(range(count), devices)
        lanes = (
            [[shard for shard in shards if shard.number in numbers] for numbers in owned] if devices > 1 else [shards]
        )
        meets, hook = attempt.known.plan.meets, attempt.step.hook
        places = [(at, slot) for at, lane in enumerate(lanes) for slot in range(len(lane) if meets else bool(lane))]
        replicas = [self._follow(place, attempt) for place in places]
        shared = any(isinstance(each, ReplicaCopy) and each.shares_hook_state for each in replicas)
        together = devices > 1 and self.draws.get(hook) is False and not shared and attempt.step.manual is None
        if devices > 1 and (shared or self.draws.get(hook)):
            cause = (
                "a forward hook keeps things outside the model" if shared else f"{hook} draws random numbers on the CPU"
            )
            notice(f"The dp replicas take turns, since {cause}. With strategy=ddp they would run at once.", once=True)
        before = host_state() if together else None
        try:
            if meets:
                outcomes = self._side_by_side(
                    attempt, dict(zip(places, shards, strict=True)), group, together, stand_in
                )
            else:
                outcomes = self._in_turn(attempt, lanes, together)
        finally:
            owners = {*replicas} - {self.main} if attempt.step.manual else {self.main, *replicas}
            left = [grad for replica in owners for grad in gradients.take(replica.parameters)]
        if any(grad is not None for grad in left) and attempt.step.trains and attempt.step.manual is None:
            # The main replica's gradients were already collected, so these came from another replica.
            raise UsageError(
                "A replica used the main module's weights, through TorchScript, a torch.compile wrapper or a global. "
                "Call layers as attributes, compile with self.net.compile(), or use ddp."
            )
        if together and host_state() != before:
            self.draws[hook] = True
            raise DrewTogether
        if devices > 1 and not together:
            self.draws[hook] = self.draws.get(hook, False) or any(outcome.drew_on_host for outcome in outcomes)
        return outcomes

    def _follow(self, place: tuple[int, int], attempt: Attempt) -> Replica:
        """A device's further replicas follow its first, and share the memory of its weights."""
        if place not in self._replicas:
            source = self._replicas[place[0], 0] if place[1] else self.main
            with torch.inference_mode(False):
                self._replicas[place] = source.copy(self.devices[place[0]])
        if isinstance(replica := self._replicas[place], ReplicaCopy):
            replica.follow(attempt.known.scope.grown, own_memory=attempt.step.manual is not None)
        return replica

    def _thread(self, place: tuple[int, int]) -> ThreadPoolExecutor:
        if place not in self._threads:
            # Until it is told otherwise, a new thread multiplies matrices on all cores, which rounds differently.
            share_of_cores = partial(use_cores, torch.get_num_threads())
            self._threads[place] = ThreadPoolExecutor(1, f"replica {place[0]}", share_of_cores)
        return self._threads[place]

    def _in_turn(self, attempt: Attempt, lanes: list[list[Shard]], together: bool) -> list[Outcome]:
        run = partial(self._run_device_shards, attempt, _modes(), together)
        if not together:
            return [outcome for at, lane in enumerate(lanes) if lane for outcome in run(at, lane)]
        futures = [self._thread((at, 0)).submit(run, at, lane) for at, lane in enumerate(lanes) if at and lane]
        try:
            outcomes = run(0, lanes[0])
        except BaseException as error:
            if not isinstance(error, KeyboardInterrupt | SystemExit):
                wait(futures)  # the replicas must be at rest before the batch is tried again
            raise
        wait(futures)
        return outcomes + [outcome for future in futures for outcome in future.result()]

    def _run_device_shards(
        self, attempt: Attempt, modes: tuple, together: bool, at: int, shards: list[Shard]
    ) -> list[Outcome]:
        replica, outcomes = self._replicas[at, 0], []
        with self._working(at, modes):
            for shard in shards:
                seed_device(replica.device, seed := attempt.seed_of(shard))
                if not together:
                    seed_host(seed)
                is_last = shard is shards[-1]
                run = partial(run_shard, attempt, replica, shard, is_last=is_last)
                outcomes.append(self._watching_draws(attempt, replica, together, run))
                if attempt.step.trains and (self.ordered or is_last):
                    outcomes[-1].gradients = gradients.take(replica.parameters)
        return outcomes

    def _side_by_side(
        self, attempt: Attempt, shards: dict[tuple[int, int], Shard], group: Group, together: bool, stand_in: bool
    ) -> list[Outcome]:
        modes, manual = _modes(), attempt.step.manual

        def work(task: Task) -> Outcome:
            with self._working(task.lane, modes), torch.autograd.set_multithreading_enabled(False):
                run = partial(run_shard, attempt, task.replica, task.shard, partial(arrive, task), stand_in)
                return self._watching_draws(attempt, task.replica, together, run)

        def arrive(task: Task, meeting: Any) -> Any:
            name = self.busy.pop(get_ident())  # a shard that waits is not the one that is behind
            answer = task.arrive(meeting)
            self.busy[get_ident()] = name
            return answer

        tasks = []
        for place, shard in shards.items():
            tasks.append(Task(shard, self._replicas[place], place[0], attempt.seed_of(shard), stand_in))
            tasks[-1].start(self._thread(place), work)
        meetings = Meetings(tasks, group, in_turn=not together)
        with manual.during(meetings, attempt) if manual else ExitStack():
            outcomes = meetings.run()
        for task, outcome in zip(tasks, outcomes, strict=True):
            if attempt.step.trains and manual is None:
                outcome.gradients = gradients.take(task.replica.parameters)
        return [] if stand_in else outcomes

    def _watching_draws(
        self, attempt: Attempt, replica: Replica, together: bool, run: Callable[[], Outcome]
    ) -> Outcome:
        if together or not (attempt.watches_draws or len(self.devices) > 1):
            return run()
        on_gpu = attempt.watches_draws and replica.device.type == "cuda"
        before = host_state()
        outcome = run()
        outcome.drew_on_host = host_state() != before
        outcome.drew = outcome.drew_on_host or (
            on_gpu and torch.cuda.default_generators[replica.device.index].get_offset() > 0
        )
        return outcome

    @contextmanager
    def _working(self, lane: int, modes: tuple[bool, bool]) -> Iterator[None]:
        """Grad mode, inference mode and the current GPU belong to a thread."""
        device = self.devices[lane]
        self.busy[get_ident()] = f"Replica {lane} ({device})" if len(self.devices) > 1 else ""
        try:
            on_device = torch.cuda.device(device) if device.type == "cuda" else ExitStack()
            with torch.inference_mode(modes[0]), torch.set_grad_enabled(modes[1]), on_device:
                yield
        finally:
            self.busy.pop(get_ident(), None)


def _modes() -> tuple[bool, bool]:
    return torch.is_inference_mode_enabled(), torch.is_grad_enabled()
