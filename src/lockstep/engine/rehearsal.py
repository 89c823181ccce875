"""Finds out how the shards' results combine, by trying.

Note [The rehearsal]
Types cannot tell a count from an id, or a confusion matrix from three rows. So before the first real steps of each
kind, the step runs on a few rows whole, and on the same rows in two unequal parts. For each output, appended item,
logged value, metric argument and changed attribute, the joiner keeps the rules under which the parts give the whole:

    rows along a dimension · end to end · the same in all · sum · mean by rows · max · min

If several rules are left, the first real batch on which they disagree is rehearsed too, as is one that brings a new
value. A loss is compared by its gradient as well, since a wrongly weighted mean can have nearly the right value. Where
something does not fit, the parts run again under other plans (the loss as a sum, a sum among its terms, counts that
meet), and the best is kept. What still does not fit depends on the cut, and becomes a finding.

Dropout, BatchNorm and normal noise are held still. A value that differs between two runs on the same rows is evidence
by its shape alone. Every rank rehearses by itself on the same rows, and all take rank 0's conclusions.
"""

import copy
import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torchmetrics import Metric

from lockstep.batches.shards import Batch
from lockstep.engine import findings, state_survey, trials
from lockstep.engine.context import MustMeet
from lockstep.engine.device_threads import DeviceThreads
from lockstep.engine.findings import PIN, Finding
from lockstep.engine.plan import Knowledge, Plan
from lockstep.engine.steps import Step
from lockstep.engine.trials import Trial
from lockstep.merging import attributes, reports
from lockstep.merging.joiner import Evidence, Joiner, Misfit, Path
from lockstep.merging.snapshots import Scope, Snapshot
from lockstep.merging.trees import gap

GRADIENT_ROUNDING = 100  # times a value's: rounding can put a ReLU or a maximum on its other side
MOST_SUMS = 6  # that are tried one by one


class Verdict(NamedTuple):
    """How well the parts gave the whole under one plan."""

    plan: Plan
    parts: Trial
    evidence: Evidence
    misfits: list[Misfit]

    @property
    def faults(self) -> tuple[int, int]:
        """The loss comes first."""
        paths = {*(misfit.path for misfit in self.misfits), *self.evidence.suspects}
        return sum(path[0] == "loss" for path in paths), len(paths)


