"""What happens when a function is called on a sharded tensor: it runs by its rule, or else on whole tensors."""

import math
import zlib
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from lockstep.sharding import lifetime, transforms, views
from lockstep.sharding.batch_state import Call, Loan
from lockstep.sharding.collectives import all_gather, full_tensor
from lockstep.sharding.lines import user_line
from lockstep.sharding.mesh import Mesh
from lockstep.sharding.tensor import Sharded, natively

RULES: dict[Any, Callable] = {}  # by function. A rule may return NotImplemented, and the function then runs whole.
OPERATOR_RULES: dict[Any, Callable] = {}  # by ATen operator, for code that goes round `__torch_function__`
NATIVE: set[Any] = set()  # questions that the wrapper can answer
_IN_PLACE = {f"__i{name}__" for name in "add sub mul div truediv floordiv mod pow and or xor lshift rshift".split()}
_IN_PLACE |= {"__setitem__", "__set__"}
_SHOW_MEMORY = {"numpy", "__array__", "__dlpack__", "data_ptr", "untyped_storage", "storage", "as_strided"}
_SHOW_MEMORY |= {"__cuda_array_interface__", "as_subclass", "storage_offset"}


@cache
def _facts(func: Any) -> tuple[int, bool, bool]:
    """A number for the function that is the same on every rank, whether it writes, and whether it shows raw memory."""
    name = getattr(func, "__name__", "")
    if name == "__get__":
        name = getattr(func.__self__, "__name__", None) or func.__self__.fget.__name__
    name = name.partition(".")[0]
    writes = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
    return zlib.crc32(name.encode()), writes, name in _SHOW_MEMORY


def call(func: Any, args: tuple, kwargs: dict) -> Any:
    if func in NATIVE:
        x = args[0]
        with natively():
            return func(x if getattr(x, "replicated", None) is None else views.refresh_link(x), *args[1:], **kwargs)
    number, writes, _ = _facts(func)
    marks: list[Any] = [number]
    found: list[Sharded] = []
    is_stale = _survey((*args, *kwargs.values()) if kwargs else args, marks, found)
    if not found:  # it lies deeper than any rule looks
        return run_replicated(func, args, kwargs)
    mesh, rule, given = found[0].partition.mesh, RULES.get(func), (args, kwargs)
    if transforms.are_active(mesh) and not getattr(rule, "takes_wrappers", False):
        return transforms.call(mesh, func, args, kwargs)
    if (is_stale or not mesh.batch.in_step) and not getattr(rule, "takes_wrappers", False):
        if not mesh.batch.in_step:
            lifetime.touch(found)
        args, kwargs = _refreshed(args), dict(zip(kwargs, _refreshed(tuple(kwargs.values())), strict=True))
        rule = None if all(x.replicated is not None for x in found) else rule
    mesh.sync.begin_op(*marks)
    if rule is not None and "out" not in kwargs and not (writes and type(args[0]) is not Sharded):
        result = _by_rule(rule, mesh, func, args, kwargs)
        if result is not NotImplemented:
            if writes:
                args[0].op_hash = mesh.sync.op_hash
                views.written(args[0])
            return result
    if type(func) is FunctionType and any([x.replicated is None for x in found]) and (body := _body(func)) is not None:
        return body(*given[0], **given[1])  # the functions that it calls may have rules
    return run_replicated(func, *given)


def _survey(values: Any, marks: list, found: list[Sharded]) -> bool:
    """Find the sharded tensors, and what identifies the call (see Note [Handshakes]). Is one of them stale?"""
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


def _refreshed(values: Any) -> Any:
    return type(values)(
        [
            views.refresh_link(x)
            if type(x) is Sharded and x.link_is_stale
            else _refreshed(x)
            if type(x) in (tuple, list)
            else x
            for x in values
        ]
    )


def _by_rule(rule: Callable, mesh: Mesh, func: Any, args: tuple, kwargs: dict) -> Any:
    outer, mesh.batch.call = mesh.batch.call, Call(func, args, kwargs)
    try:
        return rule(func, *args, **kwargs)
    except TypeError as error:
        if error.__traceback__.tb_next is None:  # type: ignore[union-attr]
            return NotImplemented  # the rule's signature does not know one of the arguments
        raise
    finally:
        mesh.batch.call = outer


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


