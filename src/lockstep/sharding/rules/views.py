"""Views and reshapes. Each is worked out on a meta tensor of the whole shape, so it errs as torch does."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from lockstep.sharding import strides
from lockstep.sharding.mesh import Partition
from lockstep.sharding.plans import Layout, OnShards, Plan, Rewrite, ShardedSpec, TensorSpec, Views
from lockstep.sharding.rules import rows
from lockstep.sharding.rules.table import dims_of, keeping_placement, rewrite, rule, unchanged

aten = torch.ops.aten

_TAKE_LENGTHS = ("narrow", "split", "split_with_sizes", "chunk", "tensor_split")


def _meta(x: ShardedSpec) -> Tensor:
    return torch.empty_strided(x.shape, x.strides, device="meta")


def _layout(view: Tensor, shard_dim: int, partition: Partition) -> Layout:
    is_contiguous = view.stride() == strides.dense(view.shape, range(view.ndim))
    return Layout(shard_dim, partition, view.shape, None if is_contiguous else view.stride())


def _has_tensors(values: Sequence) -> bool:
    return any(isinstance(x, TensorSpec) or (type(x) in (tuple, list) and _has_tensors(x)) for x in values)


@rule(
    """t transpose permute movedim moveaxis swapaxes swapdims unsqueeze narrow split split_with_sizes chunk detach
    tensor_split""",
    *(getattr(Tensor, name).__get__ for name in ("T", "mT", "data")),
    torch._C.TensorBase.split,
    aten.detach.default,
    aten.alias.default,
)
def view(func: Callable, input: TensorSpec, *args: object, **kwargs: object) -> Plan:
    """Views that keep the shard dimension as it is, or take a stretch of it."""
    x = input
    if not isinstance(x, ShardedSpec) or _has_tensors((*args, *kwargs.values())):
        return None
    # A probe that steps along the shard dimension alone shows where that goes, and at which row a result starts.
    probe = torch.empty_strided(x.shape, [int(dim == x.shard_dim) for dim in range(x.ndim)], device="meta")
    results = func(_meta(x), *args, **kwargs)
    probes = func(probe, *args, **kwargs)
    is_single = isinstance(results, Tensor)
    layouts = []
    starts = []
    for result, probed in [(results, probes)] if is_single else zip(results, probes, strict=True):
        moving = [dim for dim in range(result.ndim) if probed.stride(dim) and result.shape[dim] != 1]
        if len(moving) != 1 or probed.stride(moving[0]) != 1 or not probed.numel():
            return None
        layouts.append(_layout(result, moving[0], x.partition))
        starts.append(probed.storage_offset())
    if not layouts:
        return None

    first = layouts[0]
    takes_all = func.__name__ in _TAKE_LENGTHS and len(layouts) == 1 and first.shape == x.shape
    if first.shape[first.shard_dim] != x.partition.length or takes_all:
        return _stretches(x, layouts, starts, is_single)
    return OnShards(func, {x: x.placement}, Views(first if is_single else layouts))


def _stretches(x: ShardedSpec, layouts: list[Layout], starts: list[int], is_single: bool) -> Plan:
    """For views that differ from `x` only in which of its rows they have."""
    dim = x.shard_dim
    spans: list[list[tuple[int, int]]] = [[] for _ in x.partition.local_extents]  # by shard, then by result
    for at, (layout, start) in enumerate(zip(layouts, starts, strict=True)):
        length = layout.shape[layout.shard_dim]
        if layout.shard_dim != dim or layout.shape != (*x.shape[:dim], length, *x.shape[dim + 1 :]):
            return None
        partition, skipped = _stretch(x.partition, start, start + length)
        layouts[at] = layout._replace(partition=partition)
        for of_shard, own_start, own_length in zip(spans, skipped, partition.local_extents, strict=True):
            of_shard.append((own_start, own_length))

    def narrowed(own: list[tuple[int, int]], shard: Tensor, *_: object, **__: object) -> Tensor | list[Tensor]:
        results = [shard.narrow(dim, start, length) for start, length in own]
        return results[0] if is_single else results

    runs: list[Callable] = [partial(narrowed, own) for own in spans]
    return OnShards(runs, {x: x.placement}, Views(layouts[0] if is_single else layouts))


def _stretch(partition: Partition, start: int, stop: int) -> tuple[Partition, list[int]]:
    """The partition of some consecutive rows, and how many rows of each of the local shards come before them."""
    mesh = partition.mesh
    before = []
    taken = []
    for first, run in zip(accumulate(partition.runs, initial=0), partition.runs, strict=False):
        before.append(min(max(start - first, 0), run))
        taken.append(min(max(stop - first, 0), run) - before[-1])
    return mesh.merged(taken), [sum(before[shard_id :: mesh.shard_count]) for shard_id in mesh.local_ids]


@rule("select")
def select(func: Callable, input: TensorSpec, dim: int, index: object) -> Plan:
    if isinstance(input, ShardedSpec) and dims_of(input, dim) == [input.shard_dim]:
        return Rewrite(lambda x, *_, **__: rows.select(x, index)) if type(index) is int else None
    return view(func, input, dim, index)


@rule("unbind")
def unbind(func: Callable, input: ShardedSpec, dim: int = 0) -> Plan:
    if dims_of(input, dim) == [input.shard_dim]:
        return Rewrite(lambda x, *_, **__: rows.unbind(x))
    return view(func, input, dim)


def _as_view(func: Callable, x: TensorSpec, *args: object) -> Plan:
    """The plan of a view that the shards make with other arguments than the call's."""
    plan = view(func, x, *args)
    if not isinstance(plan, OnShards):
        return None
    return plan._replace(run=lambda shard, *_, **__: func(shard, *args))


