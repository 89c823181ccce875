"""The order of a loader's samples, which depends on the seed and the epoch alone."""

import zlib
from collections.abc import Sized
from itertools import chain, islice

import torch
from torch.utils.data import DataLoader

from lockstep.batches import comparison
from lockstep.batches.loaders.interface import LapKey, Setting, lap_key
from lockstep.batches.randomness import derive, seed_host

Order = list[list[int]]  # the indices of each batch of a lap


class Orders:
    """Draws the orders of a DataLoader's batch sampler, one for each lap."""

    def __init__(self, loader: DataLoader, seed: int, setting: Setting) -> None:
        self._loader = loader
        self._seed = seed
        self._setting = setting
        self.drawn = 0  # orders so far, in the whole run

    def draw(self, key: LapKey, earlier_orders: int) -> Order:
        """Return the order that follows so many earlier ones. All ranks call this together.

        They all get rank 0's, in case a custom sampler is not seeded.
        """
        self.skip_to(earlier_orders)
        order = self._draw(key)
        if self._setting.may_be_split:
            self._refuse_split_by_rank(order)
        return self._setting.group.broadcast("the order of samples", order)

    def skip_to(self, orders: int) -> None:
        """Go on as if so many orders had been drawn. A sampler with its own generator has to draw them all."""
        if getattr(self._loader.sampler, "generator", None) is not None:
            for epoch in range(self.drawn, orders):
                self._draw(lap_key(self._seed, epoch, 0))
        self.drawn = orders

    def _draw(self, key: LapKey) -> Order:
        seed_host(derive(*key))
        self.drawn += 1
        # A DataLoader first draws its workers' seed. So do we, to get the order that it would give.
        torch.empty((), dtype=torch.int64).random_(generator=self._loader.generator)
        order = []
        for batch in islice(self._loader.batch_sampler or (), len(self._loader)):
            if isinstance(batch, list):
                order.append(list(batch))  # a copy, since a batch sampler may fill the same list again
            else:
                order.append(torch.as_tensor(batch).tolist())
        return order

    def _refuse_split_by_rank(self, order: Order) -> None:
        """Raise unless rank 0's order covers the data set, or has the same samples as the other ranks' orders."""
        checksum = None
        if not self._covers_data_set(order):
            indices = sorted(map(repr, chain(*order)))
            checksum = zlib.crc32(repr(indices).encode())
        checksums = self._setting.group.all_gather_object("the check of a sampler", checksum)
        if checksums[0] is not None and len(set(checksums)) > 1:
            sampler = self._loader.sampler if self._loader.batch_size else self._loader.batch_sampler
            raise comparison.split_by_rank_error(f"The ranks get different data from {type(sampler).__name__}.")

    def _covers_data_set(self, order: Order) -> bool:
        """Whether the order is as long as the data set, but for a last batch that was dropped."""
        data = self._loader.dataset
        if not isinstance(data, Sized):
            return False
        count = sum(map(len, order))
        most_dropped = 0
        if getattr(self._loader.batch_sampler, "drop_last", False):
            most_dropped = max(map(len, order), default=0) - 1
        # Half of it or less may be one of two ranks' parts, however large a batch is.
        return count + most_dropped >= len(data) and count * 2 > len(data)
