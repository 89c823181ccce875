"""Links a wrapper and its shards again, after autograd has recorded something on only one. See Note [Two graphs]."""

from contextlib import suppress

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from lockstep.sharding.plans import Placement
from lockstep.sharding.tensor import (
    Join,
    JoinContext,
    LocalShards,
    Sharded,
    apply_join,
    empty_wrapper,
    from_gradients,
    natively,
    placement_of,
)


def open_shards(x: Sharded) -> None:
    """Bring the shards up to date with what autograd has recorded on the wrapper."""
    with natively(), torch.inference_mode(False), torch.enable_grad():
        if x.leaf is not None and not x.leaf.requires_grad:  # after `x.requires_grad_(False)`
            torch._C._swap_tensor_impl(x, x.leaf)  # so that x keeps its `grad`
            x.leaf = None
        if not x.requires_grad:
            if x.opened:
                x.local_shards = LocalShards(shard.detach() for shard in x.local_shards)
                x.opened = False
            return
        if x.is_leaf:  # after `x.requires_grad_()`
            _open_leaf(x)
        elif x.grad_fn is not x.link or not x.local_shards[0].requires_grad:  # a custom Function made or changed it
            x.local_shards = LocalShards(Open.apply(x, [x]))
        else:
            return
        x.opened = True
        x.link = x.grad_fn


def _open_leaf(x: Sharded) -> None:
    """Build the graph `x.leaf -> Open -> shards -> Join -> x`."""
    x.leaf = empty_wrapper(x.shape, x.strides, x.dtype, x.device)
    vars(x.leaf).update(shape=x.shape, ndim=x.ndim, dtype=x.dtype, device=x.device)
    torch._C._swap_tensor_impl(x, x.leaf)  # what autograd knows as the leaf stays the leaf
    x.local_shards = LocalShards(Open.apply(x.leaf, [x]))
    apply_join([x], *x.local_shards)


def rejoin(x: Sharded, inputs: list[Tensor]) -> None:
    """Bring the wrapper up to date after a write to `inputs`: its shards, or its replicated tensor."""
    with natively(), torch.enable_grad():
        is_leaf = x.leaf is not None or (x.requires_grad and x.is_leaf)
        if is_leaf or not inputs[0].requires_grad:
            return
        with suppress(RuntimeError):  # torch refuses some views once their base has changed, and will again on use
            Rejoin.apply(x, *inputs)
            x.opened = False
            x.link = x.grad_fn


class _OpenContext(FunctionCtx):
    placement: Placement


class Open(torch.autograd.Function):
    """Makes a tensor's shards the results of `parent`: its leaf, or the wrapper that a custom Function returned.

    The tensor comes in a list, so that autograd does not see an input.
    """

    @staticmethod
    def forward(ctx: _OpenContext, parent: Sharded, box: list[Sharded]) -> tuple[Tensor, ...]:
        x = box[0]
        ctx.placement = placement_of(x)
        return tuple(shard.detach() for shard in x.local_shards)

    @staticmethod
    def backward(ctx: _OpenContext, *gradients: Tensor) -> tuple[Sharded | None, None]:
        return from_gradients(gradients, ctx.placement), None


class Rejoin(Join):
    """`Join` for a wrapper that is in the graph already. Autograd takes it for an in-place operation."""

    @staticmethod
    def forward(ctx: JoinContext, x: Sharded, *inputs: Tensor) -> Sharded:  # type: ignore[override]
        ctx.shard_dim = x.shard_dim
        ctx.partition = x.partition if x.replicated is None else None
        ctx.mark_dirty(x)
        return x
