"""The main module's metrics, attributes and buffers: where a batch's joined effects are applied."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lockstep.distributed.group import Group
from lockstep.engine import state_survey
from lockstep.engine.findings import Findings, unseen_change
from lockstep.engine.plan import Knowledge
from lockstep.engine.replicas import Replica
from lockstep.engine.steps import Attempt, Outcome, Step
from lockstep.merging import attributes, metrics, state
from lockstep.merging.reports import Effects
from lockstep.merging.snapshots import Scope, Snapshot
from lockstep.merging.state import IN_PLACE, SET, Changes
from lockstep.merging.trees import leaves


class ModelState:
    """The executor calls `prepare` and `watch` before a batch's shards run, and the rest afterwards."""

    def __init__(self, main: Replica, group: Group, told: Findings) -> None:
        self.main, self.module, self.group, self.told = main, main.module, group, told
        self.metrics: dict[str, Metric] = {}  # the rehearsal and the recorder share this dict
        self._held: list[Any] | None = None
        self._lists: set[tuple] = set()  # that any step appends to
        self._buffers: dict = {}
        self._last_set: dict[str, tuple[Changes, dict[int, Changes]]] = {}  # by hook: as joined, and by shard

    def find_metrics(self, others: dict[str, dict]) -> None:
        """Those in a plain dict or a helper object are not among the modules, and a hook may replace them."""
        held = list(Snapshot(self.module, Scope(grown=self._lists), tensors="leave").metrics.values())
        if self._held is not None and [*map(id, held)] == [*map(id, self._held)]:
            return
        self._held, found = held, {"": self.module}
        for name, root in ({"self": self.module} | others).items():
            inside = Snapshot(root, Scope(), deep=True, tensors="leave").metrics
            found |= {attributes.spelled(root, path, name): metric for path, metric in inside.items()}
        self.metrics.clear()
        for prefix, owner in found.items():
            metrics.prepare(owner, double=False)
            for name, metric in owner.named_modules(prefix=prefix):
                if isinstance(metric, Metric) and all(metric is not other for other in self.metrics.values()):
                    self.metrics[name] = metric

    def prepare(self, attempt: Attempt) -> None:
        step, known = attempt.step, attempt.known
        self._lists |= known.scope.grown
        known.scope.grown |= self._lists
        known.scope.followed |= self._lists
        self._buffers = attempt.buffers = {
            slot: buffer
            for slot, buffer in self.main.buffers(statistics=True).items()
            if step.trains <= self.main.modules[slot[0]].training
        }
        if known.cannot_rehearse:
            # Without a rehearsal, nothing says which buffers a layer changes.
            attempt.buffers |= {
                slot: each for slot, each in self.main.buffers(False).items() if step.trains and slot[0]
            }
            # A step that fails on a few rows may carry a row of state for each sample, such as an RNN's.
            joined, by_shard = self._last_set.get(step.hook, ({}, {}))
            held = {key for key, value in joined.items() if attributes.locate(self.module, key[1])[1] is value}
            attempt.own_rows = {at: {key: own[key] for key in held & own.keys()} for at, own in by_shard.items()}

    def watch(self, attempt: Attempt) -> Callable[[], list[tuple]]:
        """Returns what finds the changes that the shards made outside the known scope."""
        known, manual = attempt.known, attempt.step.manual
        audit = state_survey.Audit(self.module, known, parameters=not manual) if known.is_audit_due else None
        before = self._versions(parameters=not manual)

        def changes() -> list[tuple]:
            found = audit.changes() if audit else []
            if (now := self._versions(parameters=not manual)) != before:
                changed = {tensor for tensor, _ in now - before}
                named = (*self.module.named_parameters(), *self.module.named_buffers())
                paths = [tuple(name.split(".")) for name, tensor in named if id(tensor) in changed]
                found += [(IN_PLACE, path) for path in paths if path not in known.scope.copied]
            return [(kind, path) for kind, path in found if not manual or path not in manual.changed_once]

        return changes

    def _versions(self, parameters: bool) -> set[tuple[int, int]]:
        """Cheap enough for every step, unlike an audit. A teacher may follow only in every fifth."""
        tensors = (*self.main.buffers(statistics=False).values(), *(self.main.parameters if parameters else ()))
        return {(id(tensor), 0 if tensor.is_inference() else tensor._version) for tensor in tensors}

    def note_unseen(self, step: Step, known: Knowledge, changes: Sequence[tuple]) -> None:
        for kind, path in changes:
            self.told.tell(unseen_change(attributes.spelled(self.module, path), step.hook))
            if known.may_rehearse:  # which will find how the changes join
                state_survey.expect(self.module, known, kind, path)

    def apply(self, effects: Effects) -> dict:
        """Returns what the metrics' calls gave for the whole batch."""
        returned: dict = {}
        for name, calls in effects.calls.items():
            metrics.replay(self.metrics[name], name, calls, returned)
        if effects.calls:
            effects.changes.update({key: metrics.resolved(value, returned) for key, value in effects.changes.items()})
        state.apply(self.module, effects.changes)
        return returned

    @torch.no_grad()
    def keep(self, step: Step, known: Knowledge, outcomes: list[Outcome], effects: Effects) -> None:
        """Shard 0's statistics are kept, in training only. It is never empty, and always on rank 0."""
        for kind, path in effects.changes:
            if path not in known.scope.followed or (kind != SET and path not in known.scope.grown):
                state_survey.expect(self.module, known, kind, path)
        tensors: list[Any] = list(self._buffers.values()) if step.trains else []
        if self.group.rank == 0 and tensors:
            torch._foreach_copy_(tensors, outcomes[0].buffers)
        if known.kept:
            state.apply(self.module, outcomes[0].kept if self.group.rank == 0 else {})
            tensors += [attributes.locate(self.module, path)[1] for path in sorted(known.kept, key=str)]
        self.group.share(tensors)
        rows = {key: value for key, value in effects.changes.items() if key[0] == SET and _has_rows(value)}
        by_shard = {
            each.report.number: {key: each.report.changes[key] for key in rows.keys() & each.report.changes.keys()}
            for each in outcomes
        }
        self._last_set[step.hook] = rows, by_shard


def _has_rows(value: Any) -> bool:
    return any(isinstance(leaf, Tensor) and leaf.ndim for leaf in leaves(value))
