"""`x[...]` as a value, and functions that pick elements, as `index_select` and `gather`.

Basic keys give a view, which views.py works out. With masks or positions each shard picks from its own rows, and the
result has a new partition. That depends on the keys' values, so most plans here are a `Rewrite`.
"""

from collections.abc import Sequence
from itertools import accumulate, chain, pairwise

import torch
from torch import Tensor

from lockstep.sharding.communication import transport
from lockstep.sharding.communication.collectives import all_gather, for_each_shard, local_shards_of
from lockstep.sharding.plans import OnShards, Placement, Plan, Rewrite, ShardedSpec, TensorSpec
from lockstep.sharding.rules.indexing import rows
from lockstep.sharding.rules.indexing.keys import (
    ALL,
    Index,
    Key,
    as_tuple,
    is_basic,
    is_mask,
    keys_of,
    without_ellipsis,
)
from lockstep.sharding.rules.indexing.local_index import localize
from lockstep.sharding.rules.table import (
    TensorFunction,
    dims_of,
    first_sharded,
    has_rows_of,
    keeping_placement,
    row_by_row,
    rule,
)
from lockstep.sharding.rules.views import view
from lockstep.sharding.tensor import Sharded, from_local


@rule("__getitem__")
def getitem(func: TensorFunction, x: TensorSpec, index: Index) -> Plan:
    keys = as_tuple(index)
    if not all(map(is_basic, keys)):
        return Rewrite(_get_by_tensors)
    plan = view(func, x, index)
    if plan is not None:
        return plan
    return _get_in_one_row(x, keys)


def _get_in_one_row(x: TensorSpec, keys: Sequence[Key]) -> Plan:
    """The plan for basic keys with a number for the shard dimension. `x[3, :10]` becomes `x[3][:10]`."""
    other_keys = without_ellipsis(keys, x.ndim)
    if not isinstance(x, ShardedSpec) or other_keys is None:
        return None
    key_of_dim = [at for at, key in enumerate(other_keys) if key is not None]  # None adds a dimension, and takes none
    row_number = other_keys.pop(key_of_dim[x.shard_dim])
    if type(row_number) is not int:
        return None
    takes_whole_row = all(key == ALL for key in other_keys)

    def run(x: Sharded, _: Index) -> Tensor:
        row = rows.select(x, row_number)
        if row is NotImplemented or takes_whole_row:
            return row
        return row[tuple(other_keys)]

    return Rewrite(run)


def _get_by_tensors(x: Tensor, index: Index) -> Tensor:
    keys = keys_of(index)
    first = keys[0]
    # `localize` takes a mask only if it is replicated and has one dimension. Any other must be the only real key.
    if is_mask(first) and (first.ndim > 1 or type(first) is Sharded):
        others_take_all = all(key is ... or (type(key) is slice and key == ALL) for key in keys[1:])
        if others_take_all:
            has_too_many_keys = first.ndim + len(keys) - 1 > x.ndim
            return NotImplemented if has_too_many_keys else _masked(x, first)

    local = localize(x, keys)
    if local is None:
        return NotImplemented
    shards = for_each_shard(local.result_placement.partition.mesh, Tensor.__getitem__, local.shards, local.keys)
    return _from_picked_rows(shards, local.result_placement)


def _from_picked_rows(shards: list[Tensor], placement: Placement) -> Tensor:
    """The tensor with these shards. It is replicated if it has under two rows, which a sharded tensor cannot have."""
    result = from_local(shards, *placement)
    if placement.partition.length > 1:
        return result
    return all_gather(result)


def _masked(input: Tensor, mask: Tensor) -> Tensor:
    """`input[mask]`. The ranks exchange only how many rows each run has left."""
    x = input if isinstance(input, Sharded) else mask
    if not isinstance(x, Sharded) or x.shard_dim != 0 or mask.shape != input.shape[: mask.ndim]:
        return NotImplemented
    partition = x.partition
    mesh = partition.mesh
    masks = local_shards_of(mask, 0, partition)
    shards = for_each_shard(mesh, Tensor.__getitem__, local_shards_of(input, 0, partition), masks)

    local_runs = []  # for each local shard, the new length of each of its runs
    for shard_id, shard, local_mask in zip(mesh.local_ids, shards, masks, strict=True):
        if partition.in_order:  # the shard is one run
            local_runs.append([len(shard)])
        else:
            edges = accumulate(partition.runs[shard_id :: mesh.shard_count], initial=0)
            local_runs.append([int(local_mask[start:stop].sum()) for start, stop in pairwise(edges)])
    runs_by_shard = transport.all_gather_numbers(mesh, local_runs, input.device)
    runs = tuple(chain.from_iterable(zip(*runs_by_shard, strict=True)))  # the shards take turns
    return _from_picked_rows(shards, Placement(0, mesh.partition(runs), range(shards[0].ndim)))


@rule("masked_select")
def masked_select(_: TensorFunction, input: TensorSpec, mask: TensorSpec) -> Plan:
    if input.shape != mask.shape or mask.dtype != torch.bool:
        return None
    return Rewrite(_masked)


@rule("index_select")
def index_select(func: TensorFunction, input: TensorSpec, dim: int, index: TensorSpec) -> Plan:
    dims = dims_of(input, dim)
    if dims is None or index.ndim != 1:
        return None
    if isinstance(input, ShardedSpec) and input.shard_dim != dims[0]:
        return keeping_placement(func, input)
    if isinstance(index, ShardedSpec):
        return OnShards(func, {index: index.placement}, Placement(dims[0], index.partition))
    return Rewrite(_select_rows)


def _select_rows(input: Sharded, dim: int, index: Tensor) -> Tensor:
    """`index_select` along the shard dimension, as when sequences are sorted by length."""
    if bool((index < 0).any()):  # which torch refuses here
        return NotImplemented
    selection = rows.selection(input, index)
    if selection is None:
        return NotImplemented
    pairs = zip(input.local_shards, selection.local_positions, strict=True)
    shards = [shard.index_select(dim, positions.to(shard.device)) for shard, positions in pairs]
    return _from_picked_rows(shards, Placement(input.shard_dim, selection.partition, range(input.ndim)))


@rule("gather scatter scatter_ scatter_add scatter_add_")
def gather_or_scatter(
    func: TensorFunction, input: TensorSpec, dim: int, index: TensorSpec, *args: object, **kwargs: object
) -> Plan:
    """Along any dimension but the shard dimension, each row reads and writes only itself."""
    tensors = [each for each in (input, index, *args, *kwargs.values()) if isinstance(each, TensorSpec)]
    x = first_sharded(*tensors)
    if x is None or type(dim) is not int or dim % x.ndim == x.shard_dim or kwargs.get("sparse_grad"):
        return None
    if not all(has_rows_of(x, each) for each in tensors):
        return None
    return row_by_row(func, x, tensors)
