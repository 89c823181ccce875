"""Functions of each element alone, and conversions."""

from typing import Any

import torch
from torch import Tensor

from lockstep.sharding.collectives import for_each_shard
from lockstep.sharding.dispatch import OPERATOR_RULES
from lockstep.sharding.rules.table import broadcast, existing, first_sharded, on_local_shards, rule, wrapped
from lockstep.sharding.tensor import Sharded, from_local


def pointwise(func: Any, *args: Any, **kwargs: Any) -> Any:
    x = first_sharded(*args, *kwargs.values())
    if x is None:
        return NotImplemented
    back, partition = x.ndim - x.shard_dim, x.partition
    if (aligned := broadcast(x, back, (*args, *kwargs.values()))) is None:
        return NotImplemented
    if not kwargs and len(partition.local_extents) == 1:  # the commonest call of all
        results = [func(*[value[0] if type(value) is type(x.local_shards) else value for value in aligned])]
    else:
        results = for_each_shard(
            partition.mesh, func, *aligned[: len(args)], **dict(zip(kwargs, aligned[len(args) :], strict=True))
        )
    first = results[0]
    if first is x.local_shards[0] or first is NotImplemented:
        return NotImplemented if first is NotImplemented else x
    return wrapped(results, (first if isinstance(first, Tensor) else first[0]).ndim - back, partition)


def _tagged() -> list[Any]:
    """The operators that torch itself calls pointwise."""
    names = [name[6:].partition(".") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    operators = [getattr(getattr(torch.ops.aten, name), overload or "default") for name, _, overload in names]
    return [
        each
        for each in operators
        if torch.Tag.pointwise in each.tags and torch.Tag.nondeterministic_seeded not in each.tags
        if each._opname not in ("equal", "rrelu", "where", "conj_physical", "positive", "clone")
    ]


_OPERATORS = _tagged()
OPERATOR_RULES.update({each: pointwise for each in _OPERATORS if not each._schema.is_mutable})
_UNTAGGED = """fill fill_ zero_ floor_divide hardswish log_sigmoid absolute negative multiply divide subtract
    greater less greater_equal less_equal not_equal arccos arcsin arctan arctan2 arccosh arcsinh arctanh fix isclose
    isreal heaviside masked_fill special_expit special_logit special_erf special_erfc special_erfinv special_ndtr
    special_log1p special_expm1 special_gammaln special_digamma special_xlogy gelu elu leaky_relu hardtanh complex
    polar"""
_NAMES = {each._opname.rstrip("_") for each in _OPERATORS if not each._opname.startswith("__")}
_ARITHMETIC = "add sub mul truediv floordiv div mod pow and or xor lshift rshift".split()
rule(_UNTAGGED)(pointwise)
# Not every operator is a function too, or has a form in place.
rule(existing(f"{name}{ending}" for name in (*_NAMES, *_UNTAGGED.split()) for ending in ("", "_")))(pointwise)
rule(existing(f"__{kind}{name}__" for name in _ARITHMETIC for kind in ("", "r", "i")))(pointwise)
rule("__eq__ __ne__ __lt__ __le__ __gt__ __ge__ __invert__ __neg__ __abs__")(pointwise)


@rule("copy_")
def copy(func: Any, input: Sharded, other: Any, non_blocking: bool = False) -> Any:
    """See `_wait_for_host_copies`."""
    return pointwise(func, input, other, non_blocking and not input.is_cpu)


@rule("where")
def where(func: Any, first: Any, second: Any, other: Any) -> Any:
    return pointwise(func, first, second, other)


@rule("float double half bfloat16 long int short char byte bool clone zeros_like ones_like empty_like full_like")
def same_shape(func: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
    if type(input) is not Sharded or first_sharded(*args, *kwargs.values()) is not None:
        return NotImplemented
    wanted = kwargs.pop("requires_grad", False)
    result = on_local_shards(func, input, *args, **kwargs)
    _wait_for_host_copies(input, result.device)
    return result.requires_grad_() if wanted else result


OPERATOR_RULES.update(dict.fromkeys((torch.ops.aten.clone.default, torch.ops.aten._to_copy.default), same_shape))


@rule("to cpu cuda type type_as")
def convert(func: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Another tensor among the arguments gives only its dtype and device."""

    def stand_in(value: Any) -> Any:
        return value.local_shards[0].new_empty(0) if type(value) is Sharded else value

    args, kwargs = tuple(map(stand_in, args)), {key: stand_in(value) for key, value in kwargs.items()}
    if type(input) is not Sharded:
        return func(input, *args, **kwargs)
    if (layout := kwargs.pop("memory_format", torch.preserve_format)) != torch.preserve_format:
        return func(input, *args, **kwargs).contiguous(memory_format=layout)
    first = func(input.local_shards[0], *args, **kwargs)
    if first is input.local_shards[0] or isinstance(first, str):
        return first if isinstance(first, str) else input
    homes, quick = input.partition.mesh.devices_for(first.device), kwargs.get("non_blocking", False)
    others = [
        shard.to(home, first.dtype, quick, True) for shard, home in zip(input.local_shards[1:], homes[1:], strict=True)
    ]
    _wait_for_host_copies(input, first.device)
    return from_local([first, *others], input.shard_dim, input.partition)


def _wait_for_host_copies(source: Sharded, target: torch.device) -> None:
    """A non-blocking copy to the host holds nothing yet. We may gather it before the user waits for it."""
    if target.type == "cpu" and source.device.type == "cuda":
        for shard in source.local_shards:
            torch.cuda.current_stream(shard.device).synchronize()


@rule("new_zeros new_ones new_full new_empty new_tensor new_empty_strided")
def factory(func: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
    if type(input) is not Sharded or first_sharded(*args, *kwargs.values()) is not None:
        return NotImplemented
    return func(input.local_shards[0], *args, **kwargs)


@rule("new")
def new(func: Any, input: Any, *args: Any) -> Any:
    return factory(func, input, *args)
