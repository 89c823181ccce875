"""Losses.

Each shard computes the losses of its own rows. A mean or a sum is then taken over the whole batch, and is never a mean
of the shards' means, which would be wrong for uneven shards or ignored labels.

`torch.nn.functional` turns `reduction` into a number and calls the built-in functions that are named here, so the
positions are those of the built-in's arguments.
"""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from lockstep.sharding.communication.collectives import all_reduce, for_each_shard, full_tensor, local_shards_of
from lockstep.sharding.dispatch import by_rule
from lockstep.sharding.mesh import Partition
from lockstep.sharding.plans import Plan, Rewrite, TensorSpec
from lockstep.sharding.rules.pointwise import pointwise
from lockstep.sharding.rules.table import TensorFunction, first_sharded, rewrite, row_by_row, rule
from lockstep.sharding.tensor import LocalShards, Sharded, from_local

# `reduction`, as torch's built-in functions take it
NONE = 0
MEAN = 1
SUM = 2


def elementwise_loss(names: str, *, reduction_at: int) -> None:
    """Register losses of each element alone. `reduction_at` is the position of `reduction`, with the input at 0."""

    @rule(names)
    def plan(func: TensorFunction, *args: object, **kwargs: object) -> Plan:
        if len(args) <= reduction_at or type(args[reduction_at]) is not int:
            return None
        if args[reduction_at] == NONE:
            return pointwise(func, *args, **kwargs)
        return Rewrite(partial(_reduce_afterwards, func, reduction_at))


elementwise_loss("mse_loss l1_loss smooth_l1_loss huber_loss soft_margin_loss kl_div", reduction_at=2)
elementwise_loss("binary_cross_entropy hinge_embedding_loss", reduction_at=3)
elementwise_loss("binary_cross_entropy_with_logits margin_ranking_loss", reduction_at=4)
elementwise_loss("poisson_nll_loss", reduction_at=5)


def row_loss(names: str, *, tensor_count: int, reduction_at: int) -> None:
    """Register losses with one value for each row of their first `tensor_count` arguments. The first is a matrix."""

    @rule(names)
    def plan(func: TensorFunction, *args: TensorSpec) -> Plan:
        tensors = args[:tensor_count]
        x = first_sharded(*tensors)
        if x is None or x.shard_dim != 0 or x.partition.min_extent == 0 or len(args) <= reduction_at:
            return None
        if tensors[0].ndim != 2 or tensors[1].ndim > 2:
            return None
        if any(each.shape[:1] != x.shape[:1] for each in tensors):
            return None
        if args[reduction_at] == NONE:
            return row_by_row(func, x, tensors)
        return Rewrite(partial(_reduce_afterwards, func, reduction_at))


row_loss("cosine_embedding_loss", tensor_count=3, reduction_at=4)
row_loss("triplet_margin_loss", tensor_count=3, reduction_at=7)
row_loss("multi_margin_loss", tensor_count=2, reduction_at=5)
row_loss("multilabel_margin_loss", tensor_count=2, reduction_at=2)


def _reduce_afterwards(func: TensorFunction, reduction_at: int, *args: object, **kwargs: object) -> Tensor:
    """Call the loss without a reduction, and then take the mean or the sum of that sharded tensor."""
    losses = by_rule(func, *args[:reduction_at], NONE, *args[reduction_at + 1 :], **kwargs)
    if losses is NotImplemented:
        return NotImplemented
    if args[reduction_at] == MEAN:
        return losses.mean()
    return losses.sum()


@rule("cross_entropy_loss nll_loss_nd")
def classification(
    func: TensorFunction,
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
        return row_by_row(func, x, (input, target))
    return Rewrite(partial(_reduced_classification, func, x.partition))


def _reduced_classification(
    func: TensorFunction,
    partition: Partition,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    *smoothing: float,
) -> Tensor:
    """One all-reduce sums both the shards' losses and what their mean is divided by."""
    inputs = local_shards_of(input, 0, partition)
    targets = local_shards_of(target, 0, partition)
    local_reduction = NONE if input.itemsize < 4 else SUM  # a sum would overflow half precision
    losses = for_each_shard(partition.mesh, func, inputs, targets, weight, local_reduction, ignore_index, *smoothing)
    wide_dtype = torch.promote_types(losses[0].dtype, torch.float32)

    terms = []
    for loss, local_target in zip(losses, targets, strict=True):
        local_total = loss.sum(dtype=wide_dtype)
        terms.append(torch.stack([local_total, _denominator(local_target, weight, ignore_index, wide_dtype)]))
    total, denominator = all_reduce(partition.mesh, terms)
    if reduction == MEAN:
        return (total / denominator.detach()).to(losses[0].dtype)
    return total.clone().to(losses[0].dtype)  # not a view of the pair, so that the user can change it in place


def _denominator(target: Tensor, weight: Tensor | None, ignore_index: int, dtype: torch.dtype) -> Tensor:
    """What torch divides a mean by: the number of targets that count, or the sum of their classes' weights."""
    if target.is_floating_point():  # probabilities, with the classes in dimension 1
        return target.new_full((), target.numel() // target.shape[1], dtype=dtype)
    is_counted = target != ignore_index
    if weight is None:
        return is_counted.sum(dtype=dtype)
    class_weights = full_tensor(weight).to(target.device)
    classes = target.long() * is_counted  # class 0 in place of `ignore_index`, which may be out of range
    return (class_weights[classes] * is_counted).sum(dtype=dtype)


@rewrite("ctc_loss")
def ctc_loss(
    func: TensorFunction,
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
    reduction: int = MEAN,
    zero_infinity: bool = False,
) -> Tensor:
    """`log_probs` has the time first. torch reads the lengths on the host, so they are gathered and read here."""
    if not isinstance(log_probs, Sharded) or log_probs.ndim != 3 or log_probs.shard_dim != 1:
        return NotImplemented
    partition = log_probs.partition
    if partition.min_extent == 0:
        return NotImplemented
    all_input_lengths = _on_host(input_lengths)
    all_target_lengths = _on_host(target_lengths)
    if not all_input_lengths.shape == all_target_lengths.shape == (partition.length,):
        return NotImplemented

    if targets.ndim == 2 and len(targets) == partition.length:  # a padded row for each sample
        local_targets = local_shards_of(targets, 0, partition)
    elif targets.shape == (int(all_target_lengths.sum()),):  # the samples' targets end to end
        edges = accumulate(partition.runs, initial=0)
        runs = tuple(int(all_target_lengths[start:stop].sum()) for start, stop in pairwise(edges))
        local_targets = local_shards_of(targets, 0, partition.mesh.partition(runs))
    else:
        return NotImplemented

    lengths = (_local_lists(all_input_lengths, partition), _local_lists(all_target_lengths, partition))
    options = (blank, NONE, zero_infinity)
    shards = for_each_shard(partition.mesh, func, log_probs.local_shards, local_targets, *lengths, *options)
    losses = from_local(shards, 0, partition)
    if reduction == MEAN:  # torch first divides each loss by its target's length
        return (losses / all_target_lengths.clamp(min=1).to(losses.device, losses.dtype)).mean()
    if reduction == SUM:
        return losses.sum()
    return losses


def _on_host(lengths: Tensor | Sequence[int]) -> Tensor:
    return torch.as_tensor(full_tensor(lengths), device="cpu")


def _local_lists(lengths: Tensor, partition: Partition) -> LocalShards:
    return LocalShards(shard.tolist() for shard in partition.local_slices(lengths, 0))
