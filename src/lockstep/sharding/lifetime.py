"""Sharded tensors outside a step.

Note [Outside a step]: a hook may run on one rank alone, so there no rule applies. A tensor becomes whole when it is
first touched, by a request that the other ranks serve at their next exchange. Once the batch is over, the tensors that
someone still holds become replicated tensors in place.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from lockstep.messages import UsageError
from lockstep.sharding import collectives, transport, views
from lockstep.sharding.lines import user_line
from lockstep.sharding.mesh import Mesh
from lockstep.sharding.tensor import Sharded


class NeedsWhole(Exception):
    """The function that `per_shard` is running cannot run on one shard. The message says why."""


def alive(mesh: Mesh) -> dict[tuple, Sharded]:
    """The tensors that own their memory and are still cut, by names that mean the same on every rank."""
    mesh.batch.tensors = [reference for reference in mesh.batch.tensors if reference() is not None]
    roots = [
        x for each in mesh.batch.tensors if type(x := each()) is Sharded and x.source is None and x.replicated is None
    ]
    totals, seen = Counter(x.op_hash for x in roots), Counter[int]()
    found = {}
    for x in roots:
        seen[x.op_hash] += 1
        found[x.op_hash, seen[x.op_hash], totals[x.op_hash]] = x
    return found


def touch(tensors: Sequence[Sharded]) -> None:
    roots = [views.root_of(x) for x in tensors if x.replicated is None]
    if not roots:
        return
    mesh = roots[0].partition.mesh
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
def to_replicated(value: Any) -> Any:
    """The value with replicated tensors in place of sharded ones, which are gathered together."""
    found: list[Sharded] = []
    apply_to_collection(value, Sharded, found.append, allow_frozen=True)
    if not found:
        return value
    mesh = found[0].partition.mesh
    if not mesh.batch.in_step:
        touch(found)
    elif roots := [views.root_of(x) for x in found if x.replicated is None]:
        mesh.sync.begin_op(hash(tuple(x.op_hash for x in roots)))
        mesh.sync.check_in_sync()
        replicate_all(roots)
    return apply_to_collection(value, Sharded, views.refresh_link, allow_frozen=True)


def serve(mesh: Mesh, requests: list[list[tuple]]) -> None:
    """All ranks call this together, with the requests of those that made one."""
    names = sorted({name for request in requests for name in request})
    have = [name in mesh.batch.held and mesh.batch.held[name].replicated is None for name in names]
    everywhere = map(all, zip(*mesh.peers.exchange("a hook's reading of the batch", have), strict=True))  # type: ignore[union-attr]
    replicate_all([mesh.batch.held[name] for name, found in zip(names, everywhere, strict=True) if found])


def replicate_all(roots: Sequence[Sharded]) -> None:
    """One collective for each kind of device."""
    roots = list({id(x): x for x in roots}.values())
    for kind in sorted({x.device.type for x in roots}):
        here = [x for x in roots if x.device.type == kind]
        with here[0].partition.mesh.sync.aside():  # a rank may be serving in the middle of a handshake
            values = transport.all_gather([collectives.gather_spec(x) for x in here])
            for x, value in zip(here, values, strict=True):
                views.make_replicated(x, value)


def end_batch(mesh: Mesh, survivors: dict[tuple, Sharded], of_all_ranks: list[list[tuple]]) -> None:
    """Make replicated what every rank still holds. What only some hold has lost shards, and fails when it is used."""
    everywhere = [survivors[name] for name in sorted(set(survivors).intersection(*of_all_ranks))]
    replicate_all([x for x in everywhere if x.replicated is None])
    wrappers = [x for each in mesh.batch.tensors if type(x := each()) is Sharded and x.replicated is not None]
    mesh.batch.tensors = []
    for x, replicated in [(x, views.refresh_link(x)) for x in wrappers]:
        _become(x, replicated)


def _become(x: Any, replicated: Tensor) -> None:
    """As `torch.utils.swap_tensors`, which refuses a tensor that autograd or a weak reference points to."""
    with torch.inference_mode(replicated.is_inference()), torch.set_grad_enabled(replicated.requires_grad):
        other: Any = replicated.view_as(replicated) if replicated.requires_grad else replicated.detach()
    ours = {"local_shards", "shard_dim", "partition", "op_hash", "strides", *vars(Sharded)}
    other.__dict__, x.__dict__ = x.__dict__, {name: value for name, value in vars(x).items() if name not in ours}
    other.source, other.views = None, ()
    x.__class__, other.__class__ = Tensor, Sharded
    torch._C._swap_tensor_impl(x, other)


def _missing(line: str) -> UsageError:
    return UsageError(
        f"The line at {line} reads a tensor that only some ranks kept from a step, so some of its rows are gone. "
        "Keep it on every rank, or call lockstep.gather_rows on it before the branch on the rank."
    )
