"""Prepares the user's loaders, so that Lightning plans the same epoch on every rank as on one device."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import TypeGuard

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from lockstep.distributed.group import Group
from lockstep.trainer import internals


def has_samples(loader: object) -> TypeGuard[DataLoader]:
    """Whether we can form this loader's batches ourselves. Any other is read as it is, by rank 0."""
    if not isinstance(loader, DataLoader):
        return False
    for method in ("__iter__", "_get_iterator"):
        if getattr(type(loader), method) is not getattr(DataLoader, method):
            return False
    if loader.batch_sampler is None:
        return False
    return isinstance(loader.dataset, IterableDataset) or internals.sized_len(loader.batch_sampler) is not None


def unsplit(loader: object, group: Group, undo: ExitStack) -> None:
    """Have a DistributedSampler from before the run give all samples, as it does on one device."""
    outer = [getattr(loader, "batch_sampler", None), getattr(loader, "sampler", None)]
    inner = [getattr(sampler, "sampler", None) for sampler in outer]
    for sampler in (*outer, *inner):
        if isinstance(sampler, DistributedSampler) and sampler.num_replicas == group.size > 1:
            size = len(sampler.dataset)  # type: ignore[arg-type]
            whole = {"num_replicas": 1, "rank": 0, "num_samples": size, "total_size": size}
            attributes = vars(sampler)
            undo.callback(attributes.update, {name: attributes[name] for name in whole if name in attributes})
            attributes.update(whole)


class OfFirstRanksLength:
    """Stands for a loader on a rank where it has another length than on rank 0, whose batches all ranks take."""

    def __init__(self, loader: Iterable[object], length: int) -> None:
        self.loader = loader
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[object]:
        return iter(self.loader)

    def __getattr__(self, name: str) -> object:
        return getattr(vars(self).get("loader"), name)  # while it is being unpickled, it has no loader yet


def with_first_ranks_length(loader: Iterable[object], group: Group) -> Iterable[object]:
    """Return the loader, or a stand-in with the length that it has on rank 0. Lightning plans an epoch by that."""
    if group.size == 1:
        return loader
    loader = own_loader(loader)
    length = internals.sized_len(loader)
    first = group.broadcast("the length of a loader", length)
    if length == first:
        return loader
    return OfFirstRanksLength(loader, first)


def own_loader(loader: Iterable[object]) -> Iterable[object]:
    """Undo `with_first_ranks_length`."""
    if isinstance(loader, OfFirstRanksLength):
        return loader.loader
    return loader
