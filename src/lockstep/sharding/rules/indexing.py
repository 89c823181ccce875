"""`x[...]`, as a value and as a target."""

from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from lockstep.sharding.collectives import all_gather, for_each_shard, local_shards_of
from lockstep.sharding.mesh import Partition
from lockstep.sharding.rules.pointwise import pointwise
from lockstep.sharding.rules.shapes import view
from lockstep.sharding.rules.table import broadcast, first_sharded, rule
from lockstep.sharding.tensor import LocalShards, Sharded, from_local

_ALL = slice(None)


def _is_basic(key: Any) -> bool:
    if type(key) is slice:
        return all(each is None or type(each) is int for each in (key.start, key.stop, key.step))
    return key is None or key is ... or type(key) is int


def _is_mask(key: Any) -> bool:
    return isinstance(key, Tensor) and key.dtype == torch.bool and key.ndim > 0


def _is_index(key: Any) -> bool:
    return isinstance(key, Tensor) and key.dtype in (torch.int64, torch.int32) and key.ndim > 0


def _keys(index: Any) -> tuple:
    """With lists of positions as tensors."""
    return tuple(
        torch.tensor(key) if type(key) is list and key and all(type(each) is int for each in key) else key
        for key in (index if type(index) is tuple else (index,))
    )


@rule("__getitem__")
def get(func: Any, x: Tensor, index: Any) -> Any:
    keys = _keys(index)
    if all(map(_is_basic, keys)):
        return view(func, x, index)
    if _is_mask(keys[0]) and all(key is ... or (type(key) is slice and key == _ALL) for key in keys[1:]):
        return _masked(x, keys[0]) if len(keys) - 1 <= x.ndim - keys[0].ndim else NotImplemented
    plan = _advanced(x, keys)
    if plan is None:
        return NotImplemented
    own_keys, x_dim, shard_dim, partition = plan
    return from_local(
        for_each_shard(partition.mesh, func, local_shards_of(x, x_dim, partition), own_keys), shard_dim, partition
    )


def _masked(x: Tensor, mask: Tensor) -> Any:
    """The rows stay where they are, so only their numbers travel."""
    leader = first_sharded(x, mask)
    if leader.shard_dim != 0 or mask.shape != x.shape[: mask.ndim]:
        return NotImplemented
    partition, mesh = leader.partition, leader.partition.mesh
    masks = local_shards_of(mask, 0, partition)
    shards = for_each_shard(mesh, Tensor.__getitem__, local_shards_of(x, 0, partition), masks)
    counts = [
        [len(shard)]
        if partition.in_order
        else [
            int(own[a:b].sum())
            for a, b in pairwise(accumulate(partition.runs[shard_id :: mesh.shard_count], initial=0))
        ]
        for shard_id, shard, own in zip(mesh.local_ids, shards, masks, strict=True)
    ]
    by_shard = [of_shard for of_rank in mesh.sync.all_gather_object(counts) for of_shard in of_rank]
    new = mesh.partition(tuple(run for runs in zip(*by_shard, strict=True) for run in runs))
    result = from_local(shards, 0, new, range(shards[0].ndim))
    return result if new.length > 1 else all_gather(result)


def _advanced(x: Tensor, keys: tuple) -> tuple[LocalShards, int | None, int, Partition] | None:
    """For neighbouring tensors of positions among slices: each shard's keys, and the result's and `x`'s placement."""
    if not all(key is ... or (type(key) is slice and _is_basic(key)) or _is_index(key) for key in keys):
        return None
    dots = [at for at, key in enumerate(keys) if key is ...]
    at, missing = dots[0] if dots else len(keys), x.ndim - len(keys) + len(dots)
    if len(dots) > 1 or missing < 0:
        return None
    keys = (*keys[:at], *[_ALL] * missing, *keys[at + 1 :])
    dims = [dim for dim, key in enumerate(keys) if isinstance(key, Tensor)]
    if dims[-1] - dims[0] + 1 != len(dims):
        return None
    indices = [keys[dim] for dim in dims]
    rank = len(torch.broadcast_shapes(*[index.shape for index in indices]))
    if type(x) is not Sharded:  # a table that each sample looks things up in
        leader = first_sharded(*indices)
        partition, x_dim, back = leader.partition, None, leader.ndim - leader.shard_dim
        aligned = broadcast(leader, back, indices)
    elif x.shard_dim in dims:  # as in x[arange(len(x)), labels]
        partition, x_dim, rows = x.partition, x.shard_dim, keys[x.shard_dim]
        if type(rows) is Sharded or rows.numel() != partition.length or partition.length not in rows.shape:
            return None
        if not torch.equal(rows.flatten(), torch.arange(partition.length, device=rows.device, dtype=rows.dtype)):
            return None
        back = rows.ndim - rows.shape.index(partition.length)
        if (aligned := broadcast(x, back, indices)) is not None:
            own = aligned[dims.index(x.shard_dim)]
            aligned[dims.index(x.shard_dim)] = [torch.arange(e.numel(), device=e.device).view(e.shape) for e in own]
    elif keys[x.shard_dim] == _ALL:
        by_shard = zip(
            *[
                local_shards_of(key, None, x.partition) if isinstance(key, Tensor) else [key] * len(x.local_shards)
                for key in keys
            ],
            strict=True,
        )
        return (
            LocalShards(by_shard),
            x.shard_dim,
            x.shard_dim if x.shard_dim < dims[0] else x.shard_dim - len(dims) + rank,
            x.partition,
        )
    else:
        return None
    if aligned is None:
        return None
    own_keys = LocalShards((*keys[: dims[0]], *own, *keys[dims[-1] + 1 :]) for own in zip(*aligned, strict=True))
    return own_keys, x_dim, dims[0] + rank - back, partition


