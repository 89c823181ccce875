"""Describes what a function returned for one shard, without its tensors.

The tensors stay on their devices. The ranks exchange outlines, in which a `Slot` stands for each tensor, and
joining.py makes the whole batch's value from those.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lockstep import trees
from lockstep.sharding import aliases, strides
from lockstep.sharding.lifetime import NeedsWhole
from lockstep.sharding.local_map.declarations import Declared

SMALL_NUMEL = 256  # a sample's tensor up to this size travels with the outline


@dataclasses.dataclass(frozen=True)
class Slot:
    """Stands for a tensor in an outline."""

    number: int  # among its shard's tensors
    shape: tuple[int, ...]
    dtype: torch.dtype
    is_cpu: bool
    requires_grad: bool
    order: tuple[int, ...]  # of its dimensions in memory
    value: Tensor | None  # the tensor itself, if it is small


class Alias(NamedTuple):
    """A field that is a view of a tensor with the same rows. See aliases.py."""

    base: Tensor | Slot  # that tensor, or its Slot in an outline
    place: aliases.RowView


class Outline(NamedTuple):
    """One shard's result, or a part of it."""

    shard_id: int
    rows: int  # the shard's number of samples
    value: Any  # the user's containers, with a Slot for each tensor


def with_aliases(batch: object) -> object:
    """Return one shard's batch, with an `Alias` for each field that shares its memory with another."""
    alias_of: dict[int, Alias] = {}  # by the field's id
    for group in aliases.sharing_memory(trees.leaves(Tensor, batch)):
        common = aliases.common_base(group)
        if common is None:
            raise NeedsWhole("some of its tensors share memory across samples")
        for field, place in zip(group, common.places, strict=True):
            alias_of[id(field)] = Alias(common.base, place)
    if not alias_of:
        return batch
    return trees.map_leaves(Tensor, lambda x: alias_of.get(id(x), x), batch)


def outline(value: object, tensors: list[Tensor], with_small: bool) -> object:
    """Return the value with a `Slot` in place of each tensor, and append those tensors to `tensors`.

    A tensor that appears twice has the same Slot both times. With `with_small`, a small tensor travels in its Slot.
    """
    return _Outliner(tensors, with_small).outline(value)


class _Outliner:
    def __init__(self, tensors: list[Tensor], with_small: bool) -> None:
        self._tensors = tensors
        self._with_small = with_small
        self._stand_ins: dict[int, object] = {}  # by the tensor's id

    def outline(self, node: object) -> object:
        if isinstance(node, Mapping):
            return _new_mapping(node, {key: self.outline(item) for key, item in node.items()})
        if not isinstance(node, Tensor):
            return trees.map_leaves((Tensor, Mapping), self.outline, node)
        if id(node) not in self._stand_ins:
            self._stand_ins[id(node)] = self._new_stand_in(node)
        return self._stand_ins[id(node)]

    def _new_stand_in(self, x: Tensor) -> object:
        """Return a tensor's Slot, or the outline of a declared value's recipe."""
        if type(x) is Declared:
            return outline(x.recipe, self._tensors, with_small=False)
        if x.layout != torch.strided:
            raise NeedsWhole("it returns a sparse tensor")
        if type(x) not in (Tensor, torch.nn.Parameter):  # a sharded tensor could not be of that class too
            raise NeedsWhole(f"it returns a {type(x).__name__}")

        order = tuple(range(x.ndim))
        if not x.is_contiguous() and 0 not in x.stride():
            order = tuple(strides.order_of(x.stride()))
        travels = self._with_small and x.is_cpu and not x.requires_grad and x.numel() <= SMALL_NUMEL
        self._tensors.append(x)
        return Slot(
            number=len(self._tensors) - 1,
            shape=tuple(x.shape),
            dtype=x.dtype,
            is_cpu=x.is_cpu,
            requires_grad=x.requires_grad,
            order=order,
            value=x if travels else None,
        )


def _new_mapping(like: Mapping[object, object], items: dict[object, object]) -> object:
    """Not a copy, which would keep attributes that describe this shard alone, such as a tokenizer's encodings."""
    if isinstance(like, defaultdict) or dataclasses.is_dataclass(like):  # their constructors take other arguments
        return trees.with_children(like, items)
    return type(like)(items)  # type: ignore[call-arg]