@rule("squeeze")
def squeeze(func: Callable, input: ShardedSpec, dim: object = None, *more: int) -> Plan:
    """A shard of one row must keep its shard dimension."""
    given = [dim, *more] if more else dim
    dims = dims_of(input, list(range(input.ndim)) if given is None else given)
    return None if dims is None else _as_view(func, input, [each for each in dims if input.shape[each] == 1])


@rule("expand broadcast_to")
def expand(_: Callable, input: TensorSpec, *size: object) -> Plan:
    sizes = list(size[0] if len(size) == 1 and isinstance(size[0], list | tuple) else size)
    if not isinstance(input, ShardedSpec) or len(sizes) < input.ndim or _has_tensors(sizes):
        return None
    if sizes[input.shard_dim - input.ndim] not in (-1, input.partition.length):
        return None
    sizes[input.shard_dim - input.ndim] = -1
    return _as_view(Tensor.expand, input, sizes)


rewrite("expand_as")(lambda _, input, other: input.expand(other.shape))
rewrite("view_as")(lambda _, input, other: input.view(other.shape))
rewrite("reshape_as")(lambda _, input, other: input.reshape(other.shape))


@rewrite("broadcast_tensors")
def broadcast_tensors(_: Callable, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    shape = torch.broadcast_shapes(*[each.shape for each in tensors])
    return tuple(each if each.shape == shape else each.expand(shape) for each in tensors)


@rule("view reshape flatten unflatten ravel", Tensor.unflatten)
def reshape(func: Callable, input: TensorSpec, *args: object, **kwargs: object) -> Plan:
    x = input
    values = (*args, *kwargs.values())
    if not isinstance(x, ShardedSpec) or _has_tensors(values) or any(type(each) is torch.dtype for each in values):
        return None
    meta = _meta(x)
    result = func(meta, *args, **kwargs)
    if result is meta:
        return Rewrite(unchanged)
    layout = _reshaped(x, result) if result.numel() else None
    if layout is None:
        return None

    is_view = result._base is meta
    runs: list[Callable] = []
    for extent in layout.partition.local_extents:
        shape = list(layout.shape)
        shape[layout.shard_dim] = extent
        runs.append(partial(_viewed_as if is_view else _copied_as, shape))
    return OnShards(runs, {x: x.placement}, Views(layout) if is_view else layout)


def _reshaped(x: ShardedSpec, result: Tensor) -> Layout | None:
    """A shard's rows lie in stretches of the flat tensor. The new shard dimension is the first that keeps those."""
    mesh = x.partition.mesh
    runs = x.partition.runs
    period = runs[: mesh.shard_count]
    if period * (len(runs) // len(period)) != runs:
        period = runs
    repeats = math.prod(x.shape[: x.shard_dim]) * (len(runs) // len(period))
    inner = math.prod(x.shape[x.shard_dim + 1 :])
    for shard_dim, size in enumerate(result.shape):
        before = math.prod(result.shape[:shard_dim])
        after = math.prod(result.shape[shard_dim + 1 :])
        if size > 1 and repeats % before == 0 and not any(run * inner % after for run in period):
            new_runs = tuple(run * inner // after for run in period) * int(repeats // before)
            partition = mesh.partition(new_runs) if x.partition.owner is None else mesh.merged(new_runs)
            return _layout(result, shard_dim, partition)
    return None


def _viewed_as(shape: list[int], shard: Tensor, /, *_: object, **__: object) -> Tensor:
    return shard.reshape(shape)


def _copied_as(shape: list[int], shard: Tensor, /, *_: object, **__: object) -> Tensor:
    """A short shard may allow a view where the whole does not."""
    return shard.clone(memory_format=torch.contiguous_format).view(shape)


@rule("contiguous")
def contiguous(_: Callable, input: ShardedSpec, memory_format: torch.memory_format = torch.contiguous_format) -> Plan:
    if _meta(input).is_contiguous(memory_format=memory_format):
        return Rewrite(unchanged)
    return keeping_placement(lambda shard, *_, **__: shard.clone(memory_format=memory_format), input)
