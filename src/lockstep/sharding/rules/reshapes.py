"""Functions that give the same elements another shape or another order in memory, as `reshape` and `contiguous`.

Each shard reshapes its own rows, so nothing is communicated. As in views.py, a rule makes the call on a meta tensor of
the whole shape. That also decides whether the result is a view or a copy, which must be as on one device.
"""

import math
from functools import partial

import torch
from torch import Tensor

from lockstep.sharding.calls import TorchFunction
from lockstep.sharding.plans import OnShards, Placement, Plan, Rewrite, ShardedLayout, ShardedSpec, TensorSpec, Views
from lockstep.sharding.rules.table import TensorFunction, keeping_placement, rewrite, rule, unchanged
from lockstep.sharding.rules.views import has_tensors, layout_of, meta_like


@rule("view reshape flatten unflatten ravel", Tensor.unflatten)
def reshape(func: TensorFunction, input: TensorSpec, *args: object, **kwargs: object) -> Plan:
    values = (*args, *kwargs.values())
    if not isinstance(input, ShardedSpec) or has_tensors(values):
        return None
    if any(type(each) is torch.dtype for each in values):  # `x.view(torch.int32)` is no reshape
        return None
    meta = meta_like(input)
    result = func(meta, *args, **kwargs)
    if result is meta:
        return Rewrite(unchanged)
    if result.numel() == 0:
        return None
    layout = _reshaped_layout(input, result)
    if layout is None:
        return None

    inputs: dict[TensorSpec, Placement] = {input: input.placement}
    if result._base is meta:
        return OnShards(_for_each_local_shape(_viewed_as, layout), inputs, Views(layout))
    return OnShards(_for_each_local_shape(_copied_as, layout), inputs, layout)


def _reshaped_layout(x: ShardedSpec, result: Tensor) -> ShardedLayout | None:
    """The layout in which each element of `result` stays with the shard that has it in `x`. None if there is none.

    In the flattened tensor the shards' elements take turns, in a pattern that repeats. The new shard dimension is the
    first one that has whole repeats before it, and whose rows never straddle two shards. For 4 rows in runs of (2, 2):

        (4, 6) -> (24,)      is split along dimension 0, in runs of (12, 12)
        (4, 6) -> (2, 2, 6)  is split along dimension 0, in runs of (1, 1)
        (4, 6) -> (3, 8)     has no layout, since the second row would lie on both shards
    """
    mesh = x.partition.mesh
    runs = x.partition.runs
    pattern = runs[: mesh.shard_count]
    if pattern * (len(runs) // len(pattern)) != runs:
        pattern = runs
    repeats = math.prod(x.shape[: x.shard_dim]) * (len(runs) // len(pattern))
    old_row_size = math.prod(x.shape[x.shard_dim + 1 :])

    for shard_dim, size in enumerate(result.shape):
        leading = math.prod(result.shape[:shard_dim])
        row_size = math.prod(result.shape[shard_dim + 1 :])
        if size > 1 and repeats % leading == 0 and not any(run * old_row_size % row_size for run in pattern):
            new_runs = tuple(run * old_row_size // row_size for run in pattern) * int(repeats // leading)
            if x.partition.owner is None:
                return layout_of(result, shard_dim, mesh.partition(new_runs))
            return layout_of(result, shard_dim, mesh.merged(new_runs))
    return None


def _for_each_local_shape(reshape_shard: TensorFunction, layout: ShardedLayout) -> list[TorchFunction]:
    """`reshape_shard` for each local shard, with that shard's new shape as its first argument."""
    calls: list[TorchFunction] = []
    for extent in layout.partition.local_extents:
        shape = list(layout.shape)
        shape[layout.shard_dim] = extent
        calls.append(partial(reshape_shard, shape))
    return calls


def _viewed_as(shape: list[int], shard: Tensor, /, *_: object, **__: object) -> Tensor:
    return shard.reshape(shape)


def _copied_as(shape: list[int], shard: Tensor, /, *_: object, **__: object) -> Tensor:
    """Always a copy. A short shard may allow a view where the whole does not."""
    return shard.clone(memory_format=torch.contiguous_format).view(shape)


@rewrite("view_as")
def view_as(_: TensorFunction, input: Tensor, other: Tensor) -> Tensor:
    return input.view(other.shape)


@rewrite("reshape_as")
def reshape_as(_: TensorFunction, input: Tensor, other: Tensor) -> Tensor:
    return input.reshape(other.shape)


@rule("contiguous")
def contiguous(
    _: TensorFunction, input: ShardedSpec, memory_format: torch.memory_format = torch.contiguous_format
) -> Plan:
    """The shards are copied exactly if the whole would be."""
    if meta_like(input).is_contiguous(memory_format=memory_format):
        return Rewrite(unchanged)
    return keeping_placement(lambda shard, *_, **__: shard.clone(memory_format=memory_format), input)
