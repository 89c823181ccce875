"""Finds the plan for a call: describes its arguments, asks the rule, and remembers the answer."""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lockstep.sharding import strides
from lockstep.sharding.fallback import Facts, facts_of
from lockstep.sharding.mesh import Mesh
from lockstep.sharding.plans import OnShards, Placement, Plan, ShardedSpec, TensorSpec
from lockstep.sharding.tensor import Sharded

Rule = Callable[..., Plan]

RULES: dict[Callable, Rule] = {}  # by function or ATen operator. See Note [Rules and plans].

MOST_ENTRIES = 4096  # of the cache. Shapes that depend on the data never stop coming.
LONGEST_KEY = 256

_SEQUENCES = (tuple, list, torch.Size)
_CONSTANTS = {type(None), type(...), bool, float, complex, str}
_CONSTANTS |= {torch.dtype, torch.device, torch.layout, torch.memory_format}
_UNKNOWN = object()  # in a key, for an argument that cannot be compared


class Entry(NamedTuple):
    """What is the same for all calls of one function with arguments of one description."""

    facts: Facts
    mark: int  # identifies the function and its numbers; see Note [Handshakes]
    plan: Plan
    positions: list[int]  # of the arguments that are tensors or hold some, with those by keyword last
    placements: list[Placement | None]  # for each tensor in turn, as the plan wants it


def describe(values: Iterable, key: list, found: list[Sharded]) -> None:
    """Append to `key` all that a plan can depend on, and to `found` the sharded tensors."""
    for x in values:
        kind = type(x)
        if kind is Sharded:
            key.append(x.description)
            found.append(x)
        elif kind is int:
            key.append(x)
        elif kind in _CONSTANTS:
            key.append((kind, x))  # since 1, 1.0 and True are equal
        elif kind in _SEQUENCES:
            key.append((kind, len(x)))
            describe(x, key, found)
        elif isinstance(x, Tensor):
            key.append(_UNKNOWN if x.is_nested else (x.shape, _strides_of(x), x.dtype, x.device))
        elif kind is slice:
            key.append(slice)
            describe((x.start, x.stop, x.step), key, [])
        else:
            key.append(_UNKNOWN)


def entry_for(mesh: Mesh, key: list, func: Callable, args: tuple, kwargs: dict) -> Entry:
    """`key` is the function, the keywords, and the description of the arguments."""
    if mesh.sync.is_sealed:  # sizes may be symbols, which cannot be hashed
        return _new_entry(func, args, kwargs)
    hashable = tuple(key)
    entry = mesh.plans.get(hashable)
    if entry is None:
        entry = _new_entry(func, args, kwargs)
        if len(key) <= LONGEST_KEY and not any(each is _UNKNOWN for each in key):
            if len(mesh.plans) >= MOST_ENTRIES:
                mesh.plans.clear()
            mesh.plans[hashable] = entry
    return entry


def _new_entry(func: Callable, args: tuple, kwargs: dict) -> Entry:
    facts = facts_of(func)
    values = (*args, *kwargs.values())
    mark = hash((facts.number, *_numbers(values)))
    rule = RULES.get(func)
    if rule is None or "out" in kwargs or any(x.is_nested for x in _tensors(values)):
        return Entry(facts, mark, None, [], [])

    specs: list[TensorSpec] = []
    own_args = _as_specs(args, specs)
    own_kwargs = {name: _as_specs(value, specs) for name, value in kwargs.items()}
    plan = None
    if accepts(rule, func, *own_args, **own_kwargs):
        with torch.inference_mode(False):  # rules try calls on meta tensors, and ask whether those gave views
            plan = rule(func, *own_args, **own_kwargs)
    if not isinstance(plan, OnShards):
        return Entry(facts, mark, plan, [], [])
    if facts.writes and not _keeps_placement(plan, specs[0]):  # the write would go to a passing copy
        return Entry(facts, mark, None, [], [])
    positions = [at for at, value in enumerate(values) if any(True for _ in _tensors([value]))]
    return Entry(facts, mark, plan, positions, [plan.inputs.get(spec) for spec in specs])


def accepts(function: Callable, /, *args: object, **kwargs: object) -> bool:
    """Whether a function's signature knows these arguments. A call with one that its rule does not know runs whole."""
    try:
        _signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


_signature = cache(inspect.signature)


def _keeps_placement(plan: OnShards, target: TensorSpec) -> bool:
    wanted = plan.inputs.get(target)
    if wanted is None or not isinstance(target, ShardedSpec):
        return False
    return wanted.shard_dim == target.shard_dim and wanted.partition.runs == target.partition.runs


def spec_of(x: Tensor) -> TensorSpec:
    if isinstance(x, Sharded):
        steps = x.strides or strides.dense(x.shape, range(x.ndim))
        return ShardedSpec(x.shape, steps, x.dtype, x.device, x.shard_dim, x.partition)
    return TensorSpec(x.shape, _strides_of(x), x.dtype, x.device)


def _strides_of(x: Tensor) -> tuple[int, ...] | None:
    return x.stride() if x.layout is torch.strided else None


def _as_specs(value: Any, specs: list[TensorSpec]) -> Any:
    """The value with specs in place of its tensors. They are appended to `specs` too."""
    if isinstance(value, Tensor):
        specs.append(spec_of(value))
        return specs[-1]
    if type(value) in (tuple, list):
        return type(value)([_as_specs(each, specs) for each in value])
    return value


def _tensors(values: Iterable) -> Iterator[Tensor]:
    for x in values:
        if isinstance(x, Tensor):
            yield x
        elif type(x) in (tuple, list):
            yield from _tensors(x)


def _numbers(values: Iterable) -> Iterator[int]:
    for x in values:
        if type(x) is int:
            yield x
        elif type(x) is float:
            fraction, exponent = math.frexp(x)  # rounded, since a GPU's last bits may differ between ranks
            yield round(fraction * 256) + 512 * exponent if math.isfinite(x) else 0
        elif type(x) in (tuple, list):
            yield from _numbers(x)
