"""Sharded tensors outside a step.

Note [Outside a step]: a hook may run on one rank alone, so there no rule applies. A tensor becomes whole when it is
first touched, by a request that the other ranks serve at their next exchange. Once the batch is over, the tensors that
someone still holds become ordinary tensors in place.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from lockstep.messages import UsageError
from lockstep.sharding import moves, strides, views
from lockstep.sharding.tensor import Sharded
from lockstep.sharding.world import World, user_line


class NeedsWhole(Exception):
    """The function that `per_shard` is running cannot run on one shard. The message says why."""


def alive(world: World) -> dict[tuple, Sharded]:
    """The tensors that own their memory and are still cut, by names that mean the same on every rank."""
    world.made = [reference for reference in world.made if reference() is not None]
    roots = [x for each in world.made if type(x := each()) is Sharded and x.source is None and x.kept is None]
    totals, seen = Counter(x.origin for x in roots), Counter[int]()
    found = {}
    for x in roots:
        seen[x.origin] += 1
        found[x.origin, seen[x.origin], totals[x.origin]] = x
    return found


def touch(tensors: Sequence[Sharded]) -> None:
    roots = [views.root_of(x) for x in tensors if x.kept is None]
    if not roots:
        return
    world = roots[0].cut.world
    if world.inside:
        raise NeedsWhole("it uses a tensor of the batch that is not among its arguments")
    if world.peers is None:
        return make_whole(roots)
    names = {id(x): name for name, x in world.held.items()}
    if any(id(x) not in names for x in roots):
        raise _missing(user_line())
    world.peers.request("rows", [names[id(x)] for x in roots])
    if any(x.kept is None for x in roots):
        raise _missing(user_line())


@torch.compiler.disable
def ordinary(value: Any) -> Any:
    """The value with ordinary tensors in place of sharded ones, which are gathered together."""
    found: list[Sharded] = []
    apply_to_collection(value, Sharded, found.append, allow_frozen=True)
    if not found:
        return value
    world = found[0].cut.world
    if not world.in_step:
        touch(found)
    elif roots := [views.root_of(x) for x in found if x.kept is None]:
        world.origin = hash(tuple(x.origin for x in roots))
        world.meet()
        make_whole(roots)
    return apply_to_collection(value, Sharded, views.settled, allow_frozen=True)


def serve(world: World, requests: list[list[tuple]]) -> None:
    """All ranks call this together, with the requests of those that made one."""
    names = sorted({name for request in requests for name in request})
    have = [name in world.held and world.held[name].kept is None for name in names]
    everywhere = map(all, zip(*world.peers.exchange("a hook's reading of the batch", have), strict=True))  # type: ignore[union-attr]
    make_whole([world.held[name] for name, found in zip(names, everywhere, strict=True) if found])


def make_whole(roots: Sequence[Sharded]) -> None:
    """One collective for each kind of device."""
    roots = list({id(x): x for x in roots}.values())
    for kind in sorted({x.device.type for x in roots}):
        here = [x for x in roots if x.device.type == kind]
        origin = here[0].cut.world.origin  # a rank may be serving in the middle of a handshake
        values = moves.collect([(x.parts, x.axis, x.cut, x.strides and strides.order_of(x.strides)) for x in here])
        for x, value in zip(here, values, strict=True):
            views.keep_whole(x, value)
        here[0].cut.world.origin = origin


def end_batch(world: World, survivors: dict[tuple, Sharded], of_all_ranks: list[list[tuple]]) -> None:
    """Make ordinary what every rank still holds. What only some hold has lost parts, and fails when it is used."""
    everywhere = [survivors[name] for name in sorted(set(survivors).intersection(*of_all_ranks))]
    make_whole([x for x in everywhere if x.kept is None])
    wrappers = [x for each in world.made if type(x := each()) is Sharded and x.kept is not None]
    world.made = []
    for x, twin in [(x, views.settled(x)) for x in wrappers]:
        _become(x, twin)


def _become(x: Any, twin: Tensor) -> None:
    """As `torch.utils.swap_tensors`, which refuses a tensor that autograd or a weak reference points to."""
    with torch.inference_mode(twin.is_inference()), torch.set_grad_enabled(twin.requires_grad):
        other: Any = twin.view_as(twin) if twin.requires_grad else twin.detach()
    ours = {"parts", "axis", "cut", "origin", "strides", *vars(Sharded)}
    other.__dict__, x.__dict__ = x.__dict__, {name: value for name, value in vars(x).items() if name not in ours}
    other.source, other.views = None, ()
    x.__class__, other.__class__ = Tensor, Sharded
    torch._C._swap_tensor_impl(x, other)


def _missing(line: str) -> UsageError:
    return UsageError(
        f"The line at {line} reads a tensor that only some ranks kept from a step, so some of its rows are gone. "
        "Keep it on every rank, or call lockstep.gather_rows on it before the branch on the rank."
    )
