"""Runs a step on some of a batch's rows, and throws away its effects. A rehearsal is made of such trials."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lockstep.batches.shards import Shard
from lockstep.distributed import gradients
from lockstep.distributed.gradients import Grads
from lockstep.distributed.group import Group
from lockstep.engine import modes, recording
from lockstep.engine.context import Arrival
from lockstep.engine.device_threads import DeviceThreads
from lockstep.engine.plan import Knowledge
from lockstep.engine.steps import Attempt, Outcome, Step
from lockstep.merging import reports
from lockstep.merging.reports import Loss, Report

SAMPLE = 2048  # elements of each parameter's gradient that are compared


@dataclass
class Trial:
    """What the shards of one run did."""

    outcomes: list[Outcome] = field(default_factory=list)
    passes: list[tuple[float, Tensor]] = field(default_factory=list)  # each backward pass's loss, and its gradient
    stepped: list[Tensor] = field(default_factory=list)  # the gradients at each manual optimizer step

    @property
    def reports(self) -> list[Report]:
        return [outcome.report for outcome in self.outcomes]

    @property
    def drew(self) -> bool:
        return any(outcome.drew for outcome in self.outcomes)

    @property
    def observations(self) -> list[Any]:
        return [outcome.observations for outcome in self.outcomes]


def run(
    threads: DeviceThreads,
    named: dict[str, Metric],
    step: Step,
    known: Knowledge,
    shards: Sequence[Shard],
    backward: bool,
) -> Trial:
    """In this process alone, without autocast. Without `backward`, a training step builds no graph."""
    main, trial, rows = threads.main, Trial(), sum(len(shard.indices) for shard in shards)
    step = replace(
        step,
        precision=step.precision if known.needs_autocast else nullcontext,
        scale=torch.mul,
        backward=step.backward if backward else _nothing,
    )
    shards = [Shard(at, shard.indices, copy.deepcopy(shard.data)) for at, shard in enumerate(shards)]

    def add(losses: Sequence[Loss], own_rows: Sequence[int], parts: list[Grads]) -> Grads:
        losses = [replace(loss, value=float(loss.value)) for loss in losses]
        value, factor = reports.batch_loss(losses, own_rows, rows, known.plan.unit)
        total = [
            grad if grad is None else grad.mul_(factor)
            for grad in gradients.add([None] * len(main.parameters), parts, main.device)
        ]
        trial.passes.append((value, torch.cat([_sample(*pair) for pair in zip(total, main.parameters, strict=True)])))
        return total

    def add_manually(arrivals: list[Arrival], parts: list[Grads]) -> None:
        summed = add([each.value[0] for each in arrivals], [each.rows for each in arrivals], parts)
        gradients.assign(main.parameters, summed)

    if step.manual:
        step.manual.add_gradients = add_manually
        step.manual.instead_of_step = lambda: trial.stepped.append(
            torch.cat([_sample(p.grad, p) for p in main.parameters])
        )
    attempt = Attempt(step, rows, known, buffers=main.buffers(statistics=True), is_rehearsal=True, watches_draws=True)
    flags = [parameter.requires_grad for parameter in main.parameters]
    try:
        with (
            recording.installed(recording.Recorder(named, step.make_log, {}).overrides(main.module)),
            torch.no_grad() if step.trains and not backward else nullcontext(),
        ):
            trial.outcomes = threads.run(attempt, shards, len(shards), Group())
    finally:
        for parameter, flag in zip(main.parameters, flags, strict=True):
            parameter.grad, parameter.requires_grad = None, flag
    reports.fetch_numbers(trial.reports, main.device)
    if not step.manual and (with_loss := [report for report in trial.reports if report.losses]):
        parts = [outcome.gradients for outcome in trial.outcomes if outcome.gradients]
        add([report.losses[0] for report in with_loss], [report.rows for report in with_loss], parts)
    for outcome in trial.outcomes:
        outcome.gradients = None
    return trial


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _sample(grad: Tensor | None, parameter: Tensor) -> Tensor:
    stride = parameter.numel() // SAMPLE | 1  # odd, or it would hit the same column again and again
    if grad is None:
        return torch.zeros(len(range(0, parameter.numel(), stride)), dtype=torch.float64, device="cpu")
    return grad.detach().to_dense().flatten()[::stride].real.to("cpu", torch.float64)


@contextmanager
def holding_still(main: Any) -> Iterator[None]:
    """Without dropout, gradient hooks, TF32 or compilation for new shapes, and with the gradients put aside."""
    with ExitStack() as stack:
        stack.enter_context(modes.without_dropout(main.module))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(aside(main.parameters))
        for hooks in (hooks for parameter in main.parameters for hooks in gradient_hooks(parameter)):
            stack.callback(hooks.update, dict(hooks))
            hooks.clear()
        cudnn: Any = torch.backends.cudnn
        backends: list[Any] = [torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn]
        for backend in backends if main.device.type == "cuda" else ():
            stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = "ieee"
        yield


def gradient_hooks(parameter: Tensor) -> list[dict]:
    return [hooks for hooks in (parameter._backward_hooks, parameter._post_accumulate_grad_hooks) if hooks]


@contextmanager
def aside(parameters: Sequence[Tensor]) -> Iterator[None]:
    """The parameters have no gradients meanwhile."""
    earlier = gradients.take(parameters)
    try:
        yield
    finally:
        for parameter, grad in zip(parameters, earlier, strict=True):
            parameter.grad = grad
