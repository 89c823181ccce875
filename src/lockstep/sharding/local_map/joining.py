"""Joins what a function or a collate function returned for each shard into the whole batch's value.

each shard returns                      the whole batch's value
a tensor with dimensions                a sharded tensor, with the shards' rows end to end
a scalar tensor or a float              the mean, weighted by the shards' numbers of samples
`summed(x)` or `mean_over(x, count)`    the sum, or the mean weighted by the counts
a list with an item for each sample     the lists end to end
a mapping, dataclass or list of fields  the same container, with each field joined
anything else                           that value, which must be equal for all shards
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lockstep import trees
from lockstep.sharding.communication import collectives
from lockstep.sharding.lifetime import NeedsWhole
from lockstep.sharding.local_map.declarations import Formula, Total
from lockstep.sharding.local_map.outlines import Alias, Outline, Slot
from lockstep.sharding.mesh import Mesh
from lockstep.sharding.tensor import from_local

Slots = dict[int, Slot]  # of one tensor, by the id of each shard that has a part of it


class Joiner:
    """Joins the shards' outlines. All ranks do so together, from the same outlines.

    tensors: those that the Slots of this process's shards stand for, by shard id.
    tie: links a shard that has a gradient to the graph of the whole call. See Note [One graph on all ranks].
    """

    def __init__(
        self, mesh: Mesh, tensors: dict[int, list[Tensor]], tie: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        self._mesh = mesh
        self._tensors = tensors
        self._tie = tie
        # So that a tensor which appears twice is one tensor again. A key has the shard id and number of each Slot.
        self._joined: dict[tuple[tuple[int, int], ...], Tensor] = {}

    def join(self, outlines: list[Outline], lists_are_fields: bool = False, is_outermost: bool = True) -> Any:
        """Return the whole batch's value, from the outlines of all shards that have rows. Raises NeedsWhole.

        lists_are_fields: the caller knows that lists hold fields, as those of torch's collate function do.
        """
        first = outlines[0].value
        if any(type(each.value) is not type(first) for each in outlines):
            raise NeedsWhole("it returns different kinds of value for different shards")
        if type(first) is Slot and first.shape:
            return self._join_rows(outlines)
        if type(first) is Slot:
            return self._reduce(outlines, weights=[each.rows for each in outlines])
        if type(first) is Alias:
            return self._join_aliases(outlines)
        if type(first) is Total:
            return self._join_totals(outlines)
        if type(first) is Formula:
            arguments = [(each.value.args, each.value.kwargs) for each in outlines]
            args, kwargs = self._join_field(outlines, arguments, lists_are_fields=True)
            return first.function(*args, **kwargs)
        if isinstance(first, Mapping):
            return self._join_by_key(outlines, [each.value for each in outlines], lists_are_fields)
        if dataclasses.is_dataclass(first) and not isinstance(first, type):
            return self._join_by_key(outlines, [vars(each.value) for each in outlines], lists_are_fields)
        if isinstance(first, list | tuple):
            return self._join_sequences(outlines, lists_are_fields, is_outermost)
        return _join_plain_values(outlines)

    # Containers

    def _join_field(self, outlines: list[Outline], values: Iterable[object], lists_are_fields: bool) -> Any:
        """Join one part of the outlines. `values` has that part for each of them."""
        return self.join(_with_values(outlines, values), lists_are_fields, is_outermost=False)

    def _join_by_key(
        self, outlines: list[Outline], tables: Sequence[Mapping[str, object]], lists_are_fields: bool
    ) -> object:
        if any(table.keys() != tables[0].keys() for table in tables):
            raise NeedsWhole("it returns different keys for different shards")
        joined = {}
        for key in tables[0]:
            joined[key] = self._join_field(outlines, [table[key] for table in tables], lists_are_fields)
        return trees.with_children(outlines[0].value, joined)

    def _join_sequences(self, outlines: list[Outline], lists_are_fields: bool, is_outermost: bool) -> object:
        first = outlines[0].value
        values = [each.value for each in outlines]
        is_returned_tuple = is_outermost and isinstance(first, tuple)  # as in `return loss, logits`
        if _holds_fields(outlines, is_expected=lists_are_fields or is_returned_tuple):
            fields = [self._join_field(outlines, field, lists_are_fields) for field in zip(*values, strict=True)]
            return trees.with_children(first, dict(enumerate(fields)))
        items = []
        for each in outlines:
            items += [self._sample_item(item, each.shard_id) for item in each.value]
        return type(first)(items)

    def _sample_item(self, item: object, shard_id: int) -> object:
        """Return one sample's item of a list, with tensors in place of its Slots."""
        if trees.leaves(Alias, item):
            raise NeedsWhole("some tensors of a sample share memory")
        return trees.map_leaves(Slot, lambda slot: self._sample_tensor(slot, shard_id), item)

    # Tensors

    def _sample_tensor(self, slot: Slot, shard_id: int) -> Tensor:
        """Return a tensor of one sample. Unless it is small, it is sharded so that its own shard has all of it."""
        if slot.value is not None:
            return slot.value
        if not slot.shape:
            return self._reduce([Outline(shard_id, 1, slot)], weights=None)
        long_dims = [dim for dim, size in enumerate(slot.shape) if size > 1]
        return self._concatenate({shard_id: slot}, long_dims[0] if long_dims else 0)

    def _join_rows(self, outlines: list[Outline]) -> Tensor:
        slots: Slots = {each.shard_id: each.value for each in outlines}
        kinds = {(slot.shape[1:], slot.dtype) for slot in slots.values()}
        if len(kinds) > 1:
            found = " and ".join(sorted(f"{list(shape)} of {dtype}" for shape, dtype in kinds))
            raise NeedsWhole(f"its rows differ between shards: {found}")
        return self._concatenate(slots, 0)

    def _join_aliases(self, outlines: list[Outline]) -> Tensor:
        place = outlines[0].value.place
        if any(each.value.place != place for each in outlines):
            raise NeedsWhole("its rows differ between shards")
        base = self.join(_with_values(outlines, [each.value.base for each in outlines]))
        return place.of(base)

    def _join_totals(self, outlines: list[Outline]) -> Tensor:
        terms = _with_values(outlines, [each.value.value for each in outlines])
        if outlines[0].value.weight is None:
            return self._reduce(terms, weights=None)
        counts = [each.value.weight for each in outlines]
        if not any(counts):  # a mean over nothing, whose weights would add up to zero
            counts = [each.rows for each in outlines]
        return self._reduce(terms, weights=counts)

    def _concatenate(self, slots: Slots, shard_dim: int) -> Tensor:
        """Return the tensor whose shards are those of these Slots. The other shards are empty."""
        key = tuple((shard_id, slot.number) for shard_id, slot in slots.items())
        if key in self._joined:
            return self._joined[key]
        runs = [0] * self._mesh.shard_count
        for shard_id, slot in slots.items():
            runs[shard_id] = slot.shape[shard_dim]
        like = next(iter(slots.values()))
        empty_shape = list(like.shape)
        empty_shape[shard_dim] = 0

        shards = self._local_shards(slots, empty_shape)
        sharded = from_local(shards, shard_dim, self._mesh.partition(tuple(runs)), like.order)
        # A sharded dimension is at least two long.
        self._joined[key] = sharded if sum(runs) > 1 else collectives.all_gather(sharded)
        return self._joined[key]

    def _reduce(self, outlines: list[Outline], weights: Sequence[float] | None) -> Tensor:
        """Return the sum of the shards' terms, or their mean with these weights."""
        slots: Slots = {each.shard_id: each.value for each in outlines}
        shape = outlines[0].value.shape
        if weights is None:
            terms = self._local_shards(slots, shape)
        else:
            shares = {shard_id: weight / sum(weights) for shard_id, weight in zip(slots, weights, strict=True)}
            # A term without weight is left out, since it may be NaN.
            counted = {shard_id: slot for shard_id, slot in slots.items() if shares[shard_id]}
            shards = zip(self._mesh.local_ids, self._local_shards(counted, shape), strict=True)
            terms = [shard * shares.get(shard_id, 0.0) for shard_id, shard in shards]
        self._mesh.sync.extend_op(1)
        return collectives.all_reduce(self._mesh, terms)

    def _local_shards(self, slots: Slots, missing_shape: Sequence[int]) -> list[Tensor]:
        """Return each local shard's tensor. A shard that has no Slot gets zeros of `missing_shape`."""
        like = next(iter(slots.values()))
        devices = self._mesh.devices_for(torch.device("cpu") if like.is_cpu else self._mesh.device)
        shards = []
        for shard_id, device in zip(self._mesh.local_ids, devices, strict=True):
            if shard_id in slots:
                shards.append(self._tensors[shard_id][slots[shard_id].number])
            else:
                shards.append(torch.zeros(missing_shape, dtype=like.dtype, device=device))
        if self._tie is not None and any(slot.requires_grad for slot in slots.values()):
            return [self._tie(shard) for shard in shards]
        return shards


