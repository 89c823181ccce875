"""Functions that put tensors, or copies of one, side by side."""

from collections.abc import Callable, Sequence

import torch

from lockstep.sharding.dispatch import by_rule
from lockstep.sharding.plans import OnShards, Placement, Plan, Rewrite, ShardedSpec, TensorSpec
from lockstep.sharding.rules.table import dims_of, first_sharded, is_int, rule


@rule("cat concat concatenate")
def cat(func: Callable, tensors: Sequence[TensorSpec], dim: int = 0) -> Plan:
    x = first_sharded(*tensors)
    dims = None if x is None else dims_of(x, dim)
    if x is None or dims is None:
        return None
    if dims == [x.shard_dim] or _have_several_owners(tensors):
        return _end_to_end(func, tensors, x, dims[0])
    with_rows = [each for each in tensors if each.shape != (0,)]  # of the others, torch takes only the dtype
    if not all(_has_rows_of(x, each) for each in with_rows):
        return None
    return OnShards(func, dict.fromkeys(with_rows, x.placement), x.placement)


def _end_to_end(func: Callable, tensors: Sequence[TensorSpec], x: ShardedSpec, dim: int) -> Plan:
    """Along the result's shard dimension. Rows stay with their shards."""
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
    runs = [run for each in inputs.values() for run in each.partition.runs]
    return OnShards(func, inputs, Placement(dim, mesh.merged(runs)))


@rule("stack")
def stack(func: Callable, tensors: Sequence[TensorSpec], dim: int = 0) -> Plan:
    x = first_sharded(*tensors)
    if x is None or type(dim) is not int or not -x.ndim - 1 <= dim <= x.ndim:
        return None
    if any(each.shape != x.shape for each in tensors):
        return None
    if _have_several_owners(tensors):
        return Rewrite(lambda tensors, dim=0: by_rule(torch.cat, [each.unsqueeze(dim) for each in tensors], dim))
    shard_dim = x.shard_dim + (dim % (x.ndim + 1) <= x.shard_dim)
    return OnShards(func, dict.fromkeys(tensors, x.placement), Placement(shard_dim, x.partition))


def _has_rows_of(x: ShardedSpec, other: TensorSpec) -> bool:
    return other.ndim == x.ndim and other.shape[x.shard_dim] == x.partition.length


def _have_several_owners(tensors: Sequence[TensorSpec]) -> bool:
    """As the results of a loop over the samples do. See Note [Rows that one shard owns]."""
    owners = {each.partition.owner for each in tensors if isinstance(each, ShardedSpec)}
    return len(owners) > 1 and None not in owners


@rule("repeat")
def repeat(func: Callable, input: TensorSpec, *repeats: int | Sequence[int]) -> Plan:
    counts: list = list(repeats[0] if len(repeats) == 1 and isinstance(repeats[0], list | tuple) else repeats)
    if not isinstance(input, ShardedSpec) or len(counts) < input.ndim:
        return None
    if not all(is_int(count) and count > 0 for count in counts):
        return None
    shard_dim = input.shard_dim + len(counts) - input.ndim
    partition = input.partition.mesh.partition(input.partition.runs * int(counts[shard_dim]))
    return OnShards(func, {input: input.placement}, Placement(shard_dim, partition))


@rule("repeat_interleave")
def repeat_interleave(func: Callable, input: TensorSpec, repeats: object, dim: int | None = None) -> Plan:
    dims = dims_of(input, dim)
    if not isinstance(input, ShardedSpec) or type(repeats) is not int or repeats < 1 or dims is None:
        return None
    partition = input.partition
    if dims == [input.shard_dim]:
        partition = partition.mesh.partition(tuple(run * repeats for run in partition.runs))
    return OnShards(func, {input: input.placement}, Placement(input.shard_dim, partition))
