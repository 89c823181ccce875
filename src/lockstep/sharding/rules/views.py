"""Views that move, add, drop or narrow dimensions, as `transpose` and `split`. reshapes.py has those that merge them.

Each shard takes the same view of its own rows, so nothing is copied or communicated. To learn the result's shape,
strides and shard dimension, a rule makes the call on meta tensors of the whole shape. So it also raises torch's own
errors, and a new view needs only its name in the list on `view`. See also Note [Views and writes].
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.sharding import identity, strides
from lockstep.sharding.calls import TorchFunction
from lockstep.sharding.dispatch import by_rule
from lockstep.sharding.mesh import Partition
from lockstep.sharding.plans import OnShards, Plan, Rewrite, ShardedLayout, ShardedSpec, TensorSpec, Views
from lockstep.sharding.rules.indexing import rows
from lockstep.sharding.rules.table import TensorFunction, dims_of, rewrite, rule
from lockstep.sharding.tensor import Sharded

aten = torch.ops.aten

ViewFunction = Callable[..., Tensor | Sequence[Tensor]]


class _Span(NamedTuple):
    """Consecutive rows of one shard."""

    start: int
    length: int


def meta_like(x: ShardedSpec) -> Tensor:
    return torch.empty_strided(x.shape, x.strides, device="meta")


def layout_of(meta: Tensor, shard_dim: int, partition: Partition) -> ShardedLayout:
    """The layout of a sharded tensor with the shape and the strides of `meta`."""
    is_contiguous = meta.stride() == strides.dense(meta.shape, range(meta.ndim))
    return ShardedLayout(shard_dim, partition, meta.shape, None if is_contiguous else meta.stride())


def has_tensors(values: Iterable[object]) -> bool:
    """Whether there is a tensor among these arguments. A rule cannot read a size or a position from one."""
    for value in values:
        if isinstance(value, TensorSpec):
            return True
        if isinstance(value, tuple | list) and has_tensors(value):
            return True
    return False


@rule(
    "t transpose permute movedim moveaxis swapaxes swapdims unsqueeze detach", aten.detach.default, aten.alias.default
)
@rule("", *(getattr(Tensor, name).__get__ for name in ("T", "mT", "data")))
@rule("narrow split split_with_sizes chunk tensor_split", torch._C.TensorBase.split, takes_lengths=True)
def view(
    func: ViewFunction, input: TensorSpec, *args: object, takes_lengths: bool = False, **kwargs: object
) -> OnShards | None:
    """Views that keep the shard dimension as it is, or take consecutive rows of it.

    takes_lengths: the arguments may be lengths of the whole, which a shard cannot use even if the view has all rows.
    """
    if not isinstance(input, ShardedSpec) or has_tensors((*args, *kwargs.values())):
        return None
    # The probe has stride 1 in the shard dimension and 0 in the others. So the strides of its view show where that
    # dimension goes, and the offset shows at which row the view starts.
    probe_strides = [int(dim == input.shard_dim) for dim in range(input.ndim)]
    probe = torch.empty_strided(input.shape, probe_strides, device="meta")
    results = func(meta_like(input), *args, **kwargs)
    probes = func(probe, *args, **kwargs)
    is_single = isinstance(results, Tensor)

    layouts = []
    starts: list[int] = []
    for result, probed in zip(_as_sequence(results), _as_sequence(probes), strict=True):
        row_dims = [dim for dim in range(result.ndim) if probed.stride(dim) != 0 and result.shape[dim] != 1]
        if len(row_dims) != 1 or probed.stride(row_dims[0]) != 1 or probed.numel() == 0:
            return None
        layouts.append(layout_of(result, row_dims[0], input.partition))
        starts.append(probed.storage_offset())  # type: ignore[arg-type]  # a symbol, while code is compiled
    if not layouts:
        return None

    first = layouts[0]
    takes_all_by_length = takes_lengths and len(layouts) == 1 and first.shape == input.shape
    if first.shape[first.shard_dim] != input.partition.length or takes_all_by_length:
        return _row_ranges(input, layouts, starts, is_single)
    return OnShards(func, {input: input.placement}, Views(first if is_single else layouts))


def _as_sequence(results: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return [results] if isinstance(results, Tensor) else results


def _row_ranges(x: ShardedSpec, layouts: list[ShardedLayout], starts: list[int], is_single: bool) -> OnShards | None:
    """The plan for views that each have a range of the rows of `x`, from its entry in `starts` on, and all else.

    Each shard narrows itself to those of its rows that fall in the range, which may be none.
    """
    dim = x.shard_dim
    new_layouts = []
    spans_by_shard: list[list[_Span]] = [[] for _ in x.partition.local_extents]  # with one span for each result
    for layout, start in zip(layouts, starts, strict=True):
        length = layout.shape[layout.shard_dim]
        if layout.shard_dim != dim or layout.shape != (*x.shape[:dim], length, *x.shape[dim + 1 :]):
            return None
        partition, local_starts = _partition_of_range(x.partition, start, start + length)
        new_layouts.append(layout._replace(partition=partition))
        for spans, local_start, local_length in zip(spans_by_shard, local_starts, partition.local_extents, strict=True):
            spans.append(_Span(local_start, local_length))

    def narrowed(spans: list[_Span], shard: Tensor, *_: object, **__: object) -> Tensor | list[Tensor]:
        results = [shard.narrow(dim, span.start, span.length) for span in spans]
        return results[0] if is_single else results

    calls: list[TorchFunction] = [partial(narrowed, spans) for spans in spans_by_shard]
    return OnShards(calls, {x: x.placement}, Views(new_layouts[0] if is_single else new_layouts))


def _partition_of_range(partition: Partition, start: int, stop: int) -> tuple[Partition, list[int]]:
    """The partition of the rows `start:stop`, and for each local shard how many of its rows come before them."""
    mesh = partition.mesh
    before = []  # for each run, how many of its rows lie before the range
    inside = []
    for run_start, run in zip(accumulate(partition.runs, initial=0), partition.runs, strict=False):
        before_start = min(max(start - run_start, 0), run)
        before_stop = min(max(stop - run_start, 0), run)
        before.append(before_start)
        inside.append(before_stop - before_start)
    local_starts = [sum(before[shard_id :: mesh.shard_count]) for shard_id in mesh.local_ids]
    return mesh.merged(inside), local_starts


@rule("select")
def select(func: TensorFunction, input: TensorSpec, dim: int, index: object) -> Plan:
    if not isinstance(input, ShardedSpec) or dims_of(input, dim) != [input.shard_dim]:
        return view(func, input, dim, index)
    if type(index) is not int:
        return None
    return Rewrite(lambda x, *_, **__: rows.select(x, index))


@rule("unbind")
def unbind(func: ViewFunction, input: ShardedSpec, dim: int = 0) -> Plan:
    if dims_of(input, dim) != [input.shard_dim]:
        return view(func, input, dim)
    return Rewrite(lambda x, *_, **__: rows.unbind(x))


def _view_with(func: TensorFunction, x: TensorSpec, *args: object) -> Plan:
    """The plan of a view that the shards make with `args`, in place of the call's own arguments."""
    plan = view(func, x, *args)
    if plan is None:
        return None
    return plan._replace(run=lambda shard, *_, **__: func(shard, *args))


