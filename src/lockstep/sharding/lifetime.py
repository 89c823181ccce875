"""Sharded tensors outside a step.

Note [Outside a step]: a hook may run on one rank alone, so there no rule applies. A tensor is replicated when it is
first touched, by a request that the other ranks serve at their next exchange. Once the batch is over, the tensors that
someone still holds become plain tensors in place.
"""

import weakref
from collections import Counter
from collections.abc import Sequence
from typing import TypeVar

import torch
from lightning_utilities import apply_to_collection

from lockstep.messages import UsageError
from lockstep.sharding import identity, peeking, views
from lockstep.sharding.batch_state import Name
from lockstep.sharding.communication import collectives, transport
from lockstep.sharding.lines import user_line
from lockstep.sharding.mesh import Mesh
from lockstep.sharding.plans import Layout
from lockstep.sharding.tensor import Sharded, wrap

T = TypeVar("T")


class NeedsWhole(Exception):
    """The function that `per_shard` is running cannot run on one shard. The message says why."""


def wrappers(mesh: Mesh) -> list[Sharded]:
    """The batch's sharded tensors that someone holds."""
    return [x for reference in mesh.batch.tensors if type(x := reference()) is Sharded]


def alive(mesh: Mesh) -> dict[Name, Sharded]:
    """The tensors that own their memory and have not been replicated, by names that mean the same on every rank."""
    roots = [x for x in wrappers(mesh) if x.source is None and x.replicated is None]
    totals = Counter(x.op_hash for x in roots)
    seen = Counter[int]()
    found = {}
    for x in roots:
        seen[x.op_hash] += 1
        found[x.op_hash, seen[x.op_hash], totals[x.op_hash]] = x
    return found


def release(mesh: Mesh) -> dict[Name, Sharded]:
    """Call when the batch is over on this rank. Returns the tensors that someone still holds.

    A hook on another rank may yet ask for the others, so new tensors on the same shards take their places in `held`.
    """
    batch = mesh.batch
    if mesh.peers is None:
        return alive(mesh)
    # Detached, since the shards' graph can lead to other tensors, such as an input's gradient.
    remains = {
        name: (weakref.ref(x), [shard.detach() for shard in x.local_shards], _layout_of(x))
        for name, x in batch.held.items()
        if type(x) is Sharded and x.replicated is None
    }
    batch.held = {}
    survivors = {}
    for name, (reference, shards, layout) in remains.items():
        x = reference()
        if x is None:
            batch.held[name] = wrap(shards, *layout)
        else:
            batch.held[name] = survivors[name] = x
    return survivors


def _layout_of(x: Sharded) -> Layout:
    return Layout(x.shard_dim, x.partition, x.shape, x.strides)


def touch(tensors: Sequence[Sharded]) -> None:
    """Replicate tensors outside a step."""
    roots = [views.root_of(x) for x in tensors if x.replicated is None]
    if not roots:
        return
    mesh = roots[0].partition.mesh
    if mesh.batch.peek is not None:
        raise peeking.refusal()
    if mesh.batch.in_per_shard:
        raise NeedsWhole("it uses a tensor of the batch that is not among its arguments")
    if mesh.peers is None:
        return replicate_all(roots)
    names = {id(x): name for name, x in mesh.batch.held.items()}
    if any(id(x) not in names for x in roots):
        raise _missing(user_line())
    mesh.peers.request("rows", [names[id(x)] for x in roots])
    if any(x.replicated is None for x in roots):
        raise _missing(user_line())


@torch.compiler.disable
def to_replicated(value: T) -> T:
    """The value with replicated tensors in place of sharded ones, which are gathered together."""
    found: list[Sharded] = []
    apply_to_collection(value, Sharded, found.append, allow_frozen=True)
    if not found:
        return value
    mesh = found[0].partition.mesh
    if mesh.batch.peek is not None:
        return apply_to_collection(value, Sharded, peeking.whole_copy, allow_frozen=True)
    if not mesh.batch.in_step:
        touch(found)
    elif roots := [views.root_of(x) for x in found if x.replicated is None]:
        mesh.sync.begin_op(*[x.op_hash for x in roots])
        replicate_all(roots)
    return apply_to_collection(value, Sharded, views.refresh_link, allow_frozen=True)


def serve(mesh: Mesh, requests: list[list[Name]]) -> None:
    """All ranks call this together, with the requests of those that made one."""
    assert mesh.peers is not None
    held = mesh.batch.held
    names = sorted({name for request in requests for name in request})
    have = [name in held and getattr(held[name], "replicated", True) is None for name in names]
    everywhere = map(all, zip(*mesh.peers.all_gather_object("a hook's reading of the batch", have), strict=True))
    replicate_all([held[name] for name, found in zip(names, everywhere, strict=True) if found], is_agreed=True)


def replicate_all(roots: Sequence[Sharded], is_agreed: bool = False) -> None:
    """One collective for each kind of device. `is_agreed` is as for `transport.all_gather`."""
    roots = list({id(x): x for x in roots}.values())
    for kind in sorted({x.device.type for x in roots}):
        here = [x for x in roots if x.device.type == kind]
        with here[0].partition.mesh.sync.aside():  # a rank may be serving in the middle of a handshake
            values = transport.all_gather([collectives.gather_spec(x) for x in here], is_agreed=is_agreed)
            for x, value in zip(here, values, strict=True):
                views.make_replicated(x, value)


def end_batch(mesh: Mesh, survivors: dict[Name, Sharded], of_all_ranks: list[list[Name]]) -> None:
    """Make plain what every rank still holds. What only some hold has lost shards, and fails when it is used."""
    everywhere = [survivors[name] for name in sorted(set(survivors).intersection(*of_all_ranks))]
    replicate_all([x for x in everywhere if x.replicated is None], is_agreed=True)
    identity.become_plain([x for x in wrappers(mesh) if x.source is None and x.replicated is not None])
    mesh.batch.tensors = []
    mesh.batch.mirrors.clear()


def _missing(line: str) -> UsageError:
    return UsageError(
        f"The line at {line} reads a tensor that only some ranks kept from a step, so some of its rows are gone. "
        "Keep it on every rank, or call lockstep.gather_rows on it before the branch on the rank."
    )
