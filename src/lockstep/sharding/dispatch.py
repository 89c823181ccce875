"""What happens when a function is called on a sharded tensor: it runs by its rule's plan, or else on whole tensors."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from lockstep.sharding import fallback, lifetime, peeking, transforms, views
from lockstep.sharding.batch_state import Call
from lockstep.sharding.communication.collectives import all_reduce, local_shards_of
from lockstep.sharding.mesh import Mesh, Partition
from lockstep.sharding.planning import RULES, Entry, describe, entry_for
from lockstep.sharding.plans import Layout, OnShards, Placement, Rewrite, Sum, Views
from lockstep.sharding.tensor import Sharded, Source, from_local, natively, wrap

WRAPPER_RULES: dict[Callable, Callable] = {}  # they get the wrappers as they are, in a step or not
NATIVE: set[Callable] = set()  # questions that the wrapper can answer


def call(func: Callable, args: tuple, kwargs: dict) -> Any:
    if func in NATIVE:
        x = args[0]
        with natively():
            return func(x if getattr(x, "replicated", None) is None else views.refresh_link(x), *args[1:], **kwargs)
    if not args and "input" in kwargs:  # so that the tensor which is written to or viewed is always the first
        kwargs = dict(kwargs)
        args = (kwargs.pop("input"),)
    found, entry = _look_up(func, args, kwargs)
    if entry is None:  # the sharded tensor lies deeper than any rule looks
        return fallback.run_replicated(func, args, kwargs)

    mesh = found[0].partition.mesh
    marks = [entry.mark]
    is_stale = False
    for x in found:
        marks.append(x.op_hash)
        is_stale |= x.link_is_stale
    if func in WRAPPER_RULES:
        mesh.sync.begin_op(*marks)
        return WRAPPER_RULES[func](func, *args, **kwargs)
    if transforms.are_active(mesh):
        return transforms.call(mesh, func, args, kwargs)

    writes = entry.facts.writes
    own_args = args
    own_kwargs = kwargs
    if not mesh.batch.in_step:
        if mesh.batch.peek is not None:
            return peeking.call(func, args, kwargs, writes)
        lifetime.touch(found)
    if is_stale or not mesh.batch.in_step:
        own_args = _refreshed(args, writes)
        own_kwargs = dict(zip(kwargs, _refreshed(tuple(kwargs.values()), writes), strict=True))
        found, entry = _look_up(func, own_args, own_kwargs)

    mesh.sync.begin_op(*marks)
    if entry is None:  # all have been replicated
        return fallback.run_replicated(func, args, kwargs)
    if entry.plan is not None and not (writes and _needs_whole_target(args[0])):
        if mesh.spans_devices:
            with mesh.batch.model.copies.only_read():
                result = _run(entry, found, func, own_args, own_kwargs)
        else:
            result = _run(entry, found, func, own_args, own_kwargs)
        if result is not NotImplemented:
            if writes:
                views.written(own_args[0])
            return result
    if type(func) is FunctionType and (body := _body(func)) is not None:
        return body(*args, **kwargs)  # the functions that it calls may have rules
    return fallback.run_replicated(func, args, kwargs)


def by_rule(func: Callable, /, *args: Any, **kwargs: Any) -> Any:
    """For a `Rewrite`: the result of a call if it runs on the shards, and otherwise NotImplemented."""
    found, entry = _look_up(func, args, kwargs)
    if entry is None or entry.plan is None:
        return NotImplemented
    return _run(entry, found, func, args, kwargs)


def _look_up(func: Callable, args: tuple, kwargs: dict) -> tuple[list[Sharded], Entry | None]:
    """A call's sharded tensors, and its entry if there are any."""
    key = [func, *kwargs]
    found: list[Sharded] = []
    describe(args, key, found)
    if kwargs:
        describe(kwargs.values(), key, found)
    return found, entry_for(found[0].partition.mesh, key, func, args, kwargs) if found else None


def _needs_whole_target(target: object) -> bool:
    return type(target) is Sharded and (target.replicated is not None or views.misses_copies(target))


