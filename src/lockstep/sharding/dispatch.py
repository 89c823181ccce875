"""Decides how a call on a sharded tensor runs: on the shards by its rule's plan, or else on whole tensors.

`call` runs for every operation of a step, so each Python call that is added to its usual path slows every model.
"""

from functools import cache
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from lockstep.sharding import fallback, lifetime, peeking, transforms, views
from lockstep.sharding.calls import Args, Kwargs, TorchFunction, traits_of
from lockstep.sharding.execution import run_plan
from lockstep.sharding.plan_cache import RULES, look_up
from lockstep.sharding.tensor import Sharded, natively

# Two tables beside `RULES`, for functions that need no plan. They apply outside a step too.
NATIVE: set[TorchFunction] = set()  # questions such as `numel`, which torch answers from the wrapper's metadata
WRAPPER_RULES: dict[TorchFunction, TorchFunction] = {}  # handlers that get the function and the wrappers as they are


def call(func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
    """Run a call that has reached `Sharded.__torch_function__`."""
    if func in NATIVE:
        x = args[0]
        with natively():
            if type(x) is Sharded and x.replicated is not None:
                x = views.refresh_link(x)
            return func(x, *args[1:], **kwargs)

    if not args and "input" in kwargs:  # so that the tensor which is written to or viewed is always the first
        kwargs = dict(kwargs)
        args = (kwargs.pop("input"),)
    sharded, entry = look_up(func, args, kwargs)
    if entry is None:  # the sharded tensor lies deeper in the arguments than any rule looks
        return fallback.run_replicated(func, args, kwargs)

    mesh = sharded[0].partition.mesh
    hashes = [entry.call_hash]  # see Note [Handshakes]
    any_link_is_stale = False
    for operand in sharded:
        hashes.append(operand.op_hash)
        any_link_is_stale |= operand.link_is_stale
    if func in WRAPPER_RULES:
        mesh.sync.begin_op(*hashes)
        return WRAPPER_RULES[func](func, *args, **kwargs)
    if transforms.are_active(mesh):
        return transforms.call(mesh, func, args, kwargs)

    writes = entry.traits.writes
    if not mesh.batch.in_step:  # see Note [Outside a step]
        if mesh.batch.peek is not None:
            return peeking.call(func, args, kwargs, writes)
        lifetime.touch(sharded)

    # Some arguments may have been replicated since they were made, and the call then needs another plan.
    plan_args = args
    plan_kwargs = kwargs
    if any_link_is_stale or not mesh.batch.in_step:
        plan_args = tuple([_refreshed(value, writes) for value in args])
        plan_kwargs = {name: _refreshed(value, writes) for name, value in kwargs.items()}
        sharded, entry = look_up(func, plan_args, plan_kwargs)

    mesh.sync.begin_op(*hashes)
    if entry is None:  # all of them have been
        return fallback.run_replicated(func, args, kwargs)

    if entry.plan is not None and not (writes and _needs_whole_target(args[0])):
        if mesh.spans_devices:
            with mesh.batch.model.copies.only_read():
                result = run_plan(entry, sharded[0], func, plan_args, plan_kwargs)
        else:
            result = run_plan(entry, sharded[0], func, plan_args, plan_kwargs)
        if result is not NotImplemented:
            if writes:
                target = plan_args[0]
                assert type(target) is Sharded
                views.written(target)
            return result

    # There is no plan. A function that torch has written in Python may still call others that have rules.
    if type(func) is FunctionType:
        body = _python_body(func)
        if body is not None:
            return body(*args, **kwargs)
    return fallback.run_replicated(func, args, kwargs)


def by_rule(func: TorchFunction, /, *args: object, **kwargs: object) -> Any:
    """For use in a `Rewrite`: the result of a call if it can run on the shards, and otherwise NotImplemented."""
    sharded, entry = look_up(func, args, kwargs)
    if entry is None or entry.plan is None:
        return NotImplemented
    return run_plan(entry, sharded[0], func, args, kwargs)


def call_operator(func: torch._ops.OpOverload, args: Args, kwargs: Kwargs) -> object:
    """Run an ATen operator that has reached `Sharded.__torch_dispatch__`.

    Such calls come from TorchScript, and from autograd when it adds up gradients. Autograd has recorded them already,
    on the wrappers. See Note [Two graphs].
    """
    sharded = [x for x in tree_leaves((args, kwargs)) if type(x) is Sharded]
    mesh = sharded[0].partition.mesh
    if mesh.batch.peek is not None:
        return peeking.call(func, args, kwargs, func._schema.is_mutable)
    if not mesh.batch.in_step:
        lifetime.touch(sharded)
    mesh.sync.begin_op(traits_of(func).name_hash, *[x.op_hash for x in sharded])
    with torch.no_grad(), torch._C._EnableTorchFunction():
        result = NotImplemented
        if func in RULES and all(x.replicated is None for x in sharded):
            result = by_rule(func, *args, **kwargs)
        if result is NotImplemented:
            return fallback.run_operator(func, args, kwargs, sharded)
    for x in tree_leaves(result):
        if type(x) is Sharded:
            x.link_is_stale = True  # autograd is about to give the wrapper a node that the shards do not have
    return result


def _needs_whole_target(target: object) -> bool:
    """Whether a write to this tensor must go to its replicated form, and not to its shards."""
    return type(target) is Sharded and (target.replicated is not None or views.misses_copies(target))


def _refreshed(value: object, writes: bool) -> object:
    """An argument as a plan should get it: with the replicated tensor in place of a sharded one that has one."""
    if type(value) is Sharded and value.link_is_stale:
        current = views.refresh_link(value)
        if not writes and views.stays_sharded(value):
            return value
        return current
    if type(value) is tuple or type(value) is list:
        return type(value)([_refreshed(item, writes) for item in value])
    return value


@cache
def _python_body(func: FunctionType) -> TorchFunction | None:
    """A copy of one of torch's Python functions that does not send the call back to us, or None if there is none.

    Such a function begins with `if has_torch_function(...)`. In the copy's globals, that test is always false.
    """
    is_functional = func.__globals__["__name__"] in ("torch.nn.functional", "torch.functional")
    if not is_functional and func not in (Tensor.split, Tensor.norm):
        return None
    tests = [name for name in func.__code__.co_names if name.startswith("has_torch_function")]
    if not tests:
        return None
    namespace = func.__globals__ | dict.fromkeys(tests, lambda *_: False)
    body = FunctionType(func.__code__, namespace, func.__name__, func.__defaults__, func.__closure__)
    body.__kwdefaults__ = func.__kwdefaults__
    return body


# This file imports tensor.py, so that one cannot import it.
Sharded.call = staticmethod(call)
Sharded.call_operator = staticmethod(call_operator)
