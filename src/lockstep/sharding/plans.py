"""What a rule is given, and what it returns.

Note [Rules and plans]: a rule says how a torch function runs on shards. It is a pure function. It gets the torch
function and the call's arguments, with a spec in place of each tensor: a `ShardedSpec` for a sharded one, and a
`TensorSpec` for a replicated one. A spec has a shape, strides, a dtype and a device, but no values. The rule returns:

    OnShards   call a function once for each shard. Most rules return this.
    Rewrite    call a function once, with the sharded tensors themselves.
    None       gather the arguments and run the call on whole tensors. That is slower, and always right.

A rule for `F.linear`, in a file of rules/, could be:

    @rule("linear")
    def linear(func: Callable, input: TensorSpec, weight: TensorSpec, bias: TensorSpec | None = None) -> Plan:
        if not isinstance(input, ShardedSpec):
            return None  # only the weight or the bias is sharded
        if input.shard_dim == input.ndim - 1:
            return None  # the features are split, so no shard has a whole sample
        return OnShards(func, inputs={input: input.placement}, output=input.placement)

Take an `input` of shape (8, 3) whose rows are split over two shards, and a `weight` of shape (5, 3):

    inputs   Each shard gets its own 4 rows of `input`. `weight` and `bias` are not listed, so it gets all of them.
    func     It is called twice, with shapes (4, 3) and (5, 3), and gives (4, 5) each time.
    output   The two results are the shards of a new tensor of shape (8, 5), whose rows are split as those of `input`.

rules/table.py says what to keep in mind when you write one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from lockstep.sharding.calls import TorchFunction
from lockstep.sharding.mesh import Partition


class Placement(NamedTuple):
    """How a tensor is split over the shards: along which dimension, and who owns which rows of it."""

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
    """An output that is the sum of the shards' results. An all-reduce makes it a replicated tensor."""

    partition: Partition


class ShardedLayout(NamedTuple):
    """A placement with the whole tensor's shape and strides, for an output whose shards do not show them."""

    shard_dim: int
    partition: Partition
    shape: torch.Size
    strides: tuple[int, ...] | None  # None for a contiguous tensor


class Views(NamedTuple):
    """An output that shares its memory with the first argument. See Note [Views and writes]."""

    layouts: ShardedLayout | list[ShardedLayout]  # a list, if the function returns a tuple of views


class OnShards(NamedTuple):
    """The plan to call a function once for each shard, with the call's own arguments."""

    run: TorchFunction | Sequence[TorchFunction]  # one for all, or one for each local shard
    inputs: dict[TensorSpec, Placement]  # how to split each tensor. Each shard gets all of one that is not listed.
    output: Placement | Sum | Views | ShardedLayout  # how the shards' results make up the call's result


class Rewrite(NamedTuple):
    """The plan to call a function once, with the sharded tensors themselves.

    It is for a call that is made of several others, or whose work depends on values. The function may return
    NotImplemented before it has changed anything, and the call then runs on whole tensors.
    """

    run: TorchFunction


Plan = OnShards | Rewrite | None
