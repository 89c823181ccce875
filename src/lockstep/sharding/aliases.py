"""Fields of a batch that are views of one tensor, such as `tokens[:, :-1]` and `tokens[:, 1:]`.

A write to one changes the other. So what they are views of is sharded, and they are made views of that again.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from lockstep.sharding import strides, views
from lockstep.sharding.memory import Geometry, has_plain_memory
from lockstep.sharding.tensor import Sharded, Source, wrap


class RowView(NamedTuple):
    """Where a field's row lies within a row of its base."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def of(self, base: Tensor) -> Tensor:
        """The field. `base` has two dimensions, and may be sharded along the first."""
        if type(base) is not Sharded:
            return _as_field(base, self)
        shards = [_as_field(shard, self) for shard in base.local_shards]
        shape = (len(base), *self.shape)
        steps: tuple[int, ...] | None = (base.shape[1], *self.strides)
        if steps == strides.dense(shape, range(len(shape))):
            steps = None
        return views.note_view(wrap(shards, 0, base.partition, shape, steps), Source(base, _as_field, (self,), {}))


def _as_field(base: Tensor, view: RowView) -> Tensor:
    shape = (len(base), *view.shape)
    return base.as_strided(shape, (base.shape[1], *view.strides), base.storage_offset() + view.offset)


def sharing_memory(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    """The groups of tensors whose stretches of memory overlap. Each tensor is in at most one."""
    by_storage = defaultdict(list)
    for x in {id(x): x for x in tensors}.values():
        if has_plain_memory(x) and x.numel():
            by_storage[x.untyped_storage()].append(x)
    groups = [[x for x in same if any(_overlap(x, y) for y in same if y is not x)] for same in by_storage.values()]
    return [group for group in groups if group]


def _overlap(one: Tensor, other: Tensor) -> bool:
    start, stop = bytes_of(one)
    other_start, other_stop = bytes_of(other)
    return start < other_stop and other_start < stop


def bytes_of(x: Tensor) -> tuple[int, int]:
    start = int(x.storage_offset())
    return start * x.itemsize, (start + strides.extent(x.shape, x.stride())) * x.itemsize


def common_base(group: Sequence[Tensor]) -> tuple[Tensor, list[RowView]] | None:
    """A tensor with a row for each of the group's rows, and each member's place in it. None if their rows mix."""
    first = group[0]
    if any(not x.ndim or x.requires_grad or (x.dtype, len(x)) != (first.dtype, len(first)) for x in group):
        return None
    start = min(int(x.storage_offset()) for x in group)
    places = [RowView(int(x.storage_offset()) - start, tuple(x.shape[1:]), x.stride()[1:]) for x in group]
    width = max(place.offset + strides.extent(place.shape, place.strides) for place in places)
    step = first.stride(0)
    if len(first) > 1 and (width > step or any(x.stride(0) != step for x in group)):
        return None
    base = Geometry(first.dtype, start, (len(first), width), (step, 1)).within(first.untyped_storage())
    return base.contiguous(), places