@rule("__setitem__")
def put(func: Any, x: Sharded, index: Any, value: Any) -> Any:
    keys = _keys(index)
    is_number = isinstance(value, int | float)
    if not (is_number or isinstance(value, Tensor)):
        return NotImplemented
    if all(map(_is_basic, keys)):
        target = view(Tensor.__getitem__, x, index)
        if target is NotImplemented or (not is_number and value.ndim > target.ndim):
            return NotImplemented
        done = pointwise(Tensor.fill_ if is_number else Tensor.copy_, target, value)
        return NotImplemented if done is NotImplemented else None
    if len(keys) == 1 and _is_mask(mask := keys[0]):
        if mask.shape != x.shape[: mask.ndim] or not (is_number or (value.ndim == 0 and value.dtype == x.dtype)):
            return NotImplemented
        done = pointwise(Tensor.masked_fill_, x, mask[(..., *[None] * (x.ndim - mask.ndim))].to(x.device), value)
        return NotImplemented if done is NotImplemented else None
    if not is_number or (plan := _advanced(x, keys)) is None:
        return NotImplemented
    for_each_shard(x.partition.mesh, func, x.local_shards, plan[0], value)
    return None


@rule("masked_select")
def masked_select(_: Any, input: Tensor, mask: Tensor) -> Any:
    return _masked(input, mask) if input.shape == mask.shape and _is_mask(mask) else NotImplemented


@rule("index_select")
def index_select(_: Any, input: Tensor, dim: Any, index: Any) -> Any:
    if type(dim) is not int or not -input.ndim <= dim < input.ndim or index.ndim != 1:
        return NotImplemented
    if type(input) is Sharded and input.shard_dim != dim % input.ndim:
        return from_local(
            for_each_shard(input.partition.mesh, torch.index_select, input.local_shards, dim, index),
            input.shard_dim,
            input.partition,
        )
    if type(input) is Sharded and type(index) is not Sharded:
        return _picked(input, index.tolist())
    if type(index) is Sharded:
        return from_local(
            for_each_shard(index.partition.mesh, torch.index_select, input, dim, index.local_shards),
            dim % input.ndim,
            index.partition,
        )
    return NotImplemented


def _picked(x: Sharded, rows: list[int]) -> Any:
    """Rows by their positions, as when sequences are sorted by length. Each stays with its shard."""
    partition = x.partition
    if len(rows) < 2 or not 0 <= min(rows) <= max(rows) < partition.length:
        return NotImplemented
    places = partition.positions(torch.device("cpu")).argsort().tolist()  # of each row among all shards
    own = [
        [places[row] - start for row in rows if partition.owners[row] == shard_id]
        for shard_id, start in zip(partition.mesh.local_ids, partition.starts, strict=True)
    ]
    shards = [
        shard.index_select(x.shard_dim, shard.new_tensor(at, dtype=torch.int64))
        for shard, at in zip(x.local_shards, own, strict=True)
    ]
    return from_local(
        shards, x.shard_dim, partition.mesh.owned_by([partition.owners[row] for row in rows]), range(x.ndim)
    )


@rule("gather scatter scatter_ scatter_add scatter_add_")
def along_another_dimension(func: Any, input: Tensor, dim: Any, index: Tensor, *args: Any, **kwargs: Any) -> Any:
    x = first_sharded(input, index, *args, *kwargs.values())
    tensors = [each for each in (input, index, *args, *kwargs.values()) if isinstance(each, Tensor)]
    if type(dim) is not int or dim % x.ndim == x.shard_dim or kwargs.get("sparse_grad"):
        return NotImplemented
    if any(each.ndim != x.ndim or each.shape[x.shard_dim] != x.partition.length for each in tensors):
        return NotImplemented
    return pointwise(func, input, dim, index, *args, **kwargs)
