"""Losses. The shards add up their losses and their counts, so a mean is the whole batch's."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from lockstep.sharding.communication.collectives import all_reduce, for_each_shard, full_tensor, local_shards_of
from lockstep.sharding.dispatch import by_rule
from lockstep.sharding.mesh import Partition
from lockstep.sharding.plans import OnShards, Plan, Rewrite, TensorSpec
from lockstep.sharding.rules.pointwise import pointwise
from lockstep.sharding.rules.table import first_sharded, rewrite, rule
from lockstep.sharding.tensor import LocalShards, Sharded, from_local

NONE, MEAN, SUM = range(3)  # how torch's built-in functions take `reduction`


@rule("cross_entropy_loss nll_loss_nd")
def classification(
    func: Callable,
    input: TensorSpec,
    target: TensorSpec,
    weight: TensorSpec | None,
    reduction: int,
    ignore_index: int,
    *smoothing: float,
) -> Plan:
    x = first_sharded(input, target)
    if x is None or x.shard_dim != 0 or input.ndim < 2 or input.shape[:1] != target.shape[:1]:
        return None
    if reduction == NONE:
        return OnShards(func, {input: x.placement, target: x.placement}, x.placement)
    return Rewrite(partial(_reduced_classification, func, x.partition))


def _reduced_classification(
    func: Callable,
    partition: Partition,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    *smoothing: float,
) -> Tensor:
    inputs = local_shards_of(input, 0, partition)
    targets = local_shards_of(target, 0, partition)
    own_reduction = NONE if input.itemsize < 4 else SUM  # a sum would overflow half precision
    losses = for_each_shard(partition.mesh, func, inputs, targets, weight, own_reduction, ignore_index, *smoothing)
    wide = torch.promote_types(losses[0].dtype, torch.float32)

    def count(own: Tensor) -> Tensor:
        if own.is_floating_point():  # probabilities
            return own.new_full((), own.numel() // own.shape[1], dtype=wide)
        is_counted = own != ignore_index
        if weight is None:
            return is_counted.sum(dtype=wide)
        return (full_tensor(weight).to(own.device)[own.long() * is_counted] * is_counted).sum(dtype=wide)

    terms = [torch.stack([loss.sum(dtype=wide), count(own)]) for loss, own in zip(losses, targets, strict=True)]
    total, number = all_reduce(partition.mesh, terms)
    result = total / number.detach() if reduction == MEAN else total.clone()
    return result.to(losses[0].dtype)


def _reduced(func: Callable, at: int, *args: object, **kwargs: object) -> Tensor:
    """A loss whose argument number `at` is the reduction, from the same loss without one."""
    losses = by_rule(func, *args[:at], NONE, *args[at + 1 :], **kwargs)
    if losses is NotImplemented:
        return NotImplemented
    return losses.mean() if args[at] == MEAN else losses.sum()


def elementwise(names: str, at: int) -> None:
    """Declare losses of each element alone, whose argument number `at` is the reduction."""

    @rule(names)
    def plan(func: Callable, *args: object, **kwargs: object) -> Plan:
        if len(args) <= at or type(args[at]) is not int:
            return None
        return pointwise(func, *args, **kwargs) if args[at] == NONE else Rewrite(partial(_reduced, func, at))


elementwise("mse_loss l1_loss smooth_l1_loss huber_loss soft_margin_loss kl_div", 2)
elementwise("binary_cross_entropy hinge_embedding_loss", 3)
elementwise("binary_cross_entropy_with_logits margin_ranking_loss", 4)
elementwise("poisson_nll_loss", 5)


def by_row(names: str, tensors: int, at: int) -> None:
    """Declare losses with one value for each row of their first `tensors` arguments. `at` is as above."""

    @rule(names)
    def plan(func: Callable, *args: TensorSpec) -> Plan:
        x = first_sharded(*args[:tensors])
        if x is None or x.shard_dim != 0 or args[0].ndim != 2 or not x.partition.fewest or len(args) <= at:
            return None
        if any(each.shape[:1] != x.shape[:1] for each in args[:tensors]) or args[1].ndim > 2:
            return None
        if args[at] != NONE:
            return Rewrite(partial(_reduced, func, at))
        return OnShards(func, dict.fromkeys(args[:tensors], x.placement), x.placement)


by_row("cosine_embedding_loss", 3, 4)
by_row("triplet_margin_loss", 3, 7)
by_row("multi_margin_loss", 2, 5)
by_row("multilabel_margin_loss", 2, 2)


@rewrite("ctc_loss")
def ctc(
    func: Callable,
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
    reduction: int = MEAN,
    zero_infinity: bool = False,
) -> Tensor:
    """`log_probs` has the time first. torch reads the lengths on the host, so they are gathered and read here."""
    if not isinstance(log_probs, Sharded) or (log_probs.ndim, log_probs.shard_dim) != (3, 1):
        return NotImplemented
    partition = log_probs.partition
    if not partition.fewest:
        return NotImplemented
    all_input_lengths = _on_host(input_lengths)
    all_target_lengths = _on_host(target_lengths)
    if not all_input_lengths.shape == all_target_lengths.shape == (partition.length,):
        return NotImplemented
    if targets.ndim == 2 and len(targets) == partition.length:
        own_targets = local_shards_of(targets, 0, partition)
    elif targets.shape == (int(all_target_lengths.sum()),):  # end to end
        edges = list(accumulate(partition.runs, initial=0))
        runs = tuple(int(all_target_lengths[start:stop].sum()) for start, stop in pairwise(edges))
        own_targets = local_shards_of(targets, 0, partition.mesh.partition(runs))
    else:
        return NotImplemented

    own_lengths = [
        LocalShards(shard.tolist() for shard in partition.local_slices(lengths, 0))
        for lengths in (all_input_lengths, all_target_lengths)
    ]
    options = (blank, NONE, zero_infinity)
    shards = for_each_shard(partition.mesh, func, log_probs.local_shards, own_targets, *own_lengths, *options)
    losses = from_local(shards, 0, partition)
    if reduction == MEAN:
        return (losses / all_target_lengths.clamp(min=1).to(losses.device, losses.dtype)).mean()
    return losses.sum() if reduction == SUM else losses


def _on_host(lengths: Tensor | Sequence[int]) -> Tensor:
    return torch.as_tensor(full_tensor(lengths), device="cpu")
