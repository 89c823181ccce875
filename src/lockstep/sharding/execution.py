"""Runs a plan on the shards, and wraps the results. See Note [Rules and plans]."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from torch import Tensor

from lockstep.sharding import views
from lockstep.sharding.calls import Args, Call, Kwargs, TorchFunction
from lockstep.sharding.communication.collectives import all_reduce, local_shards_of
from lockstep.sharding.mesh import Mesh, Partition
from lockstep.sharding.plan_cache import Entry
from lockstep.sharding.plans import OnShards, Placement, Rewrite, ShardedLayout, Sum, Views
from lockstep.sharding.tensor import Sharded, Source, from_local, wrap

T = TypeVar("T")


def run_plan(entry: Entry, leader: Sharded, func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
    """The call's result, or NotImplemented if the plan declines. `leader` is the first sharded argument."""
    plan = entry.plan
    assert plan is not None
    mesh = leader.partition.mesh
    if isinstance(plan, Rewrite):
        return _on_behalf_of(mesh, Call(func, args, kwargs), plan.run, *args, **kwargs)

    results = _call_on_shards(plan, entry, leader.partition, args, kwargs)
    first = results[0]
    output = plan.output
    if type(output) is Placement:
        if first is leader.local_shards[0]:  # the call was in place, or had nothing to do
            return leader
        if first is NotImplemented:  # an operator such as `+` leaves the work to its other operand
            return NotImplemented
        if output.partition.min_extent < 2:  # such short shards do not show the result's strides
            return _on_behalf_of(mesh, Call(func, args, kwargs), _wrap_results, results, output)
        return _wrap_results(results, output)
    if type(output) is Views:
        base = args[0]
        assert type(base) is Sharded
        return _wrap_views(results, output, Source(base, func, args[1:], kwargs))
    if type(output) is Sum:
        return all_reduce(mesh, results)
    assert type(output) is ShardedLayout
    return wrap(results, *output)


def _on_behalf_of(mesh: Mesh, call: Call, function: Callable[..., T], /, *args: object, **kwargs: object) -> T:
    """Run `function`. A tensor that it makes from very short shards takes the strides of the result of `call`."""
    outer = mesh.batch.call
    mesh.batch.call = call
    try:
        return function(*args, **kwargs)
    finally:
        mesh.batch.call = outer


def _call_on_shards(plan: OnShards, entry: Entry, partition: Partition, args: Args, kwargs: Kwargs) -> list[Any]:
    """The result of each local shard."""
    values = [*args, *kwargs.values()]
    placements = iter(entry.placements)
    columns = [_split_argument(values[position], placements, partition) for position in entry.tensor_positions]
    results = []
    for local_index in range(len(partition.local_extents)):
        # Without `strict`, which would take as long as the loop.
        for position, column in zip(entry.tensor_positions, columns):  # noqa: B905
            values[position] = column[local_index]
        run = plan.run if callable(plan.run) else plan.run[local_index]
        if kwargs:
            local_kwargs = dict(zip(kwargs, values[len(args) :], strict=True))
            results.append(run(*values[: len(args)], **local_kwargs))
        else:
            results.append(run(*values))
    return results


def _split_argument(value: object, placements: Iterator[Placement | None], partition: Partition) -> Sequence[object]:
    """What each local shard gets for one argument. Each tensor in it takes the next of `placements`."""
    if isinstance(value, Tensor):
        placement = next(placements)
        if placement is None:
            return local_shards_of(value, None, partition)
        return local_shards_of(value, placement.shard_dim, placement.partition)
    if (type(value) is tuple or type(value) is list) and value:
        columns = [_split_argument(item, placements, partition) for item in value]
        return [type(value)(items) for items in zip(*columns, strict=True)]
    return [value] * len(partition.local_extents)


def _wrap_results(results: list[Any], placement: Placement) -> object:
    """A sharded tensor from each shard's tensor, or a tuple of them from each shard's tuple."""
    first = results[0]
    if isinstance(first, Tensor):
        return from_local(results, placement.shard_dim % first.ndim, placement.partition, placement.order)
    outputs = [_wrap_results(list(shards), placement) for shards in zip(*results, strict=True)]
    return type(first)(outputs)


def _wrap_views(results: list[Any], output: Views, source: Source) -> Sharded | tuple[Sharded, ...]:
    """The same for results that are views of `source.base`."""
    if isinstance(output.layouts, ShardedLayout):
        return views.note_view(wrap(results, *output.layouts), source)
    outputs = []
    for position, layout in enumerate(output.layouts):
        view = wrap([result[position] for result in results], *layout)
        outputs.append(views.note_view(view, source._replace(position=position)))
    return tuple(outputs)
