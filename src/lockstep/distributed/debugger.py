"""`breakpoint()` in a run that has a timeout, or several ranks on one terminal.

Only rank 0 stops. The others go on until they need it, which may be in the middle of any collective. So when the user
looks at a sharded tensor, their shards come through the store, from a thread. To have them still, a rank that passes a
breakpoint keeps a copy of every shard until the batch ends. See sharding/peeking.py for the rest.
"""

import os
import pdb
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType, TracebackType

import torch
import torch.distributed as dist
from torch import Tensor

from lockstep.distributed import pickling, watchdog
from lockstep.distributed.group import Group
from lockstep.messages import UsageError
from lockstep.patches import patch
from lockstep.sharding import batch_state, lifetime, peeking
from lockstep.sharding.backward.accumulation import Accumulation
from lockstep.sharding.mesh import Mesh
from lockstep.sharding.tensor import Sharded

TICK = 0.1  # seconds between two looks at the store
PATIENCE = 60.0  # seconds for the other ranks to come to rest, and answer
CHUNK_BYTES = 4 * 2**20  # of one value in the store, which refuses more than 8 MB
_QUESTION = "question"  # the key at which rank 0 asks: a new id, a space and a tensor's name

# While a Trainer runs on several ranks, one of these is set.
_client: "_ShardClient | None" = None  # on rank 0
_server: "_ShardServer | None" = None  # on the others


def install(rank: int, undo: ExitStack) -> None:
    """Have `breakpoint()` stop only rank 0, until `undo` is closed. A debugger that the user has chosen stays."""
    if rank > 0:
        patch(sys, "breakpointhook", _pass_by, undo)
    elif sys.breakpointhook is sys.__breakpointhook__ and not os.environ.get("PYTHONBREAKPOINT"):
        patch(sys, "breakpointhook", _stop, undo)


def attach(mesh: Mesh, group: Group, accumulation: Accumulation, undo: ExitStack) -> None:
    """Let the debugger see the tensors of this mesh, until `undo` is closed."""
    global _client, _server
    install(group.rank, undo)
    undo.callback(_detach)
    if group.rank == 0:
        _client = _ShardClient(mesh, group)
        return
    _server = _ShardServer(mesh, group, accumulation)
    stopped = threading.Event()
    thread = threading.Thread(target=_server.serve, args=(stopped,), name="debugger", daemon=True)
    thread.start()
    undo.callback(thread.join, 1)
    undo.callback(stopped.set)


def _detach() -> None:
    global _client, _server
    _client = None
    _server = None


def _stop(*_: object, **__: object) -> None:
    """`breakpoint()` on rank 0."""
    _Debugger(nosigint=True).set_trace(sys._getframe(1))  # Ctrl-C stays the run's


def _pass_by(*_: object, **__: object) -> None:
    """`breakpoint()` on the other ranks."""
    if _server is not None:
        _server.keep_copies()


class _Debugger(pdb.Pdb):
    """A pdb whose prompt is no stall, and which can show sharded tensors."""

    def interaction(self, frame: FrameType | None, traceback: TracebackType | None) -> None:
        with watchdog.held(), ExitStack() as stack:
            if _client is not None:
                stack.enter_context(_client.peeking())
            super().interaction(frame, traceback)


class _ShardClient:
    """Fetches the other ranks' shards, on rank 0."""

    def __init__(self, mesh: Mesh, group: Group) -> None:
        self._mesh = mesh
        self._group = group
        self._fetched: dict[str, list[Tensor]] = {}  # all of a tensor's shards, by its name

    @contextmanager
    def peeking(self) -> Iterator[None]:
        """Wrap the prompt. Whatever the user types there, the step goes on as if nothing had happened."""
        device = self._mesh.device
        gpus = [device] if device.type == "cuda" else []
        with torch.random.fork_rng(gpus), self._mesh.sync.aside(), ExitStack() as undo:
            undo.callback(self._fetched.clear)
            patch(self._mesh.batch, "peek", self._fetch, undo)
            patch(self._mesh.batch, "in_step", False, undo)
            patch(batch_state, "current", None, undo)
            patch(batch_state, "samples", None, undo)
            yield

    def _fetch(self, name: str, local_shards: list[Tensor]) -> list[Tensor]:
        """Return all ranks' shards of the tensor with this name."""
        if name in self._fetched:
            return self._fetched[name]
        question = f"{uuid.uuid4()} {name}"
        self._group.store.set(_QUESTION, question)
        answers = [self._wait_for_answer(question, rank) for rank in range(1, self._group.size)]
        if not all(answers):
            raise UsageError(
                "Another rank has gone on without passing a breakpoint, and has dropped or changed its rows of this "
                f"tensor. Call breakpoint() on every rank to see them. This rank's rows are:\n{local_shards[0]}"
            )
        shards = list(local_shards)
        for answer in answers:
            shards += answer
        self._fetched[name] = [shard.to(local_shards[0].device) for shard in shards]
        return self._fetched[name]

    def _wait_for_answer(self, question: str, rank: int) -> list[Tensor]:
        """Return a rank's shards. There are none if it no longer has them, or does not answer."""
        store = self._group.store
        key = f"{question} {rank}"
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            if store.check([key]):
                return pickling.loads(_take_chunks(store, key), self._group.key)
            time.sleep(TICK / 4)
        return []


