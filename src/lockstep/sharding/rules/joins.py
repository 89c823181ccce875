"""Functions that put tensors, or copies of one, side by side, as `cat` and `repeat`.

Each shard joins its own rows, and rows never move to another shard. So joining along the shard dimension gives a new
partition: `cat` of two batches in runs of (2, 2) has the runs (2, 2, 2, 2), which belong to the two shards in turn.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from lockstep.sharding.dispatch import by_rule
from lockstep.sharding.plans import OnShards, Placement, Plan, Rewrite, ShardedSpec, TensorSpec
from lockstep.sharding.rules.table import TensorFunction, dims_of, first_sharded, has_rows_of, is_int, row_by_row, rule


@rule("cat concat concatenate")
def cat(func: TensorFunction, tensors: Sequence[TensorSpec], dim: int = 0) -> Plan:
    x = first_sharded(*tensors)
    if x is None:
        return None
    dims = dims_of(x, dim)
    if dims is None:
        return None
    if dims == [x.shard_dim] or _have_several_owners(tensors):
        return _cat_rows(func, tensors, x, dims[0])
    with_rows = [each for each in tensors if each.shape != (0,)]  # of the others, torch takes only the dtype
    if not all(has_rows_of(x, each) for each in with_rows):
        return None
    return row_by_row(func, x, with_rows)


def _cat_rows(func: TensorFunction, tensors: Sequence[TensorSpec], x: ShardedSpec, dim: int) -> Plan:
    """The plan in which `dim` is the result's shard dimension. `x` is one of the tensors."""
    mesh = x.partition.mesh
    inputs = {}
    for each in tensors:
        if each.ndim != x.ndim:
            return None
        if isinstance(each, ShardedSpec) and each.shard_dim == dim:
            partition = each.partition
        elif isinstance(each, ShardedSpec) and each.partition.owner is not None:
            partition = mesh.held_by(each.partition.owner, each.shape[dim])
        else:
            partition = mesh.even(each.shape[dim])
        inputs[each] = Placement(dim, partition)
    runs = [run for placement in inputs.values() for run in placement.partition.runs]
    return OnShards(func, inputs, Placement(dim, mesh.merged(runs)))


@rule("stack")
def stack(func: TensorFunction, tensors: Sequence[TensorSpec], dim: int = 0) -> Plan:
    x = first_sharded(*tensors)
    if x is None or type(dim) is not int or not -x.ndim - 1 <= dim <= x.ndim:
        return None
    if any(each.shape != x.shape for each in tensors):
        return None
    if _have_several_owners(tensors):
        return Rewrite(_stack_by_cat)
    shard_dim = x.shard_dim
    new_dim = dim % (x.ndim + 1)
    if new_dim <= shard_dim:
        shard_dim += 1
    return OnShards(func, dict.fromkeys(tensors, x.placement), Placement(shard_dim, x.partition))


def _stack_by_cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return by_rule(torch.cat, [each.unsqueeze(dim) for each in tensors], dim)


def _have_several_owners(tensors: Sequence[TensorSpec]) -> bool:
    """Whether each sharded tensor lies on one shard, and not all on the same.

    The results of a loop over the samples do. See Note [Rows that one shard owns].
    """
    owners = {each.partition.owner for each in tensors if isinstance(each, ShardedSpec)}
    return len(owners) > 1 and None not in owners


@rule("repeat")
def repeat(func: TensorFunction, input: TensorSpec, *repeats: object) -> Plan:
    given: Sequence[object] = repeats
    if len(repeats) == 1 and isinstance(repeats[0], list | tuple):
        given = repeats[0]
    if not isinstance(input, ShardedSpec) or len(given) < input.ndim:
        return None
    counts = [count for count in given if is_int(count) and count > 0]
    if len(counts) < len(given):
        return None
    shard_dim = input.shard_dim + len(counts) - input.ndim  # further counts add dimensions in front
    partition = input.partition.mesh.partition(input.partition.runs * int(counts[shard_dim]))
    return OnShards(func, {input: input.placement}, Placement(shard_dim, partition))


@rule("repeat_interleave")
def repeat_interleave(func: TensorFunction, input: TensorSpec, repeats: object, dim: int | None = None) -> Plan:
    dims = dims_of(input, dim)
    if not isinstance(input, ShardedSpec) or type(repeats) is not int or repeats < 1 or dims is None:
        return None
    partition = input.partition
    if dims == [input.shard_dim]:
        partition = partition.mesh.partition(tuple(run * repeats for run in partition.runs))
    return OnShards(func, {input: input.placement}, Placement(input.shard_dim, partition))
