"""Undoes what a rehearsal's runs do beyond their reports, and names what cannot be undone."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from lockstep.engine.context import call_site, current
from lockstep.engine.findings import Finding
from lockstep.engine.steps import Step
from lockstep.merging import attributes
from lockstep.merging.attributes import Path
from lockstep.merging.snapshots import Scope, Snapshot
from lockstep.merging.trees import gap


class SideEffects:
    """Holds a backup of the model's state and of the optimizers' settings."""

    def __init__(self, module: Any, step: Step, grown: set[Path]) -> None:
        self.module, self.step = module, step
        self._backup = Snapshot(module, Scope(grown=grown), deep=True, tensors="back up")
        self._others = {name: Snapshot(root, Scope(), deep=True, tensors="leave") for name, root in step.others.items()}
        self._settings = self.settings()
        _watch_files()

    def settings(self) -> list[dict]:
        return [dict(group) for group in self.step.settings]

    @property
    def changed_settings(self) -> bool:
        return gap(self.settings(), self._settings, 1e-12) > 0

    def overwritten(self) -> tuple[list[Path], list[Finding]]:
        """The tensors that were changed in place, and a finding for each generator that was drawn from."""
        paths = self._backup.overwritten()
        drawn = [path for path in paths if isinstance(attributes.locate(self.module, path)[1], attributes.GENERATORS)]
        problem = "is a private random generator, which each shard draws from for itself"
        remedy = "Use lockstep.randn_like, or torch's global generator with pinned shards."
        found = [Finding(attributes.spelled(self.module, path), problem, remedy, False) for path in drawn]
        return [path for path in paths if path not in drawn], found

    def changed_elsewhere(self) -> list[Finding]:
        problem = f"is changed by {self.step.hook}, and so by each shard for itself"
        return [
            Finding(f"{name}.{path[0]}", problem, "Keep it in an attribute of the LightningModule.", False)
            for name, snapshot in self._others.items()
            for _, path in snapshot.changes()
        ]

    def undo_state(self) -> None:
        for snapshot in (self._backup, *self._others.values()):
            snapshot.restore()

    @contextmanager
    def undone(self) -> Iterator[None]:
        try:
            with self.step.around_rehearsal():
                yield
        finally:
            self.undo_state()
            for group, before in zip(self.step.settings, self._settings, strict=True):
                group.update(before)


@cache
def _watch_files() -> None:
    """Python's audit hooks cannot be removed, so this one does nothing outside a rehearsal."""

    def note(event: str, arguments: tuple) -> None:
        if event != "open" or (context := current()) is None or context.observations is None:
            return
        path, _, flags = arguments
        is_cache = any(part in str(path) for part in ("cache", "site-packages", "torchinductor", "/dev/"))
        if flags & (os.O_WRONLY | os.O_RDWR) and not isinstance(path, int) and not is_cache and call_site():
            context.observations.written = os.path.basename(path)

    sys.addaudithook(note)