class _ShardServer:
    """Gives this rank's shards to rank 0."""

    def __init__(self, mesh: Mesh, group: Group, accumulation: Accumulation) -> None:
        self._mesh = mesh
        self._group = group
        self._accumulation = accumulation
        self._copies: dict[str, list[Tensor]] = {}  # of a tensor's local shards, by its name

    def keep_copies(self) -> None:
        """Copy the shards that there are now, and those that are made or changed until the batch ends."""
        batch = self._mesh.batch
        self._copies |= {name: _copy_to_cpu(shards) for name, shards in self._live_shards().items()}
        if batch.on_new_values is None:
            batch.at_end.callback(self._copies.clear)
            patch(batch, "on_new_values", self._keep_copy, batch.at_end)

    def _keep_copy(self, tensor: Sharded) -> None:
        if not self._mesh.sync.is_sealed:  # else its values are fake
            self._copies[peeking.name_of(tensor)] = _copy_to_cpu(tensor.local_shards)

    def _live_shards(self) -> dict[str, list[Tensor]]:
        """The local shards of the batch's tensors, and the gradients that wait for their all-reduce, by name."""
        tensors = {peeking.name_of(tensor): list(tensor.local_shards) for tensor in lifetime.wrappers(self._mesh)}
        gradients = {gradient.label: [gradient.own] for gradient in self._accumulation.waiting}
        return tensors | gradients

    def serve(self, stopped: threading.Event) -> None:
        """Run in a thread until `stopped` is set, and answer rank 0's questions while this rank waits for it."""
        store = None
        answered = ""
        collectives = -1
        with suppress(RuntimeError):  # the store's host has ended, which the next collective reports
            while not stopped.wait(TICK):
                # Only in a wait that has lasted a whole tick, so that a busy run does not load the store.
                is_at_rest = self._group.traffic["collectives"] == collectives and self._group.waiting
                collectives = self._group.traffic["collectives"]
                if not is_at_rest:
                    continue
                if store is None:
                    store = self._group.store.clone()
                if not store.check([_QUESTION]):
                    continue
                question = store.get(_QUESTION).decode()
                if question != answered:
                    answered = question
                    self._answer(store, question)

    def _answer(self, store: dist.Store, question: str) -> None:
        name = question.partition(" ")[2]
        shards = self._copies.get(name)
        if not shards:
            shards = _copy_to_cpu(self._live_shards().get(name, []))
        message = bytes(pickling.dumps(shards, self._group.key))
        _put_chunks(store, f"{question} {self._group.rank}", message)


def _copy_to_cpu(shards: list[Tensor]) -> list[Tensor]:
    return [shard.detach().to("cpu", copy=True) for shard in shards]


def _put_chunks(store: dist.Store, key: str, message: bytes) -> None:
    """Store a message of any size. `key` itself is set last, to the number of chunks."""
    starts = range(0, len(message), CHUNK_BYTES)
    for number, start in enumerate(starts):
        store.set(f"{key} {number}", message[start : start + CHUNK_BYTES])  # type: ignore[arg-type]
    store.set(key, str(len(starts)))


def _take_chunks(store: dist.Store, key: str) -> bytes:
    """Return the message that `_put_chunks` has stored, and delete its chunks."""
    chunk_keys = [f"{key} {number}" for number in range(int(store.get(key)))]
    message = b"".join(store.get(chunk_key) for chunk_key in chunk_keys)
    for chunk_key in chunk_keys:
        store.delete_key(chunk_key)
    return message
