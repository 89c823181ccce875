"""Turns the shards' backward passes into the batch's loss and gradients, unless one of them is not finite."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import or_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lockstep.distributed.gradients import Grads
from lockstep.engine import trials
from lockstep.engine.context import Arrival
from lockstep.engine.replicas import Replica
from lockstep.merging import reports
from lockstep.merging.reports import Loss, Report


def _refuse(what: str, shards: list[int]) -> None:
    raise FloatingPointError(f"The {what} of shard {shards[0]} is not finite.")


class BackwardPolicy(NamedTuple):
    """The framework's part in it."""

    not_finite: Callable[[str, list[int]], None] = _refuse  # raises, or returns to have the batch skipped
    expects_overflow: bool = False  # a gradient scaler skips such steps by itself
    around_manual: Callable[[Tensor, Callable[[], None]], None] = lambda loss, assign: assign()


class Backward:
    """For one batch. Once a pass is not finite, `skipped` is set and nothing more is added."""

    def __init__(self, main: Replica, reducer: Any, policy: BackwardPolicy, rows: int, unit: float) -> None:
        self.main, self.reducer, self.policy, self.rows, self.unit = main, reducer, policy, rows, unit
        self.skipped = False

    def add(
        self, shards: Sequence[Report], parts: list[Grads], used: Sequence[int], last: bool
    ) -> tuple[Tensor | None, Grads]:
        """`shards` and the masks `used` are from all ranks, and `parts` are this rank's gradients."""
        shards = [shard for shard in shards if shard.losses]
        losses, parameters = [shard.losses[0] for shard in shards], self.main.parameters
        self.skipped = self.skipped or not self._is_finite([shard.number for shard in shards], losses)
        if self.skipped or not losses:
            return None, self.reducer.reduce(parameters, [], 0, 1, last)
        value, factor = reports.batch_loss(losses, [shard.rows for shard in shards], self.rows, self.unit)
        loss = torch.full(
            (), value, dtype=torch.promote_types(parameters[0].dtype, torch.float32), device=self.main.device
        )
        return loss, self.reducer.reduce(parameters, parts, reduce(or_, used), factor, last)

    def add_manually(self, arrivals: list[Arrival], parts: list[Grads]) -> None:
        """At the meeting that ends a manual backward pass. It leaves the sum in `.grad`."""
        shards = [Report(each.number, each.rows, losses=[each.value[0]]) for each in arrivals]
        reports.fetch_numbers(shards, self.main.device)
        loss, grads = self.add(shards, parts, [each.value[1] for each in arrivals], last=True)
        if loss is not None:
            self.policy.around_manual(loss, partial(trials.assign, self.main.parameters, grads))

    def _is_finite(self, numbers: list[int], losses: Sequence[Loss]) -> bool:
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
            self.policy.not_finite(what, bad)
        return not bad
