"""The check that all ranks are at the same place in a step.

Note [Handshakes]: a collective that one rank skips hangs, and two that are swapped mix up their tensors. So the
ranks compare three hashes for each, at once or later, as Note [Known paths] says:

    op_hash               the calls, numbers and weights that led to the tensor
    backward_order_hash   the order in which collectives were set up for the backward pass
    the generators        the states of torch's random generators, the CPU's and the GPU's
"""

import zlib
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from lockstep.sharding.lines import user_line

T = TypeVar("T")


class Peers(Protocol):
    """The other ranks. `distributed.Group` is the one implementation."""

    rank: int
    size: int

    def all_gather_object(self, topic: str, value: T, where: str = "") -> list[T]:
        """Every rank's value. All must give the same `topic`. `where` is the user's line, for the error."""

    def request(self, kind: str, wanted: object) -> None:
        """Have all ranks run the handler for `kind` together. See Note [Outside a step]."""

    def announce(self, kind: tuple[Hashable, ...], topic: str, where: str, size: int = 0, may_pad: bool = False) -> int:
        """See `SyncCheck.announce`."""

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, stacked."""

    def broadcast_bytes(self, message: Tensor, source: int) -> None:
        """Overwrite a tensor with that of rank `source`."""

    def all_reduce_async(self, tensor: Tensor) -> Callable[[], None]:
        """Start an all-reduce in place. Returns the function that waits for it."""

    def all_reduce_in_order(self, terms: list[Tensor]) -> Tensor:
        """All ranks' terms, added from the first to the last."""


class SyncCheck:
    """Keeps the hashes of Note [Handshakes]. Others may read `op_hash`, and change nothing but through the methods."""

    def __init__(self, peers: Peers | None, device: torch.device) -> None:
        self._peers = peers
        self._device = device
        self.is_sealed = False  # no value may pass between shards, since a segment is being recorded for the compiler
        self.reset()

    def reset(self) -> None:
        """Call before each batch."""
        self.op_hash = 0
        self._backward_order_hash = 0
        self.calls = 0  # on sharded tensors, in this batch
        self.collectives = 0

    def begin_op(self, *hashes: int) -> None:
        """Start the hash of a call, from numbers that identify it and are the same on every rank."""
        self.op_hash = hash(hashes)
        self.calls += 1

    def extend_op(self, operand_hash: int) -> None:
        """Add one more operand to the hash of the call."""
        self.op_hash = hash((self.op_hash, operand_hash))

    def hash_of_result(self) -> int:
        """A hash for the call's next result."""
        self.op_hash += 1
        return self.op_hash

    def note_backward_collective(self) -> int:
        """Record that this call's backward pass has a collective. Returns the hash that identifies it there."""
        self._backward_order_hash = hash((self._backward_order_hash, self.op_hash))
        return self.op_hash

    @contextmanager
    def aside(self) -> Iterator[None]:
        """A context for other work in the middle of a call. Afterwards that call's hash is as it was."""
        op_hash = self.op_hash
        try:
            yield
        finally:
            self.op_hash = op_hash

    @contextmanager
    def sealed(self) -> Iterator[None]:
        """A context in which a collective raises. Afterwards the hashes are as they were. See Note [Segments]."""
        before = dict(vars(self))
        self.is_sealed = True
        try:
            yield
        finally:
            vars(self).update(before)

    def check_unsealed(self) -> None:
        if self.is_sealed:
            raise RuntimeError("A collective cannot be compiled.")

    def announce(self, kind: tuple[Hashable, ...], line: str = "", size: int = 0, may_pad: bool = False) -> int:
        """Call before a collective. The run stops, with each rank's line, unless all do the same with the same tensor.

        kind, size: must say enough that any two collectives which agree in them can be paired without a hang.
        may_pad: the caller can send a larger message than it needs.
        Returns the size to use, which is larger than `size` only with `may_pad`.
        """
        self.check_unsealed()
        assert self._peers is not None
        self.collectives += 1
        return self._peers.announce(kind, self._digest(), line or user_line(), size, may_pad)

    def all_gather_object(self, value: T, line: str = "") -> list[T]:
        """Every rank's value. It travels with the hashes, so this checks that the ranks are in sync too."""
        self.check_unsealed()
        if self._peers is None:
            return [value]
        self.collectives += 1
        return self._peers.all_gather_object(self._digest(), value, line or user_line())

    def _digest(self) -> str:
        """The three hashes as one string."""
        combined = hash((self.op_hash, self._backward_order_hash, *self._generator_states()))
        return f"{combined:x}"

    def _generator_states(self) -> list[int]:
        states = [zlib.crc32(torch.get_rng_state().numpy().data)]
        if self._device.type == "cuda":
            generator = torch.cuda.default_generators[self._device.index]
            states += [generator.initial_seed(), generator.get_offset()]
        return states
