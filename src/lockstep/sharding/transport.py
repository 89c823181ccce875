"""Sums and gathers the shards' values, without autograd. collectives.py makes these differentiable."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.sharding import strides
from lockstep.sharding.lines import user_line
from lockstep.sharding.mesh import Mesh, Partition

ALIGNMENT = 16  # bytes, the size of the widest number
SMALL_BYTES = 64  # a CPU tensor up to this size travels with the handshake


class GatherSpec(NamedTuple):
    """One tensor to be gathered."""

    local_shards: Sequence[Tensor]
    shard_dim: int
    partition: Partition
    order: Sequence[int] | None = None  # of the result's dimensions in memory; None is contiguous

    @property
    def mesh(self) -> Mesh:
        return self.partition.mesh


class _Slot(NamedTuple):
    """Where one shard lies in a rank's message."""

    spec_number: int
    span: slice
    dtype: torch.dtype
    shape: tuple[int, ...]

    def within(self, message: Tensor) -> Tensor:
        return message[self.span].view(self.dtype).view(self.shape)


@torch.no_grad()
def all_reduce(mesh: Mesh, terms: Sequence[Tensor], line: str = "") -> Tensor:
    """The sum over all shards, in memory of its own. `terms` has one for each local shard."""
    mesh.sync.check_unsealed()
    first = terms[0]
    terms = [term.to(first.device) for term in terms]
    if mesh.peers is None:
        return reduce(torch.add, terms)
    if first.is_sparse or (first.is_cpu and first.nbytes <= SMALL_BYTES):
        by_rank = mesh.sync.all_gather_object(terms, line)
        return reduce(torch.add, [term.to(first.device) for of_rank in by_rank for term in of_rank])
    mesh.sync.check_in_sync(line)
    if mesh.ordered:
        return mesh.peers.sum_in_order(terms)
    with torch.inference_mode(False):  # the backend's own thread may not write to inference tensors
        result = torch.empty_like(first, memory_format=torch.contiguous_format)
    wait = mesh.peers.start_sum(result.copy_(reduce(torch.add, terms)))
    wait()
    return result


@torch.no_grad()
def all_gather(specs: Sequence[GatherSpec]) -> list[Tensor]:
    """The whole values of tensors on one device, by one collective. The caller checks that the ranks are in sync."""
    mesh = specs[0].mesh
    try:
        all_shards = _from_peers(specs, mesh) if mesh.peers else [spec.local_shards for spec in specs]
        return [assemble(shards, spec) for shards, spec in zip(all_shards, specs, strict=True)]
    except torch.OutOfMemoryError as error:
        error.add_note(f"The line at {user_line()} needs the whole batch on one device. See docs/performance.md.")
        raise


def assemble(shards: Sequence[Tensor], spec: GatherSpec) -> Tensor:
    """The whole tensor, from the shards of all ranks."""
    result = torch.cat([shard.to(shards[0].device) for shard in shards], spec.shard_dim)
    if not spec.partition.in_order:
        result = result.index_select(spec.shard_dim, spec.partition.positions(result.device).argsort())
    return strides.laid_out(result, spec.order) if spec.order else result.contiguous()


def _from_peers(specs: Sequence[GatherSpec], mesh: Mesh) -> list[list[Tensor]]:
    """All shards of each tensor. They travel as bytes, so any dtypes can share a collective."""
    assert mesh.peers is not None
    slots_by_rank, sizes = zip(*[_slots(specs, shard_ids) for shard_ids in mesh.ids_by_rank], strict=True)
    local_shards = [shard for spec in specs for shard in spec.local_shards]
    sent = local_shards[0].new_zeros(sizes[mesh.peers.rank], dtype=torch.uint8)
    for slot, shard in zip(slots_by_rank[mesh.peers.rank], local_shards, strict=True):
        slot.within(sent).copy_(shard)

    all_shards: list[list[Tensor]] = [[] for _ in specs]
    for slots, message in zip(slots_by_rank, mesh.peers.gather_tensors(sent, sizes), strict=True):
        for slot in slots:
            all_shards[slot.spec_number].append(slot.within(message))
    return all_shards


def _slots(specs: Sequence[GatherSpec], shard_ids: range) -> tuple[list[_Slot], int]:
    """The layout of the message that holds these shards, and its size in bytes."""
    slots = []
    end = 0
    for number, spec in enumerate(specs):
        like = spec.local_shards[0]
        for shard_id in shard_ids:
            shape = list(like.shape)
            shape[spec.shard_dim] = spec.partition.extents[shard_id]
            size = math.prod(shape) * like.itemsize
            slots.append(_Slot(number, slice(end, end + size), like.dtype, tuple(shape)))
            end += size + -size % ALIGNMENT
    return slots, end
