"""What a rule is given, and what it returns.

Note [Rules and plans]: a rule is a pure function. It gets a call's arguments, with a `TensorSpec` in place of each
tensor, and returns a plan, or None if the call has to run whole. dispatch.py caches the plans, and runs them. The rule
for `F.linear(x, weight, bias)`, where the rows of `x` are split, returns

    OnShards(F.linear, inputs={x: x.placement}, output=x.placement)

which reads: give each shard its rows of `x` and all of the other tensors, call `F.linear`, and take the results for the
rows of a new tensor.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from lockstep.sharding.mesh import Partition


class Placement(NamedTuple):
    """How a tensor is split over the shards."""

    shard_dim: int  # may count from the end in a plan's output
    partition: Partition
    order: Sequence[int] | None = None  # of the dimensions in memory, if the shards may be too short to show it


@dataclass(frozen=True, eq=False)
class TensorSpec:
    """A replicated tensor without its values. Each argument has a spec of its own, so specs serve as keys."""

    shape: torch.Size
    strides: tuple[int, ...] | None  # None for a sparse tensor
    dtype: torch.dtype
    device: torch.device

    @property
    def ndim(self) -> int:
        return len(self.shape)


@dataclass(frozen=True, eq=False)
class ShardedSpec(TensorSpec):
    """A sharded tensor without its values. The shape and the strides are those of the whole."""

    strides: tuple[int, ...]
    shard_dim: int
    partition: Partition

    @property
    def placement(self) -> Placement:
        return Placement(self.shard_dim, self.partition)


class Sum(NamedTuple):
    """As an output: the shards' results are the terms of a replicated tensor."""

    partition: Partition


class Layout(NamedTuple):
    """All that a sharded tensor needs beside its shards."""

    shard_dim: int
    partition: Partition
    shape: torch.Size
    strides: tuple[int, ...] | None  # None for a contiguous tensor


class Views(NamedTuple):
    """As an output: the shards' results are views of the first argument. A list stands for a tuple of results."""

    layouts: Layout | list[Layout]


class OnShards(NamedTuple):
    """The plan to call a function once for each shard, with the call's own arguments."""

    run: Callable | list[Callable]  # one for all, or one for each local shard
    inputs: dict[TensorSpec, Placement]  # each shard gets all of a tensor that is not named here
    output: Placement | Sum | Views | Layout


class Rewrite(NamedTuple):
    """The plan to call a function once, with the sharded tensors themselves.

    It is for a call that is made of several others, or whose work depends on values. It may return NotImplemented
    before it has changed anything, and the call then runs whole.
    """

    run: Callable


Plan = OnShards | Rewrite | None
