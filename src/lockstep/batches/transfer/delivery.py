"""Sends each rank its rows of the batches that other ranks have made and packed. See parcels.py."""

import pickle
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lockstep.batches.loaders.interface import Setting
from lockstep.batches.transfer.parcels import Header, Parcel, Route, View, unpickle_with
from lockstep.sharding import strides
from lockstep.sharding.mesh import Mesh
from lockstep.sharding.tensor import from_local


class Delivery:
    """What this rank has received of one batch."""

    def __init__(self, header: bytes, mesh: Mesh, pin: bool) -> None:
        self._header: Header = pickle.loads(header)
        self._mesh = mesh
        self._pin = pin
        self.note: Any = self._header.note  # whatever the maker passed to `pack`
        self.large_routes = self._header.large_routes()
        self.received: dict[int, Tensor] = {}  # by route number: this rank's rows of a large tensor, or all of it

    def open(self) -> object:
        """Return the batch, with sharded tensors for those that were scattered. All ranks call this together."""
        tensors: dict[int, Tensor] = {}
        # Backwards, since the memory that views share has a later number than they have.
        for number, route in reversed(list(enumerate(self._header.routes))):
            if isinstance(route, View):
                tensors[number] = route.geometry.within(tensors[route.base].untyped_storage())
            else:
                tensors[number] = self._tensor(number, route)
        return unpickle_with(self._header.pickled_batch, tensors)

    def _values(self, number: int, route: Route) -> Tensor:
        if route.value is None:
            return self.received[number]
        return strides.laid_out(route.value, route.order)  # pickling has made it contiguous

    def _tensor(self, number: int, route: Route) -> Tensor:
        mesh = self._mesh
        x = self._values(number, route)
        if route.on_gpu:
            x = x.to(mesh.device)
        elif self._pin:
            x = x.pin_memory()
        if route.shard_sizes is None:
            return x
        partition = mesh.partition(route.shard_sizes)
        local_shards = [x]
        if len(mesh.local_ids) > 1:
            local_shards = [each.clone() for each in x.split(partition.local_extents, route.dim)]
        mesh.sync.begin_op(number, *route.shape)
        return from_local(local_shards, route.dim, partition, route.order)


def deliver(setting: Setting, own: Parcel | None, loader: object) -> dict[int, Delivery]:
    """Exchange parcels, and return what came from each rank that had one, by that rank. All ranks call this together.

    `own` is the batch that this rank has made, if any. `loader` is the user's, which says whether to pin memory.
    """
    group = setting.group
    mesh = setting.mesh
    assert mesh is not None
    pin = setting.pins(loader)
    headers = group.all_gather_object("the sending of batches", None if own is None else own.header)
    deliveries = {maker: Delivery(header, mesh, pin) for maker, header in enumerate(headers) if header is not None}

    sends: list[tuple[int, Tensor]] = []  # each with the other rank
    receives: list[tuple[int, Tensor]] = []
    for maker, delivery in deliveries.items():
        for number, route in delivery.large_routes.items():
            if own is None or maker != group.rank:
                buffer = _receive_buffer(route, mesh, group.rank, pin)
                delivery.received[number] = buffer
                receives.append((maker, _as_bytes(buffer, route.order)))
                continue
            for rank in range(group.size):
                rows = _rows_of(own.tensors[number], route, mesh, rank)
                if rank == maker:
                    delivery.received[number] = strides.laid_out(rows, route.order)
                else:
                    sends.append((rank, _as_bytes(rows, route.order)))
    group.send_and_receive(sends, receives)
    return deliveries


def _receive_buffer(route: Route, mesh: Mesh, rank: int, pin: bool) -> Tensor:
    shape = _rows_of(torch.empty(route.shape, device="meta"), route, mesh, rank).shape
    with torch.inference_mode(False):  # gloo's own thread may not write to inference tensors
        return torch.empty_permuted(shape, route.order, dtype=route.dtype, device="cpu", pin_memory=pin)


def _rows_of(x: Tensor, route: Route, mesh: Mesh, rank: int) -> Tensor:
    """Return the part of a whole tensor that goes to this rank."""
    if route.shard_sizes is None:
        return x
    shard_ids = mesh.ids_by_rank[rank]
    start = sum(route.shard_sizes[: shard_ids.start])
    length = sum(route.shard_sizes[shard_ids.start : shard_ids.stop])
    return x.narrow(route.dim, start, length)


def _as_bytes(x: Tensor, order: Sequence[int]) -> Tensor:
    """Return a view of the tensor's memory, if that is dense in this order of dimensions, and else a copy that is."""
    if not x.numel():
        return x
    return x.permute(*order).contiguous().view(-1).view(torch.uint8)
