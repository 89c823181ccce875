"""Runs one shard's step on one replica, and records what it did."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lockstep.batches.shards import BatchIndex, Counted, Shard, ShardContext, Weighted, running
from lockstep.distributed import gradients
from lockstep.engine.replicas import Replica, Slot
from lockstep.merging import attributes
from lockstep.merging.attributes import Appended
from lockstep.merging.logs import Log, snapshot
from lockstep.merging.metrics import Call, Metrics, detached
from lockstep.messages import UsageError
from lockstep.trainer.results import step_log


@dataclass(slots=True)
class ShardReport:
    """What every rank needs to know about a shard."""

    number: int
    rows: int
    logs: list[Log] = field(default_factory=list)
    calls: dict[str, list[Call]] = field(default_factory=dict)
    appends: dict[attributes.KeyPath, Appended] = field(default_factory=dict)
    dropped: list[str] = field(default_factory=list)  # containers that it changed other than by appending
    loss: Any = None
    count: float | None = None  # what the loss is a mean over, if not over samples
    checksum: Any = 0.0


@dataclass(slots=True)
class Outcome:
    report: ShardReport
    output: Any = None
    buffers: list[Tensor] = field(default_factory=list)


@dataclass(slots=True)
class Step:
    """What the shards of one batch have in common."""

    hook: str  # such as "training_step"
    arguments: tuple  # after the batch
    rows: int
    noise_seed: int
    precision: Callable[[], AbstractContextManager]
    transfer: Callable[[Replica, Any], Any]
    scale: Callable[[Tensor, float], Tensor]
    buffers: dict[Slot, Tensor]
    lists: dict[str, Any]
    metrics: Metrics
    is_cut: bool  # else the batch is the one shard, and nothing needs to be recorded

    def run(self, replica: Replica, shard: Shard) -> Outcome:
        module, report = replica.module, ShardReport(shard.number, len(shard.indices))
        turn = ShardContext(shard, report.rows / self.rows, self.noise_seed)
        arguments = self.arguments
        with ExitStack() as stack:
            running.turn, vars(module)["log"] = turn, _Recorder(self.hook, replica, turn, report.logs)
            stack.callback(_end_turn, module)
            buffers = stack.enter_context(replica.starting_from(self.buffers)) if self.buffers else []
            if self.is_cut:
                stack.enter_context(self.metrics.recording(replica, turn, report.calls))
                stack.enter_context(attributes.shadowed(module, self.lists, report.appends, report.dropped))
                arguments = tuple(map(BatchIndex, arguments))
            batch = self.transfer(replica, shard.data)
            with self.precision():
                output = _explaining_errors(getattr(module, self.hook), batch, arguments, turn)
            if self.hook == "training_step":
                self._backward(replica, output, turn, report)
        if not self.is_cut:
            return Outcome(report, output, buffers)
        for log in report.logs:
            log.mark = turn.mark_of(log.mark)
        report.appends = {path: new._replace(items=detached(new.items, turn)) for path, new in report.appends.items()}
        return Outcome(report, detached(output, turn), buffers)

    def _backward(self, replica: Replica, output: Any, turn: ShardContext, report: ShardReport) -> None:
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if output is None:
            return
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
            raise ValueError(f"training_step must return one scalar loss, alone or under the key 'loss', not {found}")
        report.loss, mark = snapshot(loss), turn.mark_of(loss)
        if isinstance(mark, Counted):
            report.count = mark.weight
        elif any(isinstance(other, Counted) and _feeds(term, loss) for term, other in turn.marks):
            raise UsageError(
                "The loss is computed from the result of lockstep.mean_over, whose weight would be lost. "
                "Declare the final loss instead, or pin the number of shards."
            )
        else:
            turn.marks.append((loss, Weighted(None, report.rows)))
        weight = report.rows if report.count is None else report.count
        if weight:
            # Outside the precision context: with autocast left on, gradients are off by 3e-3 on every layout alike.
            replica.module.backward(self.scale(loss, weight / self.rows))
            report.checksum = gradients.checksum(replica.parameters)


@dataclass(slots=True)
class _Recorder:
    """Stands in for `self.log` during a step."""

    hook: str
    replica: Replica
    turn: ShardContext
    logs: list[Log]

    @torch.compiler.disable
    def __call__(self, name: str, value: Any, *args: Any, **options: Any) -> None:
        metric = next((name for name, metric in self.replica.metrics.items() if metric is value), None)
        log = step_log(self.hook, metric, name, value, *args, **options)
        if self.turn.share != 1:
            log.mark = value  # looked up after the step, when all declarations have been made
        self.logs.append(log)


def _end_turn(module: Any) -> None:
    running.turn = None
    del vars(module)["log"]


def _explaining_errors(step: Callable, batch: Any, arguments: tuple, turn: ShardContext) -> Any:
    try:
        return step(batch, *arguments)
    except ValueError as error:
        if "more than 1 value per channel" in str(error) and turn.share != 1:
            error.add_note("BatchNorm got a shard of one sample. Use drop_last=True, a larger batch or fewer shards.")
        raise


def _feeds(term: Tensor, loss: Tensor) -> bool:
    """Whether the loss was computed from the term."""
    nodes, seen = [loss.grad_fn], set()
    for node in nodes:
        if node is not None and node not in seen:
            seen.add(node)
            nodes += [parent for parent, _ in node.next_functions]
    return term.grad_fn in seen
