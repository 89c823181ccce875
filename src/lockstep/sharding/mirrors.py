"""Copies that stand for another tensor's memory.

Note [Writes without a version]: autograd saves tensors by reference, and a write through `.data`, NumPy or a custom
kernel raises no version. So on one device the backward pass sees such a write, and some programs count on that. Here
autograd may have saved a copy: a shard of a tensor that has since been replicated, or a copy on another GPU. Those are
brought up to date before each backward pass. After an ordinary write, one device refuses the pass, so nothing is done.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor, UntypedStorage

from lockstep.sharding.memory import Geometry, has_plain_memory, tensors_on

if TYPE_CHECKING:
    from lockstep.sharding.mesh import Partition


class _Mirror(NamedTuple):
    original: Tensor
    version: int
    select: Callable[[Tensor], Tensor] | None  # the part of the original that was copied
    storage: weakref.ref[UntypedStorage]  # of the copy, which lives on only if autograd or a wrapper holds it
    geometry: Geometry

    def refresh(self) -> None:
        storage = self.storage()
        if storage is not None and self.original._version == self.version:
            self.geometry.within(storage).copy_(self.select(self.original) if self.select else self.original)


class Mirrors:
    """The copies of one batch."""

    def __init__(self) -> None:
        self._mirrors: dict[int, _Mirror] = {}  # in the order of their making, so a copy of a copy comes later
        self._count = 0

    def add(self, original: Tensor, copies: Sequence[Tensor]) -> None:
        """Note copies of a whole tensor."""
        self._add(original, copies, [None] * len(copies))

    def add_shards(self, whole: Tensor, shards: Sequence[Tensor], dim: int, partition: Partition) -> None:
        """Note copies of a tensor's local shards."""
        self._add(whole, shards, [partial(partition.local_slice, dim=dim, at=at) for at in range(len(shards))])

    def _add(self, original: Tensor, copies: Sequence[Tensor], selectors: Sequence[Callable | None]) -> None:
        if not has_plain_memory(original) or original.is_inference():
            return
        original = original.detach()
        for copy, select in zip(copies, selectors, strict=True):
            if has_plain_memory(copy) and copy.untyped_storage() is not original.untyped_storage():
                self._count += 1
                storage = weakref.ref(copy.untyped_storage(), partial(self._mirrors.pop, self._count))
                self._mirrors[self._count] = _Mirror(original, original._version, select, storage, Geometry.of(copy))

    def refresh(self) -> None:
        for mirror in list(self._mirrors.values()):
            mirror.refresh()
        self.release_unshared(refresh=False)

    def release_unshared(self, refresh: bool = True) -> None:
        """Free the originals that nobody else holds, and so nobody can write to any more."""
        for key, mirror in list(self._mirrors.items()):
            if tensors_on(mirror.original.untyped_storage()) == 1:
                if refresh:
                    mirror.refresh()
                self._mirrors.pop(key, None)

    def clear(self) -> None:
        self._mirrors.clear()
