"""Gives each shard its part of the arguments of a function under `per_shard`, and its replicas of the weights.

The arguments are walked with torch's pytree, which opens only plain containers. Any other object, such as a config or
a dataclass, reaches each shard as it is, even if a list in it happens to be as long as the batch.
"""

from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from lockstep import trees
from lockstep.sharding import views
from lockstep.sharding.communication import collectives
from lockstep.sharding.lifetime import NeedsWhole
from lockstep.sharding.mesh import Mesh
from lockstep.sharding.tensor import LocalShards, Sharded

PerSample = Tensor | Sequence[object]  # an argument that is split: it has rows, or an item for each sample


class Arguments(NamedTuple):
    args: tuple[object, ...]
    kwargs: dict[str, object]


def is_rows(value: object, rows: int) -> bool:
    """Whether an argument is split among the shards, in a batch of `rows` samples. Each gets all of any other."""
    if isinstance(value, Tensor):
        if type(value) is Sharded and value.replicated is None:
            return True
        return not isinstance(value, nn.Parameter) and value.shape[:1] == (rows,)
    if type(value) is not list and type(value) is not tuple:
        return False
    if len(value) != rows:
        return False
    # Tensors that are each split by sample are fields, such as `[inputs, labels]` in a batch of two.
    return not all(type(item) is Sharded and item.partition is item.partition.mesh.even(rows) for item in value)


def map_arguments(
    arguments: Arguments, rows: int, on_rows: Callable[[PerSample], object], on_other: Callable[[object], object]
) -> Arguments:
    """Apply `on_rows` to the parts of the arguments that are split, and `on_other` to the remaining leaves."""

    def map_leaf(leaf: PerSample) -> object:
        return on_rows(leaf) if is_rows(leaf, rows) else on_other(leaf)

    def map_argument(argument: object) -> object:
        return tree_map(map_leaf, argument, is_leaf=partial(is_rows, rows=rows))

    # One by one, or two arguments would be taken for the two samples of a batch.
    args = tuple(map_argument(argument) for argument in arguments.args)
    kwargs = {name: map_argument(argument) for name, argument in arguments.kwargs.items()}
    return Arguments(args, kwargs)


@dataclass
class _Input:
    """Stands for a tensor, of which each local shard gets its own part or replica."""

    shards: LocalShards


@dataclass
class _SampleItems:
    """Stands for a list with an item for each sample."""

    items: list[object]


class _Weight(NamedTuple):
    """A parameter or a buffer, and where its layer keeps it."""

    table: MutableMapping[str, Tensor | None]
    name: str
    replicas: LocalShards


class ShardInputs:
    """One call's arguments and the model's weights, for each local shard. All ranks make this together."""

    def __init__(self, mesh: Mesh, arguments: Arguments) -> None:
        self.partition = mesh.even(mesh.batch.rows)
        self._starts = list(accumulate(self.partition.runs, initial=0))
        self.tensors: list[LocalShards] = []  # of each argument and weight, in the same order on every rank
        self._template = map_arguments(arguments, mesh.batch.rows, self._split, self._replicate)
        self.argument_shards: list[Tensor] = list(chain(*self.tensors))
        self._weights = self._replicate_weights(mesh)

    def rows_of(self, shard_id: int) -> slice:
        return slice(self._starts[shard_id], self._starts[shard_id + 1])

    def arguments_for(self, local_index: int, shard_id: int) -> Arguments:
        """Return the arguments with which the function is called for one shard."""

        def own_part(leaf: object) -> object:
            if type(leaf) is _Input:
                return leaf.shards[local_index]
            if type(leaf) is _SampleItems:
                items = trees.copy_containers(leaf.items[self.rows_of(shard_id)])
                return trees.map_leaves(_Input, lambda each: each.shards[local_index], items)
            return leaf

        return tree_map(own_part, self._template)

    @contextmanager
    def weights_for(self, local_index: int) -> Iterator[None]:
        """Put one shard's replicas into the model. As `torch.func.functional_call`, but for any function."""
        originals = [weight.table[weight.name] for weight in self._weights]
        try:
            for weight in self._weights:
                weight.table[weight.name] = weight.replicas[local_index]
            yield
        finally:
            for weight, original in zip(self._weights, originals, strict=True):
                weight.table[weight.name] = original

    def _replicate_weights(self, mesh: Mesh) -> list[_Weight]:
        """Replicate the parameters and buffers that get a gradient, or all of them if there are several GPUs."""
        weights = []
        for layer in mesh.batch.model.module.modules():
            for table in (layer._parameters, layer._buffers):
                for name, tensor in table.items():
                    if tensor is None or not _is_plain(tensor):
                        continue
                    if mesh.spans_devices or (tensor.requires_grad and torch.is_grad_enabled()):
                        replicas = collectives.local_shards_of(tensor, None, self.partition)
                        self.tensors.append(replicas)
                        weights.append(_Weight(table, name, replicas))  # type: ignore[arg-type]
        return weights

    def _add(self, shards: LocalShards) -> _Input:
        self.tensors.append(shards)
        return _Input(shards)

    def _replicate(self, value: object) -> object:
        if not isinstance(value, Tensor):
            return value
        return self._add(collectives.local_shards_of(value, None, self.partition))

    def _split(self, value: PerSample) -> _Input | _SampleItems:
        if isinstance(value, Tensor):
            return self._split_tensor(value)
        items = []
        for shard_id, item in zip(self.partition.owners, value, strict=True):
            items.append(trees.map_leaves(Tensor, partial(self._sample_tensor, shard_id=shard_id), item))
        return _SampleItems(items)

    def _split_tensor(self, x: Tensor) -> _Input:
        x = _with_fresh_link(x)
        if len(x) == self.partition.length:
            return self._add(collectives.local_shards_of(x, 0, self.partition))
        # It has several rows for each sample, as after `flatten(0, 1)`, and those are with their shards already.
        if type(x) is not Sharded or x.shard_dim != 0 or not x.partition.in_order:
            raise NeedsWhole("an argument's first dimension is not the samples")
        return self._add(x.local_shards)

    def _sample_tensor(self, x: Tensor, shard_id: int) -> object:
        """For a tensor in one sample's item. Nothing travels if that sample's shard has all of it."""
        x = _with_fresh_link(x)
        if type(x) is Sharded and x.partition.extents[shard_id] == x.partition.length:
            return self._add(x.local_shards)
        return self._replicate(x)


def _is_plain(x: Tensor) -> bool:
    """Whether a weight is an ordinary tensor, and not a slice under fsdp."""
    return type(x) is Tensor or type(x).__torch_function__ is nn.Parameter.__torch_function__


def _with_fresh_link(x: Tensor) -> Tensor:
    if type(x) is Sharded and x.link_is_stale:
        return views.refresh_link(x)
    return x
