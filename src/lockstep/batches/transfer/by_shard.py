"""A batch that is collated shard by shard. Each rank keeps its own tensors, and only their outlines are exchanged."""

from itertools import accumulate, chain, pairwise
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils.data import default_collate

from lockstep.batches.loaders.collation import Collate, CollateFunction, copy_dicts
from lockstep.batches.randomness import host_generators_kept
from lockstep.sharding import steps
from lockstep.sharding.lifetime import NeedsWhole
from lockstep.sharding.local_map import per_shard, rehearsal
from lockstep.sharding.local_map.joining import Joiner, Outline
from lockstep.sharding.local_map.outlines import outline, with_aliases
from lockstep.sharding.mesh import Mesh, even

Item = TypeVar("Item")


def split_items(items: list[Item], shard_count: int, shard_ids: range) -> list[list[Item]]:
    """Split a batch's items evenly, and return those of these shards. Shards that get none are left out."""
    bounds = list(pairwise(accumulate(even(len(items), shard_count), initial=0)))
    return [items[start:stop] for start, stop in bounds[shard_ids.start : shard_ids.stop] if stop > start]


class Parts(NamedTuple):
    """What the collate function has made of each shard's samples."""

    outlines: list[Outline]  # of all shards that have rows
    tensors: dict[int, list[Tensor]]  # of this process's shards, by their ids
    is_default_collate: bool


def all_gather_parts(mesh: Mesh, rows: int, local_batches: list[object], function: CollateFunction) -> Parts:
    """Exchange the outlines of a batch of `rows` samples. All ranks call this together.

    `local_batches` are what `function` has made of this process's shards.
    """
    is_default_collate = function is default_collate
    shard_sizes = even(rows, mesh.shard_count)
    tensors: dict[int, list[Tensor]] = {shard_id: [] for shard_id in mesh.local_ids}
    outlines = []
    for shard_id, batch in zip(mesh.local_ids, local_batches, strict=False):  # the last shards may have no rows
        value = _outline_or_reason(batch, tensors[shard_id], is_default_collate)
        outlines.append(Outline(shard_id, shard_sizes[shard_id], value))
    if mesh.peers:
        by_rank = mesh.peers.all_gather_object("a batch", outlines)
        outlines = list(chain.from_iterable(by_rank))
    return Parts(outlines, tensors, is_default_collate)


def _outline_or_reason(batch: object, tensors: list[Tensor], is_default_collate: bool) -> object:
    """The reason why a batch has no outline is returned and not raised, since it must reach the other ranks too."""
    try:
        if is_default_collate:  # its tensors are new, and each has a row for each sample
            return outline(batch, tensors, False)
        return outline(with_aliases(batch), tensors, True)
    except NeedsWhole as reason:
        return reason


def join(mesh: Mesh, parts: Parts) -> object:
    """Return the whole batch, with sharded tensors. Raises NeedsWhole, on every rank, if the parts do not fit."""
    for each in parts.outlines:
        if isinstance(each.value, NeedsWhole):
            raise each.value
    return Joiner(mesh, parts.tensors).join(parts.outlines, parts.is_default_collate)


def rehearse(collate: Collate, samples: list[object]) -> str | None:
    """Collate the samples whole and in two shards. Return why that gives different batches, or None if it does not."""
    mesh = Mesh(2, [torch.device("cpu")])
    with host_generators_kept(), collate.generators.kept(), steps.stepping(mesh):
        collate.generators.seed(0)
        before = collate.generators.state()
        expected = collate.function(copy_dicts(samples))
        if collate.generators.state() != before:
            return "it draws random numbers"
        halves = [collate(0, [], half) for half in split_items(samples, 2, range(2))]
        parts = all_gather_parts(mesh, len(samples), halves, collate.function)
        try:
            rehearsal.check_same(join(mesh, parts), expected)
        except NeedsWhole as reason:
            return str(reason)
    return None


def give_up(mesh: Mesh, function: CollateFunction, reason: str) -> None:
    """Report that a collate function which is declared `per_shard` has to get whole batches."""
    if isinstance(function, per_shard.PerShard):
        per_shard.give_up(mesh, f"the collate function {per_shard.name_of(function.function)}", reason)
