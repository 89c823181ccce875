"""Matrix products and einsum.

What counts is the part that the shard dimension plays. If it is in the result, each shard multiplies its own rows. If
it is summed over, as in the covariance `x.T @ x`, each shard computes a term of the result, and those are all-reduced.
"""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from lockstep.sharding.communication.collectives import for_each_shard, full_tensor
from lockstep.sharding.dispatch import by_rule
from lockstep.sharding.plans import OnShards, Placement, Plan, Rewrite, ShardedSpec, Sum, TensorSpec
from lockstep.sharding.rules.table import TensorFunction, broadcast_placements, first_sharded, rewrite, rule
from lockstep.sharding.tensor import LocalShards, Sharded, from_local

Label = str | int  # of a dimension in einsum: its letter, or its place from the right among those of the ellipsis


@rule("matmul __matmul__ mm mv", broadcasts=True)
@rule("bmm", broadcasts=False)
def matmul(func: TensorFunction, input: TensorSpec, other: object, *, broadcasts: bool) -> Plan:
    left = input
    right = other
    x = first_sharded(left, right)
    if x is None or not isinstance(right, TensorSpec):
        return None
    if not left.strides or not right.strides:  # one is sparse, or a scalar
        return None
    summed_from_end = min(2, right.ndim)  # in the right factor. In the left one it is the last dimension.
    if left.shape[-1] != right.shape[-summed_from_end]:
        return None
    from_end = x.ndim - x.shard_dim
    partition = x.partition

    # A batch of matrices is split.
    if from_end > 2 and min(left.ndim, right.ndim) > 1:
        if not broadcasts and left.shape[0] != right.shape[0]:
            return None
        return _over_batches(func, x, from_end, (left, right))

    # The rows of the left factor are split.
    if x is left and from_end > 1 and right.ndim == 1:  # a vector takes away the last dimension
        return OnShards(func, {x: x.placement}, Placement(-from_end + 1, partition))
    if x is left and from_end == 2:
        return OnShards(func, {x: x.placement}, Placement(-2, partition))

    # The columns of the right factor are split.
    if x is right and from_end == 1 and right.ndim > 1:
        return OnShards(func, {x: x.placement}, Placement(-1, partition))

    # The dimension that is summed over is split.
    if (x is left and from_end == 1) or (x is right and from_end == summed_from_end):
        inputs = {left: Placement(left.ndim - 1, partition), right: Placement(right.ndim - summed_from_end, partition)}
        return OnShards(func, inputs, Sum(partition))
    return None


def _over_batches(func: TensorFunction, x: ShardedSpec, from_end: int, tensors: Sequence[TensorSpec]) -> Plan:
    """The plan for tensors whose dimension `-from_end` is a batch dimension, which is split as `x` is."""
    inputs = broadcast_placements(x, from_end, tensors)
    if inputs is None:
        return None
    return OnShards(func, inputs, Placement(-from_end, x.partition))


@rule("addmm")
def addmm(func: TensorFunction, input: TensorSpec, mat1: TensorSpec, mat2: TensorSpec, **factors: object) -> Plan:
    if not isinstance(mat1, ShardedSpec) or mat1.shard_dim != 0:
        return None
    if _is_unread(input, factors):
        return Rewrite(partial(_with_zero_input, func))
    inputs = broadcast_placements(mat1, 2, [input])
    if inputs is None:
        return None
    inputs[mat1] = mat1.placement
    return OnShards(func, inputs, mat1.placement)


@rule("baddbmm")
def baddbmm(func: TensorFunction, input: TensorSpec, batch1: TensorSpec, batch2: TensorSpec, **factors: object) -> Plan:
    x = first_sharded(batch1, batch2)
    if x is None or x.shard_dim != 0 or batch1.shape[0] != batch2.shape[0]:
        return None
    if _is_unread(input, factors):
        return Rewrite(partial(_with_zero_input, func))
    inputs = broadcast_placements(x, 3, (input, batch1, batch2))
    if inputs is None:
        return None
    return OnShards(func, inputs, x.placement)


