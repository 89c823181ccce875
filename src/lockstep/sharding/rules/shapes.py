"""Views, reshapes and `cat`. Each is worked out on a meta tensor of the whole shape, so it errs as torch does."""

import math
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from lockstep.sharding import strides
from lockstep.sharding.collectives import for_each_shard, local_shards_of
from lockstep.sharding.dispatch import OPERATOR_RULES
from lockstep.sharding.mesh import Partition
from lockstep.sharding.rules.table import dims_of, first_sharded, on_local_shards, rule
from lockstep.sharding.tensor import LocalShards, Sharded, Source, from_local, wrap
from lockstep.sharding.views import note_view

MOST_PLANS = 10_000  # for one partition


def _planned(plan: Callable, func: Any, x: Sharded, args: tuple, kwargs: dict) -> Any:
    plans = x.partition.plans
    key = (func, x.shape, x.strides, x.shard_dim, repr(args), repr(kwargs) if kwargs else "")
    try:
        return plans[key]
    except KeyError:
        if len(plans) > MOST_PLANS:
            plans.clear()
    with torch.inference_mode(False):
        return plans.setdefault(key, plan(func, x, args, kwargs))


def _meta(x: Sharded) -> Tensor:
    return torch.empty_strided(x.shape, x.strides or strides.dense(x.shape, range(x.ndim)), device="meta")


def _layout(view: Tensor) -> tuple:
    return view.shape, None if view.stride() == strides.dense(view.shape, range(view.ndim)) else view.stride()


def _has_tensors(values: Any) -> bool:
    for x in values:
        if type(x) is not int and (isinstance(x, Tensor) or (type(x) in (tuple, list) and _has_tensors(x))):
            return True
    return False


def _plan_views(func: Any, x: Sharded, args: tuple, kwargs: dict) -> list[tuple] | None:
    """Where the shard dimension goes in each result. A probe that steps along the shard dimension alone shows that."""
    probe = torch.empty_strided(x.shape, [int(dim == x.shard_dim) for dim in range(x.ndim)], device="meta")
    results, probes = func(_meta(x), *args, **kwargs), func(probe, *args, **kwargs)
    plans = []
    for view, marked in [(results, probes)] if isinstance(results, Tensor) else zip(results, probes, strict=True):
        moving = [dim for dim in range(view.ndim) if marked.stride(dim) and view.shape[dim] != 1]
        if len(moving) != 1 or marked.stride(moving[0]) != 1 or not marked.numel():
            return None
        plans.append((moving[0], marked.storage_offset(), *_layout(view)))
    return plans


