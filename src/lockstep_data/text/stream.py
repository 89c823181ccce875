"""One split of a text file, as a stream of samples."""

import os
import random
from collections.abc import Iterable, Iterator
from itertools import islice

import torch
from torch import Tensor
from torch.utils.data import IterableDataset, get_worker_info

from lockstep_data.text.file import BLOCK, TextFile
from lockstep_data.text.slots import Slots


class TextStream(IterableDataset[Tensor]):
    """Yields the samples of the slots for which `chosen` is true, each as a tensor of byte values.

    If it `shuffles`, it holds `buffer` samples in memory, and their order depends on the seed and the epoch alone.
    """

    def __init__(
        self,
        file: TextFile,
        chosen: list[bool],
        batch_size: int,
        buffer: int | None = None,
        shuffles: bool = False,
        slots: Slots | None = None,
    ) -> None:
        self.file = file
        self.chosen = chosen
        self.batch_size = batch_size
        self.buffer = buffer
        self.shuffles = shuffles
        self.slots = slots or Slots(len(chosen))
        self.seed = os.environ.get("PL_GLOBAL_SEED", "0")  # as seed_everything left it
        self.epoch = 0

    def read(self) -> Iterator[bytes]:
        """Yield the whole text, in order."""
        return (sample for _, sample in self.file.read(range(len(self.file.blocks))))

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[Tensor]:
        seed = f"{self.seed} {self.epoch}" if self.shuffles else "held out"
        samples = self._chosen_samples(seed)
        if self.shuffles:
            samples = _shuffled(samples, self.buffer or 1, seed)
        worker = get_worker_info()
        for number, sample in enumerate(samples):
            # A loader asks its workers for a batch in turn, so the batches are the same with any number of them.
            if worker is None or number // self.batch_size % worker.num_workers == worker.id:
                yield torch.frombuffer(bytearray(sample), dtype=torch.uint8).long()

    def _chosen_samples(self, seed: str) -> Iterator[bytes]:
        for number, sample in self.file.read(self._blocks(seed)):
            if self.chosen[self.slots.of(number, sample)]:
                yield sample

    def _blocks(self, seed: str) -> Iterator[int]:
        """Yield a buffer's worth of blocks at a time from all over the file, so that a short run sees all its parts.

        Each such round is read in the file's order, since a compressed file can go back only by starting again.
        """
        order = list(range(len(self.file.blocks)))
        random.Random(seed).shuffle(order)
        round_size = max(1, self.buffer // BLOCK) if self.buffer else len(order)
        for start in range(0, len(order), round_size):
            yield from sorted(order[start : start + round_size])


def _shuffled(items: Iterable[bytes], size: int, seed: str) -> Iterator[bytes]:
    """Each item takes the place of one drawn from a buffer. A buffer of one keeps the order."""
    generator = random.Random(seed)
    remaining = iter(items)
    buffer = list(islice(remaining, size))
    for item in remaining:
        at = generator.randrange(size)
        yield buffer[at]
        buffer[at] = item
    generator.shuffle(buffer)
    yield from buffer
