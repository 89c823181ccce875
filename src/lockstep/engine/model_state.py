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
        metrics.prepare(self.module, double=False)
        self.metrics = {name: metric for name, metric in self.module.named_modules() if isinstance(metric, Metric)}
        # Metrics in a plain dict or a helper object are not among the modules.
        for path, found in Snapshot(self.module, Scope(), deep=True, tensors="watch", parameters=False).metrics.items():
            metrics.prepare(found, double=False)
            for name, metric in found.named_modules(prefix=attributes.spelled(self.module, path)):
                if isinstance(metric, Metric) and all(metric is not other for other in self.metrics.values()):
                    self.metrics[name] = metric
        self._buffers: dict = {}
        self._last_set: dict[str, tuple[Changes, dict[int, Changes]]] = {}  # by hook: as joined, and by shard

    def prepare(self, attempt: Attempt) -> None:
        step, known = attempt.step, attempt.known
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

    def watch(self, attempt: Attempt) -> Callable[[list[Outcome]], list[tuple]]:
        """Returns what finds the changes that the shards made outside the known scope."""
        audit = (
            state_survey.Audit(self.module, attempt.known, not attempt.step.manual)
            if attempt.known.is_audit_due
            else None
        )
        versions = self._versions()

        def changes(outcomes: list[Outcome]) -> list[tuple]:
            found = audit.changes() if audit else []
            if (now := self._versions()) != versions:
                found += [(IN_PLACE, self._path(slot)) for slot in now if now[slot] != versions.get(slot)]
            return found

        return changes

    def _versions(self) -> dict:
        """Cheap enough for every step, unlike an audit. A layer may begin to update a buffer after a warm-up."""
        return {
            slot: (id(each), each.is_inference() or each._version) for slot, each in self.main.buffers(False).items()
        }

    def _path(self, slot: tuple[int, str]) -> tuple:
        layer = self.main.modules[slot[0]]
        name = next(name for name, each in self.module.named_modules() if each is layer)
        return (*filter(None, name.split(".")), slot[1])

    def note_unseen(self, step: Step, known: Knowledge, changes: Sequence[tuple]) -> None:
        for kind, path in changes:
            self.told.tell(unseen_change(attributes.spelled(self.module, path), step.hook))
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
