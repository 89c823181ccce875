"""The ranks of a run, and how they exchange objects and decide together.

An *exchange* is an all-gather of Python objects in which each rank also names its *topic*, such as "the seed". Ranks
that give different topics are at different places in the program, and get an error instead of each other's values.
"""

import threading
import zlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar, overload

import torch
import torch.distributed as dist

from lockstep.distributed import pickling
from lockstep.distributed.paths import Mark, Paths, describe_desync
from lockstep.distributed.tensor_collectives import TensorCollectives
from lockstep.messages import UsageError

T = TypeVar("T")

FRAME = 760  # bytes of a message that an exchange carries in its first round
LENGTH_BYTES = 8  # of the message's length, which comes before the frame
REQUEST = "a request"  # the topic of `Group.request`


class Progress(NamedTuple):
    """How far a rank has got. See Note [Known paths]."""

    exchanges: int  # that are over
    trail_length: int
    is_exchanging: bool


class _Exchange(NamedTuple, Generic[T]):
    """What the ranks brought to an exchange, each in the order of the ranks."""

    topics: Sequence[str]
    lines: Sequence[str]
    values: Sequence[T]


class Group(TensorCollectives):
    """The ranks of a run. `Group()` is a single rank, and `rendezvous.join` makes the group of several.

    This class exchanges objects, and inherits the collectives for tensors. Every rank must make the same calls in the
    same order, apart from `request`. Messages are signed with `key`: see Note [Strangers].
    """

    def __init__(self, rank: int = 0, size: int = 1, store: dist.Store | None = None, key: bytes = b"") -> None:
        super().__init__(rank, size)
        self.key = key
        self.paths = Paths()
        self.servers: dict[str, Callable[[list[Any]], None]] = {}  # by kind of request; each takes what is wanted
        self._store = store
        self._exchanging = threading.Lock()  # see `join_exchange`
        self._works: list[dist.Work] = []  # of the last exchange

    @property
    def store(self) -> dist.Store:
        """The key-value store at which the ranks met. Any thread but the main one uses a clone of it."""
        assert self._store is not None, "A single rank has no store."
        return self._store

    @property
    def is_talking(self) -> bool:
        """Whether the main thread is in the middle of a collective or an exchange."""
        return self._is_blocked or self._exchanging.locked()

    def all_gather_object(self, topic: str, value: T, where: str = "") -> list[T]:
        """Return every rank's value, in the order of the ranks. All must give the same `topic`.

        In a step, `where` is the user's line, which the error shows if the topics differ.
        """
        if self.size == 1:
            return [value]
        while True:
            with self._exchanging:
                exchange = self._exchange(Mark(topic, where), value)
            if REQUEST not in exchange.topics:
                break
            # Serve those that came with a request. They then go on, and the others wait for them again.
            self._serve_requests(exchange)
            if topic == REQUEST:
                return []
        if len(set(exchange.topics)) > 1:
            raise UsageError(describe_desync(exchange.topics, exchange.lines))
        return list(exchange.values)

    def barrier(self, topic: str) -> None:
        """Wait until all ranks are here, and serve their requests meanwhile. All must give the same `topic`."""
        self.all_gather_object(topic, None)

    @overload
    def broadcast(self, topic: str, value: None, source: int = 0) -> Any: ...
    @overload
    def broadcast(self, topic: str, value: T | None, source: int = 0) -> T: ...
    def broadcast(self, topic: str, value: T | None, source: int = 0) -> T | None:
        """Return the `value` of the rank `source`. The other ranks' values are not sent, so they may give None."""
        sent = value if self.rank == source else None
        return self.all_gather_object(topic, sent)[source]

    def request(self, kind: str, wanted: object) -> None:
        """Have all ranks run `servers[kind]` together. One rank may call this alone.

        The others serve it at their next exchange, and then go on. The server gets a list of what each asker `wanted`.
        """
        self.all_gather_object(REQUEST, (kind, wanted))

    def _serve_requests(self, exchange: _Exchange[Any]) -> None:
        wanted_by_kind: dict[str, list[object]] = {}
        for topic, value in zip(exchange.topics, exchange.values, strict=True):
            if topic == REQUEST:
                kind, wanted = value
                wanted_by_kind.setdefault(kind, []).append(wanted)
        for kind in sorted(wanted_by_kind):
            with self.paths.followed(False):  # the rank that asks is outside a step
                self.servers[kind](wanted_by_kind[kind])

    def announce(self, kind: Hashable, topic: str, where: str, size: int = 0, may_pad: bool = False) -> int:
        """Make sure that all ranks are about to start the same collective on tensors. See Note [Known paths].

        `kind` holds all that must match for the collectives to fit each other, apart from their `size` in bytes.
        `topic` and `where` are as for `all_gather_object`. Returns the size to send, which is larger only if `may_pad`.
        """
        checksum = zlib.crc32(repr((kind, size)).encode())
        topic = f"{topic} ({checksum:x})"
        padded_size = self.paths.advance(kind, size, may_pad, Mark(topic, where))
        if padded_size is not None:
            return padded_size
        self.all_gather_object(topic, None, where)
        self.paths.learn(kind, size, may_pad)
        return size

    def progress(self) -> Progress:
        return Progress(self.traffic["exchanges"], len(self.paths.trail), self._exchanging.locked())

    def join_exchange(self, progress: Progress) -> UsageError | None:
        """Take the main thread's place in the exchange at which other ranks wait. See desync.py, whose thread calls it.

        The main thread was stuck at `progress`. Returns the error that says where each rank is, or None if it went on.
        """
        with self._exchanging:
            if self.traffic["exchanges"] == progress.exchanges:
                try:
                    self._exchange(self.paths.trail[-1], None)
                except UsageError as error:
                    return error
        return None

    def _exchange(self, mark: Mark, value: T) -> _Exchange[T]:
        """Gather every rank's topic, line and value. Raises if their collectives since the last exchange differ."""
        trail = list(self.paths.trail)
        trail_topics = " ".join(passed.topic for passed in trail)
        trail_digest = (len(trail), zlib.crc32(trail_topics.encode()))
        # Plain tuples are sent, since a class's name would take up room in every frame.
        messages = self._all_gather_pickled((trail_digest, mark.topic, mark.where, value))
        trail_digests, topics, lines, values = zip(*messages, strict=True)
        self.traffic["exchanges"] += 1
        self.paths.note_exchange()
        if len(set(trail_digests)) > 1:
            raise UsageError(self._describe_first_difference([*trail, mark]))
        return _Exchange(topics, lines, values)

    def _describe_first_difference(self, trail: list[Mark]) -> str:
        """Gather the ranks' trails, which are known to differ, and say where each rank was when they first did."""
        trails = self._all_gather_pickled(trail)
        marks_by_position = zip(*trails, strict=False)
        marks = next(marks for marks in marks_by_position if not _have_one_topic(marks))
        return describe_desync([mark.topic for mark in marks], [mark.where for mark in marks])

    def _all_gather_pickled(self, own: T) -> list[T]:
        message = pickling.dumps(own, self.key)
        with torch.inference_mode(False):  # gloo's own thread may not write to inference tensors
            messages = self._all_gather_messages(message)
        return [own if rank == self.rank else pickling.loads(data, self.key) for rank, data in enumerate(messages)]

    def _all_gather_messages(self, message: memoryview) -> list[memoryview]:
        """Return every rank's bytes, however many they are.

        All ranks first swap frames of one size: a length, and the message if it fits. Longer ones are then broadcast.
        """
        frame = len(message).to_bytes(LENGTH_BYTES, "big")
        if len(message) <= FRAME:
            frame += message
        frame = frame.ljust(LENGTH_BYTES + FRAME)
        sent = torch.frombuffer(bytearray(frame * self.size), dtype=torch.uint8)
        received = torch.empty_like(sent)
        with self.sending(sent.nbytes), self.awaiting(sent.device):
            # One round, where all_gather takes one per rank. The works are kept: if gloo's thread held one last,
            # that thread would need the interpreter to free it, and abort a script that is just exiting.
            swap = dist.all_to_all_single(received, sent, group=self._control_group, async_op=True)
            assert swap is not None
            self._works = [swap]
            swap.wait()

        messages = []
        for rank, row in enumerate(received.numpy().reshape(self.size, -1)):
            length = int.from_bytes(row[:LENGTH_BYTES], "big")
            if length <= FRAME:
                messages.append(row.data[LENGTH_BYTES : LENGTH_BYTES + length])
                continue
            buffer = message if rank == self.rank else memoryview(bytearray(length))
            messages.append(buffer)
            with self.sending(length):
                tensor = torch.frombuffer(buffer, dtype=torch.uint8)
                broadcast = dist.broadcast(tensor, group=self._control_group, async_op=True, group_src=rank)
            assert broadcast is not None
            self._works.append(broadcast)

        broadcasts = self._works[1:]
        if broadcasts:
            with self.awaiting(sent.device):
                for work in broadcasts:
                    work.wait()
        return messages


def _have_one_topic(marks: Sequence[Mark]) -> bool:
    return len({mark.topic for mark in marks}) == 1


current = Group()  # one per process, like torch's own default group; `rendezvous.join` replaces it
