"""Turns the shards' backward passes into the batch's loss and gradients, unless one of them is not finite."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import or_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lockstep.batches.shards import Batch
from lockstep.distributed import gradients
from lockstep.distributed.gradients import Grads
from lockstep.engine.context import Arrival
from lockstep.engine.replicas import Replica
from lockstep.merging import reports
from lockstep.merging.reports import Loss, Report


class Fault(NamedTuple):
    """What was not finite, and where."""

    what: str  # "loss" or "gradient"
    shards: list[int]
    samples: list[int]


def _refuse(fault: Fault) -> None:
    raise FloatingPointError(f"The {fault.what} of shard {fault.shards[0]} is not finite.")


class BackwardPolicy(NamedTuple):
    """The framework's part in it."""

    not_finite: Callable[[Fault], None] = _refuse  # raises, or returns to have the batch skipped
    # Takes numbers that must be finite, and a check to run later if they are not. Without it, they are read at once.
    latch: Callable[[Tensor, Callable[[], None]], None] | None = None
    expects_overflow: bool = False  # a gradient scaler skips such steps by itself
    around_manual: Callable[[Tensor, Callable[[], None]], None] = lambda loss, assign: assign()


class Backward:
    """For one batch. Once a pass is not finite, `skipped` is set and nothing more is added."""

    def __init__(self, main: Replica, reducer: Any, policy: BackwardPolicy, batch: Batch, unit: float) -> None:
        self.main, self.reducer, self.policy, self.unit = main, reducer, policy, unit
        self.rows, self.indices = batch.rows, batch.indices
        self.skipped = False

    def add(
        self, shards: Sequence[Report], parts: list[Grads], used: Sequence[int], last: bool
    ) -> tuple[Tensor | None, Grads]:
        """`shards` and the masks `used` are from all ranks, and `parts` are this rank's gradients."""
        shards = [shard for shard in shards if shard.losses]
        losses, parameters = [shard.losses[0] for shard in shards], self.main.parameters
        if self.policy.latch is None and not self.skipped:
            self._check([shard.number for shard in shards], losses)
        if self.skipped or not losses:
            return None, self.reducer.reduce(parameters, [], 0, 1, last)
        for each in losses if self.policy.latch else ():
            each.value, each.checksum = self._here(each.value), self._here(each.checksum)
        value, factor = reports.batch_loss(losses, [shard.rows for shard in shards], self.rows, self.unit)
        if self.policy.latch:
            check = partial(self._check, [shard.number for shard in shards], losses)
            self.policy.latch(torch.stack([value, *(each.checksum for each in losses)]), check)
        loss = self._here(value).to(torch.promote_types(parameters[0].dtype, torch.float32), copy=True)
        return loss, self.reducer.reduce(parameters, parts, reduce(or_, used), factor, last)

    def add_manually(self, arrivals: list[Arrival], parts: list[Grads]) -> None:
        """At the meeting that ends a manual backward pass. It leaves the sum in `.grad`."""
        shards = [Report(each.number, each.rows, losses=[each.value[0]]) for each in arrivals]
        reports.fetch_numbers(shards, self.main.device)
        loss, grads = self.add(shards, parts, [each.value[1] for each in arrivals], last=True)
        if loss is not None:
            self.policy.around_manual(loss, partial(gradients.assign, self.main.parameters, grads))

    def _here(self, number: Tensor | float) -> Tensor:
        if isinstance(number, Tensor):
            return number.to(self.main.device, torch.float64)
        return torch.full((), number, dtype=torch.float64, device=self.main.device)  # a copy to a GPU would wait

    def _check(self, numbers: list[int], losses: Sequence[Loss]) -> None:
        # A shard's mean over nothing is NaN, which is a fault only if the whole batch has nothing.
        counted = (
            [loss.count != 0 for loss in losses] if any(loss.count != 0 for loss in losses) else [True] * len(losses)
        )
        shards = list(zip(numbers, losses, counted, strict=True))
        what, bad = "loss", [number for number, loss, counts in shards if counts and not math.isfinite(loss.value)]
        if not bad and not self.policy.expects_overflow:
            # A device adds its shards' gradients as it goes, so only the first is known to be at fault.
            what, bad = "gradient", [number for number, loss, _ in shards if not math.isfinite(loss.checksum)][:1]
        if bad:
            self.policy.not_finite(Fault(what, bad, [index for number in bad for index in self.indices[number]]))
            self.skipped = True
