"""The collectives that steps have made so far, by which a rank knows the next one without asking.

Note [Known paths]: an exchange before each collective would have the ranks wait for each other a hundred times in a
step of ResNet-50. But steps repeat themselves. So each rank keeps a tree of the sequences of collectives that all have
agreed on. It changes only at an exchange, and so is the same on every rank.

- If a collective is the one that came here last time, the rank goes ahead. It adds the topic to its *trail*, the list
  of the collectives that it has started since the last exchange.
- For any other it exchanges first. So two collectives that do not fit each other never meet.
- Each exchange compares the trails. There is one when the backward pass begins, and one when the batch is over.
- A rank that leaves the path alone waits at an exchange, while the others wait at a collective. desync.py ends that.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

MAX_NODES = 20_000  # where paths depend on the data, new ones never stop coming
FREE_PADDING = 2**16  # bytes. So many more make no difference to a collective's time.


class Mark(NamedTuple):
    """An exchange, or a collective that went without one."""

    topic: str  # must be the same on all ranks
    where: str  # the user's line, if it is in a step


@dataclass
class _Node:
    """A collective, and those that have followed it."""

    size: int = 0  # bytes, with any padding
    children: dict[Hashable, "_Node"] = field(default_factory=dict)  # by kind
    expected: Hashable = None  # the kind that followed last time

    def has_room_for(self, size: int, may_pad: bool) -> bool:
        if size == self.size:
            return True
        return may_pad and size < self.size <= 2 * size + FREE_PADDING


class Paths:
    """One rank's tree, and its place there. `Group.announce` says what `kind`, `size` and `may_pad` are."""

    def __init__(self) -> None:
        self.trail: list[Mark] = []
        self._roots: dict[Hashable, _Node] = {}  # by the key of a batch
        self._node = _Node()  # of the last collective
        self._node_count = 0
        self._is_followed = False
        self._checks_whole_batch = True
        self._checks_next = False

    def begin_batch(self, key: Hashable, is_checked: bool) -> None:
        """Go to the root for `key`, which batches share if they tend to make the same collectives.

        In a batch that `is_checked`, every collective has its exchange.
        """
        if self._node_count > MAX_NODES:
            self._roots.clear()
            self._node_count = 0
        self._node = self._roots.setdefault(key, _Node())
        self._checks_whole_batch = is_checked

    @contextmanager
    def followed(self, is_followed: bool = True) -> Iterator[None]:
        """Wrap a step, in which all ranks run the same code. A collective outside one always has its exchange."""
        outer = self._is_followed
        self._is_followed = is_followed
        try:
            yield
        finally:
            self._is_followed = outer

    def check_next(self) -> None:
        """Have an exchange before the next collective, at which a rank that is still in a hook can make a request."""
        self._checks_next = True

    def note_exchange(self) -> None:
        self.trail = []
        self._checks_next = False

    def advance(self, kind: Hashable, size: int, may_pad: bool, mark: Mark) -> int | None:
        """Move on to the expected collective, and return the size that it must have. None if it needs an exchange."""
        if not self._is_followed or self._checks_whole_batch or self._checks_next:
            return None
        if kind != self._node.expected:
            return None
        following = self._node.children[kind]
        if not following.has_room_for(size, may_pad):
            return None
        self._node = following
        self.trail.append(mark)
        return following.size

    def learn(self, kind: Hashable, size: int, may_pad: bool) -> None:
        """Move on to a collective that all ranks have just agreed on, and expect it here next time."""
        if not self._is_followed:
            return
        if kind not in self._node.children:
            self._node.children[kind] = _Node(size)
            self._node_count += 1
        self._node.expected = kind
        self._node = self._node.children[kind]
        if self._node.has_room_for(size, may_pad):
            return
        self._node.size = size
        if may_pad:
            # A size that has varied will again, so it gets a quarter more. That keeps it a multiple of 16.
            self._node.size += size // 64 * 16 + 1024


def describe_desync(topics: Sequence[str], lines: Sequence[str]) -> str:
    """The error for ranks that are at different places. Takes each rank's topic, and its line if it is in a step."""
    places = "; ".join(f"rank {rank} is at {line or topics[rank]}" for rank, line in enumerate(lines))
    if any(lines):
        advice = (
            "In a step, every rank must use the batch's tensors and draw random numbers in the same order. Call "
            "lockstep.gather_rows on a tensor before a branch on the rank reads it, and sort a set before a loop."
        )
    else:
        advice = "Call save_checkpoint, all_gather, barrier and trainer.log_dir on every rank, and not inside a step."
    return f"The ranks took different paths: {places}. {advice}"
