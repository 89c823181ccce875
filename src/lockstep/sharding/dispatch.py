"""What happens when a function is called on a sharded tensor: it runs by its rule, or else on whole tensors."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from lockstep.sharding import fallback, lifetime, peeking, transforms, views
from lockstep.sharding.batch_state import Call
from lockstep.sharding.fallback import facts_of
from lockstep.sharding.mesh import Mesh
from lockstep.sharding.tensor import Sharded, natively

RULES: dict[Callable, Callable] = {}  # by function. A rule may return NotImplemented, and the function then runs whole.
OPERATOR_RULES: dict[Callable, Callable] = {}  # by ATen operator, for code that goes round `__torch_function__`
WRAPPER_RULES: dict[Callable, Callable] = {}  # they get the wrappers as they are, in a step or not
NATIVE: set[Callable] = set()  # questions that the wrapper can answer


def call(func: Callable, args: tuple, kwargs: dict) -> Any:
    if func in NATIVE:
        x = args[0]
        with natively():
            return func(x if getattr(x, "replicated", None) is None else views.refresh_link(x), *args[1:], **kwargs)
    facts = facts_of(func)
    marks = [facts.number]
    found: list[Sharded] = []
    is_stale = _survey((*args, *kwargs.values()) if kwargs else args, marks, found)
    if not found:  # it lies deeper than any rule looks
        return fallback.run_replicated(func, args, kwargs)
    mesh = found[0].partition.mesh
    if func in WRAPPER_RULES:
        mesh.sync.begin_op(*marks)
        return WRAPPER_RULES[func](func, *args, **kwargs)
    if transforms.are_active(mesh):
        return transforms.call(mesh, func, args, kwargs)

    own_args = args
    own_kwargs = kwargs
    is_split = True
    if not mesh.batch.in_step:
        if mesh.batch.peek is not None:
            return peeking.call(func, args, kwargs, facts.writes)
        lifetime.touch(found)
    if is_stale or not mesh.batch.in_step:
        split: list[Sharded] = []
        own_args = _refreshed(args, split, facts.writes)
        own_kwargs = dict(zip(kwargs, _refreshed(tuple(kwargs.values()), split, facts.writes), strict=True))
        is_split = bool(split)

    mesh.sync.begin_op(*marks)
    rule = RULES.get(func) if is_split and "out" not in kwargs else None
    if rule is not None and (not facts.writes or _writes_to_shards(own_args[0])):
        result = _by_rule(rule, mesh, func, own_args, own_kwargs)
        if result is not NotImplemented:
            if facts.writes:
                views.written(own_args[0])
            return result
    if is_split and type(func) is FunctionType and (body := _body(func)) is not None:
        return body(*args, **kwargs)  # the functions that it calls may have rules
    return fallback.run_replicated(func, args, kwargs)


def _writes_to_shards(target: object) -> bool:
    return type(target) is Sharded and not views.misses_copies(target)


def _survey(values: Sequence, marks: list[int], found: list[Sharded]) -> bool:
    """Find the sharded tensors, and what identifies the call (see Note [Handshakes]). Has one of them a stale link?"""
    is_stale = False
    for x in values:
        kind = type(x)
        if kind is Sharded:
            found.append(x)
            marks.append(x.op_hash)
            is_stale |= x.link_is_stale
        elif kind is int:
            marks.append(x)
        elif kind is float:
            fraction, exponent = math.frexp(x)  # rounded, since a GPU's last bits may differ between ranks
            marks.append(round(fraction * 256) + 512 * exponent if math.isfinite(x) else 0)
        elif kind is tuple or kind is list:
            is_stale |= _survey(x, marks, found)
    return is_stale


def _refreshed(values: Any, split: list[Sharded], writes: bool) -> Any:
    """The values as a rule should get them. Those that are still sharded are appended to `split`."""
    results = []
    for x in values:
        result = x
        if type(x) in (tuple, list):
            result = _refreshed(x, split, writes)
        elif type(x) is Sharded and x.link_is_stale:
            result = views.refresh_link(x)
            if not writes and views.stays_split(x):
                result = x
        if type(result) is Sharded:
            split.append(result)
        results.append(result)
    return type(values)(results)


def _by_rule(rule: Callable, mesh: Mesh, func: Callable, args: tuple, kwargs: dict) -> Any:
    batch = mesh.batch
    outer = batch.call
    batch.call = Call(func, args, kwargs)
    try:
        return rule(func, *args, **kwargs)
    except TypeError as error:
        if error.__traceback__.tb_next is None:  # type: ignore[union-attr]
            return NotImplemented  # the rule's signature does not know one of the arguments
        raise
    finally:
        batch.call = outer


@cache
def _body(func: FunctionType) -> Callable | None:
    """One of torch's Python functions, without its first line, which would send the call back to us."""
    home = func.__globals__
    methods = (Tensor.split, Tensor.norm)
    if home["__name__"] not in ("torch.nn.functional", "torch.functional") and func not in methods:
        return None
    blind = {name: lambda *_: False for name in func.__code__.co_names if name.startswith("has_torch_function")}
    if not blind:
        return None
    body = FunctionType(func.__code__, home | blind, func.__name__, func.__defaults__, func.__closure__)
    body.__kwdefaults__ = func.__kwdefaults__
    return body


def call_operator(func: torch._ops.OpOverload, args: tuple, kwargs: dict) -> Any:
    """For TorchScript and autograd's own additions. Autograd has recorded the call already, on the wrappers."""
    wrappers = [x for x in tree_leaves((args, kwargs)) if type(x) is Sharded]
    mesh = wrappers[0].partition.mesh
    if mesh.batch.peek is not None:
        return peeking.call(func, args, kwargs, func._schema.is_mutable)
    if not mesh.batch.in_step:
        lifetime.touch(wrappers)
    mesh.sync.begin_op(facts_of(func).number, *[x.op_hash for x in wrappers])
    with torch.no_grad(), torch._C._EnableTorchFunction():
        result = NotImplemented
        if func in OPERATOR_RULES and all(x.replicated is None for x in wrappers):
            result = _by_rule(OPERATOR_RULES[func], mesh, func, args, kwargs)
        if result is NotImplemented:
            return fallback.run_operator(func, args, kwargs, wrappers)
    for x in tree_leaves(result):
        if type(x) is Sharded:
            x.link_is_stale = True
    return result


Sharded.call = staticmethod(call)
Sharded.call_operator = staticmethod(call_operator)
