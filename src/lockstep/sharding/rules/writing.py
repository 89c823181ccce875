"""`x[...]` as a target, and its kin."""

from collections.abc import Callable

import torch
from torch import Tensor

from lockstep.sharding import identity
from lockstep.sharding.communication.collectives import for_each_shard, full_tensor, local_shards_of
from lockstep.sharding.dispatch import by_rule
from lockstep.sharding.rules import rows
from lockstep.sharding.rules.indexing import Key, is_basic, is_mask, keys_of, localized, split_alike
from lockstep.sharding.rules.table import dims_of, rewrite
from lockstep.sharding.tensor import Sharded


@rewrite("__setitem__")
def put(func: Callable, x: Tensor, index: Key, value: object) -> object:
    keys = keys_of(index)
    if len(keys) == 1 and isinstance(value, Sharded) and _takes_over_rows(x, keys[0], value):
        return None
    if not isinstance(x, Sharded) or not isinstance(value, int | float | Tensor):
        return NotImplemented
    if all(map(is_basic, keys)):
        done = _put_in_view(x, index, value)
    elif len(keys) == 1 and is_mask(keys[0]) and (not isinstance(value, Tensor) or value.ndim == 0):
        done = _put_under_mask(x, keys[0], value)
    else:
        done = _put_at_positions(x, keys, value)
    return NotImplemented if done is NotImplemented else None


def _put_in_view(x: Sharded, index: Key, value: float | Tensor) -> object:
    target = by_rule(Tensor.__getitem__, x, index)
    if not isinstance(target, Sharded) or target.replicated is not None:
        return NotImplemented
    if not isinstance(value, Tensor):
        return by_rule(Tensor.fill_, target, value)
    return by_rule(Tensor.copy_, target, value) if value.ndim <= target.ndim else NotImplemented


def _put_under_mask(x: Sharded, mask: Tensor, value: float | Tensor) -> object:
    if mask.shape != x.shape[: mask.ndim] or (isinstance(value, Tensor) and value.dtype != x.dtype):
        return NotImplemented
    wide_mask = mask[(..., *[None] * (x.ndim - mask.ndim))].to(x.device)
    return by_rule(Tensor.masked_fill_, x, wide_mask, value)


def _put_at_positions(x: Sharded, keys: tuple[Key, ...], value: float | Tensor) -> object:
    local = localized(x, keys)
    if local is None:
        return NotImplemented
    partition = local.result.partition
    values: object = value
    if isinstance(value, Tensor):
        back = local.result_ndim - local.result.shard_dim
        columns = split_alike([value], back, partition) if value.ndim <= local.result_ndim else None
        if columns is None:
            return NotImplemented
        [values] = columns
    return for_each_shard(partition.mesh, Tensor.__setitem__, local.shards, local.keys, values)


def _takes_over_rows(x: Tensor, positions: Key, value: Sharded) -> bool:
    """Do `x[positions] = value` so that the new rows stay with their shards. Returns whether that could be done.

    Code that has sorted rows by expert or by level puts them back so, often into a new replicated tensor. Their shards
    need not be those that hold the old rows, so `x` becomes another tensor, with another partition.
    """
    if type(positions) not in (Tensor, Sharded) or positions.dtype != torch.int64 or positions.ndim != 1:
        return False
    if value.shard_dim != 0 or value.shape != (len(positions), *x.shape[1:]) or not x.is_contiguous():
        return False
    if (value.dtype, value.device) != (x.dtype, x.device) or (isinstance(x, Sharded) and x.shard_dim != 0):
        return False
    is_kept = value.requires_grad and torch.is_grad_enabled() and value.numel() >= rows.LEAST_WITH_GRADIENT
    if not (is_kept and identity.is_replaceable(x)):
        return False

    positions = full_tensor(positions).to(x.device)
    if not bool(((positions >= 0) & (positions < len(x))).all()) or len(positions.unique()) < len(positions):
        return False
    sources = torch.arange(len(x), device=x.device)
    sources[positions] = torch.arange(len(x), len(x) + len(positions), device=x.device)
    result = by_rule(torch.index_select, torch.cat([x, value]), 0, sources)
    if result is NotImplemented:
        return False
    identity.become(x, result)
    return True


@rewrite("index_copy_ index_add_")
def put_rows(func: Callable, input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    is_copy = func.__name__ == "index_copy_"
    if is_copy and dim == 0 and isinstance(source, Sharded) and _takes_over_rows(input, index, source):
        return input
    if not isinstance(input, Sharded) or dims_of(input, dim) != [input.shard_dim] or index.ndim != 1:
        return NotImplemented
    if source.ndim != input.ndim or source.shape[dim] != len(index):
        return NotImplemented
    positions = full_tensor(index)
    chosen = None if bool((positions < 0).any()) else rows.selection(input, positions)
    if chosen is None:
        return NotImplemented
    sources = local_shards_of(source, input.shard_dim, chosen.partition)
    options = {} if is_copy else {"alpha": alpha}
    for_each_shard(input.partition.mesh, func, input.local_shards, dim, chosen.places, sources, **options)
    return input


@rewrite("index_copy index_add")
def put_rows_in_copy(func: Callable, input: Tensor, *args: object, **kwargs: object) -> Tensor:
    if not isinstance(input, Sharded):
        return NotImplemented
    return getattr(input.clone(memory_format=torch.contiguous_format), f"{func.__name__}_")(*args, **kwargs)
