"""The life of a batch that is cut: rehearse, run the shards, exchange their reports, join them, apply the result."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lockstep.batches.shards import Batch, Shard, cut
from lockstep.distributed import gradients
from lockstep.distributed.gradients import Grads, Reducer
from lockstep.distributed.group import Group
from lockstep.distributed.watchdog import Watchdog
from lockstep.engine import recording, trials
from lockstep.engine.backward import Backward
from lockstep.engine.context import MustMeet
from lockstep.engine.device_threads import DeviceThreads, DrewTogether
from lockstep.engine.findings import Findings, of_misfit
from lockstep.engine.learning import Learner
from lockstep.engine.model_state import ModelState
from lockstep.engine.plan import Knowledge
from lockstep.engine.replicas import Replica
from lockstep.engine.steps import Attempt, Outcome, Step
from lockstep.merging import metrics, reports
from lockstep.merging.joiner import Joiner
from lockstep.merging.logs import Log
from lockstep.merging.reports import Effects, Report
from lockstep.messages import UsageError, notice


@dataclass
class Options:
    """How a run wants its batches handled."""

    ordered: bool = False  # add the gradients in shard order, for results that are equal bit for bit
    rehearse: bool = True
    whole_batch_norm: bool = False
    cuts_finer: bool = False  # when memory runs out
    overlaps: bool = True  # the sum of the gradients with the backward pass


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
    drew: bool = False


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
        self.backward: Backward | None = None  # of the batch under way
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
        """The life of a batch. Nothing has an effect before its last stage, so until then it can start again."""
        if self.main.outdated():
            self.close()
            self._build_replicas()
        self.state.find_metrics(step.others)
        known = self.learner.before(step, batch)
        backward = self.backward = Backward(self.main, self.reducer, step.policy, batch, known.plan.unit)

        outcomes, own = self._run_shards(step, batch, known, backward)
        output, joiner = self._join_own_outputs(step, known, outcomes)
        messages: list[_Message] = self.group.exchange_on(self.device, step.hook, own._replace(doubts=joiner.doubts))
        if trouble := {message.trouble for message in messages if message.trouble}:
            return self._again(step, self._get_around(trouble, batch, known))

        shards = [report for message in messages for report in message.reports]
        effects, joiner = self._join(known, shards, joiner)
        doubts = [*joiner.doubts, *(path for message in messages for path in message.doubts)]
        if learned := self.learner.after(step, batch, shards, doubts):
            if learned.needs_redo:
                return self._again(step, batch)
            known = learned.known
            output, joiner = self._join_own_outputs(step, known, outcomes)
            effects, joiner = self._join(known, shards, joiner)
        for misfit in joiner.misfits:
            self.told.tell(of_misfit(misfit, self.module, step.hook))
        self.learner.note_draws(step, len(batch.indices) > 1 and any(message.drew for message in messages))
        self.state.note_unseen(step, known, [change for message in messages for change in message.unseen])

        result = Result(len(batch.indices))
        if step.trains and step.manual is None:
            parts, used = _gradients(outcomes), [message.used for message in messages]
            result.loss, result.gradients = backward.add(shards, parts, used, step.last)
        if backward.skipped:
            effects = Effects([], {}, {})
        returned = self.state.apply(effects)
        if not backward.skipped:
            self.state.keep(step, known, outcomes, effects)
        result.logs = [Log(log.key, metrics.resolved(log.value, returned), log.batch_size) for log in effects.logs]
        outputs = output, effects.output
        has_calls = any(report.calls for report in shards)
        result.output, result.outputs_of_all_ranks = metrics.resolved(outputs, returned) if has_calls else outputs
        return result

    def _run_shards(
        self, step: Step, batch: Batch, known: Knowledge, backward: Backward
    ) -> tuple[list[Outcome], _Message]:
        shards, meets = batch.shards, known.plan.meets
        if meets and not shards:  # a stand-in
            shards = [each._replace(number=len(batch.indices)) for each in _load(batch, [range(min(2, batch.rows))])]
        attempt = Attempt(step, batch.rows, known, self.options.whole_batch_norm, watches_draws=known.is_audit_due)
        self.state.prepare(attempt)
        if step.manual is not None:
            step.manual.add_gradients = backward.add_manually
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
                changes = unseen()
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
        except Exception as error:
            # `.squeeze()` and BatchNorm fail on a single sample, which one device would not have met with.
            can_agree = not meets or (self.group.size == 1 and step.manual is None)
            has_single = batch.rows > 1 and any(len(shard.indices) == 1 for shard in batch.shards)
            if not (has_single and can_agree) or step.keeps_own_rows or isinstance(error, UsageError):
                raise
            return [], _Message([], "a single sample")
        own = [outcome.report for outcome in outcomes]
        if step.trains and step.policy.latch is None:
            reports.fetch_numbers(own, self.device)
        for outcome in outcomes if step.outputs_of_all_ranks and self.group.size > 1 else ():
            outcome.report.output = outcome.output
        used = gradients.used(_gradients(outcomes)) if self.group.size > 1 else 0
        return outcomes, _Message(own, used=used, unseen=changes, drew=any(outcome.drew for outcome in outcomes))

    def _join_own_outputs(self, step: Step, known: Knowledge, outcomes: list[Outcome]) -> tuple[Any, Joiner]:
        joiner = Joiner(known.evidence, self.device, self.learner.rounding)
        outputs = [step.without_loss(outcome.output) if step.outputs_wanted else None for outcome in outcomes]
        return reports.join_outputs(joiner, outputs, [outcome.report for outcome in outcomes]), joiner

    def _join(self, known: Knowledge, shards: list[Report], own: Joiner) -> tuple[Effects, Joiner]:
        """All ranks must come to the same findings, so one about this rank's own outputs counts only if it is alone."""
        joiner = Joiner(known.evidence, self.device, self.learner.rounding)
        joiner.misfits += own.misfits if self.group.size == 1 else []
        effects = reports.join(joiner, self.module, self.state.metrics, shards)
        return effects._replace(output=reports.join_outputs(joiner, [each.output for each in shards], shards)), joiner

    def _again(self, step: Step, batch: Batch) -> Result:
        """On fresh rows, since the step may have changed them in place. Nothing of the first try has been applied."""
        self.reducer.abandon()
        self.learner.known[step.hook, step.loader].steps -= 1
        starts = [sum(map(len, batch.indices[: shard.number])) for shard in batch.shards]
        ranges = [range(start, start + len(shard.indices)) for start, shard in zip(starts, batch.shards, strict=True)]
        shards = [new._replace(number=old.number) for old, new in zip(batch.shards, _load(batch, ranges), strict=True)]
        return self.run(step, batch._replace(shards=shards))

    def _get_around(self, trouble: set[str], batch: Batch, known: Knowledge) -> Batch:
        """The batch as it is to be tried again."""
        if MustMeet.__name__ in trouble:
            known.plan = known.plan._replace(meets=True)
        if "a single sample" in trouble:
            indices = cut([index for own in batch.indices for index in own], batch.rows // 2)
            indices += [[]] * (len(batch.indices) - len(indices))
            own = cut(range(len(indices)), self.group.size)[self.group.rank]
            return batch._replace(indices=indices, shards=[Shard(at, indices[at], None) for at in own if indices[at]])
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


def _gradients(outcomes: list[Outcome]) -> list[Grads]:
    return [outcome.gradients for outcome in outcomes if outcome.gradients]


def _load(batch: Batch, ranges: list[range]) -> list[Shard]:
    assert batch.load is not None
    return batch.load(ranges) if ranges else []
