"""Functions that work along some dimensions. Along the shard dimension, the shards' results are combined."""

import math
from typing import Any

import torch
from torch import Tensor

from lockstep.sharding.collectives import all_gather, all_reduce, for_each_shard
from lockstep.sharding.rules.pointwise import pointwise
from lockstep.sharding.rules.table import dims_of, first_sharded, rule, wrapped
from lockstep.sharding.tensor import Sharded, from_local


def beside_shard_dim(func: Any, x: Any, dim: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call `func(shard, *args, **kwargs)`, which works along `dim`, and may drop it."""
    if type(x) is not Sharded or not (dims := dims_of(x, dim)) or x.shard_dim in dims:
        return NotImplemented
    results = for_each_shard(x.partition.mesh, func, x.local_shards, *args, **kwargs)
    first = results[0] if isinstance(results[0], Tensor) else results[0][0]
    if first is x.local_shards[0]:
        return x
    return wrapped(results, x.shard_dim - sum(d < x.shard_dim for d in dims) * (first.ndim < x.ndim), x.partition)


def along(names: str, at: int, default: Any = None, keyword: str = "dim", needs_rows: bool = False) -> None:
    """Declare functions whose argument number `at` names the dimensions that they work along."""

    @rule(names)
    def run(func: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
        if "axis" in kwargs or (needs_rows and type(input) is Sharded and not input.partition.fewest):
            return NotImplemented
        dim = args[at - 1] if len(args) >= at else kwargs.get(keyword, default)
        return beside_shard_dim(func, input, dim, *args, **kwargs)


along("softmax log_softmax special_softmax special_log_softmax _safe_softmax cumsum cumprod logcumsumexp cummax", 1)
along("cummin argmax argmin prod nansum nanmean median mode count_nonzero", 1)
along("sort argsort glu", 1, -1)
along("topk kthvalue", 2, -1)
along("roll", 2, keyword="dims")
along("fft_fft fft_ifft fft_rfft fft_irfft", 2, -1, needs_rows=True)
along("fft_fft2 fft_ifft2 fft_rfft2 fft_irfft2", 2, (-2, -1), needs_rows=True)


@rule("flip")
def flip(func: Any, input: Any, dims: Any) -> Any:
    return beside_shard_dim(func, input, dims, dims)


@rule("diff")
def diff(func: Any, input: Any, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> Any:
    joined = torch.cat([each for each in (prepend, input, append) if each is not None], dim)
    return beside_shard_dim(func, joined, dim, n, dim) if type(joined) is Sharded and n else NotImplemented


@rule("cosine_similarity")
def cosine_similarity(func: Any, x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Any:
    x = first_sharded(x1, x2)
    if x1.shape != x2.shape or not (dims := dims_of(x, dim)) or x.shard_dim in dims:
        return NotImplemented
    return pointwise(lambda a, b: func(a, b, dim, eps).unsqueeze(dim), x1, x2).squeeze(dim)


def _all_dims(x: Tensor, dim: Any) -> list[int] | None:
    return list(range(x.ndim)) if dim is None or dim in ((), []) else dims_of(x, dim)


@rule("sum mean")
def total(func: Any, input: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None, axis: Any = None) -> Any:
    x = input
    if type(x) is not Sharded or not (dims := _all_dims(x, dim if axis is None else axis)):
        return NotImplemented
    if x.shard_dim not in dims:
        return beside_shard_dim(func, x, dims, dims, keepdim, dtype=dtype)
    kind = func(x.local_shards[0].new_empty(0), dtype=dtype).dtype  # autocast has a say in it
    wide = torch.promote_types(kind, torch.float32 if kind.is_floating_point else torch.int64)
    terms = [(shard if dtype is None else shard.to(dtype)).sum(dims, keepdim, dtype=wide) for shard in x.local_shards]
    result = all_reduce(x.partition.mesh, terms)
    return (result if func.__name__ == "sum" else result / math.prod(x.shape[d] for d in dims)).to(kind)


def in_two_stages(reduce: Any, x: Any, dim: Any, keepdim: bool) -> Any:
    """For a `reduce(x, dims, keepdim)` that gives the same when it is applied to the results of the shards."""
    if type(x) is not Sharded or not (dims := _all_dims(x, dim)) or not x.numel():
        return NotImplemented
    if x.shard_dim not in dims:
        return beside_shard_dim(reduce, x, dims, dims, keepdim)
    others = [d for d in dims if d != x.shard_dim]
    # A shard without rows gives a result without rows.
    shards = [
        reduce(shard, dims, True)
        if shard.shape[x.shard_dim]
        else reduce(shard.unsqueeze(-1), [*others, -1], True).squeeze(-1)
        for shard in x.local_shards
    ]
    partition = x.partition.mesh.partition(tuple(min(extent, 1) for extent in x.partition.extents))
    return reduce(all_gather(from_local(shards, x.shard_dim, partition, range(x.ndim))), dims, keepdim)


@rule("amax amin any all logsumexp special_logsumexp")
def extreme(func: Any, input: Any, dim: Any = None, keepdim: bool = False) -> Any:
    if dim in ((), []) or (dims := _all_dims(input, dim)) is None:
        return NotImplemented
    # Equal maxima share the gradient, and so need to be counted over all shards.
    if (
        func.__name__ in ("amax", "amin")
        and input.requires_grad
        and torch.is_grad_enabled()
        and input.shard_dim in dims
    ):
        return NotImplemented
    return in_two_stages(func, input, dim, keepdim)


@rule("max min")
def max_or_min(func: Any, input: Any, dim: Any = None, keepdim: bool = False) -> Any:
    if isinstance(dim, Tensor):
        return pointwise(func, input, dim)
    if dim is None:
        return extreme(getattr(torch, f"a{func.__name__}"), input)
    return beside_shard_dim(func, input, dim, dim, keepdim)


@rule("linalg_vector_norm")
def norm(func: Any, x: Any, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if not isinstance(ord, int | float) or not 1 <= ord < math.inf:
        return beside_shard_dim(func, x, dim, ord, dim, keepdim, dtype=dtype)
    wide = x if dtype is None or type(x) is not Sharded else x.to(dtype)
    return in_two_stages(lambda shard, dims, keep: func(shard, ord, dims, keep), wide, dim, keepdim)


@rule("linalg_norm")
def linalg_norm(_: Any, x: Any, ord: Any = None, dim: Any = None, keepdim: bool = False) -> Any:
    if type(dim) is not int or isinstance(ord, str):
        return NotImplemented
    return torch.linalg.vector_norm(x, 2 if ord is None else ord, dim, keepdim)


@rule("var std var_mean std_mean")
def spread_of_values(
    func: Any, input: Any, dim: Any = None, unbiased: Any = None, keepdim: bool = False, *, correction: Any = None
) -> Any:
    x, name = input, func.__name__
    if type(x) is not Sharded or not (dims := _all_dims(x, dim)) or not x.is_floating_point():
        return NotImplemented
    correction = (unbiased is not False) * 1 if correction is None else correction
    if x.shard_dim not in dims:
        return (
            beside_shard_dim(func, x, dims, dims, correction=correction, keepdim=keepdim)
            if x.partition.fewest
            else NotImplemented
        )
    if (count := math.prod(x.shape[d] for d in dims) - correction) <= 0 or x.itemsize < 4:
        return NotImplemented
    mean = x.mean(dims, True)
    if name.startswith("std"):  # as a norm, whose gradient at zero is zero like torch's
        result = torch.linalg.vector_norm(x - mean, 2, dims, keepdim) / math.sqrt(count)
    else:
        result = (x - mean).square().sum(dims, keepdim) / count
    return (result, mean.view(result.shape)) if name.endswith("_mean") else result


@rule("bincount")
def bincount(func: Any, input: Any, weights: Any = None, minlength: int = 0) -> Any:
    if type(input) is not Sharded or weights is not None or input.ndim != 1:
        return NotImplemented
    mesh = input.partition.mesh
    counts = [func(shard, minlength=minlength) for shard in input.local_shards]
    length = max(mesh.sync.all_gather_object(max(map(len, counts))))
    return all_reduce(mesh, [torch.nn.functional.pad(each, (0, length - len(each))) for each in counts])


@rule("", torch.unique, Tensor.unique)
def unique(
    _: Any, input: Any, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False, dim: Any = None
) -> Any:
    if return_inverse or return_counts or dim is not None or input.is_floating_point():
        return NotImplemented
    own = torch.cat([shard.unique().to(input.device) for shard in input.local_shards])
    return torch.cat([each.to(input.device) for each in input.partition.mesh.sync.all_gather_object(own)]).unique()
