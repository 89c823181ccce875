"""Random numbers. Every rank makes the draw that one device would make, and each shard keeps its rows of it."""

from typing import Any

import torch
from torch import Tensor

from lockstep.sharding import strides
from lockstep.sharding.collectives import scatter
from lockstep.sharding.rules.table import first_sharded, rule
from lockstep.sharding.tensor import Sharded, from_local


def _blank(x: Sharded, make: Any = torch.empty) -> Tensor:
    """A replicated tensor with the same strides, since a draw fills a tensor in the order of its memory."""
    steps = x.strides or strides.dense(x.shape, range(x.ndim))
    extent = 1 + sum((size - 1) * step for size, step in zip(x.shape, steps, strict=True))
    return make(extent if x.numel() else 0, dtype=x.dtype, device=x.device).as_strided(x.shape, steps)


def _own(drawn: Tensor, x: Sharded) -> Sharded:
    """Copies, so that the backward pass does not hold on to the whole draw."""
    shards = [shard.clone() for shard in scatter(drawn, x.shard_dim, x.partition)]
    return from_local(shards, x.shard_dim, x.partition, strides.order_of(drawn.stride()))


@rule("dropout dropout_ feature_dropout feature_dropout_")
def dropout(func: Any, input: Sharded, p: float, train: bool) -> Any:
    if not train or p == 0:
        return input
    if func.__name__.startswith("dropout") and input.is_cpu and 0 < p < 1:  # torch's own steps, less those on the whole
        mask = _own(torch.empty_like(_blank(input)).bernoulli_(1 - p), input).div_(1 - p)
    else:
        mask = _own(func(_blank(input, torch.ones), p, train), input)
    return input.mul_(mask) if func.__name__.endswith("_") else input * mask


@rule("rand_like randn_like randint_like")
def draw_like(func: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
    if type(input) is not Sharded or first_sharded(*args, *kwargs.values()) is not None:
        return NotImplemented
    wanted = kwargs.pop("requires_grad", False)
    return _own(func(_blank(input), *args, **kwargs), input).requires_grad_(wanted)


@rule("normal_ uniform_ bernoulli_ random_ exponential_ log_normal_ cauchy_ geometric_")
def draw_in_place(func: Any, input: Sharded, *args: Any, **kwargs: Any) -> Any:
    return input.copy_(func(_blank(input), *args, **kwargs))
