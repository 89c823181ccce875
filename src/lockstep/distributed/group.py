"""The ranks of a run, and every way in which they talk."""

import pickle
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lockstep.distributed import buckets, pickling
from lockstep.messages import UsageError

# The watchdog decides what a stall is. A backend that gave up first could not name the rank.
BACKEND_TIMEOUT = timedelta(days=7)
GRACE = 2.0  # seconds that failing ranks give each other
SMALL_MESSAGE, LARGE_MESSAGE = 2**9, 2**16  # the range of sizes that an exchange makes room for in its first round
REMEMBERED = 128  # exchanges, after which a long message no longer makes the frames large
SHARED_BYTES = 64 * 2**20
THROUGH_THE_HOST = {"cpu"}  # devices that need no waiting for, so their tensors are spared a second collective


class PeerLostError(RuntimeError):
    """Another rank is gone. This is the echo of a fault, not the fault."""


class Group:
    """The ranks of a run; a group of one, unless they have met.

    Objects travel on a gloo group of their own, so that a decision never waits for a GPU. Tensors travel on torch's
    default group, which is NCCL on GPUs. They go as bytes, since NCCL lacks int16 and the wider unsigned types.
    """

    def __init__(self, rank: int = 0, size: int = 1, store: Any = None) -> None:
        self.rank, self.size, self.store = rank, size, store
        self.traffic: Counter[str] = Counter()
        self.overdue: Callable[[], None] | None = None  # starts what must precede the next collective
        self._control: Any = dist.new_group(backend="gloo", timeout=BACKEND_TIMEOUT) if size > 1 else None
        self._lengths = deque([0], maxlen=REMEMBERED)  # of the longest message in recent exchanges
        self._works: list[Any] = []
        self._blocked = False
        self._queued: deque[tuple[Any, Any]] = deque()  # CUDA events before and after each collective on a GPU

    @property
    def waiting(self) -> bool:
        """Whether this rank waits for the others, and so is not the one that is behind."""
        # NCCL returns at once. Python then blocks at its next read of a value, which looks like a stall of its own.
        return self._blocked or any(before.query() and not after.query() for before, after in list(self._queued))

    def exchange(self, topic: str, value: Any = None) -> list[Any]:
        """Every rank's value, in one collective unless a value is larger than those before it."""
        if self.size == 1:
            return [value]
        values, longest = self._exchange(topic, value)
        self._lengths.append(longest if longest <= LARGE_MESSAGE else 0)
        return values

    def exchange_on(self, device: torch.device, topic: str, value: Any) -> list[Any]:
        """`exchange` without waiting for a GPU: the value's tensors on it go straight to the other ranks' GPUs."""
        if self.size == 1 or device.type in THROUGH_THE_HOST:
            return self.exchange(topic, value)
        data, own = pickling.dumps_apart(value, device)
        pickles, sizes = zip(*self.exchange(topic, (data, len(own))), strict=True)
        pairs = enumerate(zip(pickles, self.gather_tensors(own, sizes), strict=True))
        return [value if rank == self.rank else pickling.loads_apart(*pair) for rank, pair in pairs]

    def broadcast(self, topic: str, value: Any, source: int = 0) -> Any:
        """The source's value. However large it is, a rank holds it once."""
        return value if self.size == 1 else self._exchange(topic, value if self.rank == source else None)[0][source]

    @torch.no_grad()
    def share(self, tensors: list[Tensor]) -> None:
        """Overwrite tensors with rank 0's, in a few large collectives."""
        if self.size == 1:
            return
        for bucket in buckets.plan(tensors, range(len(tensors)), SHARED_BYTES):
            with torch.inference_mode(False):  # gloo's own thread may not write to inference tensors
                flat, views = bucket.pack(tensors, tensors[bucket.members[0]].device)
            with self.collective(flat):
                dist.broadcast(flat.view(torch.uint8), 0)
            torch._foreach_copy_([tensors[at].detach() for at in views], list(views.values()))

    def gather_tensors(self, tensor: Tensor, sizes: Sequence[int]) -> list[Tensor]:
        """Every rank's 1-D tensor, bit for bit and on this rank's device. All ranks give the same `sizes`."""
        if self.size == 1 or not any(sizes):
            return [tensor.detach()] * self.size
        with torch.inference_mode(False):
            sent, received = tensor.new_zeros(max(sizes)), tensor.new_empty(self.size, max(sizes))
            sent[: sizes[self.rank]] = tensor.detach()
            with self.collective(sent):
                dist.all_gather(list(received.view(torch.uint8)), sent.view(torch.uint8))
        return [row[:size] for row, size in zip(received, sizes, strict=True)]

    def report_failure(self, text: str) -> None:
        """Print the run's first error, and not the others that follow from it."""
        failures, counted = [1], threading.Event()

        def count() -> None:
            with suppress(RuntimeError):
                store = self.store.clone()
                failures[0] = store.add("failures", 1)
                counted.set()
                while failures[0] == 1 and store.add("failures", 0) < self.size:
                    time.sleep(0.02)

        if self.size > 1:
            thread = threading.Thread(target=count, daemon=True)  # the store's host may be the one that is frozen
            thread.start()
            counted.wait(GRACE)
        if failures[0] > 1:
            time.sleep(GRACE)  # an exit would have the launcher end the rank that is printing
            return
        print(f"\nError: {text}", file=sys.stderr, flush=True)
        if self.size > 1:
            thread.join(GRACE)  # ranks that fail alike get to clean up, and still find the store

    @contextmanager
    def collective(self, sent: Tensor) -> Iterator[None]:
        """For a collective that is started and awaited in one go."""
        if self.overdue is not None:
            self.overdue()
        with self.sending(sent.nbytes), self.awaiting(sent.device):
            yield

    def sending(self, size: int) -> AbstractContextManager:
        """For the start of a collective of so many bytes."""
        self.traffic.update(collectives=1, bytes=size)
        return self._noticing_lost_peers()

    @contextmanager
    def awaiting(self, device: torch.device) -> Iterator[None]:
        """For the wait until collectives on this device are done. The watchdog asks who is `waiting`."""
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        before = None if stream is None else stream.record_event()
        self._blocked = True
        try:
            with self._noticing_lost_peers():
                yield
        finally:
            self._blocked = False
        if stream is not None:
            while self._queued and self._queued[0][1].query():
                self._queued.popleft()
            self._queued.append((before, stream.record_event()))

    @contextmanager
    def _noticing_lost_peers(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if any(sign in str(error) for sign in ("by peer", "Broken pipe", "remote process exited")):
                raise PeerLostError(f"Rank {self.rank} lost contact with another rank, which has ended.") from error
            raise

    def _exchange(self, topic: str, value: Any) -> tuple[list[Any], int]:
        message = pickling.dumps((topic, value))
        with torch.inference_mode(False):
            messages = self._gather(message)
        pairs = [(topic, value) if rank == self.rank else pickle.loads(data) for rank, data in enumerate(messages)]
        if any(other != topic for other, _ in pairs):
            places = "; ".join(f"rank {rank} is at {other}" for rank, (other, _) in enumerate(pairs))
            raise UsageError(
                f"The ranks took different paths: {places}. "
                "Call save_checkpoint, all_gather, barrier and trainer.log_dir on every rank, and not inside a step."
            )
        return [value for _, value in pairs], max(map(len, messages))

    def _gather(self, message: memoryview) -> list[Any]:
        """All ranks swap frames of one size: a length, and the message if it fits. Longer ones are then broadcast."""
        if self.overdue is not None:
            self.overdue()  # first, since it may have exchanges of its own, which change the frames' size
        room = max(SMALL_MESSAGE, max(self._lengths) * 5 // 4)  # every rank has seen the same lengths
        frame = len(message).to_bytes(8, "big") + (message if len(message) <= room else b"")
        sent = torch.frombuffer(bytearray(frame.ljust(8 + room) * self.size), dtype=torch.uint8)
        received = torch.empty_like(sent)
        with self.sending(sent.nbytes), self.awaiting(sent.device):
            # One round, where all_gather takes one per rank. The works are kept: if gloo's thread held one last,
            # that thread would need the interpreter to free it, and abort a script that is just exiting.
            self._works = [dist.all_to_all_single(received, sent, group=self._control, async_op=True)]
            self._works[0].wait()
        messages: list[Any] = []
        for rank, row in enumerate(received.numpy().reshape(self.size, -1)):
            length = int.from_bytes(row[:8], "big")
            if length <= room:
                messages.append(row[8 : 8 + length])
                continue
            messages.append(message if rank == self.rank else bytearray(length))
            with self.sending(length):
                whole = torch.frombuffer(messages[-1], dtype=torch.uint8)
                self._works.append(dist.broadcast(whole, rank, self._control, async_op=True))
        if len(self._works) > 1:
            with self.awaiting(sent.device):
                for work in self._works[1:]:
                    work.wait()
        return messages


current = Group()  # one per process, like torch's own default group; `rendezvous.join` replaces it
