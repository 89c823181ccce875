"""Joins what a function or a collate function returned for each shard into the whole batch's value.

The tensors stay where they are. The ranks swap outlines, in which a `Slot` stands for each tensor.
"""

import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from copy import copy
from typing import Any, NamedTuple

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from lockstep.sharding import aliases, strides
from lockstep.sharding.communication import collectives
from lockstep.sharding.lifetime import NeedsWhole
from lockstep.sharding.local_map.declarations import Declared, Formula, Total
from lockstep.sharding.mesh import Mesh
from lockstep.sharding.tensor import from_local

SMALL = 256  # elements of a sample's tensor that travels with the outline


@dataclasses.dataclass(frozen=True)
class Slot:
    number: int  # among its shard's tensors
    shape: tuple[int, ...]
    dtype: torch.dtype
    on_host: bool
    tracked: bool  # it has a gradient
    order: tuple[int, ...]
    value: Tensor | None


class Alias(NamedTuple):
    """A field that is a view of a tensor with the same rows. See aliases.py."""

    base: Any  # that tensor, or its Slot
    place: aliases.RowView


class Outline(NamedTuple):
    shard_id: int
    rows: int
    value: Any


def with_aliases(batch: Any) -> Any:
    """One shard's batch, with an `Alias` for each field that shares its memory with another."""
    tensors: list[Tensor] = []
    apply_to_collection(batch, Tensor, tensors.append, allow_frozen=True)
    found: dict[int, Alias] = {}
    for group in aliases.sharing_memory(tensors):
        common = aliases.common_base(group)
        if common is None:
            raise NeedsWhole("some of its tensors share memory across samples")
        found |= {id(x): Alias(common[0], place) for x, place in zip(group, common[1], strict=True)}
    return apply_to_collection(batch, Tensor, lambda x: found.get(id(x), x), allow_frozen=True) if found else batch


def outline(value: Any, tensors: list[Tensor], with_small: bool) -> Any:
    """Appends the value's tensors to the list. One that appears twice has the same Slot both times."""
    slots: dict[int, Slot] = {}

    def slot(x: Tensor) -> Any:
        if id(x) not in slots:
            slots[id(x)] = new_slot(x)
        return slots[id(x)]

    def new_slot(x: Tensor) -> Any:
        if type(x) is Declared:
            return outline(x.recipe, tensors, False)
        if x.layout != torch.strided:
            raise NeedsWhole("it returns a sparse tensor")
        if type(x) not in (Tensor, torch.nn.Parameter):  # a sharded tensor could not be of that class too
            raise NeedsWhole(f"it returns a {type(x).__name__}")
        tensors.append(x)
        travels = with_small and x.is_cpu and not x.requires_grad and x.numel() <= SMALL
        order = tuple(range(x.ndim) if x.is_contiguous() or 0 in x.stride() else strides.order_of(x.stride()))
        return Slot(len(tensors) - 1, tuple(x.shape), x.dtype, x.is_cpu, x.requires_grad, order, x if travels else None)

    return apply_to_collection(value, Tensor, slot, allow_frozen=True)