def run_replicated(func: Any, args: tuple, kwargs: dict) -> Any:
    """Run a function on whole tensors, on every rank. That is slower than a rule, and always right."""
    _, writes, shows_memory = _facts(func)
    wrappers = {id(x): x for x in tree_leaves((args, kwargs)) if type(x) is Sharded}
    if not wrappers:  # it is in an object that we cannot open, so the operators will bring it
        with natively():
            return func(*args, **kwargs)
    mesh = next(iter(wrappers.values())).partition.mesh
    if not mesh.batch.in_step:
        lifetime.touch(list(wrappers.values()))
    is_new = any(x.replicated is None for x in wrappers.values())
    with mesh.batch.model.costs.timing() if mesh.batch.model.costs and is_new else nullcontext():
        targets = kwargs.get("out", args[:1] if writes or shows_memory or kwargs.get("inplace") else ())
        targets = [x for x in tree_leaves(targets) if type(x) is Sharded]
        for x in targets:
            views.make_replicated(x)
        copies = {
            key: views.refresh_link(x) if x.replicated is not None else full_tensor(x) for key, x in wrappers.items()
        }
        versions = {key: views.version(copy) for key, copy in copies.items()}
        own_args, own_kwargs = tree_map_only(Sharded, lambda x: copies[id(x)], (args, kwargs))
        result = func(*own_args, **own_kwargs)
    for x in targets:
        views.written(x)
    results = [each for each in tree_leaves(result) if isinstance(each, Tensor)]
    for key, x in wrappers.items():
        if (
            x.replicated is None and views.version(copies[key]) != versions[key]
        ):  # a write that its name did not announce
            x.copy_(copies[key])
        elif x.replicated is None and any(views.is_alias(each, copies[key]) for each in results):
            views.make_replicated(
                x, copies[key].detach() if x.source is None else None
            )  # it must be a view of x itself
            return run_replicated(func, args, kwargs)
    return next((x for key, x in wrappers.items() if writes and result is copies[key]), result)


def call_operator(func: Any, args: tuple, kwargs: dict) -> Any:
    """For TorchScript and autograd's own additions. Autograd has recorded the call already, on the wrappers."""
    wrappers = [x for x in tree_leaves((args, kwargs)) if type(x) is Sharded]
    mesh, rule = wrappers[0].partition.mesh, OPERATOR_RULES.get(func)
    if not mesh.batch.in_step:
        lifetime.touch(wrappers)
    mesh.sync.begin_op(_facts(func)[0], *[x.op_hash for x in wrappers])
    with torch.no_grad(), torch._C._EnableTorchFunction():
        result = NotImplemented
        if rule is not None and all(x.replicated is None for x in wrappers):
            result = _by_rule(rule, mesh, func, args, kwargs)
        if result is NotImplemented:
            return _replicated_operator(func, args, kwargs, wrappers)
    for x in tree_leaves(result):
        if type(x) is Sharded:
            x.link_is_stale = True
    return result


def _replicated_operator(func: Any, args: tuple, kwargs: dict, wrappers: list[Sharded]) -> Any:
    copies = {id(x): (all_gather(x) if x.replicated is None else x.replicated).detach() for x in wrappers}
    own_args, own_kwargs = tree_map_only(Sharded, lambda x: copies[id(x)], (args, kwargs))
    result = func(*own_args, **own_kwargs)
    for at, parameter in enumerate(func._schema.arguments):
        given = args[at] if at < len(args) else kwargs.get(parameter.name)
        for x in tree_leaves(given) if parameter.alias_info else ():
            if type(x) is not Sharded:
                continue
            copy = copies[id(x)]
            if parameter.alias_info.is_write:
                if x.replicated is None:
                    torch._foreach_copy_(x.local_shards, x.partition.local_slices(copy, x.shard_dim))
                views.written_outside(x)
                result = x if result is copy else result
            elif (
                x.replicated is None
            ):  # a view of the copy: a write to it would be lost, so the step's end looks for one
                x.partition.mesh.batch.lent.append(Loan(copy, copy.clone(), user_line()))
    return result


Sharded.call, Sharded.call_operator = staticmethod(call), staticmethod(call_operator)
