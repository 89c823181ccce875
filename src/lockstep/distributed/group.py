"""The ranks of a run, and every way in which they talk."""

import sys
import threading
import time
import zlib
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lockstep.distributed import pickling
from lockstep.distributed.paths import Mark, Paths, describe_parting
from lockstep.messages import UsageError
from lockstep.sharding import buckets
from lockstep.sharding.memory import without_repeats

# The watchdog decides what a stall is. A backend that gave up first could not name the rank.
BACKEND_TIMEOUT = timedelta(days=7)
GRACE = 2.0  # seconds that failing ranks give each other
FRAME = 760  # bytes of a message that an exchange carries in its first round
SHARED_BYTES = 64 * 2**20
STORE_BYTES = 4 * 2**20  # of one value in the store, which refuses more than 8 MB
REQUEST = "a request"
# torch has renamed it, and warns of the old name.
ALL_GATHER = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
TRANSFER_TAG = 1  # so that `transfer` never takes a message of `sum_in_order`


class PeerLostError(RuntimeError):
    """Another rank is gone. This is the echo of a fault, not the fault."""


class Progress(NamedTuple):
    """How far a rank has got."""

    exchanges: int  # that are over
    trail_length: int
    is_exchanging: bool


class Group:
    """The ranks of a run; a group of one, unless they have met.

    Objects travel on a gloo group of their own, so that a decision never waits for a GPU. Tensors travel on torch's
    default group, which is NCCL on GPUs. They go as bytes, since NCCL lacks int16 and the wider unsigned types.
    """

    def __init__(self, rank: int = 0, size: int = 1, store: Any = None, key: bytes = b"") -> None:
        self.rank, self.size, self.store, self._key = rank, size, store, key
        self.traffic: Counter[str] = Counter()
        self.servers: dict[str, Callable[[list], None]] = {}  # by kind of request
        self._control: Any = dist.new_group(backend="gloo", timeout=BACKEND_TIMEOUT) if size > 1 else None
        self.torch_group: Any = dist.group.WORLD if size > 1 else None  # kept, since a run hides it
        self._for_host: Any = self.torch_group  # NCCL takes no tensors from the host
        if self._for_host is not None and self._for_host.name() == "nccl":
            self._for_host = dist.new_group(backend="gloo", timeout=BACKEND_TIMEOUT)
        self.paths = Paths()
        self._exchanging = threading.Lock()  # see `join_exchange`
        self._works: list[Any] = []
        self._blocked = False
        self._queued: deque[tuple[Any, Any]] = deque()  # CUDA events before and after each collective on a GPU

    @property
    def waiting(self) -> bool:
        """Whether this rank waits for the others, and so is not the one that is behind."""
        # NCCL returns at once. Python then blocks at its next read of a value, which looks like a stall of its own.
        return self._blocked or any(before.query() and not after.query() for before, after in list(self._queued))

    @property
    def is_talking(self) -> bool:
        """Whether the main thread is in the middle of something that the other ranks take part in."""
        return self._blocked or self._exchanging.locked()

    def all_gather_object(self, topic: str, value: Any = None, where: str = "") -> list[Any]:
        """Every rank's value. All must give the same `topic`. In a step, `where` is the user's line, for the error."""
        if self.size == 1:
            return [value]
        while True:
            with self._exchanging:
                topics, places, values = self._exchange_marked(Mark(topic, where), value)
            if REQUEST not in topics:
                break
            requests = [each for other, each in zip(topics, values, strict=True) if other == REQUEST]
            for kind in sorted({kind for kind, _ in requests}):
                with self.paths.followed(False):  # the rank that asks is outside a step
                    self.servers[kind]([wanted for other, wanted in requests if other == kind])
            if topic == REQUEST:
                return []
        if len(set(topics)) > 1:
            raise UsageError(describe_parting(topics, places))
        return list(values)

    def announce(self, kind: tuple, topic: str, where: str, size: int = 0, may_pad: bool = False) -> int:
        """Call before a collective, with a `topic` as for `exchange`. Returns its size. See Note [Known paths]."""
        topic = f"{topic} ({zlib.crc32(repr((kind, size)).encode()):x})"
        padded = self.paths.advance(kind, size, may_pad, Mark(topic, where))
        if padded is not None:
            return padded
        self.all_gather_object(topic, None, where)
        self.paths.learn(kind, size, may_pad)
        return size

    def progress(self) -> Progress:
        return Progress(self.traffic["exchanges"], len(self.paths.trail), self._exchanging.locked())

    def join_exchange(self, progress: Progress) -> UsageError | None:
        """For another thread than the main one, which was stuck at `progress` with a longer trail than others have."""
        with self._exchanging:
            if self.traffic["exchanges"] == progress.exchanges:
                try:
                    self._exchange_marked(self.paths.trail[-1], None)
                except UsageError as error:
                    return error
        return None

    def request(self, kind: str, wanted: Any) -> None:
        """Have all ranks run `servers[kind]` together. The others do so at their next exchange, and then go on."""
        self.all_gather_object(REQUEST, (kind, wanted))

    def broadcast(self, topic: str, value: Any, source: int = 0) -> Any:
        """The source's value. However large it is, a rank holds it once."""
        return self.all_gather_object(topic, value if self.rank == source else None)[source]

    def deposit(self, store: dist.Store, key: str, value: object) -> None:
        """Leave a value for another rank, without a collective. `store` is the calling thread's clone of ours."""
        message = bytes(pickling.dumps(value, self._key))
        starts = range(0, len(message), STORE_BYTES)
        for number, start in enumerate(starts):
            store.set(f"{key} {number}", message[start : start + STORE_BYTES])  # type: ignore[arg-type]
        store.set(key, str(len(starts)))

    def collect(self, key: str) -> Any:
        """Take what `deposit` has left, or None if it is not there yet."""
        if not self.store.check([key]):
            return None
        pieces = [f"{key} {number}" for number in range(int(self.store.get(key)))]
        message = b"".join(map(self.store.get, pieces))
        for piece in pieces:
            self.store.delete_key(piece)
        return pickling.loads(message, self._key)

    def start_sum(self, tensor: Tensor) -> Callable[[], None]:
        """Start adding up a contiguous tensor over the ranks, in place. Returns the function that waits for it."""
        with self.sending(tensor.nbytes):
            work = dist.all_reduce(tensor, group=self._carrier(tensor), async_op=True)
        device = tensor.device

        def wait() -> None:
            with self.awaiting(device):
                work.wait()

        return wait

    def sum_in_order(self, terms: list[Tensor]) -> Tensor:
        """All ranks' terms, added from the first to the last. Each rank passes the sum so far to the next."""
        with torch.inference_mode(False):
            total = torch.empty_like(terms[0], memory_format=torch.contiguous_format)
            raw, carrier = total.view(-1).view(torch.uint8), self._carrier(total)
        with self.collective(total):
            if self.rank:
                _transfer(dist.irecv, raw, carrier, self.rank - 1)
            else:
                total.copy_(terms[0])
            for term in terms[self.rank == 0 :]:
                total.add_(term)
            if self.rank < self.size - 1:
                _transfer(dist.isend, raw, carrier, self.rank + 1)
            dist.broadcast(raw, group=carrier, group_src=self.size - 1)
        return total

    def _carrier(self, tensor: Tensor) -> Any:
        return self._for_host if tensor.is_cpu else self.torch_group

    @torch.no_grad()
    def share(self, tensors: list[Tensor]) -> None:
        """Overwrite tensors with rank 0's, in a few large collectives."""
        if self.size == 1:
            return
        tensors = [without_repeats(each) for each in tensors]
        for bucket in buckets.plan(tensors, range(len(tensors)), SHARED_BYTES):
            with torch.inference_mode(False):  # gloo's own thread may not write to inference tensors
                flat, views = bucket.pack(tensors, tensors[bucket.members[0]].device)
            self.broadcast_bytes(flat.view(torch.uint8), 0)
            torch._foreach_copy_([tensors[at].detach() for at in views], list(views.values()))

    def broadcast_bytes(self, message: Tensor, source: int) -> None:
        """Overwrite a contiguous tensor with the source's."""
        with self.collective(message):
            dist.broadcast(message, group=self._carrier(message), group_src=source)

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, bit for bit, stacked. They are contiguous, of one shape, and not empty."""
        with torch.inference_mode(False):
            received = tensor.new_empty(self.size, *tensor.shape)
            rows = received.view(self.size, -1).view(torch.uint8)
            own = tensor.view(-1).view(torch.uint8)
            with self.collective(tensor):
                if tensor.is_cpu:  # gloo works on a list either way
                    dist.all_gather(list(rows), own, self._for_host)
                else:  # with a list, NCCL would launch a copy for each rank
                    ALL_GATHER(rows.view(-1), own, self.torch_group)
        return received

    def transfer(self, sends: Sequence[tuple[int, Tensor]], receives: Sequence[tuple[int, Tensor]]) -> None:
        """Send and receive contiguous CPU tensors, each with its peer. Two ranks list theirs in the same order."""
        works = []
        for peer, tensor in receives:
            if tensor.numel():
                with self._noticing_lost_peers():
                    works.append(self._control.recv([tensor], peer, TRANSFER_TAG))
        for peer, tensor in sends:
            if tensor.numel():
                with self.sending(tensor.nbytes):
                    works.append(self._control.send([tensor], peer, TRANSFER_TAG))
        with self.awaiting(torch.device("cpu")):
            for work in works:
                work.wait()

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
            if type(error) is not RuntimeError and not isinstance(error, dist.DistError):  # gloo's has no class
                raise
            said = str(error).partition("\n")[0].partition(". ")[0]
            raise PeerLostError(f"Rank {self.rank} lost contact with another rank ({said}).") from error

    def _exchange_marked(self, mark: Mark, value: Any) -> tuple[tuple, tuple, tuple]:
        """Every rank's topic, line and value. Raises if the ranks have parted since the last exchange."""
        trail = list(self.paths.trail)
        digest = len(trail), zlib.crc32(" ".join(each.topic for each in trail).encode())
        digests, *columns = zip(*self._exchange((digest, *mark, value)), strict=True)
        self.traffic["exchanges"] += 1
        self.paths.note_exchange()
        if len(set(digests)) > 1:
            trails = self._exchange(tuple(map(tuple, (*trail, mark))))
            marks = next(each for each in zip(*trails, strict=False) if len({topic for topic, _ in each}) > 1)
            raise UsageError(describe_parting(*zip(*marks, strict=True)))
        topics, places, values = columns
        return topics, places, values

    def _exchange(self, own: tuple) -> list[tuple]:
        message = pickling.dumps(own, self._key)
        with torch.inference_mode(False):
            messages = self._gather(message)
        return [own if rank == self.rank else pickling.loads(data, self._key) for rank, data in enumerate(messages)]

    def _gather(self, message: memoryview) -> list[Any]:
        """All ranks swap frames of one size: a length, and the message if it fits. Longer ones are then broadcast."""
        frame = len(message).to_bytes(8, "big") + (message if len(message) <= FRAME else b"")
        sent = torch.frombuffer(bytearray(frame.ljust(8 + FRAME) * self.size), dtype=torch.uint8)
        received = torch.empty_like(sent)
        with self.sending(sent.nbytes), self.awaiting(sent.device):
            # One round, where all_gather takes one per rank. The works are kept: if gloo's thread held one last,
            # that thread would need the interpreter to free it, and abort a script that is just exiting.
            self._works = [dist.all_to_all_single(received, sent, group=self._control, async_op=True)]
            self._works[0].wait()
        messages: list[Any] = []
        for rank, row in enumerate(received.numpy().reshape(self.size, -1)):
            length = int.from_bytes(row[:8], "big")
            if length <= FRAME:
                messages.append(row[8 : 8 + length])
                continue
            messages.append(message if rank == self.rank else bytearray(length))
            with self.sending(length):
                whole = torch.frombuffer(messages[-1], dtype=torch.uint8)
                self._works.append(dist.broadcast(whole, group=self._control, async_op=True, group_src=rank))
        if len(self._works) > 1:
            with self.awaiting(sent.device):
                for work in self._works[1:]:
                    work.wait()
        return messages


def _transfer(send_or_receive: Callable, tensor: Tensor, carrier: dist.ProcessGroup, peer: int) -> None:
    """As a batch of one. For a lone send or receive, NCCL would open a communicator for each pair of ranks."""
    for work in dist.batch_isend_irecv([dist.P2POp(send_or_receive, tensor, group=carrier, group_peer=peer)]):
        work.wait()


current = Group()  # one per process, like torch's own default group; `rendezvous.join` replaces it