class Rehearsal:
    """One rehearsal. It changes only its own copy of the knowledge, and adds to `findings`."""

    def __init__(
        self, threads: DeviceThreads, named: dict[str, Metric], step: Step, known: Knowledge, rounding: float
    ) -> None:
        self.threads, self.named, self.step, self.rounding = threads, named, step, rounding
        self.known, self.module = copy.deepcopy(known), threads.main.module
        self.findings: list[Finding] = []
        self.is_random = False
        self._noisy: set[Path] = set()

    def hold(self, batch: Batch, ranges: Sequence[range], backward: bool) -> None:
        """Compare the rows in these ranges, which follow each other, with all of them as one."""
        assert batch.load is not None
        self._backward, known = backward and self.step.trains, self.known
        *self._parts, self._whole = batch.load([*ranges, range(ranges[0].start, ranges[-1].stop)])
        with trials.holding_still(self.threads.main), warnings.catch_warnings(action="ignore"):
            self._guard = Snapshot(self.module, Scope(grown=known.scope.grown), deep=True, tensors="back up")
            settings = [dict(group) for group in self.step.settings]
            try:
                whole = self._first_run()
                self._check_settings(settings)
                parts = self._run(known.plan, self._parts)
                state_survey.sort(
                    self.module, known, whole, parts, lambda: self._run(known.plan, [self._whole]), self.threads.alone
                )
                known.plan = self._with_counts(whole, parts)
                verdict = self._best(whole, self._judge(known.plan, whole, parts))
            finally:
                self._guard.restore()
                for group, before in zip(self.step.settings, settings, strict=True):
                    group.update(before)
        self._conclude(whole, verdict)

    def _run(self, plan: Plan, shards: Sequence[Any], seed: int = 0) -> Trial:
        step, known = replace(self.step, seed=self.step.seed + seed), replace(self.known, plan=plan)
        try:
            return trials.run(self.threads, self.named, step, known, shards, self._backward)
        except MustMeet:
            self.known.plan = self.known.plan._replace(meets=True)
            return self._run(plan._replace(meets=True), shards, seed)

    def _first_run(self) -> Trial:
        """It shows which tensors the step overwrites, so that later runs can work on copies of them."""
        whole = self._run(self.known.plan, [self._whole])
        self._lenient = whole.drew or any(whole.observed("talked"))
        self.is_random = whole.drew or any(whole.observed("held_draws"))
        tensors = []
        for path in self._guard.overwritten():
            if isinstance(attributes.locate(self.module, path)[1], attributes.GENERATORS):
                self._lenient, problem = True, "is a private random generator, which each shard draws from for itself"
                remedy = "Use lockstep.randn_like, or torch's global generator with pinned shards."
                self.findings.append(Finding(attributes.spelled(self.module, path), problem, remedy, False))
            else:
                tensors.append(path)
        self._guard.restore()
        state_survey.expect_overwritten(self.module, self.known, tensors)
        return self._run(self.known.plan, [self._whole]) if tensors else whole

    def _check_settings(self, before: list[dict]) -> None:
        """A step may set its learning rate. Then a rank with no rows must run a stand-in, to set its own."""
        once = [dict(group) for group in self.step.settings]
        if gap(once, before, 1e-12):
            self.known.plan = self.known.plan._replace(meets=True)
            self._run(self.known.plan, [self._whole])
            if gap([*self.step.settings], once, 1e-12):
                problem = f"are changed by {self.step.hook}, and so once by each shard"
                remedy = "Change them in on_train_batch_start, or use a scheduler."
                self.findings.append(Finding("The optimizer's settings", problem, remedy, False))

    def _with_counts(self, whole: Trial, parts: Trial) -> Plan:
        """The plan, with what the trials showed about cross-entropy. The parts need not run again for it."""
        plan, (report,) = self.known.plan, whole.reports
        calls = [call for call in report.counts if not call.startswith("mean_over")]
        per_sample = {
            call.rpartition(" #")[0] for call in calls if all(call not in part.counts for part in parts.reports)
        }
        return plan._replace(intercepts=plan.intercepts or bool(calls), per_sample=plan.per_sample | per_sample)

    def _judge(self, plan: Plan, whole: Trial, parts: Trial, fresh: bool = False) -> Verdict:
        known = self.known.evidence
        evidence = Evidence(additive=dict(known.additive)) if fresh else known.copy()
        joiner = Joiner(evidence, self.threads.main.device, self.rounding, self._noisy, self._lenient)
        self._compare(joiner, whole, parts)
        return Verdict(plan, parts, evidence, joiner.misfits)

    def _compare(self, joiner: Joiner, whole: Trial, parts: Trial) -> None:
        for report in (*whole.reports, *parts.reports):
            report.changes = {
                key: value for key, value in report.changes.items() if not self.known.scope.ignores(key[1])
            }
        if self._backward:
            self._compare_losses(joiner, whole, parts)
        reports.join(joiner, self.module, self.named, parts.reports, whole.reports[0])
        if self.step.outputs_wanted:
            outputs = [self.step.without_loss(outcome.output) for outcome in (*parts.outcomes, *whole.outcomes)]
            reports.join_outputs(joiner, outputs[:-1], parts.reports, outputs[-1])

    def _compare_losses(self, joiner: Joiner, whole: Trial, parts: Trial) -> None:
        if len(whole.passes) != len(parts.passes):
            joiner.check(("loss", 0), f"{len(parts.passes)} backward passes", f"{len(whole.passes)} backward passes")
        for at, ((wanted, wanted_grad), (found, grad)) in enumerate(zip(whole.passes, parts.passes, strict=False)):
            off = ((grad - wanted_grad).norm() / wanted_grad.norm().clamp(min=self.rounding)).item()
            distance = max(gap(found, wanted, self.rounding), off / self.rounding / GRADIENT_ROUNDING)
            if math.isfinite(wanted + wanted_grad.sum()):
                off = math.inf if math.isnan(off) else off
                joiner.check(
                    ("loss", at),
                    f"{found:.7g} (with a gradient {off:.1%} off)",
                    f"{wanted:.7g}",
                    math.inf if math.isnan(found + off) else distance,
                )

    def _best(self, whole: Trial, verdict: Verdict) -> Verdict:
        if verdict.faults[1] or self._lenient:
            control = Joiner(Evidence(), self.threads.main.device, self.rounding)
            self._compare(control, whole, self._run(verdict.plan, [self._whole], seed=1))
            self._noisy = {*(misfit.path for misfit in control.misfits), *control.evidence.suspects}
            self._noisy |= {()} if any(whole.observed("talked")) else set()
            verdict = self._judge(verdict.plan, whole, verdict.parts)
        parts = verdict.parts.reports
        uneven = not reports.counts_are_even(parts) and self._backward == self.step.trains
        self.known.saw_uneven_counts |= uneven
        if not verdict.plan.counts_meet and any(loss.has_counted_term for part in parts for loss in part.losses):
            # Such a term needs a meeting, even where the difference is too small to see here.
            declared = any(call.startswith("mean_over") for call in parts[0].counts)
            if declared or not reports.counts_are_even([_without(part, verdict.plan.per_sample) for part in parts]):
                other = self._try(verdict.plan._replace(counts_meet=True, meets=True), whole)
                verdict = other if other.faults <= verdict.faults else verdict
        for change in self._changes(whole, verdict):
            if not verdict.faults[1]:
                break
            other = self._try(
                verdict.plan._replace(**change | {"summed": verdict.plan.summed ^ change["summed"]}), whole
            )
            verdict = other if other.faults < verdict.faults else verdict
        return verdict

    def _try(self, plan: Plan, whole: Trial) -> Verdict:
        return self._judge(plan, whole, self._run(plan, self._parts), fresh=True)

    def _changes(self, whole: Trial, verdict: Verdict) -> Iterator[dict[str, Any]]:
        """To the plan, in the order in which they are tried. `summed` holds what is switched on or off."""
        parts, nothing = verdict.parts, frozenset[str]()
        if whole.reports[0].counts:
            yield {"counts_meet": not verdict.plan.counts_meet, "meets": True, "summed": nothing}
        for at in range(len(whole.passes) if self._backward else 0):
            if any(
                path == ("loss", at) for path in (*(each.path for each in verdict.misfits), *verdict.evidence.suspects)
            ):
                yield {"summed": frozenset(part.losses[at].form for part in parts.reports if at < len(part.losses))}
        sums = [
            call
            for call, total in whole.observed("sums")[0].items()
            if all(call in own for own in parts.observed("sums")) and total != 0
            if gap(sum(own[call] for own in parts.observed("sums")), total, self.rounding) <= 10
        ]
        for calls in ([sums] if len(sums) > 1 else []) + [[call] for call in sums[:MOST_SUMS]]:
            yield {"summed": frozenset(calls), "intercepts": True}

    def _conclude(self, whole: Trial, verdict: Verdict) -> None:
        known, hook = self.known, self.step.hook
        known.plan, known.evidence = (
            verdict.plan._replace(meets=verdict.plan.meets or known.plan.meets),
            verdict.evidence,
        )
        losses = [loss for trial in (whole, verdict.parts) for report in trial.reports for loss in report.losses]
        known.forms |= {loss.form for loss in losses if self._backward}
        if not known.rehearsals and losses and losses[0].count:
            known.plan = known.plan._replace(unit=2.0 ** round(math.log2(losses[0].count / whole.reports[0].rows)))
        state_survey.keep_first_shards(self.module, known, self.step.manual is not None)
        if not self._lenient and any(path[:1] == ("loss",) for path in self._noisy):
            problem = (
                "differs between two runs on the same rows, so it has state or random numbers that Lockstep cannot see"
            )
            remedy = f"Keep state in the module's attributes, and draw from torch's global generator. {PIN}"
            self.findings.append(Finding(f"The loss of {hook}", problem, remedy, False))
        loss_is_off = any(misfit.path[0] == "loss" for misfit in verdict.misfits)
        for misfit in verdict.misfits:
            if not (loss_is_off and misfit.path[0] == "log" and any(misfit.whole == loss.value for loss in losses)):
                self.findings.append(findings.of_misfit(misfit, self.module, hook))


def _without(report: reports.Report, sites: frozenset[str]) -> reports.Report:
    return replace(
        report, counts={call: n for call, n in report.counts.items() if call.rpartition(" #")[0] not in sites}
    )


def few_rows(rows: int, most: int, look: int) -> list[range]:
    """Two unequal parts, from the batch's start or, every other time, from its end."""
    count = min(rows, max(3, most))
    short = max(count // 3, 2 if count > 4 else 1)
    start, middle = (rows - count, count - short) if look % 2 else (0, short)
    return [range(start, start + middle), range(start + middle, start + count)]
