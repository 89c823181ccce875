"""The life of a batch that is cut: rehearse, run the shards, exchange their reports, join them, apply the result."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from operator import or_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lockstep.batches.shards import Batch, Shard, cut
from lockstep.distributed import gradients
from lockstep.distributed.gradients import Grads, Reducer
from lockstep.distributed.group import Group
from lockstep.distributed.watchdog import Watchdog
from lockstep.engine import recording, trials
from lockstep.engine.context import Arrival, MustMeet
from lockstep.engine.device_threads import DeviceThreads, DrewTogether
from lockstep.engine.findings import Finding, Findings, of_misfit
from lockstep.engine.learning import Learner
from lockstep.engine.model_state import ModelState
from lockstep.engine.plan import Knowledge
from lockstep.engine.replicas import Replica
from lockstep.engine.steps import Attempt, Outcome, Step
from lockstep.merging import metrics, reports
from lockstep.merging.joiner import Joiner
from lockstep.merging.logs import Log
from lockstep.merging.reports import Effects, Loss, Report
from lockstep.messages import UsageError, notice


def _refuse(what: str, shards: list[int]) -> None:
    raise FloatingPointError(f"The {what} of shard {shards[0]} is not finite.")


@dataclass
class Options:
    """How a run wants its batches handled."""

    ordered: bool = False  # add the gradients in shard order, for results that are equal bit for bit
    rehearse: bool = True
    whole_batch_norm: bool = False
    cuts_finer: bool = False  # when memory runs out
    overlaps: bool = True  # the sum of the gradients with the backward pass
    expects_overflow: bool = False  # a gradient scaler skips such steps by itself
    not_finite: Callable[[str, list[int]], None] = _refuse  # raises, or returns to have the batch skipped
    around_backward: Callable[[Tensor, Callable[[], None]], None] = lambda loss, assign: assign()  # a manual one


@dataclass
class Result:
    """What one device would have made of the batch, apart from the changes to the model, which have been applied."""

    shard_count: int
    output: Any = None  # of this rank's rows
    outputs_of_all_ranks: Any = None
    logs: list[Log] = field(default_factory=list)
    loss: Tensor | None = None
    gradients: Grads = field(default_factory=list)  # none yet while the ranks are accumulating


class _Message(NamedTuple):
    """What a rank tells the others after its shards have run."""

    reports: list[Report]
    trouble: str | None = None  # why the batch must run again
    used: int = 0  # the parameters that have gradients
    doubts: Sequence[tuple] = ()  # about its own outputs
    unseen: Sequence[tuple] = ()  # changes to the model that no rehearsal saw


class Executor:
    """Runs cut batches on this process's devices. It takes any `nn.Module`; `Step` brings the framework's part."""

    def __init__(
        self,
        module: Any,
        devices: Sequence[torch.device],
        group: Group,
        watchdog: Watchdog,
        told: Findings,
        options: Options,
    ) -> None:
        self.module, self.devices, self.group, self.watchdog = module, devices, group, watchdog
        self.device, self.told, self.options = devices[0], told, options
        self.reducer: Any = Reducer(group, self.device, options.ordered)
        self.learner = Learner(group, told, options.rehearse, options.whole_batch_norm, watchdog.progress)
        self.skipping = False
        self._build_replicas()

    def _build_replicas(self) -> None:
        self.main = self.make_main()
        self.threads = DeviceThreads(
            self.main, self.devices, self.options.ordered, self.watchdog.busy, self.group.size == 1
        )
        self.state = ModelState(self.main, self.group, self.told)
        self.learner.use(self.threads, self.state.metrics)

    def make_main(self) -> Replica:
        return Replica(self.module, self.device)

    def close(self) -> None:
        self.threads.close()

    def run(self, step: Step, batch: Batch) -> Result:
        if self.main.outdated():
            self.close()
            self._build_replicas()
        known = self.learner.before(step, batch)
        plan = known.plan

        outcomes, own = self._run_shards(step, batch, known)
        local = self._joiner(known)
        output = self._join_outputs(local, step, outcomes)
        messages: list[_Message] = self.group.exchange(step.hook, own._replace(doubts=local.doubts))
        if trouble := {message.trouble for message in messages if message.trouble}:
            return self._again(step, self._get_around(trouble, batch, known))

        shards = [report for message in messages for report in message.reports]
        joiner = self._joiner(known)
        effects, everyone = self._join(joiner, step, shards)
        if self.learner.after(
            step, batch, shards, [*joiner.doubts, *(path for each in messages for path in each.doubts)]
        ):
            known = self.learner.known[step.hook, step.loader]
            if known.plan._replace(intercepts=plan.intercepts) != plan or (
                known.plan.intercepts > plan.intercepts and known.may_rehearse
            ):
                if step.manual is None:
                    return self._again(step, batch)
                problem = "changed its loss, and one batch was trained on before a rehearsal found how to weigh it"
                self.told.tell(
                    Finding(f"The step {step.hook}", problem, "Declare it with lockstep.summed or lockstep.mean_over.")
                )
            joiner = self._joiner(known)
            output = self._join_outputs(joiner if self.group.size == 1 else self._joiner(known), step, outcomes)
            effects, everyone = self._join(joiner, step, shards)
        for misfit in (*joiner.misfits, *(local.misfits if self.group.size == 1 and known.cannot_rehearse else ())):
            self.told.tell(of_misfit(misfit, self.module, step.hook))

        result = Result(len(batch.indices))
        if step.trains and step.manual is None:
            result.loss, result.gradients = self._sum_gradients(
                [report for report in shards if report.losses],
                [outcome.gradients for outcome in outcomes if outcome.gradients],
                reduce(or_, (message.used for message in messages)),
                batch.rows,
                plan.unit,
                step.last,
            )
        self.state.note_unseen(step, known, [change for message in messages for change in message.unseen])
        returned: dict = {}
        if not self.skipping:
            returned = self.state.apply(effects)
            self.state.keep(step, known, outcomes, effects)
        result.logs = [
            Log(log.key, metrics.resolved(log.value, returned), log.batch_size)
            for log in effects.logs
            if not self.skipping
        ]
        result.output, result.outputs_of_all_ranks = (
            metrics.resolved((output, everyone), returned)
            if shards and any(report.calls for report in shards)
            else (output, everyone)
        )
        return result

    def _run_shards(self, step: Step, batch: Batch, known: Knowledge) -> tuple[list[Outcome], _Message]:
        shards, meets, self.skipping = batch.shards, known.plan.meets, False
        if meets and not shards:
            shards = [each._replace(number=len(batch.indices)) for each in _load(batch, [range(min(2, batch.rows))])]
        attempt = Attempt(step, batch.rows, known, self.options.whole_batch_norm)
        self.state.prepare(attempt)
        if step.manual is not None:
            step.manual.add_gradients = partial(self._add_manually, batch.rows, known.plan.unit)
        elif step.trains:
            self.reducer.start(self.main.parameters, self.options.overlaps and step.last and not meets)
            attempt.last_backward = self.reducer.last_backward
        recorder = recording.Recorder(self.state.metrics, step.make_log, known.evidence.additive)
        try:
            with (
                recording.installed(recorder.overrides(self.module)),
                trials.aside([] if step.manual else self.main.parameters),
            ):
                unseen = self.state.watch(attempt)
                outcomes = self.threads.run(attempt, shards, len(batch.indices), self.group, not batch.shards)
                changes = unseen(outcomes)
        except (MustMeet, DrewTogether) as signal:
            return [], _Message([], type(signal).__name__)
        except torch.OutOfMemoryError as error:
            if not self.options.cuts_finer:
                raise
            if meets:
                raise UsageError(
                    f"{step.hook} ran out of memory, and more shards would not help: they meet at sync points, so all "
                    "are in memory at once. Use more devices, a smaller batch or activation checkpointing."
                ) from error
            return [], _Message([], "memory")
        own = [outcome.report for outcome in outcomes]
        reports.fetch_numbers(own, self.device)
        for outcome in outcomes if step.outputs_of_all_ranks and self.group.size > 1 else ():
            outcome.report.output = outcome.output
        parts = [outcome.gradients for outcome in outcomes if outcome.gradients]
        return outcomes, _Message(own, None, gradients.used(parts) if self.group.size > 1 else 0, (), changes)

    def _joiner(self, known: Knowledge) -> Joiner:
        return Joiner(known.evidence, self.device, self.learner.rounding)

    def _join_outputs(self, joiner: Joiner, step: Step, outcomes: list[Outcome]) -> Any:
        if not step.outputs_wanted:
            return None
        return reports.join_outputs(
            joiner, [step.without_loss(each.output) for each in outcomes], [each.report for each in outcomes]
        )

    def _join(self, joiner: Joiner, step: Step, shards: list[Report]) -> tuple[Effects, Any]:
        everyone = reports.join_outputs(joiner, [report.output for report in shards], shards)
        return reports.join(joiner, self.module, self.state.metrics, shards), everyone

    def _again(self, step: Step, batch: Batch) -> Result:
        """On fresh rows, since the step may have changed them in place. Nothing of the first try has been applied."""
        self.reducer.abandon()
        self.learner.known[step.hook, step.loader].steps -= 1
        starts = [sum(map(len, batch.indices[: shard.number])) for shard in batch.shards]
        ranges = [range(start, start + len(shard.indices)) for start, shard in zip(starts, batch.shards, strict=True)]
        shards = [new._replace(number=old.number) for old, new in zip(batch.shards, _load(batch, ranges), strict=True)]
        return self.run(step, batch._replace(shards=shards))

    def _get_around(self, trouble: set[str], batch: Batch, known: Knowledge) -> Batch:
        if MustMeet.__name__ in trouble:
            known.plan = known.plan._replace(meets=True)
        if "memory" not in trouble:
            return batch
        if max(map(len, batch.indices)) == 1:
            raise UsageError("A step ran out of memory on a single sample. Use a smaller model or smaller samples.")
        # Each shard is halved, so that every rank keeps its rows.
        indices = [half for own in batch.indices for half in cut(own, 2)]
        numbers = [2 * shard.number + half for shard in batch.shards for half in (0, 1)]
        notice(f"A step ran out of memory, so each batch now runs in {len(indices)} shards. The batch size stays.")
        torch.cuda.empty_cache()
        return batch._replace(indices=indices, shards=[Shard(at, indices[at], None) for at in numbers if indices[at]])

    def _sum_gradients(
        self,
        shards: Sequence[Any],
        parts: list[Grads],
        used: int,
        rows: int,
        unit: float,
        last: bool,
        losses: Sequence[Loss] = (),
    ) -> tuple[Tensor | None, Grads]:
        """`shards` are those that had a loss, on any rank. `parts` are this rank's gradients."""
        losses = losses or [report.losses[0] for report in shards]
        self.skipping = self.skipping or not self._is_finite([each.number for each in shards], losses)
        if self.skipping or not losses:
            return None, self.reducer.reduce(self.main.parameters, [], 0, 1, last)
        value, factor = reports.batch_loss(losses, [each.rows for each in shards], rows, unit)
        dtype = torch.promote_types(self.main.parameters[0].dtype, torch.float32)
        loss = torch.full((), value, dtype=dtype, device=self.device)
        return loss, self.reducer.reduce(self.main.parameters, parts, used, factor, last)

    def _add_manually(self, rows: int, unit: float, arrivals: list[Arrival], parts: list[Grads]) -> None:
        losses, masks = zip(*(arrival.value for arrival in arrivals), strict=True)
        reports.fetch_numbers([Report(0, rows, losses=list(losses))], self.device)
        loss, grads = self._sum_gradients(arrivals, parts, reduce(or_, masks), rows, unit, True, losses)
        if loss is not None:
            self.options.around_backward(loss, partial(trials.assign, self.main.parameters, grads))

    def _is_finite(self, numbers: list[int], losses: Sequence[Loss]) -> bool:
        pairs, nothing_counted = list(zip(numbers, losses, strict=True)), all(loss.count == 0 for loss in losses)
        what, bad = (
            "loss",
            [at for at, loss in pairs if not math.isfinite(loss.value) and (loss.count != 0 or nothing_counted)],
        )
        if not bad and not self.options.expects_overflow:
            # A device adds its shards' gradients as it goes, so only the first is known to be at fault.
            what, bad = "gradient", [at for at, loss in pairs if not math.isfinite(loss.checksum)][:1]
        if bad:
            self.options.not_finite(what, bad)
        return not bad


def _load(batch: Batch, ranges: list[range]) -> list[Shard]:
    assert batch.load is not None
    return batch.load(ranges) if ranges else []
