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

Dropout and BatchNorm are held still, and torch's random draws give constants. Every rank rehearses by itself on the
same rows, and all take rank 0's conclusions. The words:

    misfit    a value that no rule explains
    suspect   one that was off by a little more than rounding. The second time, it is a misfit.
    noisy     one that differs between two runs on the same rows, so that only its shape is evidence
    doubt     in a real batch, a value that has no evidence, or whose rules disagree
"""

import copy
import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from torchmetrics import Metric

from lockstep.batches.shards import Batch
from lockstep.engine import findings, state_survey, trials
from lockstep.engine.context import MustMeet
from lockstep.engine.device_threads import DeviceThreads
from lockstep.engine.findings import PIN, Finding
from lockstep.engine.plan import Knowledge, Plan
from lockstep.engine.side_effects import SideEffects
from lockstep.engine.steps import Step
from lockstep.engine.trials import Trial
from lockstep.engine.verdicts import Judge, Verdict
from lockstep.merging import reports
from lockstep.merging.joiner import Evidence
from lockstep.merging.trees import gap

MOST_SUMS = 6  # that are tried one by one


class Rehearsal:
    """One rehearsal. It changes only its own copy of the knowledge, and adds to `findings`."""

    def __init__(
        self, threads: DeviceThreads, named: dict[str, Metric], step: Step, known: Knowledge, rounding: float
    ) -> None:
        self.threads, self.named, self.step, self.rounding = threads, named, step, rounding
        self.known, self.module = copy.deepcopy(known), threads.main.module
        self.findings: list[Finding] = []

    def hold(self, batch: Batch, ranges: Sequence[range], backward: bool) -> None:
        """Compare the rows in these ranges, which follow each other, with all of them as one."""
        assert batch.load is not None
        known, main = self.known, self.threads.main
        *self._parts, self._whole = batch.load([*ranges, range(ranges[0].start, ranges[-1].stop)])
        backward = backward and self.step.trains
        self._judge = Judge(self.module, self.named, self.step, known.scope, main.device, self.rounding, backward)
        effects = SideEffects(self.module, self.step, known.scope.grown)
        with trials.holding_still(main), warnings.catch_warnings(action="ignore"), effects.undone():
            whole = self._first_run(effects)
            parts = self._run(known.plan, self._parts)
            state_survey.sort(self.module, known, whole, parts, self._run_whole, self.threads.alone)
            known.plan = _with_counts(known.plan, whole, parts)
            verdict = self._judge.verdict(known.plan, whole, parts, known.evidence.copy())
            if verdict.off or self._judge.is_random:
                verdict = self._without_noise(whole, verdict)
            verdict = self._best(whole, verdict)
        self._conclude(whole, verdict)

    def _run(self, plan: Plan, shards: Sequence[Any], seed: int = 0) -> Trial:
        step, known = replace(self.step, seed=self.step.seed + seed), replace(self.known, plan=plan)
        try:
            return trials.run(self.threads, self.named, step, known, shards, self._judge.backward)
        except MustMeet:
            self._must_meet()
            return self._run(plan._replace(meets=True), shards, seed)

    def _run_whole(self, seed: int = 0) -> Trial:
        return self._run(self.known.plan, [self._whole], seed)

    def _must_meet(self) -> None:
        """Also for a step that every rank must run, since a rank with no rows then has a stand-in."""
        self.known.plan = self.known.plan._replace(meets=True)

    def _first_run(self, effects: SideEffects) -> Trial:
        """It shows what else the step does. Later runs work on copies of the tensors that it overwrites."""
        whole, hook = self._run_whole(), self.step.hook
        (observed,), (tensors, generators) = whole.observations, effects.overwritten()
        self.findings += [*generators, *effects.changed_elsewhere()]
        self.known.draws = whole.drew or observed.held_draws
        self._judge.is_random = whole.drew or bool(generators) or observed.uniform_draws > 0
        if observed.talked:
            self._must_meet()
            self._judge.noisy.add(())
            self.findings.append(findings.own_collective(hook))
        if observed.written:
            self.findings.append(findings.written_file(hook, observed.written))
        effects.undo_state()
        state_survey.expect_overwritten(self.module, self.known, tensors)
        if effects.changed_settings:
            self._must_meet()
            once, whole = effects.settings(), self._run_whole()
            self.findings += [findings.changed_settings(hook)] if gap(effects.settings(), once, 1e-12) else []
        elif tensors:
            whole = self._run_whole()
        return whole

    def _without_noise(self, whole: Trial, verdict: Verdict) -> Verdict:
        """A loss is never put down to noise: if its gradient fits under some plan, that is no accident."""
        judge = self._judge
        differing = replace(judge, noisy=set()).verdict(verdict.plan, whole, self._run_whole(seed=1), Evidence()).off
        judge.noisy |= {path for path in differing if path[0] != "loss"}
        if any(path[0] == "loss" for path in differing) and not judge.is_random:
            judge.is_random = True
            problem = (
                "differs between two runs on the same rows, so it has state or random numbers that Lockstep cannot see"
            )
            remedy = f"Keep state in the module's attributes, and draw from torch's global generator. {PIN}"
            self.findings.append(Finding(f"The loss of {self.step.hook}", problem, remedy, False))
        return judge.verdict(verdict.plan, whole, verdict.parts, self.known.evidence.copy())

    def _best(self, whole: Trial, verdict: Verdict) -> Verdict:
        if not verdict.plan.counts_meet and _has_uneven_term(verdict):
            # It needs a meeting even where the difference is too small to see on these rows.
            other = self._try(verdict.plan._replace(counts_meet=True, meets=True), whole)
            verdict = other if other.faults <= verdict.faults else verdict
        if verdict.off and whole.reports[0].counts:
            other = self._try(verdict.plan._replace(counts_meet=not verdict.plan.counts_meet, meets=True), whole)
            verdict = other if other.faults < verdict.faults else verdict
        for names, intercepts in self._possible_sums(whole, verdict):
            if verdict.off:
                plan = verdict.plan  # What was taken for a sum so far is now tried as none, and the other way round.
                other = self._try(
                    plan._replace(summed=plan.summed ^ names, intercepts=plan.intercepts or intercepts), whole
                )
                verdict = other if other.faults < verdict.faults else verdict
        return verdict

    def _try(self, plan: Plan, whole: Trial) -> Verdict:
        """Under another plan the step sees other values, so earlier evidence does not hold."""
        evidence = Evidence(additive=dict(self.known.evidence.additive))
        return self._judge.verdict(plan, whole, self._run(plan, self._parts), evidence)

    def _possible_sums(self, whole: Trial, verdict: Verdict) -> Iterator[tuple[frozenset[str], bool]]:
        """Each loss that is off; then the calls of `sum` whose results add up over the parts, together and singly."""
        parts = verdict.parts
        for at in range(len(whole.passes)):
            if ("loss", at) in verdict.off:
                yield frozenset(part.losses[at].form for part in parts.reports if at < len(part.losses)), False
        sums = [
            call
            for call, total in whole.observations[0].sums.items()
            if total != 0 and all(call in part.sums for part in parts.observations)
            if gap(sum(part.sums[call] for part in parts.observations), total, self.rounding) <= 10
        ]
        for calls in ([sums] if len(sums) > 1 else []) + [[call] for call in sums[:MOST_SUMS]]:
            yield frozenset(calls), True

    def _conclude(self, whole: Trial, verdict: Verdict) -> None:
        known, parts = self.known, verdict.parts.reports
        known.plan, known.evidence = (
            verdict.plan._replace(meets=verdict.plan.meets or known.plan.meets),
            verdict.evidence,
        )
        losses = [loss for report in (*whole.reports, *parts) for loss in report.losses]
        if self._judge.backward == self.step.trains:
            known.seen |= reports.traits(parts) | {loss.form for loss in losses}
        if not known.rehearsals and losses and losses[0].count:
            known.plan = known.plan._replace(unit=2.0 ** round(math.log2(losses[0].count / whole.reports[0].rows)))
        state_survey.keep_first_shards(self.module, known, self.step.manual is not None)
        if self._judge.is_random:  # any misfit may be noise
            known.evidence.suspects.clear()
            return
        loss_is_off = any(misfit.path[0] == "loss" for misfit in verdict.misfits)
        for misfit in verdict.misfits:
            if not (loss_is_off and misfit.path[0] == "log" and any(misfit.whole == loss.value for loss in losses)):
                self.findings.append(findings.of_misfit(misfit, self.module, self.step.hook))


def _with_counts(plan: Plan, whole: Trial, parts: Trial) -> Plan:
    """The plan, with what the trials showed about cross-entropy. The parts need not run again for it."""
    calls = [call for call in whole.reports[0].counts if not call.startswith("mean_over")]
    per_sample = {_line(call) for call in calls if all(call not in part.counts for part in parts.reports)}
    return plan._replace(intercepts=plan.intercepts or bool(calls), per_sample=plan.per_sample | per_sample)


def _has_uneven_term(verdict: Verdict) -> bool:
    """Whether a term of the loss is a declared mean, or a cross-entropy that is not one over samples."""
    parts = [
        replace(part, counts={call: n for call, n in part.counts.items() if _line(call) not in verdict.plan.per_sample})
        for part in verdict.parts.reports
    ]
    is_term = any(loss.has_counted_term for part in parts for loss in part.losses)
    return is_term and (
        any(call.startswith("mean_over") for call in parts[0].counts) or not reports.counts_are_even(parts)
    )


def _line(call: str) -> str:
    return call.rpartition(" #")[0]
