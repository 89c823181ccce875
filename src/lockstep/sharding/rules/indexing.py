"""`x[...]` as a value, and its kin. writing.py has the same as a target."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lockstep.sharding.communication import transport
from lockstep.sharding.communication.collectives import all_gather, for_each_shard, full_tensor, local_shards_of
from lockstep.sharding.dispatch import by_rule
from lockstep.sharding.mesh import Partition
from lockstep.sharding.planning import spec_of
from lockstep.sharding.plans import OnShards, Placement, Plan, Rewrite, ShardedSpec, TensorSpec
from lockstep.sharding.rules import rows
from lockstep.sharding.rules.table import dims_of, first_sharded, is_int, keeping_placement, rule
from lockstep.sharding.rules.views import view
from lockstep.sharding.tensor import LocalShards, Sharded, from_local

Key = Any  # one entry of an index: a number, a slice, None, an ellipsis or a tensor

ALL = slice(None)


def is_basic(key: Key) -> bool:
    """Whether indexing with it gives a view."""
    if type(key) is slice:
        return all(each is None or is_int(each) for each in (key.start, key.stop, key.step))
    return key is None or key is ... or is_int(key)


def is_mask(key: Key) -> bool:
    return isinstance(key, Tensor | TensorSpec) and key.dtype == torch.bool and key.ndim > 0


def _is_index(key: Key) -> bool:
    return isinstance(key, Tensor) and key.dtype in (torch.int64, torch.int32) and key.ndim > 0


def keys_of(index: Key) -> tuple[Key, ...]:
    """With lists of positions as tensors."""
    keys = index if type(index) is tuple else (index,)
    return tuple(torch.tensor(key) if _is_list_of_positions(key) else key for key in keys)


def _is_list_of_positions(key: Key) -> bool:
    return type(key) is list and bool(key) and all(type(each) is int for each in key)


def _without_ellipsis(keys: Sequence[Key], ndim: int) -> list[Key] | None:
    """With a key for each dimension. None if torch will refuse them."""
    dots = [at for at, key in enumerate(keys) if key is ...]
    missing = ndim - sum(key is not None and key is not ... for key in keys)
    if len(dots) > 1 or missing < 0:
        return None
    at = dots[0] if dots else len(keys)
    return [*keys[:at], *[ALL] * missing, *keys[at + 1 :]]


@rule("__getitem__")
def get(func: Callable, x: TensorSpec, index: Key) -> Plan:
    keys = index if type(index) is tuple else (index,)
    if not all(map(is_basic, keys)):
        return Rewrite(_get_by_tensors)
    return view(func, x, index) or _get_in_one_row(x, keys)


def _get_in_one_row(x: TensorSpec, keys: Sequence[Key]) -> Plan:
    """As in `x[3, :10]`, which is `x[3][:10]`."""
    all_keys = _without_ellipsis(keys, x.ndim)
    if not isinstance(x, ShardedSpec) or all_keys is None:
        return None
    at = [at for at, key in enumerate(all_keys) if key is not None][x.shard_dim]
    row = all_keys.pop(at)
    if type(row) is not int:
        return None

    def run(x: Sharded, _: Key) -> Tensor:
        result = rows.select(x, row)
        return result if result is NotImplemented or all(key == ALL for key in all_keys) else result[tuple(all_keys)]

    return Rewrite(run)


def _get_by_tensors(x: Tensor, index: Key) -> Tensor:
    keys = keys_of(index)
    is_masked = is_mask(keys[0]) and all(key is ... or (type(key) is slice and key == ALL) for key in keys[1:])
    if is_masked and (keys[0].ndim > 1 or type(keys[0]) is Sharded):
        return _masked(x, keys[0]) if len(keys) - 1 <= x.ndim - keys[0].ndim else NotImplemented
    local = localized(x, keys)
    if local is None:
        return NotImplemented
    shards = for_each_shard(local.result.partition.mesh, Tensor.__getitem__, local.shards, local.keys)
    return _sharded_if_long(shards, local.result)


def _sharded_if_long(shards: list[Tensor], placement: Placement) -> Tensor:
    """A shard dimension is at least two long."""
    result = from_local(shards, *placement)
    return result if placement.partition.length > 1 else all_gather(result)


def _masked(x: Tensor, mask: Tensor) -> Tensor:
    """The rows stay where they are, so only their numbers travel."""
    leader = x if isinstance(x, Sharded) else mask
    if not isinstance(leader, Sharded) or leader.shard_dim != 0 or mask.shape != x.shape[: mask.ndim]:
        return NotImplemented
    partition = leader.partition
    mesh = partition.mesh
    masks = local_shards_of(mask, 0, partition)
    shards = for_each_shard(mesh, Tensor.__getitem__, local_shards_of(x, 0, partition), masks)
    counts = []  # for each shard, of each of its runs
    for shard_id, shard, own in zip(mesh.local_ids, shards, masks, strict=True):
        edges = pairwise(accumulate(partition.runs[shard_id :: mesh.shard_count], initial=0))
        counts.append([len(shard)] if partition.in_order else [int(own[start:stop].sum()) for start, stop in edges])
    by_shard = transport.all_gather_numbers(mesh, counts, x.device)
    runs = tuple(run for of_round in zip(*by_shard, strict=True) for run in of_round)
    return _sharded_if_long(shards, Placement(0, mesh.partition(runs), range(shards[0].ndim)))


class Localized(NamedTuple):
    """`x[keys]` as the shards see it: each takes `shards[i][keys[i]]`, and the results have this placement."""

    shards: LocalShards
    keys: LocalShards
    result: Placement
    result_ndim: int


def localized(x: Tensor, keys: Sequence[Key]) -> Localized | None:
    """For tensors of positions that are neighbours among the keys. A replicated mask of one dimension counts as one."""
    if not all(is_basic(key) or _is_index(key) or (is_mask(key) and key.ndim == 1) for key in keys):
        return None
    all_keys = _without_ellipsis(keys, x.ndim)
    if all_keys is None:
        return None

    # As torch does, take the view first.
    if any(is_basic(key) and key != ALL for key in all_keys):
        basic = tuple(key if is_basic(key) else ALL for key in all_keys)
        if not isinstance(x, Sharded):
            x = x[basic]
        elif isinstance(view(Tensor.__getitem__, spec_of(x), basic), OnShards):
            x = by_rule(Tensor.__getitem__, x, basic)
        else:
            return None
    all_keys = [ALL if is_basic(key) else key for key in all_keys if not is_int(key)]
    dims = [dim for dim, key in enumerate(all_keys) if isinstance(key, Tensor)]
    if dims != list(range(dims[0], dims[-1] + 1)):
        return None

    indices = []
    for dim in dims:
        key = all_keys[dim]
        if is_mask(key) and (type(key) is Sharded or len(key) != x.shape[dim]):
            return None
        indices.append(key.nonzero()[:, 0] if is_mask(key) else key)
    if not isinstance(x, Sharded):
        return _in_table(x, dims[0], indices)
    if x.shard_dim in dims:
        return _among_rows(x, dims[0], indices)
    index_ndim = max(index.ndim for index in indices)
    shard_dim = x.shard_dim if x.shard_dim < dims[0] else x.shard_dim - len(dims) + index_ndim
    columns = [local_shards_of(index, None, x.partition) for index in indices]
    return _localized(x.local_shards, dims[0], columns, Placement(shard_dim, x.partition))


def _localized(shards: LocalShards, first_dim: int, columns: list[LocalShards], result: Placement) -> Localized:
    """`columns` has the local indices for each dimension from `first_dim` on."""
    keys = LocalShards((*[ALL] * first_dim, *own) for own in zip(*columns, strict=True))
    ndim = shards[0].ndim - len(columns) + max(column[0].ndim for column in columns)
    if result.partition.fewest < 2 and shards[0].is_contiguous() and all(each[0].ndim == 1 for each in columns):
        result = result._replace(order=range(ndim))  # see `pointwise`
    return Localized(shards, keys, result, ndim)


def split_alike(tensors: Sequence[Tensor], back: int, partition: Partition) -> list[LocalShards] | None:
    """The local shards of tensors that broadcast against one whose dimension `-back` has this partition."""
    lengths = [each.shape[-back] if each.ndim >= back else 1 for each in tensors]
    if any(length not in (1, partition.length) for length in lengths):
        return None
    return [
        local_shards_of(each, None if length == 1 else each.ndim - back, partition)
        for each, length in zip(tensors, lengths, strict=True)
    ]


def _in_table(table: Tensor, first_dim: int, indices: list[Tensor]) -> Localized | None:
    """Each sample looks things up in a replicated tensor."""
    leader = next(index for index in indices if isinstance(index, Sharded))
    back = leader.ndim - leader.shard_dim
    columns = split_alike(indices, back, leader.partition)
    if columns is None:
        return None
    shard_dim = first_dim + max(index.ndim for index in indices) - back
    shards = local_shards_of(table, None, leader.partition)
    return _localized(shards, first_dim, columns, Placement(shard_dim, leader.partition))


def _among_rows(x: Sharded, first_dim: int, indices: list[Tensor]) -> Localized | None:
    """One index names rows, as in `x[arange(len(x)), labels]`. The result's rows stay with the shards of those."""
    at = x.shard_dim - first_dim
    positions = indices[at]
    long_dims = [dim for dim, size in enumerate(positions.shape) if size != 1]
    if len(long_dims) > 1:
        return None
    back = positions.ndim - long_dims[0] if long_dims else 1
    others = [*indices[:at], *indices[at + 1 :]]
    if any(each.ndim >= back and each.shape[-back] not in (1, positions.numel()) for each in others):
        return None
    chosen = rows.selection(x, full_tensor(positions).flatten())
    if chosen is None:
        return None

    columns = split_alike(others, back, chosen.partition)
    assert columns is not None
    shape = [1] * positions.ndim
    places = LocalShards()
    for own in chosen.places:
        shape[-back] = len(own)
        places.append(own.view(shape))
    columns.insert(at, places)
    shard_dim = first_dim + max(index.ndim for index in indices) - back
    return _localized(x.local_shards, first_dim, columns, Placement(shard_dim, chosen.partition))