def _with_values(outlines: list[Outline], values: Iterable[object]) -> list[Outline]:
    return [each._replace(value=value) for each, value in zip(outlines, values, strict=True)]


def _join_plain_values(outlines: list[Outline]) -> object:
    first = outlines[0].value
    if all((each.value == first) is True for each in outlines):  # an array's `==` gives an array
        return first
    if type(first) is float:
        return sum(each.value * each.rows for each in outlines) / sum(each.rows for each in outlines)
    raise NeedsWhole(f"it returns a {type(first).__name__} that differs between shards")


def _holds_fields(outlines: list[Outline], is_expected: bool) -> bool:
    """Whether the shards' sequences are like `[inputs, labels]`. `is_expected`: where they come from suggests so."""
    first = outlines[0].value
    if hasattr(first, "_fields"):
        return True
    if first and isinstance(first[0], str | bytes):  # torch's collate function leaves the samples' texts in a list
        return False
    if is_expected:
        return all(len(each.value) == len(first) for each in outlines)
    parts = [_without_aliases(each.value) for each in outlines]
    has_aliases = any(type(item) is Alias for item in first)  # only fields can be views of one tensor
    return trees.holds_fields(parts, [each.rows for each in outlines], if_unsure=has_aliases)


def _without_aliases(items: Sequence[object]) -> list[object]:
    return [item.base if type(item) is Alias else item for item in items]