@rule("squeeze")
def squeeze(func: TensorFunction, input: ShardedSpec, dim: object = None, *more: int) -> Plan:
    """The shards are told which dimensions to drop, since a shard of one row must keep its shard dimension."""
    if more:
        dim = [dim, *more]
    elif dim is None:
        dim = list(range(input.ndim))
    dims = dims_of(input, dim)
    if dims is None:
        return None
    return _view_with(func, input, [d for d in dims if input.shape[d] == 1])


@rule("expand broadcast_to")
def expand(_: TensorFunction, input: TensorSpec, *size: object) -> Plan:
    """The shards get -1 for the shard dimension, which keeps their own lengths."""
    sizes = list(size)
    if len(size) == 1 and isinstance(size[0], list | tuple):
        sizes = list(size[0])
    if not isinstance(input, ShardedSpec) or len(sizes) < input.ndim or has_tensors(sizes):
        return None
    from_end = input.ndim - input.shard_dim
    if sizes[-from_end] not in (-1, input.partition.length):
        return None
    sizes[-from_end] = -1
    return _view_with(Tensor.expand, input, sizes)


@rewrite("expand_as")
def expand_as(_: TensorFunction, input: Tensor, other: Tensor) -> Tensor:
    return input.expand(other.shape)


@rewrite("broadcast_tensors")
def broadcast_tensors(_: ViewFunction, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    shape = torch.broadcast_shapes(*[each.shape for each in tensors])
    return tuple(each if each.shape == shape else each.expand(shape) for each in tensors)


@rewrite("squeeze_", out_of_place=Tensor.squeeze)
@rewrite("unsqueeze_", out_of_place=Tensor.unsqueeze)
@rewrite("transpose_", out_of_place=Tensor.transpose)
@rewrite("t_", out_of_place=Tensor.t)
@rewrite("swapaxes_", out_of_place=Tensor.swapaxes)
@rewrite("swapdims_", out_of_place=Tensor.swapdims)
def view_in_place(
    _: TensorFunction, input: Tensor, *args: object, out_of_place: TensorFunction, **kwargs: object
) -> Tensor:
    """Methods that change a tensor's own shape. Take the view, which the tensor then becomes."""
    if not isinstance(input, Sharded):
        return NotImplemented
    # The view would not be a leaf, or would not require a gradient, and the tensor must keep its gradient.
    if input.leaf is not None or (input.requires_grad and not torch.is_grad_enabled()):
        return NotImplemented
    result = by_rule(out_of_place, input, *args, **kwargs)
    if result is NotImplemented:
        return NotImplemented
    return identity.become_view(input, result)
