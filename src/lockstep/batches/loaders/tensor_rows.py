"""A data set of tensors, from which a batch is taken in one operation."""

from collections.abc import Iterator
from itertools import chain, islice

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset, default_collate

from lockstep.batches.loaders.samples import Job


class TensorRows(TensorDataset):
    """Tensors held in memory, one row per sample. A shard is one indexing operation, not a loop over samples."""


def resident_tensors(loader: DataLoader, device: torch.device) -> list[Tensor]:
    """Return the tensors of a loader over `TensorRows`, and none for a loader whose samples must be fetched one by one.

    They are moved to a GPU if they need less than a tenth of its free memory.
    """
    data = loader.dataset
    if type(data) is not TensorRows or loader.collate_fn is not default_collate:
        return []
    if device.type == "cuda":
        free_bytes, _ = torch.cuda.mem_get_info(device)
        if sum(tensor.nbytes for tensor in data.tensors) < free_bytes / 10:
            return [tensor.to(device) for tensor in data.tensors]
    return list(data.tensors)


def take_batches(tensors: list[Tensor], jobs: list[Job]) -> Iterator[list[list[Tensor]]]:
    """Yield what `Fetcher` would for each job: a batch for each of its groups of indices."""
    groups = list(chain.from_iterable(job.groups for job in jobs))
    # The whole epoch's indices at once, which on a GPU is also one copy instead of one a step.
    all_indices = torch.from_numpy(np.fromiter(chain(*groups), np.int64)).to(tensors[0].device)
    sizes = [len(group) for group in groups]
    by_group = iter(all_indices.split(sizes) if sizes else ())
    for job in jobs:
        yield [_take(tensors, indices) for indices in islice(by_group, len(job.groups))]


def _take(tensors: list[Tensor], indices: Tensor) -> list[Tensor]:
    return [tensor.index_select(0, indices) for tensor in tensors]
