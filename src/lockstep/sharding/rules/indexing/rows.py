"""Single rows of a sharded tensor, and rows by their positions. The rules for indexing and for views call these.

Note [Rows that one shard owns]: `x[3]`, `for picture in x` and `x[indices]` move nothing. Each row stays with the shard
that has it. A single row is a sharded tensor like any other, split along one of its own dimensions, of which its owner
has all and the other shards have none. They still make every call on their empty shards, so all ranks have the same
graph, and start the same collectives in the backward pass.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.sharding import strides, views
from lockstep.sharding.mesh import Partition
from lockstep.sharding.plans import ShardedLayout
from lockstep.sharding.tensor import LocalShards, Sharded, Source, wrap

# A loop over rows that stay with their owners costs a collective or two for each. Small rows are not worth that, and
# the tensor is replicated instead. The limits are in elements.
LEAST_WITH_GRADIENT = 2**12  # lower, since whatever is computed from these is kept until the backward pass
LEAST_WITHOUT_GRADIENT = 2**16
GLANCES = 4  # the first few rows that are taken of a large tensor stay in any case: code takes `x[0]` for its shape

# Each run of a partition costs time in Python, so rows in a wilder order are gathered. Narrow rows are worth less.
MOST_RUNS = 2**19
MOST_RUNS_OF_NARROW_ROWS = 2**14
NARROW = 16  # elements


def select(x: Sharded, index: int) -> Tensor:
    """Row number `index` along the shard dimension, as a view. NotImplemented if `x` should be replicated instead."""
    length = x.partition.length
    is_glance = len(x.views) < GLANCES and x.numel() >= LEAST_WITH_GRADIENT
    if not -length <= index < length or not (is_glance or _has_large_rows(x)):
        return NotImplemented
    owner, local_index = x.partition.locate(index % length)
    layout = _layout_of_row(x, owner)
    if layout is None:
        return NotImplemented
    shards = []
    for shard_id, shard in zip(x.partition.mesh.local_ids, x.local_shards, strict=True):
        if shard_id == owner:
            shards.append(shard.select(x.shard_dim, local_index))
        else:
            shards.append(_empty_rows(x, shard, layout, ()))
    return views.note_view(wrap(shards, *layout), Source(x, Tensor.select, (x.shard_dim, index), {}))


def unbind(x: Sharded) -> tuple[Tensor, ...]:
    """All rows along the shard dimension, as views. NotImplemented if `x` should be replicated instead."""
    mesh = x.partition.mesh
    layouts = []  # of a row, by its owner
    for owner in range(mesh.shard_count):
        layout = _layout_of_row(x, owner)
        if layout is None:
            return NotImplemented
        layouts.append(layout)
    if not _has_large_rows(x):
        return NotImplemented

    owners = x.partition.owners
    rows_by_shard = []  # each local shard's part of every row: the row if it is the owner, and else an empty tensor
    for shard_id, shard in zip(mesh.local_ids, x.local_shards, strict=True):
        own_rows = iter(shard.unbind(x.shard_dim))
        empty_rows = _empty_rows(x, shard, layouts[0], [len(owners)]).unbind()
        rows_by_shard.append(
            [next(own_rows) if owner == shard_id else empty_rows[at] for at, owner in enumerate(owners)]
        )
    results = []
    for index, owner in enumerate(owners):
        row = wrap([rows[index] for rows in rows_by_shard], *layouts[owner])
        results.append(views.note_view(row, Source(x, Tensor.select, (x.shard_dim, index), {})))
    return tuple(results)


def _has_large_rows(x: Sharded) -> bool:
    least = LEAST_WITH_GRADIENT if x.requires_grad else LEAST_WITHOUT_GRADIENT
    return x.numel() >= least * x.partition.length


def _layout_of_row(x: Sharded, owner: int) -> ShardedLayout | None:
    """The layout of a row that this shard owns. None if a row has no dimension that could be split."""
    shape = list(x.shape)
    row_strides = list(x.strides or strides.dense(x.shape, range(x.ndim)))
    del shape[x.shard_dim]
    del row_strides[x.shard_dim]
    shard_dim = next((dim for dim, size in enumerate(shape) if size > 1), None)
    if shard_dim is None:
        return None
    is_contiguous = tuple(row_strides) == strides.dense(shape, range(len(shape)))
    partition = x.partition.mesh.held_by(owner, shape[shard_dim])
    return ShardedLayout(shard_dim, partition, torch.Size(shape), None if is_contiguous else tuple(row_strides))


def _empty_rows(x: Sharded, shard: Tensor, layout: ShardedLayout, leading: Sequence[int]) -> Tensor:
    """What `shard` holds of a row that another shard owns, with the dimensions `leading` in front.

    It is empty, but a view of `shard`, so that it has the same place in the graph as the owner's row.
    """
    shape = list(layout.shape)
    shape[layout.shard_dim] = 0
    return shard.narrow(x.shard_dim, 0, 0).view([*leading, *shape])


class Selection(NamedTuple):
    """Some rows of a sharded tensor, each left with the shard that has it."""

    partition: Partition  # of the selected rows, in the order in which they were asked for
    local_positions: LocalShards  # for each local shard, the positions of its selected rows among its own


def selection(x: Sharded, positions: Tensor) -> Selection | None:
    """The rows at these positions of the whole. None if gathering is the better way, or if torch will refuse them.

    `positions` is replicated, and has one dimension. This reads values, so the host waits for a GPU.
    """
    partition = x.partition
    mesh = partition.mesh
    shard_count = mesh.shard_count
    if not bool(((positions >= -partition.length) & (positions < partition.length)).all()):
        return None

    # Find each row's run, and from that its owner and its position there.
    positions = positions.long() % partition.length
    runs = positions.new_tensor(partition.runs)
    ends = runs.cumsum(0)  # of each run, in the whole
    local_ends = runs.view(-1, shard_count).cumsum(0).flatten()  # of each run, among the rows of its owner
    run_numbers = torch.bucketize(positions, ends, right=True)
    owners = run_numbers % shard_count
    local_positions = positions + (local_ends - ends)[run_numbers]

    # In the new partition the shards take turns too. A new round begins wherever the owner's number falls.
    rounds = (owners.diff(prepend=owners[:1]) < 0).cumsum(0)
    run_count = shard_count * (1 + int(rounds[-1:].sum()))
    is_narrow = x.numel() < NARROW * partition.length
    if run_count > (MOST_RUNS_OF_NARROW_ROWS if is_narrow else MOST_RUNS):
        return None
    new_runs = (rounds * shard_count + owners).bincount(minlength=run_count)
    new_partition = mesh.partition(tuple(new_runs.tolist()))

    # Positions that repeat could pile the result up on one shard.
    fair_share = max(partition.extents) * max(1, new_partition.length / partition.length)
    if max(new_partition.extents) > 2 * fair_share:
        return None

    by_shard = LocalShards()
    for shard_id, device in zip(mesh.local_ids, mesh.devices_for(positions.device), strict=True):
        by_shard.append(local_positions[owners == shard_id].to(device))
    return Selection(new_partition, by_shard)
