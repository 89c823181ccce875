"""The executor for a model whose weights are in slices over the ranks."""

from collections.abc import Callable
from typing import Any

import torch

from lockstep.batches.shards import Shard
from lockstep.distributed.fsdp.model import ShardedModel, ShardedReducer
from lockstep.distributed.group import Group
from lockstep.engine.context import current
from lockstep.engine.device_threads import DeviceThreads
from lockstep.engine.executor import Executor
from lockstep.engine.replicas import Replica
from lockstep.engine.steps import Attempt, Outcome
from lockstep.messages import UsageError

REHEARSED_BYTES = 2**30  # of weights. A step with sync points is rehearsed with all of them whole.


class ShardedExecutor(Executor):
    """Its results' gradients are DTensors, one for each of the module's parameters."""

    def __init__(self, model: ShardedModel, *arguments: Any) -> None:
        self.model = model
        super().__init__(*arguments)
        self.reducer = ShardedReducer(model)

    def _build_replicas(self) -> None:
        super()._build_replicas()
        self.threads = _Threads(self.main, self.devices, False, self.watchdog.busy, alone=False)
        self.learner.use(self.threads, self.state.metrics)

    def make_main(self) -> Replica:
        return _ShardedReplica(self.model)


class _ShardedReplica(Replica):
    """Whole gradients are gone as soon as they exist, so its `parameters` are stand-ins that get samples of them."""

    def __init__(self, model: ShardedModel) -> None:
        super().__init__(model.module, model.device)
        if [*map(id, self.parameters)] != [id(weight.sharded) for weight in model.weights]:
            raise UsageError("A hook has added or replaced parameters, which fsdp cannot slice any more. Use ddp.")
        self.model, self.parameters = model, [weight.sample for weight in model.weights]

    def run(self, step: Callable[[], Any]) -> Any:
        context = current()
        assert context is not None
        return self.model.run(step, keep_gradients=context.observations is None and not context.is_stand_in)


class _Threads(DeviceThreads):
    """FSDP2 runs one pass at a time, so two shards of a rank cannot be side by side."""

    main: _ShardedReplica

    def run(
        self, attempt: Attempt, shards: list[Shard], count: int, group: Group, stand_in: bool = False
    ) -> list[Outcome]:
        model = self.main.model
        if attempt.known.plan.meets and attempt.is_rehearsal and len(shards) > 1:
            return self._rehearse_whole(attempt, shards, count, group)
        if attempt.known.plan.meets and not attempt.is_rehearsal and count > model.group.size:
            raise UsageError(
                f"fsdp cannot run sync points or whole-batch BatchNorm with several shards per rank, and "
                f"{attempt.step.hook} needs them. Leave data.shards unset, run on {count} devices, or use ddp."
            )
        return super().run(attempt, shards, count, group, stand_in)

    def _rehearse_whole(self, attempt: Attempt, shards: list[Shard], count: int, group: Group) -> list[Outcome]:
        model = self.main.model
        if sum(weight.original.nbytes for weight in model.weights) > REHEARSED_BYTES:
            raise torch.OutOfMemoryError
        with model.ordinary():
            threads = DeviceThreads(Replica(model.module, model.device), self.devices, False, self.busy, self.alone)
            try:
                outcomes = threads.run(attempt, shards, count, group)
            finally:
                threads.close()
        for outcome in outcomes:
            pairs = zip(model.weights, outcome.gradients or (), strict=False)
            outcome.gradients = [None if grad is None else weight.sample_of(grad) for weight, grad in pairs]
        return outcomes
