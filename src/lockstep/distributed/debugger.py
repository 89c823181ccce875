"""`breakpoint()` in a run that has a timeout, or several ranks on one terminal.

Only the first rank stops. The others go on until they need it, which may be in the middle of any collective. So when
the user looks at a sharded tensor, their shards come through the store, from a thread. To have them still, a rank that
passes a breakpoint keeps a copy of every shard until the batch ends. See sharding/peeking.py for the rest.
"""

import os
import pdb
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from lockstep.distributed import watchdog
from lockstep.distributed.group import Group
from lockstep.messages import UsageError
from lockstep.sharding import batch_state, lifetime, peeking
from lockstep.sharding.backward.accumulation import Accumulation
from lockstep.sharding.mesh import Mesh
from lockstep.sharding.tensor import Sharded

TICK = 0.1
PATIENCE = 60.0  # seconds for the other ranks to come to rest, and answer

_attached: "_Shards | None" = None  # while a Trainer runs on several ranks


class _Debugger(pdb.Pdb):
    def interaction(self, *arguments: Any) -> None:
        with watchdog.held(), _attached.peeking() if _attached else nullcontext():
            super().interaction(*arguments)


def install(rank: int) -> None:
    if rank > 0:
        sys.breakpointhook = _pass_by
    elif sys.breakpointhook is sys.__breakpointhook__ and not os.environ.get("PYTHONBREAKPOINT"):
        sys.breakpointhook = _stop


def attach(mesh: Mesh, group: Group, accumulation: Accumulation, undo: ExitStack) -> None:
    """Let the debugger see the tensors of this mesh, until `undo` is closed."""
    global _attached
    undo.callback(setattr, sys, "breakpointhook", sys.breakpointhook)
    undo.callback(_detach)
    install(group.rank)
    _attached = _Shards(mesh, group, accumulation)
    if group.rank > 0:
        stopped = threading.Event()
        thread = threading.Thread(target=_attached.serve, args=(stopped,), name="debugger", daemon=True)
        thread.start()
        undo.callback(thread.join, 1)
        undo.callback(stopped.set)


def _detach() -> None:
    global _attached
    _attached = None


def _stop(*_: object, **__: object) -> None:
    _Debugger(nosigint=True).set_trace(sys._getframe(1))  # Ctrl-C stays the run's


def _pass_by(*_: object, **__: object) -> None:
    if _attached is not None:
        _attached.keep_copies()


class _Shards:
    """Brings the other ranks' shards to the first."""

    def __init__(self, mesh: Mesh, group: Group, accumulation: Accumulation) -> None:
        self.mesh = mesh
        self.group = group
        self.accumulation = accumulation
        self._known: dict[str, list[Tensor]] = {}  # by name: this rank's copies, or on the first rank all shards

    # On the first rank

    @contextmanager
    def peeking(self) -> Iterator[None]:
        """Whatever the user types meanwhile, the step goes on as if nothing had happened."""
        batch = self.mesh.batch
        device = self.mesh.device
        with ExitStack() as undo:
            undo.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
            undo.enter_context(self.mesh.sync.aside())
            undo.callback(self._known.clear)
            for owner, name, value in (
                (batch, "peek", self._fetch),
                (batch, "in_step", False),
                (batch_state, "current", None),
                (batch_state, "samples", None),
            ):
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)
            yield

    def _fetch(self, name: str, own: list[Tensor]) -> list[Tensor]:
        if name not in self._known:
            question = f"{uuid.uuid4()} {name}"
            self.group.store.set("question", question)
            others = [self._answer_of(rank, question) for rank in range(1, self.group.size)]
            if not all(others):
                raise UsageError(
                    "Another rank has gone on without passing a breakpoint, and has dropped or changed its rows of "
                    f"this tensor. Call breakpoint() on every rank to see them. This rank's rows are:\n{own[0]}"
                )
            self._known[name] = [shard.to(own[0].device) for shard in chain(own, *others)]
        return self._known[name]

    def _answer_of(self, rank: int, question: str) -> list[Tensor]:
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            if (answer := self.group.collect(f"{question} {rank}")) is not None:
                return answer
            time.sleep(TICK / 4)
        return []

    # On the others

    def keep_copies(self) -> None:
        batch = self.mesh.batch
        self._known |= {name: _on_host(shards) for name, shards in self._alive().items()}
        if batch.on_new_values is None:
            batch.on_new_values = self._keep_copy
            batch.at_end.callback(self._known.clear)
            batch.at_end.callback(setattr, batch, "on_new_values", None)

    def _keep_copy(self, x: Sharded) -> None:
        if not self.mesh.sync.is_sealed:  # else its values are fake
            self._known[peeking.name_of(x)] = _on_host(x.local_shards)

    def _alive(self) -> dict[str, list[Tensor]]:
        tensors = {peeking.name_of(x): list(x.local_shards) for x in lifetime.wrappers(self.mesh)}
        return tensors | {each.label: [each.own] for each in self.accumulation.waiting}

    def serve(self, stopped: threading.Event) -> None:
        """Answer the first rank's questions, while this rank waits for it."""
        store = None
        answered = ""
        collectives = -1
        with suppress(RuntimeError):  # the store's host has ended, which the next collective reports
            while not stopped.wait(TICK):
                # Only in a wait that has lasted a whole tick, so that a busy run does not load the store.
                is_at_rest = self.group.traffic["collectives"] == collectives and self.group.waiting
                collectives = self.group.traffic["collectives"]
                if not is_at_rest:
                    continue
                store = store or self.group.store.clone()
                question = store.get("question").decode() if store.check(["question"]) else ""
                if question != answered:
                    answered = question
                    name = question.partition(" ")[2]
                    shards = self._known.get(name) or _on_host(self._alive().get(name, []))
                    self.group.deposit(store, f"{question} {self.group.rank}", shards)


def _on_host(shards: list[Tensor]) -> list[Tensor]:
    return [shard.detach().to("cpu", copy=True) for shard in shards]
