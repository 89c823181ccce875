"""The strides that a sharded tensor would have on one device.

They decide whether `reshape` gives a view, and in which order a random draw fills the tensor. A shard shows them,
unless it has one row or none. Then they come from running the call on fake tensors of the whole shapes.

An *order* lists the dimensions from the outermost in memory to the innermost: (0, 1, 2, 3) for a contiguous batch of
images, and (0, 2, 3, 1) for channels_last.
"""

import logging
from collections.abc import Hashable, Sequence
from contextlib import ExitStack, suppress

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from lockstep.patches import patch
from lockstep.sharding.calls import Call

MAX_CACHED_CALLS = 50_000

_OrdersByShape = dict[tuple[int, ...], list[int]]

# For each kind of call, the orders of its results. It holds torch's functions and numbers, and nothing of a run's.
_result_orders: dict[Hashable, _OrdersByShape] = {}


def order_of(strides: Sequence[int]) -> list[int]:
    """The order of a tensor with these strides."""
    return sorted(range(len(strides)), key=strides.__getitem__, reverse=True)


def dense(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """The strides of a tensor of this shape and order that has no gaps."""
    strides = [0] * len(shape)
    stride = 1
    for dim in reversed(order):
        strides[dim] = stride
        stride = stride * (shape[dim] or 1)  # as torch does for an empty tensor
    return tuple(strides)


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements of a storage lie from a tensor's first to its last. The tensor must not be empty."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def laid_out(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """The tensor, or a copy of it, with its dimensions in this order in memory."""
    permuted = tensor.permute(tuple(order))
    if permuted.is_contiguous():
        return tensor
    inverse = sorted(range(len(order)), key=order.__getitem__)
    return permuted.contiguous().permute(inverse)


def order_of_result(call: Call | None, shape: Sequence[int]) -> Sequence[int]:
    """The order of the call's result that has this shape. It is taken to be contiguous if there is no such result."""
    contiguous = range(len(shape))
    if call is None or len(shape) < 2:
        return contiguous
    key = (call.func, _cache_key(call.args), _cache_key(tuple(call.kwargs.items())))
    if key not in _result_orders:
        if len(_result_orders) > MAX_CACHED_CALLS:
            _result_orders.clear()
        _result_orders[key] = _orders_on_fakes(call)
    return _result_orders[key].get(tuple(shape), contiguous)


def _cache_key(value: object) -> Hashable:
    """All of an argument that the strides of a result can depend on."""
    if isinstance(value, Tensor):
        strides = value.stride() if value.layout == torch.strided else None
        return value.shape, strides, value.dtype, value.device
    if isinstance(value, list | tuple):
        return tuple(map(_cache_key, value))
    if isinstance(value, float):  # its value may change at every step, and changes no strides
        return float
    return repr(value)


def _orders_on_fakes(call: Call) -> _OrdersByShape:
    """Run the call on fake tensors. Of several results with one shape, the first counts."""
    results = []
    with ExitStack() as undo:
        patch(logging.getLogger("torch._subclasses.fake_tensor"), "disabled", True, undo)  # it logs each failure
        # A function that cannot run on fake tensors, since it reads values, is taken to give contiguous results.
        with suppress(Exception), _disable_current_modes(), torch.no_grad(), FakeTensorMode():
            args, kwargs = tree_map_only(Tensor, _empty_twin, (call.args, call.kwargs))
            results = [leaf for leaf in tree_leaves(call.func(*args, **kwargs)) if isinstance(leaf, Tensor)]
    return {tuple(result.shape): order_of(result.stride()) for result in reversed(results)}


def _empty_twin(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
