"""Decides which of the state that a step changes is joined, and watches for changes that no rehearsal saw."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from lockstep.engine.plan import Knowledge
from lockstep.engine.trials import Trial
from lockstep.merging import attributes, metrics, state
from lockstep.merging.attributes import Path
from lockstep.merging.rules import SAME
from lockstep.merging.snapshots import SMALL, Scope, Snapshot
from lockstep.merging.state import IN_PLACE, SET
from lockstep.merging.trees import gap, leaves, map_leaves

_CONTAINERS = (dict, list, tuple, deque, set)


def expect(module: nn.Module, known: Knowledge, kind: str, path: Path) -> None:
    """From now on each shard starts from the same value there, and the changes are joined."""
    in_container = len(path) > 1 and isinstance(attributes.locate(module, path[:-1])[1], _CONTAINERS)
    known.scope.add(kind, path, in_container)


def expect_overwritten(module: nn.Module, known: Knowledge, paths: Sequence[Path]) -> None:
    for path in paths:
        expect(module, known, IN_PLACE, path)


def sort(
    module: nn.Module, known: Knowledge, whole: Trial, parts: Trial, run_whole: Callable[[], Trial], alone: bool
) -> None:
    """Layers keep caches and activations in attributes. Such scratch is left to each replica, and the rest is joined.

    It is scratch if it holds tensors, and a second run of the step leaves it as the first did. In one process
    (`alone`) a helper object's is joined all the same, since that costs little and a batch hook may read it.
    """
    changed = {key for report in (*whole.reports, *parts.reports) for key in report.changes}
    deep = {path for _, path in changed if path not in known.scope.followed and not _is_own(module, path)}
    deep = {path for path in deep if not state.is_registered(module, path)}
    if deep:
        snapshot, values = Snapshot(module, known.scope, deep=True), []
        try:
            for trial in (lambda: whole, run_whole):
                state.apply(module, metrics.resolved(trial().reports[0].changes, {}))
                values.append({path: map_leaves(_frozen, attributes.locate(module, path)[1]) for path in deep})
        finally:
            snapshot.restore()
        compared = _shapes if whole.drew else lambda value: value
        steady = {path for path in deep if gap(compared(values[0][path]), compared(values[1][path]), 1e-4) <= 1}
        owners = {path[:-1] for path in steady if any(getattr(leaf, "ndim", 0) for leaf in leaves(values[0][path]))}
        for path in steady:
            in_layer = isinstance(attributes.locate(module, path[:-1])[1], nn.Module)
            if path[:-1] in owners and (in_layer or not alone):
                known.scope.ignored.add(path)
    for kind, path in changed:
        if not known.scope.ignores(path):
            expect(module, known, kind, path)


def _is_own(module: nn.Module, path: Path) -> bool:
    """Whether it is an attribute of the model itself, or in a container that is."""
    return all(isinstance(attributes.locate(module, path[:end])[1], _CONTAINERS) for end in range(1, len(path)))


def _frozen(leaf: Any) -> Any:
    return leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf.copy() if hasattr(leaf, "copy") else leaf


def _shapes(value: Any) -> Any:
    return map_leaves(lambda leaf: tuple(leaf.shape) if getattr(leaf, "ndim", 0) else leaf, value)


def keep_first_shards(module: nn.Module, known: Knowledge, manual: bool) -> None:
    """A large buffer or weight that all shards change alike, such as a teacher's, need not be sent by each."""
    for name, held in known.evidence.rules.items():
        if name[:2] == ("state", IN_PLACE) and (not held or SAME in held) and state.is_registered(module, name[2]):
            tensor = attributes.locate(module, name[2])[1]
            if tensor.nbytes > SMALL and not (manual and isinstance(tensor, nn.Parameter)):
                known.kept.add(name[2])


class Audit:
    """Made before a batch's shards run. Afterwards, all that is joined has been put back, so any change is news."""

    def __init__(self, module: nn.Module, known: Knowledge, parameters: bool) -> None:
        self.module, self.known = module, known
        scope = Scope(grown=known.scope.grown, ignored=known.scope.ignored)
        self._snapshot = Snapshot(module, scope, deep=True, tensors="watch", parameters=parameters)

    def changes(self) -> list[tuple[str, Path]]:
        changes = self._snapshot.changes()
        # A layer that replaces a tensor or an object has filled a cache, most likely.
        plain = {
            key: all(isinstance(leaf, int | float) or getattr(leaf, "ndim", 1) == 0 for leaf in leaves(value))
            for key, value in changes.items()
        }
        caches = {path[:-1] for (kind, path), is_plain in plain.items() if kind == SET and not is_plain}
        found = [
            (kind, path)
            for (kind, path), value in changes.items()
            if state.is_registered(self.module, path) or (path[:-1] not in caches and not isinstance(value, bool))
        ]
        return [*found, *((IN_PLACE, path) for path in self._snapshot.overwritten())]
