"""Functions of each element alone, and conversions."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lockstep.sharding import strides
from lockstep.sharding.plans import Placement, Plan, Rewrite, ShardedSpec, TensorSpec
from lockstep.sharding.rules.table import broadcasting, existing, first_sharded, keeping_placement, rewrite, rule
from lockstep.sharding.tensor import Sharded, from_local

aten = torch.ops.aten


def pointwise(func: Callable, /, *args: object, **kwargs: object) -> Plan:
    values = (*args, *kwargs.values())
    plan = broadcasting(func, *values)
    if plan is None or not isinstance(plan.output, Placement) or plan.output.partition.fewest > 1:
        return plan
    # Short shards do not show the result's strides. Finding them out is slow, so the common case is settled here.
    tensors = [each for each in values if isinstance(each, TensorSpec)]
    if all(each.strides == strides.dense(each.shape, range(each.ndim)) for each in tensors):
        return plan._replace(output=plan.output._replace(order=range(max(each.ndim for each in tensors))))
    return plan


def _tagged() -> list[torch._ops.OpOverload]:
    """The operators that torch itself calls pointwise."""
    names = [name[6:].partition(".") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    operators = [getattr(getattr(aten, name), overload or "default") for name, _, overload in names]
    return [
        each
        for each in operators
        if torch.Tag.pointwise in each.tags and torch.Tag.nondeterministic_seeded not in each.tags
        if each._opname not in ("equal", "rrelu", "where", "conj_physical", "positive", "clone")
    ]


_OPERATORS = _tagged()
_UNTAGGED = """fill fill_ zero_ floor_divide hardswish log_sigmoid absolute negative multiply divide subtract
    greater less greater_equal less_equal not_equal arccos arcsin arctan arctan2 arccosh arcsinh arctanh fix isclose
    isreal heaviside masked_fill special_expit special_logit special_erf special_erfc special_erfinv special_ndtr
    special_log1p special_expm1 special_gammaln special_digamma special_xlogy gelu elu leaky_relu hardtanh complex
    polar"""
_NAMES = {each._opname.rstrip("_") for each in _OPERATORS if not each._opname.startswith("__")}
_ARITHMETIC = "add sub mul truediv floordiv div mod pow and or xor lshift rshift".split()
rule(_UNTAGGED, *(each for each in _OPERATORS if not each._schema.is_mutable))(pointwise)
# Not every operator is a function too, or has a form in place.
rule(existing(f"{name}{ending}" for name in (*_NAMES, *_UNTAGGED.split()) for ending in ("", "_")))(pointwise)
rule(existing(f"__{kind}{name}__" for name in _ARITHMETIC for kind in ("", "r", "i")))(pointwise)
rule("__eq__ __ne__ __lt__ __le__ __gt__ __ge__ __invert__ __neg__ __abs__")(pointwise)


@rule("copy_")
def copy(func: Callable, input: TensorSpec, other: object, non_blocking: bool = False) -> Plan:
    if input.device.type == "cpu":  # see `_wait_for_host_copies`
        return broadcasting(lambda input, other, non_blocking=False: func(input, other), input, other)
    return broadcasting(func, input, other)


@rule("where")
def where(func: Callable, first: TensorSpec, second: object, other: object) -> Plan:
    return pointwise(func, first, second, other)


@rule(
    "float double half bfloat16 long int short char byte bool clone zeros_like ones_like empty_like full_like",
    aten.clone.default,
    aten._to_copy.default,
)
def same_shape(func: Callable, input: TensorSpec, *args: object, **kwargs: object) -> Plan:
    if not isinstance(input, ShardedSpec) or first_sharded(*args, *kwargs.values()) is not None:
        return None
    if "requires_grad" in kwargs or "device" in kwargs:
        return Rewrite(partial(_made_anew, func))
    return keeping_placement(func, input)


def _made_anew(func: Callable, input: Sharded, *args: object, requires_grad: bool = False, **kwargs: object) -> Tensor:
    shards = [func(shard, *args, **kwargs) for shard in input.local_shards]
    _wait_for_host_copies(input, shards[0].device)
    result = from_local(shards, input.shard_dim, input.partition)
    return result.requires_grad_() if requires_grad else result


@rewrite("to cpu cuda type type_as")
def convert(func: Callable, input: Tensor, *args: object, **kwargs: Any) -> Tensor | str:
    """Another tensor among the arguments gives only its dtype and device."""
    args = tuple(map(_stand_in, args))
    kwargs = {name: _stand_in(value) for name, value in kwargs.items()}
    if not isinstance(input, Sharded):
        return func(input, *args, **kwargs)
    memory_format = kwargs.pop("memory_format", torch.preserve_format)
    if memory_format != torch.preserve_format:
        return func(input, *args, **kwargs).contiguous(memory_format=memory_format)

    first = func(input.local_shards[0], *args, **kwargs)
    if isinstance(first, str):  # `x.type()` names the type
        return first
    if first is input.local_shards[0]:
        return input
    devices = input.partition.mesh.devices_for(first.device)
    shards = [first]
    for shard, device in zip(input.local_shards[1:], devices[1:], strict=True):
        shards.append(shard.to(device, first.dtype, kwargs.get("non_blocking", False), copy=True))
    _wait_for_host_copies(input, first.device)
    return from_local(shards, input.shard_dim, input.partition)


def _stand_in(value: object) -> object:
    return value.local_shards[0].new_empty(0) if type(value) is Sharded else value


def _wait_for_host_copies(source: Sharded, target: torch.device) -> None:
    """A non-blocking copy to the host holds nothing yet. We may gather it before the user waits for it."""
    if target.type == "cpu" and source.device.type == "cuda":
        for shard in source.local_shards:
            torch.cuda.current_stream(shard.device).synchronize()


@rule("new new_zeros new_ones new_full new_empty new_tensor new_empty_strided")
def factory(func: Callable, input: TensorSpec, *args: object, **kwargs: object) -> Plan:
    """The result is replicated, and takes only the dtype and the device of `input`."""
    if not isinstance(input, ShardedSpec) or first_sharded(*args, *kwargs.values()) is not None:
        return None
    return Rewrite(lambda input, *args, **kwargs: func(input.local_shards[0], *args, **kwargs))
