"""Sharded tensors outside a step: in hooks, and after their batch is over.

Note [Outside a step]: a hook may run on one rank alone, so no rule applies there. A tensor is replicated when it is
first used. The rank that uses it sends a request (`touch`), which the others answer at their next exchange (`serve`).
Once the batch is over, the tensors that someone still holds become plain tensors in place (`release`, `end_batch`).
"""

import weakref
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from lockstep import trees
from lockstep.messages import UsageError
from lockstep.sharding import identity, peeking, views
from lockstep.sharding.batch_state import Name
from lockstep.sharding.communication import collectives, transport
from lockstep.sharding.lines import user_line
from lockstep.sharding.mesh import Mesh
from lockstep.sharding.plans import ShardedLayout
from lockstep.sharding.tensor import Sharded, wrap

T = TypeVar("T")


class NeedsWhole(Exception):
    """The function that `per_shard` is running cannot run on one shard. The message says why."""


class _Remains(NamedTuple):
    """Enough of a sharded tensor to make it again, without keeping it alive."""

    tensor: weakref.ref[Sharded]
    shards: list[Tensor]
    layout: ShardedLayout

    @classmethod
    def of(cls, x: Sharded) -> "_Remains":
        # Detached, since the shards' graph can lead to other tensors, such as an input's gradient.
        shards = [shard.detach() for shard in x.local_shards]
        return cls(weakref.ref(x), shards, ShardedLayout(x.shard_dim, x.partition, x.shape, x.strides))


def wrappers(mesh: Mesh) -> list[Sharded]:
    """The batch's sharded tensors that someone holds."""
    found = []
    for reference in mesh.batch.tensors:
        x = reference()
        if type(x) is Sharded:
            found.append(x)
    return found


def alive(mesh: Mesh) -> dict[Name, Sharded]:
    """The tensors that own their memory and have not been replicated, by names that mean the same on every rank."""
    roots = [x for x in wrappers(mesh) if x.source is None and x.replicated is None]
    totals = Counter(x.op_hash for x in roots)
    seen = Counter[int]()
    by_name = {}
    for x in roots:
        seen[x.op_hash] += 1
        name = (x.op_hash, seen[x.op_hash], totals[x.op_hash])
        by_name[name] = x
    return by_name


@torch.compiler.disable
def to_replicated(value: T) -> T:
    """The value with replicated tensors in place of the sharded ones in it, which are gathered together."""
    sharded = trees.leaves(Sharded, value)
    if not sharded:
        return value
    mesh = sharded[0].partition.mesh
    if mesh.batch.peek is not None:
        return trees.map_leaves(Sharded, peeking.whole_copy, value)
    if mesh.batch.in_step:
        roots = _roots_to_gather(sharded)
        if roots:
            mesh.sync.begin_op(*[x.op_hash for x in roots])
            _replicate_all(roots)
    else:
        touch(sharded)
    return trees.map_leaves(Sharded, views.refresh_link, value)


def touch(tensors: Sequence[Sharded]) -> None:
    """Replicate tensors outside a step, where the other ranks may be running other code."""
    roots = _roots_to_gather(tensors)
    if not roots:
        return
    mesh = roots[0].partition.mesh
    if mesh.batch.peek is not None:
        raise peeking.refusal()
    if mesh.batch.in_per_shard:
        raise NeedsWhole("it uses a tensor of the batch that is not among its arguments")
    if mesh.peers is None:
        _replicate_all(roots)
        return
    names = {id(x): name for name, x in mesh.batch.held.items()}
    if any(id(x) not in names for x in roots):
        raise _rows_are_gone()
    mesh.peers.request("rows", [names[id(x)] for x in roots])  # all ranks, this one too, then run `serve`
    if any(x.replicated is None for x in roots):
        raise _rows_are_gone()


def serve(mesh: Mesh, requests: list[list[Name]]) -> None:
    """Replicate the requested tensors of which every rank still has its shards. All ranks call this together."""
    assert mesh.peers is not None
    held = mesh.batch.held
    names = sorted(set().union(*requests))
    # A held tensor may have become plain since, and then it has no `replicated` at all.
    has_shards = [name in held and getattr(held[name], "replicated", True) is None for name in names]
    by_rank = mesh.peers.all_gather_object("a hook's reading of the batch", has_shards)
    complete = []
    for name, answers in zip(names, zip(*by_rank, strict=True), strict=True):
        if all(answers):
            complete.append(held[name])
    _replicate_all(complete, is_agreed=True)


def release(mesh: Mesh) -> dict[Name, Sharded]:
    """Call when the batch is over on this rank. Returns the tensors that someone still holds.

    A hook on another rank may yet ask for the others, so new tensors on the same shards take their places in `held`.
    """
    batch = mesh.batch
    if mesh.peers is None:
        return alive(mesh)
    remains = {name: _Remains.of(x) for name, x in batch.held.items() if type(x) is Sharded and x.replicated is None}
    batch.held = {}  # this frees the tensors that nobody else holds
    survivors = {}
    for name, left in remains.items():
        x = left.tensor()
        if x is None:
            batch.held[name] = wrap(left.shards, *left.layout)
        else:
            batch.held[name] = x
            survivors[name] = x
    return survivors


def end_batch(mesh: Mesh, survivors: dict[Name, Sharded], of_all_ranks: list[list[Name]]) -> None:
    """Make plain what every rank still holds. What only some hold has lost shards, and fails when it is used.

    survivors: what `release` returned. of_all_ranks: the names of each rank's survivors.
    """
    held_everywhere = [survivors[name] for name in sorted(set(survivors).intersection(*of_all_ranks))]
    _replicate_all([x for x in held_everywhere if x.replicated is None], is_agreed=True)
    identity.become_plain([x for x in wrappers(mesh) if x.source is None and x.replicated is not None])
    mesh.batch.tensors = []
    mesh.batch.mirrors.clear()


def _roots_to_gather(tensors: Sequence[Sharded]) -> list[Sharded]:
    return [views.root_of(x) for x in tensors if x.replicated is None]


def _replicate_all(roots: Sequence[Sharded], is_agreed: bool = False) -> None:
    """Replicate tensors by one collective for each kind of device. `is_agreed` is as for `transport.all_gather`."""
    distinct = list({id(x): x for x in roots}.values())
    for device_type in sorted({x.device.type for x in distinct}):
        group = [x for x in distinct if x.device.type == device_type]
        with group[0].partition.mesh.sync.aside():  # a rank may be serving in the middle of a handshake
            values = transport.all_gather([collectives.gather_spec(x) for x in group], is_agreed=is_agreed)
            for x, value in zip(group, values, strict=True):
                views.make_replicated(x, value)


def _rows_are_gone() -> UsageError:
    return UsageError(
        f"The line at {user_line()} reads a tensor that only some ranks kept from a step, so some of its rows are "
        "gone. Keep it on every rank, or call lockstep.gather_rows on it before the branch on the rank."
    )
