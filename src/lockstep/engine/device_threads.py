"""The devices of one process. Each runs its shards in turn, on a thread of its own."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from threading import get_ident
from typing import NamedTuple

import torch

from lockstep.batches.randomness import derive, host_state, seed_device, seed_host
from lockstep.batches.shards import Shard, cut
from lockstep.distributed import gradients
from lockstep.distributed.gradients import Grads
from lockstep.distributed.watchdog import Watchdog
from lockstep.engine.replicas import Follower, Replica
from lockstep.engine.steps import Outcome, Step
from lockstep.merging.metrics import Metrics
from lockstep.messages import UsageError


class Work(NamedTuple):
    outcomes: list[Outcome]
    gradients: list[Grads]  # in shard order: one per shard if ordered, else one per device


class Crew:
    def __init__(self, main: Replica, devices: Sequence[torch.device], watchdog: Watchdog, ordered: bool) -> None:
        self.main, self.watchdog, self.ordered = main, watchdog, ordered
        self.followers = [Follower(main, device) for device in devices[1:]]
        self.replicas = [main, *self.followers]
        # Until it is told otherwise, a new thread multiplies matrices on all cores, which rounds differently.
        share_of_cores = partial(torch.set_num_threads, torch.get_num_threads())
        self._threads = [ThreadPoolExecutor(1, f"replica {at}", share_of_cores) for at in range(1, len(devices))]
        self.draws: dict[str, bool] = {}  # whether a step uses the generators that the threads share

    def equip(self, metrics: Metrics) -> None:
        for replica in self.replicas:
            metrics.equip(replica)

    def close(self) -> None:
        for thread in self._threads:
            thread.shutdown(wait=False)

    def run(self, step: Step, shards: list[Shard], shard_count: int, seed: int) -> Work:
        if not self.followers:
            return self._shift(0, step, shards, seed_host, seed)
        owned = cut(range(shard_count), len(self.replicas))
        shifts = [[shard for shard in shards if shard.number in numbers] for numbers in owned]
        if self.draws.get(step.hook) is False:
            before = host_state()
            done = self._together(step, shifts, seed)
            if host_state() == before:
                return _joined(done)
            # The step has begun to draw on the CPU, so the threads got each other's numbers. Do it again.
        return _joined(self._one_by_one(step, shifts, seed))

    def _together(self, step: Step, shifts: list[list[Shard]], seed: int) -> list[Work]:
        modes = torch.is_inference_mode_enabled(), torch.is_grad_enabled()

        def work(at: int) -> Work:
            with torch.inference_mode(modes[0]), torch.set_grad_enabled(modes[1]):  # both are per thread
                return self._shift(at, step, shifts[at], None, seed)

        futures = [thread.submit(work, at) for at, thread in enumerate(self._threads, 1) if shifts[at]]
        return [self._shift(0, step, shifts[0], None, seed), *(future.result() for future in futures)]

    def _one_by_one(self, step: Step, shifts: list[list[Shard]], seed: int) -> list[Work]:
        """For a step that draws on the CPU, and for the first one, which shows whether it does."""
        seeded, found = [], []

        def reseed(shard_seed: int) -> None:
            found.append(host_state())  # as the shard before left it
            seed_host(shard_seed)
            seeded.append(host_state())

        done = [self._shift(at, step, shards, reseed, seed) for at, shards in enumerate(shifts)]
        if any(parameter.grad is not None for parameter in self.main.parameters):  # its own were taken
            raise UsageError(
                "A dp replica used the main module's weights, through TorchScript, a torch.compile wrapper or an "
                "object that holds a layer. Call layers as attributes, compile with self.net.compile(), or use ddp."
            )
        drew = [*found[1:], host_state()] != seeded
        self.draws[step.hook] = self.draws.get(step.hook, False) or drew
        return done

    def _shift(self, at: int, step: Step, shards: list[Shard], reseed: Callable[[int], None] | None, seed: int) -> Work:
        replica, work = self.replicas[at], Work([], [])
        training = step.hook == "training_step"
        if self.followers:
            self.watchdog.busy[get_ident()] = f"Replica {at} ({replica.device})"
        try:
            with torch.cuda.device(replica.device) if replica.device.type == "cuda" else nullcontext():
                for shard in shards:
                    if step.is_cut:  # else the batch is the shard, and was seeded before its hooks
                        seed_device(replica.device, derive(seed, shard.number))
                        if reseed is not None:
                            reseed(derive(seed, shard.number))
                    work.outcomes.append(step.run(replica, shard))
                    if training and (self.ordered or shard is shards[-1]):
                        work.gradients.append(gradients.take(replica.parameters))
        finally:
            self.watchdog.busy.pop(get_ident(), None)
        return work


def _joined(done: list[Work]) -> Work:
    return Work([each for work in done for each in work.outcomes], [each for work in done for each in work.gradients])
