"""`x[...]` as a target, and functions that write rows, as `index_copy_`.

Each shard writes to its own rows. A write must be done fully or not at all, so these return NotImplemented only before
they have changed anything.
"""

import torch
from torch import Tensor

from lockstep.sharding import identity
from lockstep.sharding.communication.collectives import for_each_shard, full_tensor, local_shards_of
from lockstep.sharding.dispatch import by_rule
from lockstep.sharding.rules.indexing import rows
from lockstep.sharding.rules.indexing.keys import Index, Key, is_basic, is_mask, keys_of
from lockstep.sharding.rules.indexing.local_index import broadcast_shards, localize
from lockstep.sharding.rules.table import TensorFunction, dims_of, rewrite
from lockstep.sharding.tensor import LocalShards, Sharded


@rewrite("__setitem__")
def setitem(_: TensorFunction, x: Tensor, index: Index, value: object) -> object:
    """Returns None, as `__setitem__` does, or NotImplemented. Its helpers return whether they have written."""
    keys = keys_of(index)
    if len(keys) == 1 and isinstance(value, Sharded) and _take_over_rows(x, keys[0], value):
        return None
    if not isinstance(x, Sharded) or not isinstance(value, int | float | Tensor):
        return NotImplemented
    is_scalar = not isinstance(value, Tensor) or value.ndim == 0
    if all(map(is_basic, keys)):
        is_done = _write_to_view(x, index, value)
    elif len(keys) == 1 and is_mask(keys[0]) and is_scalar:
        is_done = _fill_under_mask(x, keys[0], value)
    else:
        is_done = _write_at_positions(x, keys, value)
    return None if is_done else NotImplemented


def _write_to_view(x: Sharded, index: Index, value: float | Tensor) -> bool:
    target = by_rule(Tensor.__getitem__, x, index)
    if not isinstance(target, Sharded) or target.replicated is not None:
        return False
    if not isinstance(value, Tensor):
        return by_rule(Tensor.fill_, target, value) is not NotImplemented
    if value.ndim > target.ndim:
        return False
    return by_rule(Tensor.copy_, target, value) is not NotImplemented


def _fill_under_mask(x: Sharded, mask: Tensor, value: float | Tensor) -> bool:
    if mask.shape != x.shape[: mask.ndim]:
        return False
    if isinstance(value, Tensor) and value.dtype != x.dtype:
        return False
    # An index matches the first dimensions, and broadcasting the last.
    new_dims = [None] * (x.ndim - mask.ndim)
    broadcastable_mask = mask[(..., *new_dims)].to(x.device)
    return by_rule(Tensor.masked_fill_, x, broadcastable_mask, value) is not NotImplemented


def _write_at_positions(x: Sharded, keys: tuple[Key, ...], value: float | Tensor) -> bool:
    local = localize(x, keys)
    if local is None:
        return False
    partition = local.result_placement.partition
    values: float | LocalShards
    if isinstance(value, Tensor):
        if value.ndim > local.result_ndim:
            return False
        from_end = local.result_ndim - local.result_placement.shard_dim
        split = broadcast_shards([value], from_end, partition)
        if split is None:
            return False
        [values] = split
    else:
        values = value
    for_each_shard(partition.mesh, Tensor.__setitem__, local.shards, local.keys, values)
    return True


def _take_over_rows(x: Tensor, positions: Key, value: Sharded) -> bool:
    """Do `x[positions] = value` so that the new rows stay with their shards. Returns whether that could be done.

    Code that has sorted rows by expert or by level puts them back so, often into a new replicated tensor. Their shards
    need not be those that hold the old rows, so `x` becomes another tensor, with another partition.
    """
    if not isinstance(positions, Tensor) or type(positions) not in (Tensor, Sharded):
        return False
    if positions.dtype != torch.int64 or positions.ndim != 1:
        return False
    if value.shard_dim != 0 or value.shape != (len(positions), *x.shape[1:]) or not x.is_contiguous():
        return False
    if value.dtype != x.dtype or value.device != x.device or (isinstance(x, Sharded) and x.shard_dim != 0):
        return False
    # It pays only for large rows that would otherwise be kept whole until the backward pass.
    is_worthwhile = value.requires_grad and torch.is_grad_enabled() and value.numel() >= rows.LEAST_WITH_GRADIENT
    if not is_worthwhile or not identity.is_replaceable(x):
        return False

    all_positions = full_tensor(positions).to(x.device)
    are_in_range = bool(((all_positions >= 0) & (all_positions < len(x))).all())
    if not are_in_range or len(all_positions.unique()) < len(all_positions):
        return False
    # For each row of the result, its position among the old rows followed by the new ones.
    sources = torch.arange(len(x), device=x.device)
    sources[all_positions] = torch.arange(len(x), len(x) + len(all_positions), device=x.device)
    result = by_rule(torch.index_select, torch.cat([x, value]), 0, sources)
    if result is NotImplemented:
        return False
    identity.become(x, result)
    return True


@rewrite("index_copy_")
def index_copy_(func: TensorFunction, input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    if dim == 0 and isinstance(source, Sharded) and _take_over_rows(input, index, source):
        return input
    return write_rows(func, input, dim, index, source)


@rewrite("index_add_")
def write_rows(
    func: TensorFunction, input: Tensor, dim: int, index: Tensor, source: Tensor, **options: float
) -> Tensor:
    """Along the shard dimension. Each shard gets the rows of `source` that go to its own rows of `input`.

    options: the `alpha` of `index_add_`.
    """
    if not isinstance(input, Sharded) or dims_of(input, dim) != [input.shard_dim] or index.ndim != 1:
        return NotImplemented
    if source.ndim != input.ndim or source.shape[dim] != len(index):
        return NotImplemented
    positions = full_tensor(index)
    if bool((positions < 0).any()):  # which torch refuses here
        return NotImplemented
    selection = rows.selection(input, positions)
    if selection is None:
        return NotImplemented
    sources = local_shards_of(source, input.shard_dim, selection.partition)
    for_each_shard(input.partition.mesh, func, input.local_shards, dim, selection.local_positions, sources, **options)
    return input


@rewrite("index_copy", in_place=Tensor.index_copy_)
@rewrite("index_add", in_place=Tensor.index_add_)
def write_rows_to_copy(
    _: TensorFunction, input: Tensor, *args: object, in_place: TensorFunction, **kwargs: object
) -> Tensor:
    if not isinstance(input, Sharded):
        return NotImplemented
    return in_place(input.clone(memory_format=torch.contiguous_format), *args, **kwargs)