class Joiner:
    """`tensors` are those of this process's shards. `tie` links a shard to the graph of the whole call."""

    def __init__(self, mesh: Mesh, tensors: dict[int, list[Tensor]], tie: Callable = lambda shard: shard) -> None:
        self.mesh = mesh
        self.tensors = tensors
        self.tie = tie
        self._joined: dict[tuple, Tensor] = {}  # so that a tensor which appears twice is one tensor again

    def join(self, outlines: list[Outline], lists_are_fields: bool = False, is_outermost: bool = True) -> Any:
        """The outlines are those of all shards that have rows."""
        values = [each.value for each in outlines]
        first = values[0]

        def inner(items: Any) -> Any:
            pairs = zip(outlines, items, strict=True)
            return self.join([each._replace(value=item) for each, item in pairs], lists_are_fields, False)

        if any(type(value) is not type(first) for value in values):
            raise NeedsWhole("it returns different kinds of value for different shards")
        if type(first) is Slot:
            return self._rows(outlines) if first.shape else self._total(outlines, [each.rows for each in outlines])
        if type(first) is Alias:
            if any(value.place != first.place for value in values):
                raise NeedsWhole("its rows differ between shards")
            return first.place.of(inner([value.base for value in values]))
        if type(first) is Total:
            counts = None if first.weight is None else [value.weight for value in values]
            weights = counts if counts is None or any(counts) else [each.rows for each in outlines]
            return self._total([each._replace(value=each.value.value) for each in outlines], weights)
        if type(first) is Formula:
            args = self.join([each._replace(value=each.value[1:]) for each in outlines], True)
            return first.function(*args[0], **args[1])
        if isinstance(first, Mapping) or (dataclasses.is_dataclass(first) and not isinstance(first, type)):
            tables: Any = values if isinstance(first, Mapping) else list(map(vars, values))
            if any(table.keys() != tables[0].keys() for table in tables):
                raise NeedsWhole("it returns different keys for different shards")
            joined = {key: inner([table[key] for table in tables]) for key in tables[0]}
            if isinstance(first, Mapping) and not isinstance(first, MutableMapping):
                return type(first)(joined)  # type: ignore[call-arg]
            result: Any = copy(first)
            for key, item in joined.items():
                (result if isinstance(first, Mapping) else vars(result))[key] = item
            return result
        if isinstance(first, list | tuple):
            if not _are_fields(outlines, lists_are_fields, is_outermost):
                return type(first)(self._owned(item, each.shard_id) for each in outlines for item in each.value)
            fields = list(map(inner, zip(*values, strict=True)))
            return type(first)(*fields) if hasattr(first, "_fields") else type(first)(fields)
        if all((value == first) is True for value in values):
            return first
        if type(first) is float:
            return sum(each.value * each.rows for each in outlines) / sum(each.rows for each in outlines)
        raise NeedsWhole(f"it returns a {type(first).__name__} that differs between shards")

    def _shards(self, slots: dict[int, Slot], blank: tuple[int, ...]) -> list[Tensor]:
        like, tracked = next(iter(slots.values())), any(slot.tracked for slot in slots.values())
        homes = self.mesh.devices_for(torch.device("cpu") if like.on_host else self.mesh.device)
        shards = [
            self.tensors[shard_id][slots[shard_id].number]
            if shard_id in slots
            else torch.zeros(blank, dtype=like.dtype, device=home)
            for shard_id, home in zip(self.mesh.local_ids, homes, strict=True)
        ]
        return list(map(self.tie, shards)) if tracked else shards

    def _cut(self, slots: dict[int, Slot], shard_dim: int) -> Tensor:
        key = tuple((shard_id, slot.number) for shard_id, slot in slots.items())
        if key in self._joined:
            return self._joined[key]
        like = next(iter(slots.values()))
        runs = tuple(
            slots[shard_id].shape[shard_dim] if shard_id in slots else 0 for shard_id in range(self.mesh.shard_count)
        )
        shards = self._shards(slots, (*like.shape[:shard_dim], 0, *like.shape[shard_dim + 1 :]))
        x = from_local(shards, shard_dim, self.mesh.partition(runs), like.order)
        self._joined[key] = x if sum(runs) > 1 else collectives.all_gather(x)
        return self._joined[key]

    def _rows(self, outlines: list[Outline]) -> Tensor:
        kinds = {(each.value.shape[1:], each.value.dtype) for each in outlines}
        if len(kinds) > 1:
            found = " and ".join(sorted(f"{list(shape)} of {dtype}" for shape, dtype in kinds))
            raise NeedsWhole(f"its rows differ between shards: {found}")
        return self._cut({each.shard_id: each.value for each in outlines}, 0)

    def _total(self, outlines: list[Outline], weights: list | None) -> Tensor:
        """A sum, or a mean with these weights. A term without weight is left out, since it may be NaN."""
        shares = {
            each.shard_id: 1 if weights is None else weights[at] / sum(weights) for at, each in enumerate(outlines)
        }
        slots = {each.shard_id: each.value for each in outlines if shares[each.shard_id]}
        shards = self._shards(slots, outlines[0].value.shape)
        scaled = [
            shard * shares.get(shard_id, 0.0) for shard_id, shard in zip(self.mesh.local_ids, shards, strict=True)
        ]
        self.mesh.sync.extend_op(1)
        return collectives.all_reduce(self.mesh, shards if weights is None else scaled)

    def _owned(self, item: Any, shard_id: int) -> Any:
        """One sample's item. Its tensors are cut so that their shard has all of them."""

        def tensor(slot: Slot) -> Tensor:
            if slot.value is not None:
                return slot.value
            if not slot.shape:
                return self._total([Outline(shard_id, 1, slot)], None)
            return self._cut({shard_id: slot}, next((dim for dim, size in enumerate(slot.shape) if size > 1), 0))

        def owned(x: Slot | Alias) -> Tensor:
            if isinstance(x, Alias):
                raise NeedsWhole("some tensors of a sample share memory")
            return tensor(x)

        return apply_to_collection(item, (Slot, Alias), owned, allow_frozen=True)


def _are_fields(outlines: list[Outline], lists_are_fields: bool, is_outermost: bool) -> bool:
    """Whether a sequence is like `[inputs, labels]`, and not one with an item for each sample."""
    first = outlines[0].value
    if any(len(each.value) != len(first) for each in outlines) or (first and isinstance(first[0], str | bytes)):
        return False
    if lists_are_fields or hasattr(first, "_fields") or any(len(each.value) != each.rows for each in outlines):
        return True
    # As many items as samples. They are fields of a returned tuple, or if each has the rows and they are not alike.
    items = [item.base if type(item) is Alias else item for item in first]
    sizes = {
        (item.shape[:1] if type(item) is Slot else (len(item),) if isinstance(item, list | tuple) else ())
        for item in items
    }
    kinds = {(len(item.shape), item.dtype) if type(item) is Slot else type(item) for item in items}
    is_pair = isinstance(first, tuple) and is_outermost
    return is_pair or (sizes == {(len(first),)} and (len(kinds) > 1 or Alias in map(type, first)))