@rule("masked_select")
def masked_select(_: Callable, input: TensorSpec, mask: TensorSpec) -> Plan:
    return Rewrite(lambda input, mask: _masked(input, mask)) if input.shape == mask.shape and is_mask(mask) else None


@rule("index_select")
def index_select(func: Callable, input: TensorSpec, dim: int, index: TensorSpec) -> Plan:
    dims = dims_of(input, dim)
    if dims is None or index.ndim != 1:
        return None
    if isinstance(input, ShardedSpec) and input.shard_dim != dims[0]:
        return keeping_placement(func, input)
    if isinstance(index, ShardedSpec):
        return OnShards(func, {index: index.placement}, Placement(dims[0], index.partition))
    return Rewrite(_select_rows)


def _select_rows(input: Sharded, dim: int, index: Tensor) -> Tensor:
    """As when sequences are sorted by length."""
    chosen = None if bool((index < 0).any()) else rows.selection(input, index)
    if chosen is None:
        return NotImplemented
    pairs = zip(input.local_shards, chosen.places, strict=True)
    shards = [shard.index_select(dim, places.to(shard.device)) for shard, places in pairs]
    return _sharded_if_long(shards, Placement(input.shard_dim, chosen.partition, range(input.ndim)))


@rule("gather scatter scatter_ scatter_add scatter_add_")
def along_another_dimension(
    func: Callable, input: TensorSpec, dim: int, index: TensorSpec, *args: object, **kwargs: object
) -> Plan:
    tensors = [each for each in (input, index, *args, *kwargs.values()) if isinstance(each, TensorSpec)]
    x = first_sharded(*tensors)
    if x is None or type(dim) is not int or dim % x.ndim == x.shard_dim or kwargs.get("sparse_grad"):
        return None
    if any(each.ndim != x.ndim or each.shape[x.shard_dim] != x.partition.length for each in tensors):
        return None
    return OnShards(func, dict.fromkeys(tensors, x.placement), x.placement)
