"""Checks that the ranks hold the same data. See Note [One program].

Each loads a few of the same samples under the same seed. A field that differs between two loads on one rank, as
noise without a seed does, says nothing about the data and is left out.
"""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import SequenceKey, keystr, tree_flatten_with_path
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from lockstep.batches import holdings
from lockstep.batches.loaders.bookmarks import fingerprint
from lockstep.batches.loaders.collation import Setting
from lockstep.messages import UsageError, notice
from lockstep.sharding.memory import has_plain_memory

MOST_RELOADS = 3  # since noise with few values, such as a flip, may come out the same by chance
_CAUSES = (
    "a split without a seed, classes numbered in a set's order (use sorted), files listed in the disk's order, "
    "or other files on each node"
)


class Probe(NamedTuple):
    """What a rank has found in a few samples."""

    fields: dict[str, str]  # a fingerprint for each, such as "sample[1]" or "batch['label']"
    sample_bytes: int  # of tensors, arrays and pictures, on average
    draws: bool = False  # whether loading them drew random numbers

    @classmethod
    def of(cls, samples: list, name: str = "sample") -> "Probe":
        values = defaultdict(list)
        size = 0
        for sample in samples:
            for path, leaf in tree_flatten_with_path(sample)[0]:
                # An inner list is one field, as its single items could agree by chance.
                inner = [key for key in path[1:] if not isinstance(key, SequenceKey)]
                values[name + keystr((*path[:1], *inner))].append(leaf)
                size += _bytes_in(leaf)
        return cls({field: fingerprint(leaves) for field, leaves in values.items()}, size // max(len(samples), 1))

    def with_batch(self, batch: object, rows: int) -> "Probe":
        """A collate function holds data too, such as a vocabulary."""
        items = list(batch) if isinstance(batch, list | tuple) and len(batch) == rows else [batch]
        return self._replace(fields=self.fields | Probe.of(items, "batch").fields)


def _bytes_in(value: object) -> int:
    if isinstance(value, Tensor):
        return value.numel() * value.itemsize
    return np.asarray(value).nbytes if hasattr(type(value), "__array_interface__") else 0


def difference_in_samples(setting: Setting, data: object, first: Probe, load_again: Callable[[], Probe]) -> str | None:
    """How the ranks' samples differ, if they do. All ranks call this together, with the `data` that they read."""
    group = setting.group
    if len(set(group.all_gather_object("the check of the data", fingerprint(sorted(first.fields.items()))))) == 1:
        return None
    fields = group.all_gather_object("the check of the data's fields", first.fields)
    differing = {name: rank for rank, of_rank in enumerate(fields) for name in _unequal(fields[0], of_rank)}
    left_out: set[str] = set()
    for _ in range(MOST_RELOADS):
        left_out.update(*group.all_gather_object("the check for noise", _unequal(first.fields, load_again().fields)))
        if differing.keys() <= left_out:
            break
    else:
        name = max(differing.keys() - left_out)
        return f"{name} is another on rank {differing[name]} than on rank 0"
    if set().union(*fields) - left_out:
        return None
    # Every field is noise, as in a stream that shuffles without a seed. So only the objects can be compared.
    held = [(path, brief(value)) for path, value in holdings.holdings(data, setting.stop_at)]
    if len(set(group.all_gather_object("the check of what the data holds", fingerprint(held)))) > 1:
        return "its samples change from one load to the next, and its attributes differ"
    return None


def _unequal(one: dict[str, str], other: dict[str, str]) -> set[str]:
    return {name for name in one.keys() | other.keys() if one.get(name) != other.get(name)}


def brief(value: object) -> object:
    """What to compare of a value that `holdings` has found: of a long array, its shape and some rows."""
    if isinstance(value, holdings.Generator) or (isinstance(value, Tensor) and not has_plain_memory(value)):
        return None
    if isinstance(value, Tensor | np.ndarray) and value.ndim:
        return tuple(value.shape), value[:: len(value) // holdings.LONG + 1]
    return value


def difference_in_layout(setting: Setting, data: object, with_contents: bool) -> str | None:
    """The same for what is known of an indexed data set without loading it: its size, its subsets and its tensors."""
    size = len(data) if hasattr(data, "__len__") else None
    own = size, _checksum(data) if with_contents else 0
    sizes, checksums = zip(*setting.group.all_gather_object("the check of a data set", own), strict=True)
    for rank in range(1, setting.group.size):
        if sizes[rank] != sizes[0]:
            return f"rank 0 has {sizes[0]} samples, and rank {rank} has {sizes[rank]}"
        if checksums[rank] != checksums[0]:
            return f"rank {rank} has other rows than rank 0"
    return None


def _checksum(data: object) -> int:
    if isinstance(data, Subset):
        return hash((zlib.crc32(repr([int(index) for index in data.indices]).encode()), _checksum(data.dataset)))
    if isinstance(data, ConcatDataset):
        return hash(tuple(map(_checksum, data.datasets)))
    if isinstance(data, TensorDataset):
        return hash(tuple(_checksum_of_rows(each) for each in data.tensors if has_plain_memory(each)))
    return 0


def _checksum_of_rows(x: Tensor) -> int:
    rows = x.detach()[:: x.nbytes // 2**26 + 1]  # 64 MB take a moment
    return zlib.crc32(rows.cpu().flatten().contiguous().view(torch.uint8).numpy().data)


def read_on_first_rank(setting: Setting, data: object, read: Callable[[], Iterator], compare: bool) -> Iterator:
    """What `read` gives, on rank 0, and nothing on the others. Each item has a batch as its `data`.

    To compare, the other ranks read a first batch too. Rank 0 uses its own, since reading may use the data up.
    """
    is_first_rank = setting.group.rank == 0
    if not (compare and setting.may_be_split):
        return read() if is_first_rank else iter(())
    items = read()
    first = list(islice(items, 1))
    probe = Probe.of([item.data for item in first], "batch")

    def load_again() -> Probe:
        return probe if is_first_rank else Probe.of([item.data for item in islice(read(), 1)], "batch")

    if difference := difference_in_samples(setting, data, probe, load_again):
        take_first_ranks(setting, data, difference)
    return chain(first, items) if is_first_rank else iter(())


def take_first_ranks(setting: Setting, data: object, difference: str) -> None:
    """Say that rank 0 loads for all. Refuse where it may hold only its own part."""
    found = f"The ranks hold different data in {type(data).__name__}: {difference}."
    if setting.may_be_split:
        raise refusal(found)
    notice(f"{found} So rank 0 loads it for all, which is slower. The usual causes are {_CAUSES}.", once=True)


def refusal(found: str) -> UsageError:
    return UsageError(
        f"{found} The program could know its rank when it made this data, as a script does under torchrun or srun, "
        "so rank 0 may hold only its part. Do not split the data by rank: each batch is cut for you. "
        f"If you do not, the usual causes are {_CAUSES}. To seed the script, call pl.seed_everything(0), and give "
        "any generator of your own a manual_seed."
    )
