"""Runs a function on whole tensors, on every rank. That is slower than a rule, and always right."""

import zlib
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from lockstep.sharding import identity, lifetime, peeking, views
from lockstep.sharding.batch_state import Loan
from lockstep.sharding.communication.collectives import all_gather, full_tensor
from lockstep.sharding.lines import user_line
from lockstep.sharding.memory import Geometry
from lockstep.sharding.tensor import Sharded, in_function, natively, version

_IN_PLACE = {f"__i{name}__" for name in "add sub mul div truediv floordiv mod pow and or xor lshift rshift".split()}
_IN_PLACE |= {"__setitem__", "__set__"}
_SHOW_MEMORY = {"numpy", "__array__", "__dlpack__", "data_ptr", "const_data_ptr", "untyped_storage", "storage"}
_SHOW_MEMORY |= {"__cuda_array_interface__", "as_strided", "as_subclass", "storage_offset", "is_set_to"}
_SHOW_MEMORY |= {"__reduce_ex__"}  # `copy.copy` makes a second tensor on the same memory with it


class Facts(NamedTuple):
    """What torch's names say about a function."""

    number: int  # the same on every rank
    writes: bool  # to its first argument
    shows_memory: bool  # its result depends on where the first argument lies, or lets the caller write there
    shares_memory: bool  # the first argument may take over another's memory


@lru_cache(4096)
def facts_of(func: Any) -> Facts:
    name = getattr(func, "__name__", "")
    if name == "__get__":
        name = getattr(func.__self__, "__name__", None) or func.__self__.fget.__name__
    name = name.partition(".")[0]
    writes = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
    return Facts(zlib.crc32(name.encode()), writes, name in _SHOW_MEMORY, name in ("set_", "__set__"))


def run_replicated(func: Callable, args: tuple, kwargs: dict) -> Any:
    """Call a function with whole tensors in place of the sharded ones."""
    facts = facts_of(func)
    wrappers = {id(x): x for x in tree_leaves((args, kwargs)) if type(x) is Sharded}
    if not wrappers:  # it is in an object that we cannot open, so the operators will bring it
        with natively():
            return func(*args, **kwargs)
    batch = next(iter(wrappers.values())).partition.mesh.batch
    if batch.peek is not None:
        return peeking.call(func, args, kwargs, facts.writes)
    if not batch.in_step:
        lifetime.touch(list(wrappers.values()))

    # A target is replicated for good. Of any other argument, a passing copy will do.
    changes_first = facts.writes or facts.shows_memory or kwargs.get("inplace")
    targets = [x for x in tree_leaves(kwargs.get("out", args[:1] if changes_first else ())) if type(x) is Sharded]
    if facts.shares_memory:
        targets = list(wrappers.values())
    for x in targets:
        views.make_replicated(x)
    copies = {key: _whole(x) for key, x in wrappers.items()}
    versions = {key: version(copy) for key, copy in copies.items()}
    places = [_place(copies[id(x)]) for x in targets]
    own_args, own_kwargs = tree_map_only(Sharded, lambda x: copies[id(x)], (args, kwargs))
    result = func(*own_args, **own_kwargs)

    results = [each for each in tree_leaves(result) if isinstance(each, Tensor)]
    for key, x in wrappers.items():
        if x.replicated is not None:
            continue
        is_written = version(copies[key]) != versions[key]  # although the function's name did not announce it
        if is_written:
            x.copy_(copies[key])
        if result is not copies[key] and any(views.is_alias(each, copies[key]) for each in results):
            # The result must be a view of x itself, and not of a passing copy.
            views.make_replicated(x, copies[key].detach() if x.source is None else None)
            if not is_written:
                return run_replicated(func, args, kwargs)
    for x, place in zip(targets, places, strict=True):
        if _place(copies[id(x)]) != place:
            identity.follow_replicated(x)
        elif version(copies[id(x)]) != versions[id(x)] or in_function():
            views.written(x)
    return next((x for key, x in wrappers.items() if result is copies[key]), result)


def _whole(x: Sharded) -> Tensor:
    return full_tensor(x) if x.replicated is None else views.refresh_link(x)


def _place(x: Tensor) -> tuple:
    return x.untyped_storage(), Geometry.of(x)


def run_operator(func: torch._ops.OpOverload, args: tuple, kwargs: dict, wrappers: list[Sharded]) -> Any:
    """The same below autograd, where the operator's schema says which arguments it writes to or returns views of."""
    copies = {id(x): (all_gather(x) if x.replicated is None else x.replicated).detach() for x in wrappers}
    own_args, own_kwargs = tree_map_only(Sharded, lambda x: copies[id(x)], (args, kwargs))
    result = func(*own_args, **own_kwargs)
    for at, parameter in enumerate(func._schema.arguments):
        if parameter.alias_info is None:
            continue
        given = args[at] if at < len(args) else kwargs.get(parameter.name)
        for x in tree_leaves(given):
            if type(x) is not Sharded:
                continue
            copy = copies[id(x)]
            if parameter.alias_info.is_write:
                if x.replicated is None:
                    torch._foreach_copy_(x.local_shards, x.partition.local_slices(copy, x.shard_dim))
                views.written_outside(x)
                if result is copy:
                    result = x
            elif x.replicated is None:
                # The result is a view of the copy. A write to it would be lost, so the step's end looks for one.
                x.partition.mesh.batch.lent.append(Loan(copy, copy.clone(), user_line()))
    return result