def _is_unread(input: TensorSpec, factors: Mapping[str, object]) -> bool:
    """Whether `input` is a replicated tensor that torch ignores, because of `beta=0`.

    Attention layers then pass uninitialised memory, which the check of operands would find to differ between ranks.
    """
    if factors.get("beta") != 0 or isinstance(input, ShardedSpec) or input.strides is None:
        return False
    return any(input.strides)  # all are 0 in what `_with_zero_input` passes, which ends the recursion


def _with_zero_input(func: TensorFunction, input: Tensor, *args: Tensor, **kwargs: object) -> Tensor:
    zero = input.flatten()[:0].sum()  # which gives `input` a gradient of zeros, as torch does
    return by_rule(func, zero.expand(input.shape), *args, **kwargs)


@rule("einsum")
def einsum(func: TensorFunction, equation: str, operands: Sequence[TensorSpec], *, path: object = None) -> Plan:
    """Every operand is split along the label that the shard dimension has."""
    input_side, arrow, output_side = equation.replace(" ", "").partition("->")
    terms = input_side.split(",")
    x = first_sharded(*operands)
    if x is None or not arrow or len(terms) != len(operands):
        return None
    if len(terms) == 1:  # the result may be a view
        return None
    labels_of = {operand: _labels(term, operand.ndim) for term, operand in zip(terms, operands, strict=True)}
    if any(len(labels) != operand.ndim for operand, labels in labels_of.items()):
        return None

    shard_label = labels_of[x][x.shard_dim]
    inputs = {}
    ellipsis_ndim = 0
    for operand, labels in labels_of.items():
        ellipsis_ndim = max(ellipsis_ndim, sum(isinstance(label, int) for label in labels))
        if shard_label not in labels:
            continue
        dim = labels.index(shard_label)
        is_diagonal = labels.count(shard_label) > 1
        if is_diagonal or operand.shape[dim] not in (1, x.partition.length):
            return None
        if operand.shape[dim] != 1:
            inputs[operand] = Placement(dim, x.partition)

    output_labels = _labels(output_side, len(output_side.replace("...", "")) + ellipsis_ndim)
    if shard_label in output_labels:
        return OnShards(func, inputs, Placement(output_labels.index(shard_label), x.partition))
    return OnShards(func, inputs, Sum(x.partition))


def _labels(term: str, ndim: int) -> list[Label]:
    """A label for each dimension. "b...k" with four dimensions gives `["b", 2, 1, "k"]`."""
    before, ellipsis, after = term.partition("...")
    if not ellipsis:
        return list(term)
    ellipsis_ndim = ndim - len(before) - len(after)
    return [*before, *range(ellipsis_ndim, 0, -1), *after]


@rule("cdist")
def cdist(func: TensorFunction, x1: TensorSpec, x2: TensorSpec, *options: object) -> Plan:
    """Only a batch of matrices is split, and never their rows.

    torch picks its formula by the number of rows, and the two differ by more than rounding near zero.
    """
    if not isinstance(x1, ShardedSpec) or x1.shard_dim >= x1.ndim - 2:
        return None
    return _over_batches(func, x1, x1.ndim - x1.shard_dim, (x1, x2))


@rewrite("_grouped_mm")
def grouped_mm(
    func: TensorFunction,
    input: Tensor,
    mat2: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """A mixture of experts: the rows up to `offs[0]` are multiplied by `mat2[0]`, and so on.

    Each shard gets offsets that count only its own rows.
    """
    if not isinstance(input, Sharded) or input.ndim != 2 or input.shard_dim != 0 or mat2.ndim != 3:
        return NotImplemented
    partition = input.partition
    if offs is None or bias is not None or partition.min_extent == 0:
        return NotImplemented
    ends = full_tensor(offs)
    local_ends = LocalShards()
    for index, shard in enumerate(input.local_shards):
        positions = partition.local_positions(ends.device, index)
        local_ends.append(torch.searchsorted(positions, ends.long()).to(shard.device, ends.dtype))
    shards = for_each_shard(partition.mesh, func, input.local_shards, mat2, offs=local_ends, out_dtype=out_dtype)
    return from_local(shards, 0, partition, range(2))
