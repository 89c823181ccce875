"""Keeps the copies that autograd has saved up to date with their originals. Such a pair is a mirror.

Note [Writes without a version]: autograd saves tensors by reference, and a write through `.data`, NumPy or a custom
kernel raises no version. So on one device the backward pass sees such a write, and some programs count on that. Here
autograd may have saved a copy: a shard, a gathered tensor, or a copy on another GPU. Those are brought up to date
before each backward pass. After an ordinary write, one device refuses the pass, so nothing is done.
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


class Copy(NamedTuple):
    """A copy of a part of a tensor. It is not kept alive, so it lasts only if autograd or a wrapper holds it."""

    storage: weakref.ref[UntypedStorage]
    geometry: Geometry
    steps: Sequence[Callable[[Tensor], Tensor]]  # that lead from the original to that part

    @classmethod
    def of(cls, copy: Tensor, *steps: Callable[[Tensor], Tensor]) -> Copy:
        """`steps` are the calls that give the copy's values from the original. Without any, it is a copy of all."""
        return cls(weakref.ref(copy.untyped_storage()), Geometry.of(copy), steps)


class _Mirror(NamedTuple):
    original: Tensor
    version: int  # of the original, when it was copied
    copy: Copy
    on_release: weakref.ref[UntypedStorage]  # drops the mirror when the copy is freed

    def refresh(self) -> None:
        """Copy the original's values again, unless the copy is gone or the original has had an ordinary write."""
        storage = self.copy.storage()
        if storage is None or self.original._version != self.version:
            return
        values = self.original
        for step in self.copy.steps:
            values = step(values)
        self.copy.geometry.within(storage).copy_(values)


class Mirrors:
    """The mirrors of one batch."""

    def __init__(self) -> None:
        self._mirrors: dict[int, _Mirror] = {}  # in the order of their making, so a copy of a copy comes later
        self._last_key = 0

    def add_replicas(self, original: Tensor, replicas: Sequence[Tensor]) -> None:
        """Note copies of the whole tensor, on other GPUs."""
        self.add(original, [Copy.of(replica) for replica in replicas if has_plain_memory(replica)])

    def add_shards(
        self, whole: Tensor, shards: Sequence[Tensor], dim: int, partition: Partition, more: Sequence[Copy] = ()
    ) -> None:
        """Note the local shards of `whole` along `dim`, and any `more` copies of it."""
        copies = []
        for local_index, shard in enumerate(shards):
            if has_plain_memory(shard):
                copies.append(Copy.of(shard, partial(partition.local_slice, dim=dim, at=local_index)))
        self.add(whole, [*copies, *more])

    def add(self, original: Tensor, copies: Sequence[Copy]) -> None:
        if not has_plain_memory(original) or original.is_inference():
            return
        original = original.detach()  # shares the memory and the version, and does not keep the graph alive
        for copy in copies:
            storage = copy.storage()
            if storage is None or storage is original.untyped_storage():  # a view needs no refreshing
                continue
            self._last_key += 1
            on_release = weakref.ref(storage, partial(self._mirrors.pop, self._last_key))
            self._mirrors[self._last_key] = _Mirror(original, original._version, copy, on_release)

    def refresh(self) -> None:
        """Bring all copies up to date. Call before a backward pass."""
        for mirror in list(self._mirrors.values()):  # a list, since a copy may be freed meanwhile
            mirror.refresh()
        self.release_unshared(refresh=False)

    def release_unshared(self, refresh: bool = True) -> None:
        """Free the originals that nobody else holds, and so nobody can write to any more.

        With `refresh`, their copies first get any write that has already happened.
        """
        for key, mirror in list(self._mirrors.items()):
            if tensors_on(mirror.original.untyped_storage()) == 1:
                if refresh:
                    mirror.refresh()
                self._mirrors.pop(key, None)

    def forget(self, copies: Sequence[Tensor]) -> None:
        """Stop refreshing these copies, which have values of their own now."""
        storages = [copy.untyped_storage() for copy in copies]
        for key, mirror in list(self._mirrors.items()):
            if mirror.copy.storage() in storages:
                self._mirrors.pop(key, None)

    def clear(self) -> None:
        self._mirrors.clear()
