"""A rank's process groups, and its record of what it has sent over them and whether it is waiting now."""

from collections import Counter, deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

# The watchdog decides what a stall is. A backend that gave up first could not name the rank.
BACKEND_TIMEOUT = timedelta(days=7)


class PeerLostError(RuntimeError):
    """Another rank is gone. The cause is on that rank, so this error is only a consequence."""


class _QueuedCollective(NamedTuple):
    """The CUDA events on both sides of a collective on a GPU."""

    before: torch.cuda.Event
    after: torch.cuda.Event

    def is_running(self) -> bool:
        return self.before.query() and not self.after.query()


class Connections:
    """The part of `Group` that objects and tensors both need. With several ranks, all must create it together.

    Objects travel on a gloo group of their own, so that a decision never waits for a GPU. Tensors travel on torch's
    default group, which is NCCL on GPUs. Every collective is wrapped in `collective`, or in `sending` and `awaiting`.
    """

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self.traffic: Counter[str] = Counter()  # the "collectives", "bytes" and "exchanges" so far
        self._is_blocked = False
        self._queued: deque[_QueuedCollective] = deque()

        # A single rank has no process groups.
        self.torch_group: dist.ProcessGroup | None = None  # torch's true default group, which one_rank.py hides
        self._control_group: dist.ProcessGroup | None = None  # for objects
        self._cpu_group: dist.ProcessGroup | None = None  # for CPU tensors
        if size > 1:
            self._control_group = _new_gloo_group()
            self.torch_group = dist.group.WORLD
            self._cpu_group = self.torch_group
        if self.torch_group is not None and self.torch_group.name() == "nccl":  # which takes no CPU tensors
            self._cpu_group = _new_gloo_group()

    @property
    def waiting(self) -> bool:
        """Whether this rank waits for the others, and so is not the one that is behind. Any thread may ask."""
        if self._is_blocked:
            return True
        # NCCL returns at once. Python then blocks at its next read of a value, which looks like a stall of its own.
        queued = list(self._queued)  # a copy, since the main thread may change it meanwhile
        return any(collective.is_running() for collective in queued)

    @contextmanager
    def collective(self, sent: Tensor) -> Iterator[None]:
        """Wrap a collective that is started and awaited in one go."""
        with self.sending(sent.nbytes), self.awaiting(sent.device):
            yield

    def sending(self, nbytes: int) -> AbstractContextManager[None]:
        """Wrap the start of a collective, which is counted in `traffic`."""
        self.traffic.update(collectives=1, bytes=nbytes)
        return self._noticing_lost_peers()

    @contextmanager
    def awaiting(self, device: torch.device) -> Iterator[None]:
        """Wrap the wait for collectives on this device, so that the watchdog can tell who is `waiting`."""
        stream = None
        if device.type == "cuda":
            stream = torch.cuda.current_stream(device)
            before = stream.record_event()
        self._is_blocked = True
        try:
            with self._noticing_lost_peers():
                yield
        finally:
            self._is_blocked = False
        if stream is not None:
            while self._queued and self._queued[0].after.query():
                self._queued.popleft()
            self._queued.append(_QueuedCollective(before, stream.record_event()))

    @contextmanager
    def _noticing_lost_peers(self) -> Iterator[None]:
        """Turn a backend's error into `PeerLostError`."""
        try:
            yield
        except RuntimeError as error:
            # gloo's errors have no class of their own.
            is_from_backend = type(error) is RuntimeError or isinstance(error, dist.DistError)
            if not is_from_backend:
                raise
            first_line = str(error).partition("\n")[0]
            first_sentence = first_line.partition(". ")[0]
            raise PeerLostError(f"Rank {self.rank} lost contact with another rank ({first_sentence}).") from error


def _new_gloo_group() -> dist.ProcessGroup:
    process_group = dist.new_group(backend="gloo", timeout=BACKEND_TIMEOUT)
    assert isinstance(process_group, dist.ProcessGroup)  # every rank is a member
    return process_group