def _refreshed(values: Any, writes: bool) -> Any:
    """The values as a plan should get them: a tensor that has been replicated gives way to its whole."""
    results = []
    for x in values:
        result = x
        if type(x) in (tuple, list):
            result = _refreshed(x, writes)
        elif type(x) is Sharded and x.link_is_stale:
            result = views.refresh_link(x)
            if not writes and views.stays_split(x):
                result = x
        results.append(result)
    return type(values)(results)


# Running a plan


def _run(entry: Entry, found: list[Sharded], func: Callable, args: tuple, kwargs: dict) -> Any:
    plan = entry.plan
    assert plan is not None
    leader = found[0]
    mesh = leader.partition.mesh
    if isinstance(plan, Rewrite):
        return _as_call(mesh, Call(func, args, kwargs), plan.run, *args, **kwargs)

    results = _on_shards(plan, entry, leader.partition, args, kwargs)
    first = results[0]
    output = plan.output
    if type(output) is Placement:
        if first is leader.local_shards[0]:  # the call was in place, or had nothing to do
            return leader
        if first is NotImplemented:  # an operator such as `+` leaves the work to its other operand
            return NotImplemented
        if output.partition.fewest < 2:
            return _as_call(mesh, Call(func, args, kwargs), _placed, results, output)
        return _placed(results, output)
    if type(output) is Views:
        return _as_views(results, output, Source(args[0], func, args[1:], kwargs))
    if type(output) is Sum:
        return all_reduce(mesh, results)
    assert type(output) is Layout
    return wrap(results, *output)


def _as_call(mesh: Mesh, current: Call, function: Callable, /, *args: Any, **kwargs: Any) -> Any:
    """Meanwhile a new tensor whose shards are too short to show its strides gets those of the call's result."""
    outer = mesh.batch.call
    mesh.batch.call = current
    try:
        return function(*args, **kwargs)
    finally:
        mesh.batch.call = outer


def _on_shards(plan: OnShards, entry: Entry, partition: Partition, args: tuple, kwargs: dict) -> list[Any]:
    """The result of each local shard."""
    values = [*args, *kwargs.values()]
    placements = iter(entry.placements)
    columns = [_column(values[at], placements, partition) for at in entry.positions]
    results = []
    for number in range(len(partition.local_extents)):
        for at, column in zip(entry.positions, columns):  # noqa: B905  # `strict` would take as long as the loop
            values[at] = column[number]
        run = plan.run[number] if isinstance(plan.run, list) else plan.run
        if kwargs:
            results.append(run(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True))))
        else:
            results.append(run(*values))
    return results


def _column(value: Any, placements: Iterator[Placement | None], partition: Partition) -> Sequence:
    """An argument as each local shard gets it."""
    if isinstance(value, Tensor):
        placement = next(placements)
        if placement is None:
            return local_shards_of(value, None, partition)
        return local_shards_of(value, placement.shard_dim, placement.partition)
    if type(value) in (tuple, list) and value:
        columns = [_column(each, placements, partition) for each in value]
        return [type(value)(items) for items in zip(*columns, strict=True)]
    return [value] * len(partition.local_extents)


def _placed(results: list[Any], placement: Placement) -> Any:
    """From each shard's tensor, or tuple of tensors."""
    first = results[0]
    if isinstance(first, Tensor):
        return from_local(results, placement.shard_dim % first.ndim, placement.partition, placement.order)
    return type(first)([_placed(list(shards), placement) for shards in zip(*results, strict=True)])


def _as_views(results: list[Any], output: Views, source: Source) -> Sharded | tuple[Sharded, ...]:
    if isinstance(output.layouts, Layout):
        return views.note_view(wrap(results, *output.layouts), source)
    return tuple(
        views.note_view(wrap([of_shard[at] for of_shard in results], *layout), source._replace(position=at))
        for at, layout in enumerate(output.layouts)
    )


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
    mesh.sync.begin_op(fallback.facts_of(func).number, *[x.op_hash for x in wrappers])
    with torch.no_grad(), torch._C._EnableTorchFunction():
        result = NotImplemented
        if func in RULES and all(x.replicated is None for x in wrappers):
            result = by_rule(func, *args, **kwargs)
        if result is NotImplemented:
            return fallback.run_operator(func, args, kwargs, wrappers)
    for x in tree_leaves(result):
        if type(x) is Sharded:
            x.link_is_stale = True
    return result


Sharded.call = staticmethod(call)
Sharded.call_operator = staticmethod(call_operator)
