"""Fields of a batch that are views of one tensor, such as `tokens[:, :-1]` and `tokens[:, 1:]`.

A write to one changes the other. So their common base is sharded, and they are made views of that again.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, UntypedStorage

from lockstep.sharding import strides, views
from lockstep.sharding.memory import Geometry, has_plain_memory
from lockstep.sharding.tensor import Sharded, Source, wrap


class RowView(NamedTuple):
    """Where a field's row lies within a row of its base."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def of(self, base: Tensor) -> Tensor:
        """Return the field, as a view of `base`. That has two dimensions, and may be sharded along the first."""
        if type(base) is not Sharded:
            return _as_field(base, self)
        shards = [_as_field(shard, self) for shard in base.local_shards]
        shape = (len(base), *self.shape)
        field_strides = (base.shape[1], *self.strides)
        is_contiguous = field_strides == strides.dense(shape, range(len(shape)))
        field = wrap(shards, 0, base.partition, shape, None if is_contiguous else field_strides)
        return views.note_view(field, Source(base, _as_field, (self,), {}))


def _as_field(base: Tensor, view: RowView) -> Tensor:
    shape = (len(base), *view.shape)
    return base.as_strided(shape, (base.shape[1], *view.strides), base.storage_offset() + view.offset)


class CommonBase(NamedTuple):
    base: Tensor  # of two dimensions, with a row for each sample
    places: list[RowView]  # of each field in it


def sharing_memory(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    """Return the groups of tensors whose stretches of memory overlap. Each tensor is in at most one."""
    distinct = {id(x): x for x in tensors}
    by_storage: defaultdict[UntypedStorage, list[Tensor]] = defaultdict(list)
    for x in distinct.values():
        if has_plain_memory(x) and x.numel():
            by_storage[x.untyped_storage()].append(x)
    groups = []
    for candidates in by_storage.values():
        group = [x for x in candidates if _overlaps_another(x, candidates)]
        if group:
            groups.append(group)
    return groups


def _overlaps_another(x: Tensor, candidates: Sequence[Tensor]) -> bool:
    for other in candidates:
        if other is x:
            continue
        start, stop = bytes_of(x)
        other_start, other_stop = bytes_of(other)
        if start < other_stop and other_start < stop:
            return True
    return False


def bytes_of(x: Tensor) -> tuple[int, int]:
    """Return where a tensor starts and stops in its storage, in bytes."""
    start = int(x.storage_offset())
    stop = start + strides.extent(x.shape, x.stride())
    return start * x.itemsize, stop * x.itemsize


def common_base(group: Sequence[Tensor]) -> CommonBase | None:
    """Return one tensor that holds all fields of a group, row by row. None if there is none, as when rows overlap."""
    first = group[0]
    for x in group:
        if x.ndim == 0 or x.requires_grad or x.dtype != first.dtype or len(x) != len(first):
            return None
    start = min(int(x.storage_offset()) for x in group)
    places = [RowView(int(x.storage_offset()) - start, tuple(x.shape[1:]), x.stride()[1:]) for x in group]
    width = max(place.offset + strides.extent(place.shape, place.strides) for place in places)
    row_stride = first.stride(0)
    if len(first) > 1 and (width > row_stride or any(x.stride(0) != row_stride for x in group)):
        return None
    geometry = Geometry(first.dtype, start, (len(first), width), (row_stride, 1))
    return CommonBase(geometry.within(first.untyped_storage()).contiguous(), places)
