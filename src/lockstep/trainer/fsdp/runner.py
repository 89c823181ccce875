"""Runs a batch on a model whose weights are in slices."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from lockstep.distributed.fsdp.gradients import AveragedWeights
from lockstep.distributed.fsdp.model import ShardedModel
from lockstep.distributed.watchdog import Watchdog
from lockstep.lightning_api import pl
from lockstep.trainer.fsdp import dtensor_errors
from lockstep.trainer.step.cut import CutRunner
from lockstep.trainer.step.finite_check import BatchPlace
from lockstep.trainer.step.runner import RunSettings

Result = TypeVar("Result")


class FSDPRunner(CutRunner):
    """Gives steps and backward passes the whole weights, and refuses a step that writes to one.

    Asking whether a step has written makes the host wait for a GPU. So most training steps leave that to the check for
    values that are not finite, which waits in any case: `_probe` adds a NaN, and `_report` then finds the real cause.
    """

    def __init__(self, trainer: pl.Trainer, settings: RunSettings, watchdog: Watchdog, skip_nonfinite: bool) -> None:
        super().__init__(trainer, settings, watchdog, skip_nonfinite)
        self._model: ShardedModel = trainer.strategy.sharded  # type: ignore[attr-defined]
        self.mesh.batch.model.weights = AveragedWeights(self._model, self.mesh)
        dtensor_errors.shorten(trainer, self.undo)

    def _call(self, step: Callable[..., Result], *arguments: object) -> Result:
        output = super()._call(self._model.run, partial(step, *arguments))
        is_checked_batch = self.mesh.batch.operands is not None
        if is_checked_batch or self.trainer.predicting:
            self._model.refuse_changes()
        return output

    def agree_on_stop_and_save(self, topic: str, save: bool = False) -> tuple[int, bool]:
        decision = super().agree_on_stop_and_save(topic, save)
        self._model.refuse_changes()  # by steps that had no backward pass
        return decision

    def _backward(self, backward: Callable[[], None]) -> None:
        with self._stepping():
            self._model.backward(backward)

    def _probe(self, loss: Tensor, grads: list[Tensor]) -> Tensor:
        """Each rank probes its slices of the gradients, and an all-reduce lets all ranks find the same."""
        values = super()._probe(loss, [grad.to_local() for grad in grads])  # type: ignore[attr-defined]
        of_loss = values[:1]
        of_slices = values[1:]
        has_changes = self._model.changes.any(0, keepdim=True)
        of_changes = torch.where(has_changes, torch.nan, 0).to(values.dtype)
        return torch.cat([of_loss, self._sum_of_probes(torch.cat([of_slices, of_changes]))])

    def _report(self, loss: float, step: int, place: BatchPlace, samples: list[int]) -> None:
        self._model.refuse_changes()
        super()._report(loss, step, place, samples)
