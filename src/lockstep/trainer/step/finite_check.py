"""Checks each backward pass, and ends the run or skips the batch if the loss or a gradient is not finite."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.lightning_api import pl
from lockstep.messages import notice
from lockstep.trainer.checkpointing.resume_state import ResumeState, Snapshot
from lockstep.trainer.installed import results_of
from lockstep.trainer.results import Tallies
from lockstep.trainer.step.deferred_check import DeferredNanCheck, honours_found_inf
from lockstep.trainer.step.finite import NanTracer, NotFiniteError

MOST_NAMED = 128  # samples in a message

BatchPlace = tuple[int, int]  # the epoch, and the batch's index in it


class _BeforeStep(NamedTuple):
    """What a skipped step is taken back to."""

    logs: Tallies
    module_state: Snapshot
    buffers: dict[str, Tensor]


class FiniteCheck:
    """The check for one run.

    skips: whether a batch that is not finite is left out. Otherwise it ends the run.
    probe: takes the loss and the gradients, and gives numbers that are finite if those are. See `finite.probe`.
    report: is called for a batch that is not finite, with the arguments of `stop_or_skip`, and must lead there.
    """

    def __init__(
        self,
        trainer: pl.Trainer,
        module_state: ResumeState,
        skips: bool,
        probe: Callable[[Tensor, list[Tensor]], Tensor],
        report: Callable[[float, int, BatchPlace, list[int]], None],
    ) -> None:
        self.skipped = False  # whether a backward pass of this batch was dropped
        self.tracer: NanTracer | None = None  # of this step, under anomaly detection
        self._trainer = trainer
        self._module = trainer.lightning_module
        self._module_state = module_state
        self._skips = skips
        self._probe = probe
        self._report = report
        self._has_scaler = getattr(trainer.precision_plugin, "scaler", None) is not None
        self._deferred = DeferredNanCheck()
        self._before_step: _BeforeStep | None = None

    def before_step(self) -> None:
        """Call before each `training_step`. An optimizer such as LBFGS runs several for one batch."""
        if self._skips and self._before_step is None:
            buffers = {name: buffer.clone() for name, buffer in self._module.named_buffers()}
            logs = results_of(self._trainer).snapshot()
            self._before_step = _BeforeStep(logs, self._module_state.snapshot(), buffers)
        self.tracer = NanTracer() if torch.is_anomaly_enabled() else None

    def after_step(self) -> None:
        """If the batch was skipped, take back what its step has logged and written."""
        before = self._before_step
        self._before_step = None
        if before is None or not self.skipped:
            return
        results_of(self._trainer).undo(before.logs)
        self._module_state.undo(before.module_state)
        for name, values in before.buffers.items():
            self._module.get_buffer(name).data = values

    def check_backward(self, backward: Callable[[], None], loss: Tensor, place: BatchPlace, samples: list[int]) -> None:
        """Run the backward pass of `loss`, and check it. `place` and `samples` name the batch."""
        trainer = self._trainer
        if self.tracer is not None and not self._skips:  # before autograd blames the last line for it
            self._check(loss.detach().sum()[None], trainer.global_step, place, samples)
        groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        parameters = [parameter for group in groups for parameter in group["params"]]
        # The gradients of earlier batches are set aside, so that this one's can be dropped.
        accumulated = _take_gradients(parameters) if self._skips else []

        backward()

        if not self.skipped:
            values = self._probe(loss.detach(), self._gradients_to_check(parameters))
            check = partial(self._check, values, trainer.global_step, place, samples)
            if self._can_defer():
                self._deferred.watch(trainer.optimizers[0], values, check)
            else:
                check()
        if self._skips:
            self._put_back(parameters, accumulated)

    def raise_if_found(self) -> None:
        """Do the checks that were deferred. Call before anything is logged, validated or saved."""
        self._deferred.raise_if_found()

    def stop_or_skip(self, loss: float, step: int, place: BatchPlace, samples: list[int]) -> None:
        """End the run, or say that the batch is skipped."""
        problem = self._describe(loss, step, place, samples)
        if self._skips:
            notice(f"{problem} The batch is skipped.")
            self.skipped = True
            return
        error = NotFiniteError(
            f"{problem} The weights are unharmed. Check these samples, lower the learning rate, "
            "or set nonfinite=skip to leave such batches out."
        )
        error.place = place
        error.samples = samples
        error.is_traced = self.tracer is not None
        raise error

    def close(self) -> None:
        self._deferred.release()

    def _gradients_to_check(self, parameters: list[Tensor]) -> list[Tensor]:
        if self._has_scaler:  # with fp16 it expects gradients to overflow, and skips those steps
            return []
        return [parameter.grad for parameter in parameters if parameter.grad is not None]

    def _can_defer(self) -> bool:
        """Whether the check can be left for later. See Note [Finite without waiting]."""
        if self._skips or self._has_scaler or self.tracer is not None:
            return False
        return self._module.automatic_optimization and honours_found_inf(self._trainer.optimizers[0])

    def _check(self, values: Tensor, step: int, place: BatchPlace, samples: list[int]) -> None:
        loss, *of_gradients = values.tolist()
        if not math.isfinite(loss + sum(of_gradients)):
            self._report(loss, step, place, samples)

    def _put_back(self, parameters: list[Tensor], accumulated: list[Tensor | None]) -> None:
        """Give each parameter its earlier gradient, plus this pass's unless that is skipped."""
        for parameter, earlier in zip(parameters, accumulated, strict=True):
            if self.skipped or parameter.grad is None:
                parameter.grad = earlier
            elif earlier is not None:
                parameter.grad = earlier.add_(parameter.grad)

    def _describe(self, loss: float, step: int, place: BatchPlace, samples: list[int]) -> str:
        what = "gradient" if math.isfinite(loss) else "loss"
        named = ", ".join(map(str, samples[:MOST_NAMED]))
        if len(samples) > MOST_NAMED:
            named += " and more"
        problem = f"The {what} is not finite at step {step} (epoch {place[0]}), with the training samples {named}."
        if self.tracer is not None and not math.isfinite(loss):
            problem += f" The value {self.tracer.latest}."
        return problem


def _take_gradients(parameters: list[Tensor]) -> list[Tensor | None]:
    grads = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    return grads
