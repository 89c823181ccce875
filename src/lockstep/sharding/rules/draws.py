"""Random numbers. Every rank makes the draw that one device would make, and each shard keeps its rows of it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lockstep.sharding import strides
from lockstep.sharding.collectives import scatter
from lockstep.sharding.rules.table import first_sharded, rule
from lockstep.sharding.tensor import Sharded, from_local

ALIGNMENT = 16  # bytes. A GPU's dropout takes so many at once, if they start at such an address.


def _blank(x: Sharded, make: Callable = torch.empty) -> Tensor:
    """A replicated tensor that lies in memory as `x` would, since that decides which number goes where."""
    steps = x.strides or strides.dense(x.shape, range(x.ndim))
    start = 0 if x.is_cpu else int(_as_meta(x).storage_offset()) % (ALIGNMENT // x.itemsize)
    size = start + strides.extent(x.shape, steps) if x.numel() else 0
    return make(size, dtype=x.dtype, device=x.device).as_strided(x.shape, steps, start)


def _as_meta(x: Sharded) -> Tensor:
    if x.source is not None:
        return x.source.replay(_as_meta(x.source.base))
    return torch.empty_strided(x.shape, x.strides or strides.dense(x.shape, range(x.ndim)), device="meta")


def _own(drawn: Tensor, x: Sharded) -> Sharded:
    """Copies, so that the backward pass does not hold on to the whole draw."""
    shards = [shard.clone() for shard in scatter(drawn, x.shard_dim, x.partition)]
    return from_local(shards, x.shard_dim, x.partition, strides.order_of(drawn.stride()))


@rule("dropout dropout_ feature_dropout feature_dropout_")
def dropout(func: Any, input: Sharded, p: float, train: bool) -> Any:
    if not train or p == 0:
        return input
    if func.__name__ == "dropout" and input.is_cuda and 0 < p < 1 and input.numel():
        return fused_dropout(torch.native_dropout, input, p, True)[0]
    if func.__name__.startswith("dropout") and input.is_cpu and 0 < p < 1:  # torch's own steps, less those on the whole
        mask = _own(torch.empty_like(_blank(input)).bernoulli_(1 - p), input).div_(1 - p)
    else:
        mask = _own(func(_blank(input, torch.ones), p, train), input)
    return input.mul_(mask) if func.__name__.endswith("_") else input * mask


@rule("native_dropout")
def fused_dropout(func: Callable, input: Sharded, p: float, train: bool | None) -> Any:
    """A GPU's kernel scales in float32, where a mask in half precision would round the factor."""
    if not (input.is_cuda and train and 0 < p < 1 and input.numel()):
        return NotImplemented
    keeps = _own(func(_blank(input), p, train)[1], input)
    return (input * keeps).mul_(1 / (1 - p)), keeps


@rule("rand_like randn_like randint_like")
def draw_like(func: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
    if type(input) is not Sharded or first_sharded(*args, *kwargs.values()) is not None:
        return NotImplemented
    wanted = kwargs.pop("requires_grad", False)
    return _own(func(_blank(input), *args, **kwargs), input).requires_grad_(wanted)


@rule("normal_ uniform_ bernoulli_ random_ exponential_ log_normal_ cauchy_ geometric_")
def draw_in_place(func: Any, input: Sharded, *args: Any, **kwargs: Any) -> Any:
    return input.copy_(func(_blank(input), *args, **kwargs))
