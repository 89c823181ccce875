"""Copies, conversions to another dtype or device, and new tensors that take after a given one.

Each shard is converted by itself, and the result keeps the placement. The one difficulty is that the shards of a
process may lie on several GPUs, while a call names one device.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from lockstep.sharding.plans import Plan, Rewrite, ShardedSpec, TensorSpec
from lockstep.sharding.rules.table import TensorFunction, broadcasting, first_sharded, keeping_placement, rewrite, rule
from lockstep.sharding.tensor import Sharded, from_local

aten = torch.ops.aten


@rule("copy_")
def copy(func: TensorFunction, input: TensorSpec, other: object, non_blocking: bool = False) -> Plan:
    def blocking_copy(input: Tensor, other: object, non_blocking: bool = False) -> Tensor:
        return func(input, other)

    if input.device.type == "cpu":  # see `_wait_for_host_copies`
        return broadcasting(blocking_copy, input, other)
    return broadcasting(func, input, other)


@rule("float double half bfloat16 long int short char byte bool", aten._to_copy.default)
@rule("clone zeros_like ones_like empty_like full_like", aten.clone.default)
def same_shape(func: TensorFunction, input: TensorSpec, *args: object, **kwargs: object) -> Plan:
    if not isinstance(input, ShardedSpec) or first_sharded(*args, *kwargs.values()) is not None:
        return None
    if "requires_grad" in kwargs or "device" in kwargs:
        return Rewrite(partial(_same_shape_with_options, func))
    return keeping_placement(func, input)


def _same_shape_with_options(
    func: TensorFunction, input: Sharded, *args: object, requires_grad: bool = False, **kwargs: object
) -> Tensor:
    """With `requires_grad`, the sharded tensor must be the leaf that gets the gradient, and not its shards."""
    shards = [func(shard, *args, **kwargs) for shard in input.local_shards]
    _wait_for_host_copies(input, shards[0].device)
    result = from_local(shards, input.shard_dim, input.partition)
    if requires_grad:
        return result.requires_grad_()
    return result


@rewrite("to cpu cuda type type_as")
def convert(func: Callable[..., Tensor | str], input: Tensor, *args: object, **kwargs: object) -> Tensor | str:
    """Convert the first shard, and then the others to the same dtype, each on its own device."""
    args = tuple(map(_dtype_and_device_only, args))
    kwargs = {name: _dtype_and_device_only(value) for name, value in kwargs.items()}
    if not isinstance(input, Sharded):
        return func(input, *args, **kwargs)
    memory_format = kwargs.pop("memory_format", torch.preserve_format)
    if memory_format != torch.preserve_format:
        converted = func(input, *args, **kwargs)
        return converted.contiguous(memory_format=memory_format)  # type: ignore[union-attr, arg-type]

    first = func(input.local_shards[0], *args, **kwargs)
    if isinstance(first, str):  # `x.type()` names the type
        return first
    if first is input.local_shards[0]:  # there was nothing to convert
        return input
    devices = input.partition.mesh.devices_for(first.device)
    non_blocking = bool(kwargs.get("non_blocking"))
    shards = [first]
    for shard, device in zip(input.local_shards[1:], devices[1:], strict=True):
        shards.append(shard.to(device, first.dtype, non_blocking, copy=True))
    _wait_for_host_copies(input, first.device)
    return from_local(shards, input.shard_dim, input.partition)


def _dtype_and_device_only(value: object) -> object:
    """An empty plain tensor in place of a sharded one, since `x.to(other)` reads no more of `other`."""
    if type(value) is Sharded:
        return value.local_shards[0].new_empty(0)
    return value


def _wait_for_host_copies(source: Sharded, target: torch.device) -> None:
    """A non-blocking copy to the host holds nothing yet, and we may gather it before the user waits for it."""
    if target.type == "cpu" and source.device.type == "cuda":
        for shard in source.local_shards:
            torch.cuda.current_stream(shard.device).synchronize()


@rule("new new_zeros new_ones new_full new_empty new_tensor new_empty_strided")
def factory(func: TensorFunction, input: TensorSpec, *args: object, **kwargs: object) -> Plan:
    """The result is replicated, and takes only the dtype and the device of `input`."""
    if not isinstance(input, ShardedSpec) or first_sharded(*args, *kwargs.values()) is not None:
        return None

    def on_first_shard(input: Sharded, *args: object, **kwargs: object) -> Tensor:
        return func(input.local_shards[0], *args, **kwargs)

    return Rewrite(on_first_shard)
