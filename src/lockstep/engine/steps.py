"""Runs one shard's step on one replica, and records what it did."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.batches.randomness import derive
from lockstep.batches.shards import Shard, running_as
from lockstep.distributed import gradients
from lockstep.distributed.gradients import Grads
from lockstep.engine import batch_norm, interception, losses
from lockstep.engine.backward import BackwardPolicy
from lockstep.engine.context import CutContext, Meeting, Observations
from lockstep.engine.plan import Knowledge
from lockstep.engine.replicas import Replica, Slot
from lockstep.merging import attributes, snapshots, state
from lockstep.merging.logs import Log
from lockstep.merging.marks import BatchIndex
from lockstep.merging.reports import Report
from lockstep.merging.snapshots import Snapshot
from lockstep.merging.state import GROWN, Changes
from lockstep.merging.trees import map_leaves


@dataclass
class Step:
    """One batch's step, and the framework's part in it. The defaults are for a plain `nn.Module`."""

    hook: str  # the method to call, such as "training_step"
    arguments: tuple = ()  # after the batch
    loader: int = 0
    seed: int = 0
    noise_seed: int = 0
    transfer: Callable[[Any, torch.device, Any], Any] = lambda module, device, data: data
    precision: Callable[[], AbstractContextManager] = nullcontext
    make_log: Callable[..., Log] | None = None
    scale: Callable[[Tensor, Any], Tensor] = torch.mul  # a loss by a weight, for the backward pass
    backward: Callable[..., None] = lambda module, loss, *args, **kwargs: loss.backward(*args, **kwargs)
    policy: BackwardPolicy = field(default_factory=BackwardPolicy)
    manual: Any = None  # a `ManualOptimization`
    settings: Sequence[dict] = ()  # the optimizers' parameter groups
    others: dict[str, dict] = field(default_factory=dict)  # by name, the attributes of other objects that it can reach
    before_rehearsal: Callable[[], None] = lambda: None
    around_rehearsal: Callable[[], AbstractContextManager] = nullcontext
    keeps_own_rows: bool = False  # a hook has seen this rank's rows, so they cannot move to another
    outputs_wanted: bool = True
    outputs_of_all_ranks: bool = False
    last: bool = True  # the optimizer steps after this batch

    @property
    def trains(self) -> bool:
        return self.hook == "training_step"

    def without_loss(self, output: Any) -> Any:
        """The loss has rules of its own."""
        if not self.trains or self.manual is not None:
            return output
        return (
            {name: value for name, value in output.items() if name != "loss"} if isinstance(output, Mapping) else None
        )


@dataclass
class Attempt:
    """One run of a batch's shards, in earnest or in a rehearsal."""

    step: Step
    rows: int
    known: Knowledge
    whole_batch_norm: bool = False
    buffers: dict[Slot, Tensor] = field(default_factory=dict)  # every shard starts from these, and shard 0's are kept
    is_rehearsal: bool = False
    watches_draws: bool = False
    last_backward: Callable[[], AbstractContextManager] = nullcontext
    own_rows: dict[int, Changes] = field(default_factory=dict)  # by shard: attributes that it gets back as it left them

    def seed_of(self, shard: Shard) -> int:
        """In a rehearsal all draw alike, so that one draw for a whole batch leaves its values comparable."""
        return derive(self.step.seed, 0 if self.is_rehearsal else shard.number)


@dataclass(slots=True)
class Outcome:
    """A shard's report, and what stays in this process."""

    report: Report
    output: Any = None
    buffers: list[Tensor] = field(default_factory=list)
    kept: Changes = field(default_factory=dict)
    replaced: list[tuple] = field(default_factory=list)  # attributes that it set to something other than data
    gradients: Grads | None = None  # with those of the device's earlier shards, unless they are kept apart
    observations: Observations | None = None
    drew: bool = False  # random numbers, as far as anyone looked
    drew_on_host: bool = False