@rule(
    """t transpose permute movedim moveaxis swapaxes swapdims unsqueeze select narrow split split_with_sizes chunk
    unbind detach tensor_split""",
    *(getattr(Tensor, name).__get__ for name in ("T", "mT", "data")),
)
def view(func: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
    """Views that keep the shard dimension as it is, or take a stretch of it."""
    x = input
    if type(x) is not Sharded or _has_tensors(args) or (kwargs and _has_tensors(kwargs.values())):
        return NotImplemented
    if not (plans := _planned(_plan_views, func, x, args, kwargs)):
        return NotImplemented
    shard_dim, _, shape, steps = plans[0]
    if shape[shard_dim] != x.partition.length or (len(plans) == 1 and func in _TAKE_LENGTHS and shape == x.shape):
        return _stretches(func, x, args, kwargs, plans)
    results = [func(shard, *args, **kwargs) for shard in x.local_shards]
    if isinstance(results[0], Tensor):
        return note_view(wrap(results, shard_dim, x.partition, shape, steps), Source(x, func, args, kwargs))
    return tuple(
        note_view(wrap(list(shards), shard_dim, x.partition, shape, steps), Source(x, func, args, kwargs, at))
        for at, ((shard_dim, _, shape, steps), *shards) in enumerate(zip(plans, *results, strict=True))
    )


_TAKE_LENGTHS = {
    getattr(home, name)
    for home in (torch._C._VariableFunctions, torch._C.TensorBase)
    for name in ("narrow", "split", "split_with_sizes", "chunk", "tensor_split")
}
rule("", torch._C.TensorBase.split)(view)
OPERATOR_RULES.update(dict.fromkeys((torch.ops.aten.detach.default, torch.ops.aten.alias.default), view))


def _stretches(func: Any, x: Sharded, args: tuple, kwargs: dict, plans: list[tuple]) -> Any:
    is_single = func.__name__ in ("narrow", "__getitem__")
    if any(
        shape != (*x.shape[: x.shard_dim], shape[shard_dim], *x.shape[x.shard_dim + 1 :])
        for shard_dim, _, shape, _ in plans
    ):
        return NotImplemented
    results = []
    for at, (shard_dim, start, shape, steps) in enumerate(plans):
        partition, skipped = _stretch(x.partition, start, start + shape[shard_dim])
        shards = [
            shard.narrow(shard_dim, *each)
            for shard, *each in zip(x.local_shards, skipped, partition.local_extents, strict=True)
        ]
        source = Source(x, func, args, kwargs, None if is_single else at)
        results.append(note_view(wrap(shards, shard_dim, partition, shape, steps), source))
    return results[0] if is_single else tuple(results)


def _stretch(partition: Partition, start: int, stop: int) -> tuple[Partition, list[int]]:
    """The partition of some consecutive rows, and how many rows of each of the local shards come before them."""
    count, firsts = partition.mesh.shard_count, list(accumulate(partition.runs, initial=0))
    before = [min(max(start - first, 0), run) for first, run in zip(firsts, partition.runs, strict=False)]
    taken = [min(max(stop - first, 0), run) - n for first, run, n in zip(firsts, partition.runs, before, strict=False)]
    runs = [run for at in range(0, len(taken), count) if any(taken[at : at + count]) for run in taken[at : at + count]]
    return partition.mesh.partition(tuple(runs)), [
        sum(before[shard_id::count]) for shard_id in partition.mesh.local_ids
    ]


@rule("squeeze")
def squeeze(func: Any, input: Any, dim: Any = None, *more: int) -> Any:
    """A shard of one row must keep its shard dimension."""
    dim = [dim, *more] if more else dim
    dims = dims_of(input, list(range(input.ndim)) if dim is None else dim)
    return NotImplemented if dims is None else view(func, input, [each for each in dims if input.shape[each] == 1])


@rule("expand broadcast_to")
def expand(_: Any, input: Any, *size: Any) -> Any:
    sizes = list(size[0] if len(size) == 1 and isinstance(size[0], list | tuple) else size)
    if type(input) is not Sharded or len(sizes) < input.ndim or _has_tensors(sizes):
        return NotImplemented
    if sizes[input.shard_dim - input.ndim] not in (-1, input.partition.length):
        return NotImplemented
    sizes[input.shard_dim - input.ndim] = -1
    return view(Tensor.expand, input, sizes)


rule("expand_as")(lambda _, input, other: input.expand(other.shape))
rule("view_as")(lambda _, input, other: input.view(other.shape))
rule("reshape_as")(lambda _, input, other: input.reshape(other.shape))


@rule("broadcast_tensors")
def broadcast_tensors(_: Any, tensors: Any) -> Any:
    shape = torch.broadcast_shapes(*{each.shape for each in tensors})
    return tuple(each if each.shape == shape else each.expand(shape) for each in tensors)


def _plan_reshape(func: Any, x: Sharded, args: tuple, kwargs: dict) -> tuple | None:
    """A shard's rows lie in stretches of the flat tensor. The new shard dimension is the first that keeps those."""
    meta, partition = _meta(x), x.partition
    result = func(meta, *args, **kwargs)
    if result is meta:
        return ()
    shape, period = result.shape, partition.runs[: partition.mesh.shard_count]
    period = period if period * (len(partition.runs) // len(period)) == partition.runs else partition.runs
    repeats, inner = (
        math.prod(x.shape[: x.shard_dim]) * len(partition.runs) // len(period),
        math.prod(x.shape[x.shard_dim + 1 :]),
    )
    for shard_dim in range(len(shape) if result.numel() else 0):
        before, after = math.prod(shape[:shard_dim]), math.prod(shape[shard_dim + 1 :])
        if shape[shard_dim] > 1 and repeats % before == 0 and not any(run * inner % after for run in period):
            new = partition.mesh.partition(tuple(run * inner // after for run in period) * (repeats // before))
            shapes = [(*shape[:shard_dim], extent, *shape[shard_dim + 1 :]) for extent in new.local_extents]
            return shard_dim, new, shapes, result._base is meta, *_layout(result)
    return None


@rule("view reshape flatten unflatten ravel", Tensor.unflatten)
def reshape(func: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
    x = input
    if type(x) is not Sharded or "dtype" in kwargs or (args and (type(args[0]) is torch.dtype or _has_tensors(args))):
        return NotImplemented
    if (plan := _planned(_plan_reshape, func, x, args, kwargs)) is None:
        return NotImplemented
    if not plan:  # torch returns the tensor itself
        return x
    shard_dim, partition, shapes, is_view, shape, steps = plan
    if is_view:
        shards = list(map(Tensor.reshape, x.local_shards, shapes))
        return note_view(wrap(shards, shard_dim, partition, shape, steps), Source(x, func, args, kwargs))
    copies = [shard.clone(memory_format=torch.contiguous_format) for shard in x.local_shards]
    return wrap(list(map(Tensor.view, copies, shapes)), shard_dim, partition, shape, steps)


@rule("contiguous")
def contiguous(_: Any, input: Any, memory_format: Any = torch.contiguous_format) -> Any:
    if (input.strides is None and memory_format == torch.contiguous_format) or input.is_contiguous(
        memory_format=memory_format
    ):
        return input
    return on_local_shards(Tensor.clone, input, memory_format=memory_format)


@rule("cat concat concatenate stack")
def join(func: Any, tensors: Any, dim: int = 0) -> Any:
    x, adds = first_sharded(*tensors), func.__name__ == "stack"
    if x is None or type(dim) is not int or not -x.ndim - adds <= dim < x.ndim + adds:
        return NotImplemented
    dim, mesh = dim % (x.ndim + adds), x.partition.mesh
    if not adds and dim == x.shard_dim:
        if any(each.ndim != x.ndim for each in tensors):
            return NotImplemented
        partitions = [
            e.partition if type(e) is Sharded and e.shard_dim == dim else mesh.even(e.shape[dim]) for e in tensors
        ]
        columns = [local_shards_of(each, dim, partition) for each, partition in zip(tensors, partitions, strict=True)]
        shard_dim, partition = dim, mesh.partition(tuple(run for each in partitions for run in each.runs))
    else:
        skipped = [not adds and each.shape == (0,) for each in tensors]  # cat takes only their dtypes
        fits = [each.ndim == x.ndim and each.shape[x.shard_dim] == x.partition.length for each in tensors]
        if not all(map(max, skipped, fits)):
            return NotImplemented
        columns = [
            local_shards_of(each, x.shard_dim if fit else None, x.partition)
            for each, fit in zip(tensors, fits, strict=True)
        ]
        shard_dim, partition = x.shard_dim + (adds and dim <= x.shard_dim), x.partition
    return from_local(for_each_shard(mesh, func, LocalShards(zip(*columns, strict=True)), dim), shard_dim, partition)


@rule("repeat")
def repeat(func: Any, input: Any, *repeats: Any) -> Any:
    counts = list(repeats[0] if len(repeats) == 1 and isinstance(repeats[0], list | tuple) else repeats)
    if type(input) is not Sharded or len(counts) < input.ndim or not all(type(n) is int and n > 0 for n in counts):
        return NotImplemented
    shard_dim = input.shard_dim + len(counts) - input.ndim
    return from_local(
        [func(shard, counts) for shard in input.local_shards],
        shard_dim,
        input.partition.mesh.partition(input.partition.runs * counts[shard_dim]),
    )


@rule("repeat_interleave")
def repeat_interleave(func: Any, input: Any, repeats: Any, dim: Any = None) -> Any:
    if type(input) is not Sharded or type(repeats) is not int or repeats < 1 or dims_of(input, dim) is None:
        return NotImplemented
    runs = tuple(run * (repeats if dim % input.ndim == input.shard_dim else 1) for run in input.partition.runs)
    return from_local(
        [func(shard, repeats, dim) for shard in input.local_shards],
        input.shard_dim,
        input.partition.mesh.partition(runs),
    )
