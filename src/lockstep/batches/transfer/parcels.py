"""Sends each rank its rows of a batch that one rank has made.

A tensor with a row for each sample is cut, and one in a list with an item for each sample goes to that sample's rank.
All else goes to every rank. That only decides where the values lie: a step sees the whole batch either way.
"""

import io
import pickle
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from lockstep.batches.loaders.collation import Setting
from lockstep.batches.transfer.encodings import LazyEncodings
from lockstep.distributed import pickling
from lockstep.messages import UsageError
from lockstep.sharding import aliases, strides
from lockstep.sharding.memory import Geometry, has_plain_memory
from lockstep.sharding.mesh import Mesh, even
from lockstep.sharding.tensor import from_local

SMALL_BYTES = 16 * 2**10  # a tensor up to this size is not worth a message of its own


class Route(NamedTuple):
    """How one of a batch's tensors travels."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    order: tuple[int, ...]  # of its dimensions in memory
    on_gpu: bool
    dim: int = 0
    runs: tuple[int, ...] | None = None  # each shard's length along `dim`. With None, all ranks get all of it.
    value: Tensor | None = None  # a small tensor's


class View(NamedTuple):
    """A tensor that shares memory with another. That memory travels whole, by route number `base`."""

    base: int
    geometry: Geometry


class Outline(NamedTuple):
    """A batch without its large tensors."""

    pickled: bytes  # with the number of a route in place of each tensor
    routes: list[Route | View]


class Parcel(NamedTuple):
    """A batch as its maker hands it over."""

    label: bytes  # the pickled outline, and a note for all ranks
    tensors: dict[int, Tensor]  # the large ones, by the number of their route


def pack(data: object, rows: int, shard_count: int | None, note: object = None) -> Parcel:
    """Without a `shard_count`, nothing is cut."""
    buffer = io.BytesIO()
    finder = _Finder(buffer, rows)
    try:
        finder.dump(data)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise UsageError(
            f"One rank makes each batch and sends it to the others, and this one cannot be pickled ({error}). "
            "Leave that object out of the batch, or use strategy=dp."
        ) from error
    tensors = list(finder.tensors)
    views = _views_of_shared_memory(tensors)
    routes: list[Route | View] = []
    for number, x in enumerate(tensors):
        if id(x) in views:
            routes.append(views[id(x)])
            continue
        order = tuple(range(x.ndim) if x.is_contiguous() or 0 in x.stride() else strides.order_of(x.stride()))
        route = Route(tuple(x.shape), x.dtype, order, x.is_cuda)
        if x.nbytes <= SMALL_BYTES:
            route = route._replace(value=x.cpu())
        elif shard_count is not None and number < len(finder.tensors):
            route = _cut(route, rows, shard_count, finder.samples.get(id(x)))
        routes.append(route)
    large = {at: tensors[at].cpu() for at, route in enumerate(routes) if type(route) is Route and route.value is None}
    return Parcel(pickling.pickled((Outline(buffer.getvalue(), routes), note)), large)


def _views_of_shared_memory(tensors: list[Tensor]) -> dict[int, View]:
    """By the id of each tensor that overlaps another. Their stretches of memory are appended to `tensors`."""
    views = {}
    for group in aliases.sharing_memory(tensors):
        spans = [aliases.bytes_of(x) for x in group]
        start = min(first for first, _ in spans)
        start -= start % max(x.itemsize for x in group)
        length = max(stop for _, stop in spans) - start
        for x in group:
            geometry = Geometry.of(x)
            views[id(x)] = View(len(tensors), geometry._replace(offset=geometry.offset - start // x.itemsize))
        tensors.append(Geometry(torch.uint8, start, (length,), (1,)).within(group[0].untyped_storage()))
    return views


def _cut(route: Route, rows: int, shard_count: int, sample: int | None) -> Route:
    """`sample` is the one that the tensor belongs to, if it is in a list with an item for each."""
    runs = even(rows, shard_count)
    if route.shape[0] == rows > 1:
        return route._replace(runs=runs)
    if sample is None:
        return route
    owner = next(shard_id for shard_id, end in enumerate(accumulate(runs)) if sample < end)
    dim = next(dim for dim, size in enumerate(route.shape) if size > 1)
    return route._replace(dim=dim, runs=tuple(route.shape[dim] * (each == owner) for each in range(shard_count)))


class _Finder(pickling.Pickler):
    """Pickles a batch without its tensors, whichever containers hold them."""

    def __init__(self, file: io.BytesIO, rows: int) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.tensors: list[Tensor] = []
        self.samples: dict[int, int] = {}  # by the id of a tensor in a list with an item for each sample
        self._numbers: dict[int, int] = {}
        self._rows = rows

    def persistent_id(self, value: Any) -> int | LazyEncodings | None:
        kind = type(value)
        if kind is list and LazyEncodings.can_stand_for(value):
            return LazyEncodings(value)
        if (kind is list or kind is tuple) and len(value) == self._rows > 1:
            for sample, item in enumerate(value):
                self.samples.update({id(x): sample for x in tree_leaves(item) if type(x) is Tensor})
        if kind is not Tensor or not has_plain_memory(value):
            return None
        if value.grad_fn is not None:
            raise UsageError(
                "A batch holds a tensor with a gradient, which cannot follow it to the other ranks. "
                "Compute that tensor in the step, or detach it."
            )
        if value.requires_grad:
            return None
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self.tensors)
            self.tensors.append(value)
        return self._numbers[id(value)]

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Tensor and value.requires_grad:
            return _tracked, (value.detach(),)
        return super().reducer_override(value)


def _tracked(x: Tensor) -> Tensor:
    return x.requires_grad_()


class Delivery:
    """What this rank has received of one batch."""

    def __init__(self, label: bytes, mesh: Mesh, pin: bool) -> None:
        outline, self.note = pickle.loads(label)
        self._outline: Outline = outline
        self._mesh = mesh
        self._pin = pin
        self.routes = {at: each for at, each in enumerate(outline.routes) if type(each) is Route and each.value is None}
        self.pieces: dict[int, Tensor] = {}  # of the large tensors: this rank's rows, or all of them

    def open(self) -> Any:
        """The batch, with sharded tensors for those that were cut."""
        tensors: dict[int, Tensor] = {}
        for number, route in reversed(list(enumerate(self._outline.routes))):  # a view comes before its base
            if isinstance(route, View):
                tensors[number] = route.geometry.within(tensors[route.base].untyped_storage())
            else:
                tensors[number] = self._tensor(number, route)
        return _Filler(self._outline.pickled, tensors).load()

    def _tensor(self, number: int, route: Route) -> Tensor:
        mesh = self._mesh
        x = self.pieces[number] if route.value is None else strides.laid_out(route.value, route.order)
        if route.on_gpu:
            x = x.to(mesh.device)
        elif self._pin:
            x = x.pin_memory()
        if route.runs is None:
            return x
        partition = mesh.partition(route.runs)
        shards = [x]
        if len(mesh.local_ids) > 1:
            shards = [each.clone() for each in x.split(partition.local_extents, route.dim)]
        mesh.sync.begin_op(number, *route.shape)
        return from_local(shards, route.dim, partition, route.order)


class _Filler(pickle.Unpickler):
    def __init__(self, pickled: bytes, tensors: dict[int, Tensor]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._tensors = tensors

    def persistent_load(self, key: int | LazyEncodings) -> Tensor | LazyEncodings:
        return self._tensors[key] if isinstance(key, int) else key


def deliver(setting: Setting, own: Parcel | None, loader: object) -> dict[int, Delivery]:
    """Every rank that has made a batch of the user's loader sends it, all at once. Returns what came from each rank."""
    group, mesh, pin = setting.group, setting.mesh, setting.pins(loader)
    assert mesh is not None
    labels = group.all_gather_object("the sending of batches", own and own.label)
    deliveries = {rank: Delivery(label, mesh, pin) for rank, label in enumerate(labels) if label is not None}
    sends: list[tuple[int, Tensor]] = []
    receives: list[tuple[int, Tensor]] = []
    for maker, delivery in deliveries.items():
        for number, route in delivery.routes.items():
            if own is not None and maker == group.rank:
                rows = [_rows_of(own.tensors[number], route, mesh, rank) for rank in range(group.size)]
                delivery.pieces[number] = strides.laid_out(rows[maker], route.order)
                sends += [(rank, _as_bytes(x, route.order)) for rank, x in enumerate(rows) if rank != maker]
            else:
                delivery.pieces[number] = _empty_piece(route, mesh, group.rank, pin)
                receives.append((maker, _as_bytes(delivery.pieces[number], route.order)))
    group.transfer(sends, receives)
    return deliveries


def _empty_piece(route: Route, mesh: Mesh, rank: int, pin: bool) -> Tensor:
    shape = _rows_of(torch.empty(route.shape, device="meta"), route, mesh, rank).shape
    with torch.inference_mode(False):  # gloo's own thread may not write to inference tensors
        return torch.empty_permuted(shape, route.order, dtype=route.dtype, device="cpu", pin_memory=pin)


def _rows_of(x: Tensor, route: Route, mesh: Mesh, rank: int) -> Tensor:
    if route.runs is None:
        return x
    shard_ids = mesh.ids_by_rank[rank]
    return x.narrow(route.dim, sum(route.runs[: shard_ids.start]), sum(route.runs[shard_ids.start : shard_ids.stop]))


def _as_bytes(x: Tensor, order: Sequence[int]) -> Tensor:
    """A view of the tensor's memory, if that is dense in this order, and else a copy that is."""
    return x.permute(*order).contiguous().view(-1).view(torch.uint8) if x.numel() else x