def run_shard(
    attempt: Attempt,
    replica: Replica,
    shard: Shard,
    arrive: Callable[[Meeting], Any] | None = None,
    is_stand_in: bool = False,
    is_last: bool = False,
) -> Outcome:
    step, plan, module = attempt.step, attempt.known.plan, replica.module
    report = Report(shard.number, len(shard.indices))
    outcome = Outcome(report, observations=Observations() if attempt.is_rehearsal else None)
    context = CutContext(
        shard, step.noise_seed, replica=replica, plan=plan, share=report.rows / attempt.rows, report=report,
        scale=step.scale, arrive=arrive, is_stand_in=is_stand_in, observations=outcome.observations,
    )  # fmt: skip
    with ExitStack() as stack:
        stack.enter_context(running_as(context))
        if attempt.buffers:
            outcome.buffers = stack.enter_context(replica.starting_from(attempt.buffers))
        if attempt.is_rehearsal:
            stack.enter_context(batch_norm.replaced(replica.norms, batch_norm.held_still))
        elif plan.meets and (norms := synchronised(replica, attempt.whole_batch_norm)):
            stack.enter_context(batch_norm.replaced(norms, partial(batch_norm.whole_batch, context)))
        snapshot = Snapshot(
            module, attempt.known.scope, attempt.is_rehearsal, parameters=attempt.is_rehearsal or not step.manual
        )
        stack.callback(snapshot.restore, outcome.replaced)
        for (_, path), value in attempt.own_rows.get(shard.number, {}).items():
            attributes.locate(module, path)[0][path[-1]] = map_leaves(partial(_to, replica.device), value)
        output = replica.run(partial(_step_and_backward, attempt, context, is_last))
        changes = snapshot.changes()
        by_hooks = {
            key: changes.pop(key) for key in list(changes) if step.manual and key[1] in step.manual.changed_once
        }
        _sort_changes(attempt, context, changes, outcome)
    state.apply(module, by_hooks)
    for log, value in zip(report.logs, context.logged, strict=True):
        if (mark := context.mark_of(value)) is not None:
            log.value = replace(mark, value=log.value)
    outcome.output = map_leaves(context.marked, output)
    context.marks, context.met, context.logged = [], [], []  # a graph refers to the context, so this frees both
    return outcome


def _step_and_backward(attempt: Attempt, context: CutContext, is_last: bool) -> Any:
    step, replica = attempt.step, context.replica
    batch = step.transfer(replica.module, replica.device, context.shard.data)
    with step.precision(), _interceptor(attempt):
        output = _explaining_errors(getattr(replica.module, step.hook), batch, step.arguments)
    if step.trains and step.manual is None and output is not None:
        # Outside the precision context: with autocast left on, gradients are off by 3e-3 on every layout alike.
        with attempt.last_backward() if is_last else nullcontext():
            loss = output.get("loss") if isinstance(output, Mapping) else output
            record = losses.backward(context, loss, partial(step.backward, replica.module))
        record.checksum = gradients.checksum(replica.parameters)
    return output


def synchronised(replica: Replica, all_of_them: bool) -> list[nn.Module]:
    return [layer for layer in replica.norms if all_of_them or isinstance(layer, nn.SyncBatchNorm)]


def _to(device: torch.device, leaf: Any) -> Any:
    return leaf.to(device) if isinstance(leaf, Tensor) and not leaf.is_cpu else leaf


def _interceptor(attempt: Attempt) -> AbstractContextManager:
    if not (attempt.is_rehearsal or attempt.known.plan.intercepts):
        return nullcontext()
    handlers = interception.IN_REHEARSALS if attempt.is_rehearsal else interception.IN_STEPS
    return interception.Interceptor(handlers | attempt.step.manual.handlers if attempt.step.manual else handlers)


def _sort_changes(attempt: Attempt, context: CutContext, changes: Changes, outcome: Outcome) -> None:
    for (kind, path), value in changes.items():
        if kind != GROWN and not snapshots.is_data(value):
            outcome.replaced += [] if attempt.is_rehearsal else [path]
        elif path in attempt.known.kept and not attempt.is_rehearsal:
            outcome.kept[kind, path] = value
        else:
            outcome.report.changes[kind, path] = map_leaves(context.marked, value)


def _explaining_errors(step: Callable, batch: Any, arguments: tuple) -> Any:
    try:
        return step(batch, *map(BatchIndex, arguments))
    except ValueError as error:
        if "more than 1 value per channel" in str(error):
            error.add_note("BatchNorm got a single sample. Set trainer.sync_batchnorm=true, or data.drop_last=true.")
        raise
