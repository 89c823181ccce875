"""The check that all ranks are at the same place in a step.

Note [Handshakes]: a collective that one rank skips hangs, and two that are swapped mix up their tensors. So the
ranks compare three hashes for each, at once or later, as Note [Known paths] says:

    op_hash               the calls, numbers and weights that led to the tensor
    backward_order_hash   the order in which collectives were set up for the backward pass
    (the third)           the states of torch's generators, the CPU's and the GPU's
"""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from lockstep.sharding.lines import user_line

T = TypeVar("T")


class Peers(Protocol):
    """The other ranks. `distributed.Group` is the one implementation."""

    rank: int
    size: int

    def all_gather_object(self, topic: str, value: Any = None, where: str = "") -> list[Any]: ...
    def request(self, kind: str, wanted: Any) -> None: ...
    def announce(self, kind: tuple, topic: str, where: str, size: int = 0, may_pad: bool = False) -> int: ...
    def all_gather(self, tensor: Tensor) -> Tensor: ...
    def broadcast_bytes(self, message: Tensor, source: int) -> None: ...
    def start_sum(self, tensor: Tensor) -> Callable[[], None]: ...
    def sum_in_order(self, terms: list[Tensor]) -> Tensor: ...


class SyncCheck:
    """Keeps the hashes of Note [Handshakes]. Others may read `op_hash`, and change nothing but through the methods."""

    def __init__(self, peers: Peers | None, device: torch.device) -> None:
        self._peers = peers
        self._device = device
        self.is_sealed = False  # a segment is being recorded, in which no value may pass between shards
        self.reset()

    def reset(self) -> None:
        """Call before each batch."""
        self.op_hash = 0
        self._backward_order_hash = 0
        self.calls = 0
        self.collectives = 0

    def begin_op(self, *marks: int) -> None:
        """Start the hash of a call, from numbers that identify it and are the same on every rank."""
        self.op_hash = hash(marks)
        self.calls += 1

    def extend_op(self, mark: int) -> None:
        """Add one more of the call's operands."""
        self.op_hash = hash((self.op_hash, mark))

    def hash_of_result(self) -> int:
        """A hash for the call's next result."""
        self.op_hash += 1
        return self.op_hash

    def note_backward_collective(self) -> int:
        """Record that this call's backward pass has a collective. Returns the mark that identifies it there."""
        self._backward_order_hash = hash((self._backward_order_hash, self.op_hash))
        return self.op_hash

    @contextmanager
    def aside(self) -> Iterator[None]:
        """For work in the middle of a call, which must leave that call's hash as it was."""
        op_hash = self.op_hash
        try:
            yield
        finally:
            self.op_hash = op_hash

    @contextmanager
    def sealed(self) -> Iterator[None]:
        """Meanwhile a collective raises, and afterwards the hashes are as they were."""
        before = dict(vars(self))
        self.is_sealed = True
        try:
            yield
        finally:
            vars(self).update(before)

    def check_unsealed(self) -> None:
        if self.is_sealed:
            raise RuntimeError("A collective cannot be compiled.")

    def announce(self, kind: tuple, line: str = "", size: int = 0, may_pad: bool = False) -> int:
        """Call before a collective. The run stops, with each rank's line, unless all do the same with the same tensor.

        Two collectives of one `kind` and `size` must fit each other. Returns the size to use, which with `may_pad` can
        be larger.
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
        return f"{hash((self.op_hash, self._backward_order_hash, *self._generator_states())):x}"

    def _generator_states(self) -> list[int]:
        states = [zlib.crc32(torch.get_rng_state().numpy().data)]
        if self._device.type == "cuda":
            generator = torch.cuda.default_generators[self._device.index]
            states += [generator.initial_seed(), generator.get_offset()]
        return states
