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
from lockstep.engine.findings import Finding, Findings
from lockstep.engine.plan import MOST_LOOKS, Knowledge, Plan
from lockstep.engine.rehearsal import Rehearsal
from lockstep.engine.steps import Step, synchronised
from lockstep.engine.trials import gradient_hooks
from lockstep.merging import reports
from lockstep.merging.joiner import Path
from lockstep.merging.reports import Report
from lockstep.merging.rules import SAME
from lockstep.merging.state import GROWN
from lockstep.merging.trees import ROUNDING
from lockstep.messages import notice

ROWS_WITHOUT_GRAPH = 32  # an evaluation step is rehearsed on at least these, since fewer can hide `x[:8]`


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
        kind, manual = (step.hook, step.loader), step.manual is not None
        if kind not in self.known:
            counts_meet = self.stored.get(step.hook, manual)  # a manual step cannot be run again to find out
            plan = Plan(meets=counts_meet or manual, intercepts=manual or not self.rehearse, counts_meet=counts_meet)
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
            self.told.tell(findings.unpinned_layers(layers))
        for name, parameter in self._module.named_parameters() if step.trains else ():
            hooks = [getattr(hook, "func", hook) for each in gradient_hooks(parameter) for hook in each.values()]
            if not all(str(getattr(hook, "__module__", "")).startswith(("lockstep.", "torch.")) for hook in hooks):
                self.told.tell(findings.gradient_hook(name))

    def _look(self, step: Step, batch: Batch) -> None:
        """Rehearse on a few rows. If that fails, on fewer, on two real shards, or under autocast."""
        kind, real = (step.hook, step.loader), _real_cut(batch)
        known = self.known[kind]
        if len(real) < 2 or not known.may_rehearse:
            return
        rows = max(math.ceil(batch.rows / len(batch.indices)), 3 if step.trains else ROWS_WITHOUT_GRAPH)
        error = self._hold(step, batch, real if batch.several else _few_rows(batch.rows, rows, known.looks))
        while isinstance(error, torch.OutOfMemoryError) and rows > 3 and not batch.several:
            rows = max(3, min(rows, batch.rows) // 2)
            error = self._hold(step, batch, _few_rows(batch.rows, rows, known.looks))
        for needs_autocast in (False, True):
            if error is not None and not isinstance(error, torch.OutOfMemoryError):
                self.known[kind].needs_autocast = needs_autocast
                error = self._hold(step, batch, real[:2])
        known = self.known[kind]
        known.looks += 1
        if error is None:
            return
        known.cannot_rehearse, known.plan = True, known.plan._replace(intercepts=True)
        if isinstance(error, torch.OutOfMemoryError):
            notice(
                f"There is not enough memory to rehearse {step.hook}, so its results are joined by the default rules."
            )
        else:  # If the step itself is at fault, the real one raises this again. So it waits until that has run.
            self._failure = findings.failed_rehearsal(step.hook, error)

    def _hold(self, step: Step, batch: Batch, ranges: Sequence[range], backward: bool = True) -> Exception | None:
        """Returns rank 0's error, in short."""
        known = self.known[step.hook, step.loader]
        self._progress(f"the rehearsal of {step.hook}")
        step.before_rehearsal()
        rounding = ROUNDING[torch.bfloat16] if known.needs_autocast else self.rounding
        rehearsal = Rehearsal(self._threads, self._named, step, known, rounding)
        error: Exception | None = None
        try:
            rehearsal.hold(batch, ranges, backward)
        except (torch.OutOfMemoryError, MemoryError):
            error = torch.OutOfMemoryError()
        except Exception as cause:
            error = RuntimeError(f"{type(cause).__name__}: {str(cause).partition(chr(10))[0][:200]}")
        own = (known, [], error) if error else (rehearsal.known, rehearsal.findings, None)
        known, found, error = self.group.broadcast("the end of a rehearsal", own)
        self._progress(f"{step.hook}, after its rehearsal")
        self.known[step.hook, step.loader] = known
        known.rehearsals += 1
        for finding in (*found, *self._logged_by_some_ranks(rehearsal.known)):
            self.told.tell(finding)
        self.note_draws(step, known.draws)
        return error

    def _logged_by_some_ranks(self, own: Knowledge) -> list[Finding]:
        """All ranks rehearsed the same rows, so this is a step that asks for its rank."""
        logs = [(path[1].name, held) for path, held in own.evidence.rules.items() if path[0] == "log"]
        names = {name for name, _ in logs}
        own_names = names, names - {name for name, held in logs if SAME in held}
        logged, varying = zip(*self.group.exchange("a rehearsal's logs", own_names), strict=True)
        return [
            findings.logged_by_some_ranks(name) for name in sorted(set().union(*varying) - set.intersection(*logged))
        ]

    def note_draws(self, step: Step, drew: bool) -> None:
        if drew and not self.told.pinned and not modes.dropout_rates(self._module):
            self.told.tell(findings.random_draws(step.hook))

    def after(self, step: Step, batch: Batch, shards: list[Report], doubts: list[Path]) -> Learned | None:
        """Rehearse this batch if it brought something new."""
        kind = step.hook, step.loader
        known, plan = self.known[kind], self.known[kind].plan
        if self._failure is not None:
            failure, self._failure = self._failure, None
            self.told.tell(failure)
        if len(shards) < 2:
            return None
        forms = {loss.form for report in shards for loss in report.losses} - known.seen
        traits, doubts = reports.traits(shards) - known.seen, [path for path in doubts if path not in known.asked]
        if not (forms or traits or doubts):
            return None
        has_run_out = not known.may_rehearse and not known.cannot_rehearse
        # A loss may take a new form in every batch, and must not use up the rehearsals. A sum's forms are needed.
        if forms and (known.looks < MOST_LOOKS or plan.summed):
            self._look(step, batch)
        checked = known.may_rehearse and (not (traits or doubts) or self._hold_real_cut(step, batch, bool(traits)))
        known = self.known[kind]
        known.seen |= forms | traits
        for path in doubts:
            if path not in known.evidence.rules or not checked:
                known.asked.add(path)
                # No default suits both `self.calls += 1` and `self.rows += len(x)`.
                if has_run_out or (path[0] == "state" and path[1] != GROWN and path not in known.evidence.rules):
                    self.told.tell(findings.without_evidence(path, self._module, step.hook))
        if not checked and any(loss.has_counted_term for report in shards for loss in report.losses):
            if any(call.startswith("mean_over") for report in shards for call in report.counts):
                known.plan = known.plan._replace(meets=True, counts_meet=True)
            elif reports.UNEVEN_COUNTS in traits:
                self.told.tell(findings.unchecked_term(step.hook))
        needs_redo = known.plan != (plan if checked else plan._replace(intercepts=known.plan.intercepts))
        if needs_redo and step.manual is not None:  # its optimizers have stepped
            self.told.tell(findings.late_plan(step.hook))
        return Learned(known, needs_redo and step.manual is None)

    def _hold_real_cut(self, step: Step, batch: Batch, for_the_loss: bool) -> bool:
        """A graph for the whole batch is dear, so it is built only for the loss, or for a step that needs one."""
        tries = (for_the_loss, not for_the_loss) if step.trains else (False,)
        return any(self._hold(step, batch, _real_cut(batch), backward) is None for backward in tries)


def _real_cut(batch: Batch) -> list[range]:
    edges = [0, *accumulate(len(indices) for indices in batch.indices if indices)]
    return [range(*pair) for pair in pairwise(edges)]


def _few_rows(rows: int, most: int, look: int) -> list[range]:
    """Two unequal parts, from the batch's start or, every other time, from its end."""
    count = min(rows, most)
    short = max(count // 3, 2 if count > 4 else 1)
    start, middle = (rows - count, count - short) if look % 2 else (0, short)
    return [range(start, start + middle), range(start + middle, start + count)]
