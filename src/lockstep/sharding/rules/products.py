"""Matrix products and einsum."""

from typing import Any

import torch
from torch import Tensor

from lockstep.sharding.collectives import all_reduce, for_each_shard, local_shards_of
from lockstep.sharding.rules.pointwise import pointwise
from lockstep.sharding.rules.table import broadcast, first_sharded, rule
from lockstep.sharding.tensor import LocalShards, Sharded, from_local


@rule("matmul __matmul__ mm bmm mv")
def product(func: Any, input: Any, other: Any) -> Any:
    a, b, x = input, other, first_sharded(input, other)
    if not (isinstance(b, Tensor) and a.ndim and b.ndim and a.layout == b.layout == torch.strided):
        return NotImplemented
    if a.shape[-1] != b.shape[-min(2, b.ndim)]:
        return NotImplemented
    back, partition, mesh = x.ndim - x.shard_dim, x.partition, x.partition.mesh
    if back > 2 and min(a.ndim, b.ndim) > 1:  # a batch of matrices
        if func.__name__ == "bmm" and a.shape[0] != b.shape[0]:
            return NotImplemented
        return pointwise(func, a, b)
    if x is a and back > 1 and (back == 2 or b.ndim == 1):  # the rows of the left factor
        results = for_each_shard(mesh, func, a.local_shards, b)
        return from_local(results, results[0].ndim - back + (b.ndim == 1), x.partition)
    if x is b and back == 1 and b.ndim > 1:  # the columns of the right factor
        results = for_each_shard(mesh, func, a, b.local_shards)
        return from_local(results, results[0].ndim - 1, partition)
    if back == (1 if x is a else min(2, b.ndim)):  # the dimension that is summed over, as in a covariance
        factors = local_shards_of(a, a.ndim - 1, x.partition), local_shards_of(b, max(b.ndim - 2, 0), x.partition)
        return all_reduce(mesh, for_each_shard(mesh, func, *factors))
    return NotImplemented


@rule("addmm")
def addmm(func: Any, input: Tensor, mat1: Any, mat2: Tensor, **factors: Any) -> Any:
    if type(mat1) is not Sharded or mat1.shard_dim != 0:
        return NotImplemented
    aligned = broadcast(mat1, 2, [_if_read(input, factors)])
    if aligned is None:
        return NotImplemented
    return from_local(
        for_each_shard(mat1.partition.mesh, func, aligned[0], mat1.local_shards, mat2, **factors), 0, mat1.partition
    )


@rule("baddbmm")
def baddbmm(func: Any, input: Tensor, batch1: Tensor, batch2: Tensor, **factors: Any) -> Any:
    x = first_sharded(batch1, batch2)
    if x is None or x.shard_dim != 0 or len(batch1) != len(batch2):
        return NotImplemented
    return pointwise(func, _if_read(input, factors), batch1, batch2, **factors)


def _if_read(input: Tensor, factors: dict[str, Any]) -> Tensor:
    """With beta=0, attention layers pass uninitialised memory, which the check of operands would find to differ."""
    is_unread = factors.get("beta") == 0 and type(input) is Tensor and not input.requires_grad
    return input.new_zeros(()).expand(input.shape) if is_unread else input


@rule("einsum")
def einsum(func: Any, equation: str, operands: Any, *, path: Any = None) -> Any:
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms, x = inputs.split(","), first_sharded(*operands)
    if not arrow or len(terms) != len(operands) or len(terms) == 1:  # of one operand, the result may be a view
        return NotImplemented

    def labels(term: str, ndim: int) -> list[Any]:
        """A letter for each dimension, or its place from the right among those of the ellipsis."""
        before, dots, after = term.partition("...")
        return [*before, *range(ndim - len(before) - len(after) if dots else 0, 0, -1), *after]

    named = [labels(term, each.ndim) for term, each in zip(terms, operands, strict=True)]
    if any(len(own) != each.ndim for own, each in zip(named, operands, strict=True)):
        return NotImplemented
    label, columns = next(own for own, each in zip(named, operands, strict=True) if each is x)[x.shard_dim], []
    for own, operand in zip(named, operands, strict=True):
        shard_dim = own.index(label) if label in own and operand.shape[own.index(label)] != 1 else None
        if own.count(label) > 1 or (shard_dim is not None and operand.shape[shard_dim] != x.partition.length):
            return NotImplemented
        columns.append(local_shards_of(operand, shard_dim, x.partition))
    results = for_each_shard(x.partition.mesh, func, equation, LocalShards(zip(*columns, strict=True)), path=path)
    output_labels = labels(output, results[0].ndim)
    if label not in output_labels:
        return all_reduce(x.partition.mesh, results)
    return from_local(results, output_labels.index(label), x.partition)


@rule("cdist")
def cdist(func: Any, x1: Any, x2: Tensor, *args: Any) -> Any:
    """torch picks its formula by the number of rows, and the two differ by more than rounding near zero."""
    if type(x1) is not Sharded or x1.shard_dim >= x1.ndim - 2:
        return NotImplemented
    return pointwise(func, x1, x2, *args)
