"""Turns an index with tensors among its keys into an index for each shard. Reading and writing share this.

There are three cases, by what is sharded:

    x[:, columns]               the tensor, in a dimension that no tensor indexes. Each shard gets all of the keys.
    table[labels]               only the keys. Each shard gets all of the tensor, and its rows of the keys.
    x[arange(len(x)), labels]   the tensor, in a dimension that a key indexes. Each shard gets the positions that are
                                its own, counted among its own rows.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from lockstep.sharding.communication.collectives import full_tensor, local_shards_of
from lockstep.sharding.dispatch import by_rule
from lockstep.sharding.mesh import Partition
from lockstep.sharding.plan_cache import spec_of
from lockstep.sharding.plans import Placement
from lockstep.sharding.rules.indexing import rows
from lockstep.sharding.rules.indexing.keys import ALL, Key, is_basic, is_mask, is_positions, without_ellipsis
from lockstep.sharding.rules.table import is_int, size_from_end
from lockstep.sharding.rules.views import view
from lockstep.sharding.tensor import LocalShards, Sharded


class LocalIndex(NamedTuple):
    """`x[keys]` as the shards see it: local shard `i` takes `shards[i][keys[i]]`."""

    shards: LocalShards
    keys: LocalShards
    result_placement: Placement
    result_ndim: int


def localize(x: Tensor, keys: Sequence[Key]) -> LocalIndex | None:
    """What each shard does for `x[keys]`, or None if the call has to run whole.

    The tensors among the keys must be neighbours. Each holds positions, or is a replicated mask of one dimension.
    """
    if not all(is_basic(key) or is_positions(key) or (is_mask(key) and key.ndim == 1) for key in keys):
        return None
    all_keys = without_ellipsis(keys, x.ndim)
    if all_keys is None:
        return None

    # As torch does, first take the view that the basic keys give.
    if any(is_basic(key) and key != ALL for key in all_keys):
        basic_keys = tuple(key if is_basic(key) else ALL for key in all_keys)
        if not isinstance(x, Sharded):
            x = x[basic_keys]
        elif view(Tensor.__getitem__, spec_of(x), basic_keys) is not None:
            x = by_rule(Tensor.__getitem__, x, basic_keys)
        else:
            return None
    remaining_keys = [key for key in all_keys if not is_int(key)]  # one for each dimension of that view
    tensor_keys = {dim: key for dim, key in enumerate(remaining_keys) if isinstance(key, Tensor)}
    first_dim = min(tensor_keys)
    if max(tensor_keys) - first_dim + 1 != len(tensor_keys):  # they are not neighbours
        return None

    indices = []
    for dim, key in tensor_keys.items():
        if not is_mask(key):
            indices.append(key)
        elif type(key) is Sharded or len(key) != x.shape[dim]:
            return None
        else:
            indices.append(key.nonzero()[:, 0])

    if not isinstance(x, Sharded):
        return _in_replicated_table(x, first_dim, indices)
    if x.shard_dim in tensor_keys:
        return _in_shard_dim(x, first_dim, indices)
    return _in_other_dims(x, first_dim, indices)


# In each of these, `indices` are the tensors of positions for the dimensions from `first_dim` on. In the result, the
# shape that they broadcast to takes the place of those dimensions.


def _in_other_dims(x: Sharded, first_dim: int, indices: list[Tensor]) -> LocalIndex:
    shard_dim = x.shard_dim
    if shard_dim >= first_dim:
        shard_dim += max(index.ndim for index in indices) - len(indices)
    local_indices = [local_shards_of(index, None, x.partition) for index in indices]
    return _local_index(x.local_shards, first_dim, local_indices, Placement(shard_dim, x.partition))


def _in_replicated_table(table: Tensor, first_dim: int, indices: list[Tensor]) -> LocalIndex | None:
    sharded = next(index for index in indices if isinstance(index, Sharded))
    from_end = sharded.ndim - sharded.shard_dim
    local_indices = broadcast_shards(indices, from_end, sharded.partition)
    if local_indices is None:
        return None
    shard_dim = first_dim + max(index.ndim for index in indices) - from_end
    shards = local_shards_of(table, None, sharded.partition)
    return _local_index(shards, first_dim, local_indices, Placement(shard_dim, sharded.partition))


def _in_shard_dim(x: Sharded, first_dim: int, indices: list[Tensor]) -> LocalIndex | None:
    """One of the indices names rows, and must be long in one dimension only. That is the result's shard dimension."""
    at = x.shard_dim - first_dim
    positions = indices[at]
    long_dims = [dim for dim, size in enumerate(positions.shape) if size != 1]
    if len(long_dims) > 1:
        return None
    from_end = positions.ndim - long_dims[0] if long_dims else 1
    others = [*indices[:at], *indices[at + 1 :]]
    if any(each.ndim >= from_end and each.shape[-from_end] not in (1, positions.numel()) for each in others):
        return None
    selection = rows.selection(x, full_tensor(positions).flatten())
    if selection is None:
        return None

    local_indices = broadcast_shards(others, from_end, selection.partition)
    assert local_indices is not None  # their lengths were checked above
    shape = [1] * positions.ndim
    local_positions = LocalShards()
    for flat in selection.local_positions:
        shape[-from_end] = len(flat)
        local_positions.append(flat.view(shape))
    local_indices.insert(at, local_positions)
    shard_dim = first_dim + max(index.ndim for index in indices) - from_end
    return _local_index(x.local_shards, first_dim, local_indices, Placement(shard_dim, selection.partition))


def _local_index(
    shards: LocalShards, first_dim: int, local_indices: list[LocalShards], placement: Placement
) -> LocalIndex:
    """`local_indices` has an entry for each indexed dimension, which has a tensor for each local shard."""
    keys = LocalShards((*[ALL] * first_dim, *of_shard) for of_shard in zip(*local_indices, strict=True))
    index_ndims = [of_dim[0].ndim for of_dim in local_indices]
    result_ndim = shards[0].ndim - len(index_ndims) + max(index_ndims)
    # Short shards do not show the result's strides, so the common case is settled here, as in `pointwise`.
    if placement.partition.min_extent < 2 and shards[0].is_contiguous() and all(ndim == 1 for ndim in index_ndims):
        placement = placement._replace(order=range(result_ndim))
    return LocalIndex(shards, keys, placement, result_ndim)


def broadcast_shards(tensors: Sequence[Tensor], from_end: int, partition: Partition) -> list[LocalShards] | None:
    """The local shards of each tensor, where dimension `-from_end` broadcasts against one with this partition.

    Each shard gets all of a tensor of length 1 there. Returns None if a tensor has another length than the partition.
    """
    lengths = [size_from_end(each, from_end) for each in tensors]
    if any(length not in (1, partition.length) for length in lengths):
        return None
    results = []
    for tensor, length in zip(tensors, lengths, strict=True):
        shard_dim = None if length == 1 else tensor.ndim - from_end
        results.append(local_shards_of(tensor, shard_dim, partition))
    return results
