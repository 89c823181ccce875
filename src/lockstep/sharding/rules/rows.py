"""Single rows of a sharded tensor, and rows by their positions.

Note [Rows that one shard owns]: `x[3]`, `for picture in x` and `x[indices]` move nothing. Each row stays with the shard
that has it. A single row is a sharded tensor like any other, split along one of its own dimensions, of which its owner
has all and the other shards have none. They still make every call on their empty shards, so all ranks have the same
graph, and start the same collectives on the way back.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.sharding import strides, views
from lockstep.sharding.mesh import Partition
from lockstep.sharding.plans import Layout
from lockstep.sharding.tensor import LocalShards, Sharded, Source, wrap

# A loop over rows that stay with their owners costs a collective or two for each. Small rows are not worth that, and
# the tensor is replicated instead. The limits are in elements.
LEAST_WITH_GRADIENT = 2**12  # whatever is computed from these is kept until the backward pass
LEAST_WITHOUT_GRADIENT = 2**16
GLANCES = 4  # so many rows of a large tensor stay in any case, since code takes `x[0]` for its shape

# Each run of a partition costs time in Python, so rows in a wilder order are gathered. Narrow rows are worth less.
MOST_RUNS = 2**19
MOST_RUNS_OF_NARROW_ROWS = 2**14
NARROW = 16  # elements


def select(x: Sharded, index: int) -> Tensor:
    """Row number `index`, or NotImplemented."""
    is_glance = len(x.views) < GLANCES and x.numel() >= LEAST_WITH_GRADIENT
    if not -x.partition.length <= index < x.partition.length or not (is_glance or _has_large_rows(x)):
        return NotImplemented
    owner, place = x.partition.locate(index % x.partition.length)
    layout = _layout_of_row(x, owner)
    if layout is None:
        return NotImplemented
    shards = []
    for shard_id, shard in zip(x.partition.mesh.local_ids, x.local_shards, strict=True):
        shards.append(shard.select(x.shard_dim, place) if shard_id == owner else _empty_rows(x, shard, layout, ()))
    return views.note_view(wrap(shards, *layout), Source(x, Tensor.select, (x.shard_dim, index), {}))


def unbind(x: Sharded) -> tuple[Tensor, ...]:
    """All rows, or NotImplemented."""
    mesh = x.partition.mesh
    layouts = [_layout_of_row(x, owner) for owner in range(mesh.shard_count)]
    if layouts[0] is None or not _has_large_rows(x):
        return NotImplemented
    owners = x.partition.owners
    columns = []
    for shard_id, shard in zip(mesh.local_ids, x.local_shards, strict=True):
        own = iter(shard.unbind(x.shard_dim))
        others = _empty_rows(x, shard, layouts[0], [len(owners)]).unbind()
        columns.append([next(own) if owner == shard_id else others[at] for at, owner in enumerate(owners)])
    results = []
    for at, owner in enumerate(owners):
        row = wrap([column[at] for column in columns], *layouts[owner])  # type: ignore[misc]
        results.append(views.note_view(row, Source(x, Tensor.select, (x.shard_dim, at), {})))
    return tuple(results)


def _has_large_rows(x: Sharded) -> bool:
    least = LEAST_WITH_GRADIENT if x.requires_grad else LEAST_WITHOUT_GRADIENT
    return x.numel() >= least * x.partition.length


def _layout_of_row(x: Sharded, owner: int) -> Layout | None:
    """None if a row has no dimension that could be split."""
    shape = list(x.shape)
    steps = list(x.strides or strides.dense(x.shape, range(x.ndim)))
    del shape[x.shard_dim], steps[x.shard_dim]
    shard_dim = next((dim for dim, size in enumerate(shape) if size > 1), None)
    if shard_dim is None:
        return None
    is_contiguous = tuple(steps) == strides.dense(shape, range(len(shape)))
    partition = x.partition.mesh.held_by(owner, shape[shard_dim])
    return Layout(shard_dim, partition, torch.Size(shape), None if is_contiguous else tuple(steps))


def _empty_rows(x: Sharded, shard: Tensor, layout: Layout, leading: Sequence[int]) -> Tensor:
    """What stands for other shards' rows. It is a view of this shard, so that it has the same place in the graph."""
    shape = list(layout.shape)
    shape[layout.shard_dim] = 0
    return shard.narrow(x.shard_dim, 0, 0).view([*leading, *shape])


class Selection(NamedTuple):
    """Some rows of a sharded tensor."""

    partition: Partition
    places: LocalShards  # for each local shard, the numbers of those rows among its own


def selection(x: Sharded, positions: Tensor) -> Selection | None:
    """The rows at these positions of the whole. None if gathering is the better way, or if torch will refuse them.

    `positions` is replicated, and has one dimension. This reads values, so the host waits for a GPU.
    """
    partition = x.partition
    mesh = partition.mesh
    count = mesh.shard_count
    if not bool(((positions >= -partition.length) & (positions < partition.length)).all()):
        return None
    positions = positions.long() % partition.length
    runs = positions.new_tensor(partition.runs)
    ends = runs.cumsum(0)
    own_ends = runs.view(-1, count).cumsum(0).flatten()  # the same among the rows of the run's owner
    run_numbers = torch.bucketize(positions, ends, right=True)
    owners = run_numbers % count
    places = positions + (own_ends - ends)[run_numbers]

    # The runs go round the shards. A new round begins wherever the owner's number falls.
    rounds = (owners.diff(prepend=owners[:1]) < 0).cumsum(0)
    run_count = count * (1 + int(rounds[-1:].sum()))
    if run_count > (MOST_RUNS if x.numel() >= NARROW * partition.length else MOST_RUNS_OF_NARROW_ROWS):
        return None
    result = mesh.partition(tuple((rounds * count + owners).bincount(minlength=run_count).tolist()))
    fair_share = max(partition.extents) * max(1, result.length / partition.length)
    if max(result.extents) > 2 * fair_share:
        return None
    devices = mesh.devices_for(positions.device)
    own = [places[owners == shard_id].to(device) for shard_id, device in zip(mesh.local_ids, devices, strict=True)]
    return Selection(result, LocalShards(own))
