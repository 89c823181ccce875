"""The order of a loader's samples, which depends on the seed and the epoch alone."""

import zlib
from collections.abc import Callable
from itertools import chain, islice

import torch
from torch.utils.data import DataLoader

from lockstep.batches import comparison
from lockstep.batches.loaders.collation import Setting
from lockstep.batches.randomness import derive, seed_host

Order = list[list[int]]  # the indices of each batch


class Orders:
    """Draws a batch sampler's orders. `key` gives what the random numbers of an epoch's lap are derived from."""

    def __init__(self, loader: DataLoader, setting: Setting, key: Callable[[int, int], tuple]) -> None:
        self._loader = loader
        self._setting = setting
        self._key = key
        self.drawn = 0

    def draw(self, key: tuple, earlier_orders: int) -> Order:
        """Rank 0's order holds, in case a custom sampler is not seeded."""
        self.draw_until(earlier_orders)
        own = self._draw(key)
        if self._setting.may_be_split:
            self._refuse_a_part(own)
        return self._setting.group.broadcast("the order of samples", own)

    def draw_until(self, orders: int) -> None:
        """A sampler's own generator reaches an order only by way of the earlier ones."""
        if getattr(self._loader.sampler, "generator", None) is not None:
            for earlier in range(self.drawn, orders):
                self._draw(self._key(earlier, 0))
        self.drawn = orders

    def _draw(self, key: tuple) -> Order:
        seed_host(derive(*key))
        self.drawn += 1
        # A DataLoader first draws its workers' seed. So do we, to get the order that it would give.
        torch.empty((), dtype=torch.int64).random_(generator=self._loader.generator)
        batches = islice(self._loader.batch_sampler or (), len(self._loader))
        # A copy, since a batch sampler may fill the same list again.
        return [list(batch) if isinstance(batch, list) else torch.as_tensor(batch).tolist() for batch in batches]

    def _refuse_a_part(self, order: Order) -> None:
        """Rank 0's order is no part if it is as long as the data set, or has the same samples as the others'."""
        data = self._loader.dataset
        count = sum(map(len, order))
        last_batch = max(map(len, order), default=0) if getattr(self._loader.batch_sampler, "drop_last", False) else 1
        is_whole = hasattr(data, "__len__") and count + last_batch > len(data) and count * 2 > len(data)
        checksum = None if is_whole else zlib.crc32(repr(sorted(map(repr, chain(*order)))).encode())
        checksums = self._setting.group.all_gather_object("the check of a sampler", checksum)
        if checksums[0] is not None and len(set(checksums)) > 1:
            sampler = self._loader.sampler if self._loader.batch_size else self._loader.batch_sampler
            raise comparison.refusal(f"The ranks get different data from {type(sampler).__name__}.")
