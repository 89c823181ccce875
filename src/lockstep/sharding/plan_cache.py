"""Finds the plan for a call: describes its arguments, asks the rule, and caches the answer."""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lockstep.sharding import strides
from lockstep.sharding.calls import Args, Kwargs, TorchFunction, Traits, traits_of
from lockstep.sharding.mesh import Mesh
from lockstep.sharding.plans import OnShards, Placement, Plan, ShardedSpec, TensorSpec
from lockstep.sharding.tensor import Sharded

Rule = Callable[..., Plan]

RULES: dict[TorchFunction, Rule] = {}  # filled by rules/. See Note [Rules and plans].

MAX_ENTRIES = 4096  # A full cache is emptied, since shapes that depend on the data never stop coming.
MAX_KEY_LENGTH = 256

_SEQUENCES = (tuple, list, torch.Size)
_CONSTANTS = {type(None), type(...), bool, float, complex, str}
_CONSTANTS |= {torch.dtype, torch.device, torch.layout, torch.memory_format}
_UNCACHEABLE = object()  # stands in a key for an argument that cannot be compared


class Entry(NamedTuple):
    """The plan, and all else that is the same for calls of one function with arguments of one description."""

    traits: Traits
    call_hash: int  # of the function's name and the numbers among its arguments; see Note [Handshakes]
    plan: Plan
    # For an `OnShards` plan:
    tensor_positions: list[int]  # of the arguments that are tensors or hold some, with keyword arguments last
    placements: list[Placement | None]  # how to split each tensor in turn. None gives each shard all of it.


def look_up(func: TorchFunction, args: Args, kwargs: Kwargs) -> tuple[list[Sharded], Entry | None]:
    """The sharded tensors among a call's arguments, and the call's entry. The entry is None if there are none."""
    key: list[object] = [func, *kwargs]
    sharded: list[Sharded] = []
    _describe(args, key, sharded)
    if kwargs:
        _describe(kwargs.values(), key, sharded)
    if not sharded:
        return sharded, None
    return sharded, _cached_entry(sharded[0].partition.mesh, key, func, args, kwargs)


def _describe(values: Iterable[Any], key: list[object], sharded: list[Sharded]) -> None:
    """Append to `key` all that a plan can depend on, and to `sharded` the sharded tensors.

    This runs for every call, so it tests exact types where it can, and the most common ones first.
    """
    for x in values:
        kind = type(x)
        if kind is Sharded:
            key.append(x.description)
            sharded.append(x)
        elif kind is int:
            key.append(x)
        elif kind in _CONSTANTS:
            key.append((kind, x))  # with the type, since 1, 1.0 and True are equal
        elif kind in _SEQUENCES:
            key.append((kind, len(x)))
            _describe(x, key, sharded)
        elif isinstance(x, Tensor) and not x.is_nested:
            key.append((x.shape, _strides_of(x), x.dtype, x.device))
        elif kind is slice:
            key.append(slice)
            _describe((x.start, x.stop, x.step), key, [])
        else:
            key.append(_UNCACHEABLE)


def _cached_entry(mesh: Mesh, key: list[object], func: TorchFunction, args: Args, kwargs: Kwargs) -> Entry:
    if mesh.sync.is_sealed:  # a segment is being compiled. Its sizes may be symbols, which cannot be hashed.
        return _new_entry(func, args, kwargs)
    hashable_key = tuple(key)
    entry = mesh.plans.get(hashable_key)
    if entry is not None:
        return entry
    entry = _new_entry(func, args, kwargs)
    if len(key) <= MAX_KEY_LENGTH and not any(part is _UNCACHEABLE for part in key):
        if len(mesh.plans) >= MAX_ENTRIES:
            mesh.plans.clear()
        mesh.plans[hashable_key] = entry
    return entry


def _new_entry(func: TorchFunction, args: Args, kwargs: Kwargs) -> Entry:
    """Ask the function's rule for a plan."""
    traits = traits_of(func)
    values = (*args, *kwargs.values())
    call_hash = hash((traits.name_hash, *_numbers_in(values)))
    without_plan = Entry(traits, call_hash, plan=None, tensor_positions=[], placements=[])
    rule = RULES.get(func)
    if rule is None or "out" in kwargs or any(x.is_nested for x in _tensors_in(values)):
        return without_plan

    specs: list[TensorSpec] = []
    spec_args = [_with_specs(value, specs) for value in args]
    spec_kwargs = {name: _with_specs(value, specs) for name, value in kwargs.items()}
    if not accepts(rule, func, *spec_args, **spec_kwargs):
        return without_plan
    with torch.inference_mode(False):  # rules try calls on meta tensors, and ask whether those gave views
        plan = rule(func, *spec_args, **spec_kwargs)
    if not isinstance(plan, OnShards):
        return Entry(traits, call_hash, plan, tensor_positions=[], placements=[])
    if traits.writes and not _keeps_placement(plan, specs[0]):  # the write would go to a temporary copy
        return without_plan
    tensor_positions = [position for position, value in enumerate(values) if _holds_tensor(value)]
    placements = [plan.inputs.get(spec) for spec in specs]
    return Entry(traits, call_hash, plan, tensor_positions, placements)


_signature = cache(inspect.signature)


def accepts(function: Callable[..., object], /, *args: object, **kwargs: object) -> bool:
    """Whether these arguments fit a function's signature."""
    try:
        _signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _keeps_placement(plan: OnShards, target: TensorSpec) -> bool:
    """Whether the plan uses the shards of `target` as they are."""
    wanted = plan.inputs.get(target)
    if wanted is None or not isinstance(target, ShardedSpec):
        return False
    return wanted.shard_dim == target.shard_dim and wanted.partition.runs == target.partition.runs


def spec_of(x: Tensor) -> TensorSpec:
    if isinstance(x, Sharded):
        whole_strides = x.strides or strides.dense(x.shape, range(x.ndim))
        return ShardedSpec(x.shape, whole_strides, x.dtype, x.device, x.shard_dim, x.partition)
    return TensorSpec(x.shape, _strides_of(x), x.dtype, x.device)


def _strides_of(x: Tensor) -> tuple[int, ...] | None:
    return x.stride() if x.layout is torch.strided else None


# These walks enter plain tuples and lists only, and in the same order as `_describe` and execution.py do.


def _with_specs(value: object, specs: list[TensorSpec]) -> object:
    """The value with specs in place of its tensors. They are appended to `specs` too."""
    if isinstance(value, Tensor):
        spec = spec_of(value)
        specs.append(spec)
        return spec
    if type(value) is tuple or type(value) is list:
        return type(value)([_with_specs(item, specs) for item in value])
    return value


def _tensors_in(values: Iterable[object]) -> Iterator[Tensor]:
    for x in values:
        if isinstance(x, Tensor):
            yield x
        elif type(x) is tuple or type(x) is list:
            yield from _tensors_in(x)


def _holds_tensor(value: object) -> bool:
    return next(_tensors_in([value]), None) is not None


def _numbers_in(values: Iterable[object]) -> Iterator[int]:
    for x in values:
        if type(x) is int:
            yield x
        elif type(x) is float:
            yield _rough_hash(x)
        elif type(x) is tuple or type(x) is list:
            yield from _numbers_in(x)


def _rough_hash(x: float) -> int:
    """A float's exponent and its leading 8 bits. It may have come from a GPU, whose last bits differ between ranks."""
    if not math.isfinite(x):
        return 0
    fraction, exponent = math.frexp(x)
    return round(fraction * 256) + 512 * exponent
