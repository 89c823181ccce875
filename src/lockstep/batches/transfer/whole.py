"""Makes the whole batch out of what each rank has loaded."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import default_collate

from lockstep.batches.loaders.collation import Collate, copied, host_generators_kept
from lockstep.sharding import steps
from lockstep.sharding.lifetime import NeedsWhole
from lockstep.sharding.local_map import per_shard
from lockstep.sharding.local_map.joining import Joiner, Outline, outline, with_aliases
from lockstep.sharding.mesh import Mesh, even


def own_rows(items: Sequence, shards: int, local_ids: range) -> list:
    """The items of this process's shards, less those shards that have none."""
    edges = list(pairwise(accumulate(even(len(items), shards), initial=0)))
    return [items[start:stop] for start, stop in edges[local_ids.start : local_ids.stop] if stop > start]


class Parts(NamedTuple):
    """What the collate function has made of each shard's samples."""

    outlines: list[Outline]  # of all shards
    tensors: dict[int, list[Tensor]]  # of this process's
    is_default: bool  # the function is torch's


def exchanged(mesh: Mesh, rows: int, batches: list[Any], function: Callable) -> Parts:
    """From the batches of this process's shards. All ranks call this together."""
    is_default = function is default_collate
    runs = even(rows, mesh.shard_count)
    tensors: dict[int, list[Tensor]] = {shard: [] for shard in mesh.local_ids}
    own = [
        Outline(shard, runs[shard], _outline(batch, tensors[shard], is_default))
        for shard, batch in zip(mesh.local_ids, batches, strict=False)
    ]
    everyones = mesh.peers.all_gather_object("a batch", own) if mesh.peers else [own]
    return Parts([each for of_rank in everyones for each in of_rank], tensors, is_default)


def joined(mesh: Mesh, parts: Parts) -> Any:
    """The whole batch. Raises NeedsWhole, on every rank, if the parts clash."""
    if reasons := [each.value for each in parts.outlines if isinstance(each.value, NeedsWhole)]:
        raise reasons[0]
    return Joiner(mesh, parts.tensors).join(parts.outlines, parts.is_default)


def _outline(part: Any, tensors: list[Tensor], is_default: bool) -> Any:
    """Or the reason why there is none, which must reach the other ranks too."""
    try:
        return outline(part if is_default else with_aliases(part), tensors, not is_default)
    except NeedsWhole as reason:
        return reason


def why_not_by_shard(collate: Collate, samples: list) -> str | None:
    """Rehearses a collate function on these samples, whole and in two parts."""
    stage = Mesh(2, [torch.device("cpu")])
    with host_generators_kept(), collate.generators.kept(), steps.stepping(stage):
        collate.generators.seed(0)
        before = collate.generators.state()
        want = collate.function(copied(samples))
        if collate.generators.state() != before:
            return "it draws random numbers"
        halves = [collate(0, [], own) for own in own_rows(samples, 2, range(2))]
        parts = exchanged(stage, len(samples), halves, collate.function)
        try:
            per_shard.check_same(joined(stage, parts), want)
        except NeedsWhole as reason:
            return str(reason)
    return None


def give_up(mesh: Mesh, function: Any, reason: str) -> None:
    if isinstance(function, per_shard.PerShard):
        per_shard.give_up(mesh, f"the collate function {per_shard.name_of(function.function)}", reason)
