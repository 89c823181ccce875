"""The strides that a tensor would have on one device.

They decide whether `reshape` gives a view, and in which order a draw fills the tensor. A shard shows them, unless it
has one row or none. Then they come from running the call on fake tensors of the whole shapes.
"""

import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

_orders: dict[tuple, dict] = {}


def order_of(strides: Sequence[int]) -> list[int]:
    """The dimensions, from the outermost in memory to the innermost."""
    return sorted(range(len(strides)), key=strides.__getitem__, reverse=True)


def dense(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim], step = step, step * (shape[dim] or 1)
    return tuple(strides)


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from a tensor's first to its last. It must have some."""
    return 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))


def laid_out(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """The tensor, or a copy of it, with its dimensions in this order in memory."""
    permuted = tensor.permute(tuple(order))
    return tensor if permuted.is_contiguous() else permuted.contiguous().permute(order_of([-dim for dim in order]))


def order_of_result(call: tuple | None, shape: Sequence[int]) -> Sequence[int]:
    """The order in memory of the call's result that has this shape."""
    if call is None or len(shape) < 2:
        return range(len(shape))
    func, args, kwargs = call
    key = (func, _signature(args), _signature(tuple(kwargs.items())))
    if key not in _orders:
        if len(_orders) > 50_000:
            _orders.clear()
        _orders[key] = _orders_on_fakes(func, args, kwargs)
    return _orders[key].get(tuple(shape), range(len(shape)))


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride() if value.layout == torch.strided else None, value.dtype, value.device
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return float if isinstance(value, float) else repr(value)


def _orders_on_fakes(func: Any, args: tuple, kwargs: dict) -> dict:
    def fake(x: Tensor) -> Tensor:
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)

    log = logging.getLogger("torch._subclasses.fake_tensor")
    log.disabled, was_disabled = True, log.disabled
    results = []
    # A function that cannot run on fake tensors, since it reads values, is taken to give contiguous results.
    with suppress(Exception), _disable_current_modes(), torch.no_grad(), FakeTensorMode():
        args, kwargs = tree_map_only(Tensor, fake, (args, kwargs))
        results = [each for each in tree_leaves(func(*args, **kwargs)) if isinstance(each, Tensor)]
    log.disabled = was_disabled
    return {tuple(each.shape): order_of(each.stride()) for each in reversed(results)}
