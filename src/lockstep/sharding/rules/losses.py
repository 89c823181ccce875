"""Losses. The shards add up their losses and their counts, so a mean is the whole batch's."""

from typing import Any

import torch
from torch import Tensor

from lockstep.sharding.collectives import all_reduce, for_each_shard, local_shards_of
from lockstep.sharding.rules.pointwise import pointwise
from lockstep.sharding.rules.table import first_sharded, rule
from lockstep.sharding.tensor import from_local

NONE, MEAN, SUM = range(3)  # how torch's built-in functions take `reduction`


@rule("cross_entropy_loss nll_loss_nd")
def classification(
    func: Any, input: Tensor, target: Tensor, weight: Any, reduction: int, ignore_index: int, *smoothing: float
) -> Any:
    x = first_sharded(input, target)
    if x is None or x.shard_dim != 0 or input.ndim < 2 or not target.ndim or len(input) != len(target):
        return NotImplemented
    mesh, targets = x.partition.mesh, local_shards_of(target, 0, x.partition)
    mode = NONE if reduction == NONE or input.itemsize < 4 else SUM  # a sum would overflow half precision
    losses = for_each_shard(
        mesh, func, local_shards_of(input, 0, x.partition), targets, weight, mode, ignore_index, *smoothing
    )
    if reduction == NONE:
        return from_local(losses, 0, x.partition)
    wide = torch.promote_types(losses[0].dtype, torch.float32)

    def count(own: Tensor) -> Tensor:
        if own.is_floating_point():  # probabilities
            return own.new_full((), own.numel() // own.shape[1], dtype=wide)
        counted = own != ignore_index
        return (counted if weight is None else weight.to(own.device)[own.long() * counted] * counted).sum(dtype=wide)

    terms = [torch.stack([loss.sum(dtype=wide), count(own)]) for loss, own in zip(losses, targets, strict=True)]
    total, number = all_reduce(mesh, terms)
    mean = total / number.detach() if reduction == MEAN else total.clone()
    return mean.to(losses[0].dtype)


def elementwise(names: str, at: int) -> None:
    """Declare losses of each element alone, whose argument number `at` is the reduction."""

    @rule(names)
    def run(func: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) <= at or type(reduction := args[at]) is not int:
            return NotImplemented
        losses = pointwise(func, *args[:at], NONE, *args[at + 1 :], **kwargs)
        if reduction == NONE or losses is NotImplemented:
            return losses
        return losses.mean() if reduction == MEAN else losses.sum()


elementwise("mse_loss l1_loss smooth_l1_loss huber_loss soft_margin_loss kl_div", 2)
elementwise("binary_cross_entropy hinge_embedding_loss", 3)
elementwise("binary_cross_entropy_with_logits margin_ranking_loss", 4)
elementwise("poisson_nll_loss", 5)


def by_row(names: str, tensors: int, at: int) -> None:
    """Declare losses with one value for each row of their first arguments."""

    @rule(names)
    def run(func: Any, *args: Any) -> Any:
        x = first_sharded(*args[:tensors])
        if x is None or x.shard_dim != 0 or args[0].ndim != 2 or not x.partition.fewest or len(args) <= at:
            return NotImplemented
        if any(each.shape[:1] != x.shape[:1] for each in args[:tensors]) or args[1].ndim > 2:
            return NotImplemented
        own = [local_shards_of(each, 0, x.partition) for each in args[:tensors]]
        losses = from_local(for_each_shard(x.partition.mesh, func, *own, *args[tensors:at], NONE), 0, x.partition)
        return losses if args[at] == NONE else losses.mean() if args[at] == MEAN else losses.sum()


by_row("cosine_embedding_loss", 3, 4)
by_row("triplet_margin_loss", 3, 7)
by_row("multi_margin_loss", 2, 5)
by_row("multilabel_margin_loss", 2, 2)
