"""Matrix products and einsum."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from lockstep.sharding.communication.collectives import for_each_shard, full_tensor
from lockstep.sharding.dispatch import by_rule
from lockstep.sharding.plans import OnShards, Placement, Plan, Rewrite, ShardedSpec, Sum, TensorSpec
from lockstep.sharding.rules.table import broadcast, first_sharded, rewrite, rule
from lockstep.sharding.tensor import LocalShards, Sharded, from_local


@rule("matmul __matmul__ mm bmm mv")
def product(func: Callable, input: TensorSpec, other: object) -> Plan:
    left = input
    right = other
    x = first_sharded(left, right)
    if x is None or not isinstance(right, TensorSpec) or not (left.strides and right.strides):
        return None
    if left.shape[-1] != right.shape[-min(2, right.ndim)]:
        return None
    back = x.ndim - x.shard_dim
    partition = x.partition
    if back > 2 and min(left.ndim, right.ndim) > 1:  # a batch of matrices
        if func.__name__ == "bmm" and left.shape[0] != right.shape[0]:
            return None
        inputs = broadcast(x, back, (left, right))
        return None if inputs is None else OnShards(func, inputs, Placement(-back, partition))
    if x is left and back > 1 and (back == 2 or right.ndim == 1):  # the rows of the left factor
        return OnShards(func, {x: x.placement}, Placement(-back + (right.ndim == 1), partition))
    if x is right and back == 1 and right.ndim > 1:  # the columns of the right factor
        return OnShards(func, {x: x.placement}, Placement(-1, partition))
    if back == (1 if x is left else min(2, right.ndim)):  # the dimension that is summed over, as in a covariance
        inputs = {left: Placement(left.ndim - 1, partition), right: Placement(max(right.ndim - 2, 0), partition)}
        return OnShards(func, inputs, Sum(partition))
    return None


@rule("addmm")
def addmm(func: Callable, input: TensorSpec, mat1: TensorSpec, mat2: TensorSpec, **factors: object) -> Plan:
    if not isinstance(mat1, ShardedSpec) or mat1.shard_dim != 0:
        return None
    if _is_unread(input, factors):
        return Rewrite(partial(_with_zeros, func))
    inputs = broadcast(mat1, 2, [input])
    return None if inputs is None else OnShards(func, inputs | {mat1: mat1.placement}, mat1.placement)


@rule("baddbmm")
def baddbmm(func: Callable, input: TensorSpec, batch1: TensorSpec, batch2: TensorSpec, **factors: object) -> Plan:
    x = first_sharded(batch1, batch2)
    if x is None or x.shard_dim != 0 or batch1.shape[0] != batch2.shape[0]:
        return None
    if _is_unread(input, factors):
        return Rewrite(partial(_with_zeros, func))
    inputs = broadcast(x, 3, (input, batch1, batch2))
    return None if inputs is None else OnShards(func, inputs, x.placement)


def _is_unread(input: TensorSpec, factors: dict[str, object]) -> bool:
    """With beta=0, attention layers pass uninitialised memory, which the check of operands would find to differ."""
    return factors.get("beta") == 0 and not isinstance(input, ShardedSpec) and any(input.strides or ())


def _with_zeros(func: Callable, input: Tensor, *args: Tensor, **kwargs: object) -> Tensor:
    zero = input.flatten()[:0].sum()  # which gives `input` a gradient of zeros, as torch does
    return by_rule(func, zero.expand(input.shape), *args, **kwargs)


@rule("einsum")
def einsum(func: Callable, equation: str, operands: Sequence[TensorSpec], *, path: object = None) -> Plan:
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    x = first_sharded(*operands)
    if x is None or not arrow or len(terms) != len(operands):
        return None
    if len(terms) == 1:  # the result may be a view
        return None
    labels = {operand: _labels(term, operand.ndim) for term, operand in zip(terms, operands, strict=True)}
    if any(len(own) != operand.ndim for operand, own in labels.items()):
        return None

    label = labels[x][x.shard_dim]
    inputs = {}
    for operand, own in labels.items():
        length = operand.shape[own.index(label)] if label in own else 1
        if own.count(label) > 1 or length not in (1, x.partition.length):
            return None
        if length != 1:
            inputs[operand] = Placement(own.index(label), x.partition)
    in_ellipsis = max(sum(isinstance(each, int) for each in own) for own in labels.values())
    output = _labels(wanted, len(wanted.replace("...", "")) + in_ellipsis)
    return OnShards(func, inputs, Placement(output.index(label), x.partition) if label in output else Sum(x.partition))


def _labels(term: str, ndim: int) -> list[str | int]:
    """A letter for each dimension, or its place from the right among those of the ellipsis."""
    before, dots, after = term.partition("...")
    in_ellipsis = ndim - len(before) - len(after) if dots else 0
    return [*before, *range(in_ellipsis, 0, -1), *after]


@rule("cdist")
def cdist(func: Callable, x1: TensorSpec, x2: TensorSpec, *options: object) -> Plan:
    """torch picks its formula by the number of rows, and the two differ by more than rounding near zero."""
    if not isinstance(x1, ShardedSpec) or x1.shard_dim >= x1.ndim - 2:
        return None
    inputs = broadcast(x1, x1.ndim - x1.shard_dim, (x1, x2))
    return None if inputs is None else OnShards(func, inputs, Placement(x1.shard_dim - x1.ndim, x1.partition))


@rewrite("_grouped_mm")
def grouped_product(
    func: Callable,
    input: Tensor,
    mat2: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """A mixture of experts: the rows up to `offs[0]` meet `mat2[0]`, and so on. A shard counts its own of each."""
    if not isinstance(input, Sharded) or (input.ndim, input.shard_dim, mat2.ndim) != (2, 0, 3):
        return NotImplemented
    partition = input.partition
    if offs is None or bias is not None or not partition.fewest:
        return NotImplemented
    ends = full_tensor(offs)
    own_ends = LocalShards()
    for at, shard in enumerate(input.local_shards):
        own_rows = partition.local_positions(ends.device, at)
        own_ends.append(torch.searchsorted(own_rows, ends.long()).to(shard.device, ends.dtype))
    shards = for_each_shard(partition.mesh, func, input.local_shards, mat2, offs=own_ends, out_dtype=out_dtype)
    return from_local(shards, 0, partition, range(2))
