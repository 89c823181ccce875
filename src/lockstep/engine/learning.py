"""Decides when to rehearse, and what follows from it."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torchmetrics import Metric

from lockstep.batches.shards import Batch
from lockstep.distributed.group import Group
from lockstep.engine import findings, modes
from lockstep.engine.device_threads import DeviceThreads
from lockstep.engine.findings import PIN, Finding, Findings
from lockstep.engine.plan import MOST_LOOKS, Knowledge, Plan
from lockstep.engine.rehearsal import Rehearsal, few_rows
from lockstep.engine.steps import Step, synchronised
from lockstep.engine.trials import gradient_hooks
from lockstep.merging import reports
from lockstep.merging.joiner import Path
from lockstep.merging.reports import Report
from lockstep.merging.state import GROWN
from lockstep.merging.trees import ROUNDING
from lockstep.messages import notice


class Learned(NamedTuple):
    """The knowledge after a batch that brought something new."""

    known: Knowledge
    needs_redo: bool  # the shards ran under a plan that does not hold for it


class Learner:
    """Owns the knowledge about each kind of step. All ranks call its methods together, with the same arguments."""

    def __init__(
        self, group: Group, told: Findings, rehearse: bool, whole_batch_norm: bool, progress: Callable[[str], None]
    ) -> None:
        self.group, self.told, self.rehearse, self.whole_batch_norm = group, told, rehearse, whole_batch_norm
        self.known: dict[tuple[str, int], Knowledge] = {}  # by hook and loader
        self.stored: dict[str, bool] = {}  # from a checkpoint: the hooks whose counts meet
        self._progress = progress
        self._failure: Finding | None = None

    def use(self, threads: DeviceThreads, named: dict[str, Metric]) -> None:
        self._threads, self._named, self._module = threads, named, threads.main.module
        kinds = {tensor.dtype for tensor in threads.main.parameters if tensor.is_floating_point()}
        self.rounding = max(ROUNDING.get(kind, 0.1) for kind in kinds or {torch.get_default_dtype()})

    def before(self, step: Step, batch: Batch) -> Knowledge:
        """What is known about this step, after a rehearsal if one is due."""
        kind = step.hook, step.loader
        if kind not in self.known:
            counts_meet = self.stored.get(step.hook, step.manual is not None)
            plan = Plan(
                counts_meet or step.manual is not None, step.manual is not None or not self.rehearse, counts_meet
            )
            self.known[kind] = Knowledge(plan, cannot_rehearse=not self.rehearse)
        known = self.known[kind]
        known.steps += 1
        if not known.plan.meets and any(
            map(modes.uses_batch_statistics, synchronised(self._threads.main, self.whole_batch_norm))
        ):
            known.plan = known.plan._replace(meets=True)
        if len(batch.indices) > 1 and known.is_audit_due:
            self._check_layers(step)
        if len(batch.indices) > 1 and known.is_look_due:
            self._look(step, batch)
        return self.known[kind]

    def _check_layers(self, step: Step) -> None:
        if (layers := modes.cut_dependent_layers(self._module, self.whole_batch_norm)) and not self.told.pinned:
            remedy = f"{PIN} For BatchNorm, trainer.sync_batchnorm=true does too." if "BatchNorm" in layers else PIN
            self.told.tell(
                Finding(f"With {' and '.join(layers)}", "the result depends on the number of devices", remedy)
            )
        for name, parameter in self._module.named_parameters() if step.trains else ():
            hooks = [getattr(hook, "func", hook) for each in gradient_hooks(parameter) for hook in each.values()]
            if not all(str(getattr(hook, "__module__", "")).startswith(("lockstep.", "torch.")) for hook in hooks):
                problem = f"gets each shard's part of the gradient, not the batch's (the first is on self.{name})"
                remedy = "Unless it is linear, read or change parameter.grad in on_after_backward instead."
                self.told.tell(Finding("A gradient hook", problem, remedy))
                return

    def _look(self, step: Step, batch: Batch) -> None:
        """On a shard's worth of rows, or on fewer if memory is short. Else on two shards, for a step that is choosy."""
        known, real = self.known[step.hook, step.loader], _real_cut(batch)
        if len(real) < 2 or not known.may_rehearse:
            return
        most = math.ceil(batch.rows / len(batch.indices))
        error = self._hold(step, batch, real if batch.several else few_rows(batch.rows, most, known.looks), True)
        while isinstance(error, torch.OutOfMemoryError) and most > 3 and not batch.several:
            error = self._hold(step, batch, few_rows(batch.rows, most := most // 2, known.looks), True)
        if error is not None and not isinstance(error, torch.OutOfMemoryError):
            error = self._hold(step, batch, real[:2], True)
        known = self.known[step.hook, step.loader]
        known.looks += 1
        if isinstance(error, torch.OutOfMemoryError):
            known.cannot_rehearse = True
            notice(
                f"There is not enough memory to rehearse {step.hook}, so its results are joined by the default rules."
            )
        elif error is not None:
            known.cannot_rehearse = True
            problem = f"failed on a few rows ({error}), so nothing has checked how the shards' results combine"
            remedy = (
                "Make the step work on any number of rows, and check it with lockstep.verify, or set rehearse=false."
            )
            self._failure = Finding(f"The rehearsal of {step.hook}", problem, remedy)
        if known.cannot_rehearse:
            known.plan = known.plan._replace(intercepts=True)

    def _hold(self, step: Step, batch: Batch, ranges: Sequence[range], backward: bool) -> Exception | None:
        """Returns rank 0's error, in short. If the step itself is at fault, the real one raises it again."""
        kind = step.hook, step.loader
        self._progress(f"the rehearsal of {step.hook}")
        rehearsal = Rehearsal(self._threads, self._named, step, self.known[kind], self.rounding)
        try:
            rehearsal.hold(batch, ranges, backward)
            result: tuple = rehearsal.known, rehearsal.findings, rehearsal.is_random, None
        except (torch.OutOfMemoryError, MemoryError):
            result = None, [], False, torch.OutOfMemoryError()
        except Exception as error:
            result = None, [], False, RuntimeError(f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}")
        known, found, is_random, failure = self.group.broadcast("the end of a rehearsal", result)
        self._progress(f"{step.hook}, after its rehearsal")
        self.known[kind] = known or self.known[kind]
        self.known[kind].rehearsals += 1
        if is_random and not self.told.pinned:
            problem = "draws random numbers, which depend on the number of devices"
            self.told.tell(
                Finding(f"The step {step.hook}", problem, f"{PIN} Noise from lockstep.randn_like needs no pinning.")
            )
        for finding in found:
            self.told.tell(finding)
        return failure

    def after(self, step: Step, batch: Batch, shards: list[Report], doubts: list[Path]) -> Learned | None:
        """Rehearse this batch if it brought something new."""
        known = self.known[step.hook, step.loader]
        plan = known.plan
        if self._failure is not None:
            failure, self._failure = self._failure, None
            self.told.tell(failure)
        if len(shards) < 2:
            return None
        forms = {loss.form for report in shards for loss in report.losses} - known.forms
        uneven = not (known.saw_uneven_counts or known.plan.counts_meet or reports.counts_are_even(shards))
        doubts = [path for path in doubts if path not in known.asked]
        if not (forms or uneven or doubts):
            return None
        exhausted, failed = not (known.may_rehearse or known.cannot_rehearse), not known.may_rehearse
        if forms and (known.looks < MOST_LOOKS or known.plan.summed):
            self._look(step, batch)
        if (uneven or doubts) and not failed:
            real = _real_cut(batch)
            failed = self._hold(step, batch, real, uneven) is not None
            if failed and step.trains:  # it may need its graph, or else less memory
                failed = self._hold(step, batch, real, not uneven) is not None
        known = self.known[step.hook, step.loader]
        known.forms |= forms
        self._do_without(step, known, shards, doubts, exhausted)
        if failed and any(loss.has_counted_term for report in shards for loss in report.losses):
            self._weigh_terms_unchecked(step, known, shards, uneven)
        known.saw_uneven_counts |= uneven
        changed = known.plan._replace(intercepts=plan.intercepts) != plan
        changed |= known.plan.intercepts > plan.intercepts and known.may_rehearse
        if changed and step.manual is not None:  # its optimizers have stepped
            problem = "changed its loss, and one batch was trained on before a rehearsal found how to weigh it"
            remedy = "Declare it with lockstep.summed or lockstep.mean_over."
            self.told.tell(Finding(f"The step {step.hook}", problem, remedy))
        return Learned(known, changed and step.manual is None)

    def _do_without(
        self, step: Step, known: Knowledge, shards: list[Report], doubts: list[Path], exhausted: bool
    ) -> None:
        for path in doubts:
            if path in known.evidence.rules and known.may_rehearse:
                continue
            known.asked.add(path)
            # No default suits both `self.calls += 1` and `self.rows += len(x)`.
            if exhausted or (path[0] == "state" and path[1] != GROWN and path not in known.evidence.rules):
                self.told.tell(findings.without_evidence(path, self._module, step.hook))

    def _weigh_terms_unchecked(self, step: Step, known: Knowledge, shards: list[Report], uneven: bool) -> None:
        if any(call.startswith("mean_over") for report in shards for call in report.counts):
            known.plan = known.plan._replace(meets=True, counts_meet=True)
        elif uneven:
            problem = "has a cross-entropy with class weights or ignored labels among its terms, and was not rehearsed"
            self.told.tell(Finding(f"The loss of {step.hook}", problem, "Write lockstep.mean_over(term, count)."))


def _real_cut(batch: Batch) -> list[range]:
    edges = [0, *accumulate(len(indices) for indices in batch.indices if indices)]
    return [range(*pair) for pair in pairwise(edges)]
