"""Batch hooks under ddp, where they see one rank's rows."""

import dis
import inspect
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from lockstep import spelling
from lockstep.batches.shards import Batch, Shard, running_as
from lockstep.engine import recording
from lockstep.engine.context import Arrival, CutContext, Meeting
from lockstep.engine.executor import Executor, Result
from lockstep.engine.findings import Finding
from lockstep.engine.plan import Plan
from lockstep.lightning_api import pl
from lockstep.merging import attributes, metrics, reports
from lockstep.merging.joiner import Evidence, Joiner
from lockstep.merging.logs import Log
from lockstep.merging.reports import Report
from lockstep.merging.snapshots import Scope, Snapshot
from lockstep.trainer import internals


class RankHooks:
    """Their logs and metric updates are joined by rows. Other state that they fill from the batch is a finding."""

    def __init__(self, trainer: Any, engine: Executor) -> None:
        self._trainer, self._engine, self._group = trainer, engine, engine.group
        self._report: Report | None = None
        self._findings: list[Finding] = []
        self._calls: Counter[str] = Counter()

    @contextmanager
    def recording(self, hook: str, batch: Batch, seed: int, result: Result) -> Iterator[None]:
        indices, engine = batch.own_indices, self._engine
        report = self._report = self._report or Report(self._group.rank, len(indices))
        if (results := internals.results(self._trainer)) is not None:
            results.held = report.logs
        shard, share = Shard(report.number, indices, None), len(indices) / batch.rows or 1
        context = CutContext(
            shard, seed, replica=engine.main, plan=Plan(), share=share, report=report, scale=torch.mul,
            arrive=self._meet, in_hook=True,
        )  # fmt: skip
        overrides = recording.Recorder(engine.state.metrics, None, {}).overrides(None, ("update", "forward", "reset"))
        self._calls[hook] += 1
        is_due = self._calls[hook] & (self._calls[hook] - 1) == 0  # the 1st, 2nd, 4th, 8th call and so on
        with running_as(context), recording.installed(overrides):
            owners = (
                self._readers(hook, bool(result.output) if hook == "on_train_batch_end" else True) if is_due else []
            )
            snapshots = [
                (owner, Snapshot(owner, Scope(), deep=True, tensors="watch", parameters=owner is not engine.module))
                for owner in owners
            ]
            yield
            for owner, snapshot in snapshots:
                self._note(hook, owner, [*(path for _, path in snapshot.changes()), *snapshot.overwritten()])

    def _meet(self, meeting: Meeting) -> Any:
        ranks = self._group.exchange(meeting.name, meeting.value)
        return meeting.combine([Arrival(rank, 0, value, None) for rank, value in enumerate(ranks)])

    def _readers(self, hook: str, has_outputs: bool) -> list[Any]:
        """The user's objects whose hook reads this rank's rows, and the module, which any of them may change."""
        module, found = self._trainer.lightning_module, []
        for owner in (module, *self._trainer.callbacks):
            function = getattr(type(owner), hook, None)
            home = f"{getattr(function, '__module__', 'lockstep')}."
            is_users = not home.startswith(("lockstep.", f"{spelling.chosen()}."))
            if (
                is_users
                and inspect.isfunction(function)
                and _reads(function, 1 if owner is module else 3, has_outputs)
                and not isinstance(owner, pl.callbacks.BasePredictionWriter)
            ):
                found.append(owner)
        return list({id(owner): owner for owner in (*found, *[module][: len(found)])}.values())

    def _note(self, hook: str, owner: Any, paths: list[tuple]) -> None:
        name = "self" if owner is self._trainer.lightning_module else type(owner).__name__
        for path in paths[:3]:
            problem = f"is changed by {hook}, which under ddp sees only its own rank's rows"
            remedy = "Change it in the step, where the shards' changes are joined, or collect rows in a lockstep.Rows."
            self._findings.append(Finding(attributes.spelled(owner, path, name), problem, remedy, pinning_helps=False))

    def take(self) -> tuple | None:
        report, findings, self._report, self._findings = self._report, self._findings, None, []
        if (results := internals.results(self._trainer)) is not None:
            results.held = None
        return (report, findings) if report and (report.logs or report.calls or findings) else None

    def replay(self, ranks: list[tuple]) -> list[Log]:
        engine = self._engine
        for finding in (finding for _, findings in ranks for finding in findings):
            engine.told.tell(finding)
        shards = [report for report, _ in ranks if report.rows] or [report for report, _ in ranks[:1]]
        joiner = Joiner(Evidence(), engine.device, engine.learner.rounding)
        effects = reports.join(joiner, engine.module, engine.state.metrics, shards)
        returned = engine.state.apply(effects)
        return [Log(log.key, metrics.resolved(log.value, returned), log.batch_size) for log in effects.logs]


@cache
def _reads(function: Any, first: int, has_outputs: bool) -> bool:
    """Whether the hook's code uses its batch, or its outputs if those are more than the loss, which is the batch's.

    `first` is the position of its first argument after the trainer and the module.
    """
    parameters = list(inspect.signature(function).parameters.values())
    is_end = function.__name__.endswith("_end")
    wanted = {each.name for each in parameters[first + (is_end and not has_outputs) : first + is_end + 1]}
    wanted |= {each.name for each in parameters[: first + is_end] if each.kind is each.VAR_POSITIONAL}
    code = dis.get_instructions(inspect.unwrap(function))
    variables = [each.argval for each in code if any(kind in each.opname for kind in ("FAST", "DEREF", "CLOSURE"))]
    return any(wanted & set(names if isinstance(names, tuple) else [names]) for names in variables)
