"""Checks that the ranks hold the same data. See Note [One program].

Each loads a few of the same samples under the same seed. A field that differs between two loads on one rank, as
noise without a seed does, says nothing about the data and is left out.
"""

import zlib
from collections.abc import Callable, Iterator, Sequence, Sized
from itertools import chain, islice
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from lockstep.batches import holdings
from lockstep.batches.fingerprints import fingerprint, leaves_by_field
from lockstep.batches.loaders.interface import Setting
from lockstep.distributed.group import Group
from lockstep.messages import UsageError, notice
from lockstep.sharding.memory import has_plain_memory

MOST_RELOADS = 3  # since noise with few values, such as a flip, may come out the same by chance
CHECKED_BYTES = 2**26  # of a data set's tensor. Of a larger one, only some rows are compared.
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
    def of(cls, samples: Sequence[object], name: str = "sample") -> "Probe":
        fields = {}
        size = 0
        for path, leaves in leaves_by_field(samples).items():
            fields[name + path] = fingerprint(leaves)
            size += sum(map(_bytes_in, leaves))
        return cls(fields, size // max(len(samples), 1))

    def with_batch(self, batch: object, rows: int) -> "Probe":
        """Add the fields of a collated batch. A collate function holds data too, such as a vocabulary."""
        items = [batch]
        if isinstance(batch, list | tuple) and len(batch) == rows:  # taken for an item for each sample
            items = list(batch)
        return self._replace(fields=self.fields | Probe.of(items, "batch").fields)


def _bytes_in(value: object) -> int:
    if isinstance(value, Tensor):
        return value.numel() * value.itemsize
    if hasattr(type(value), "__array_interface__"):
        return np.asarray(value).nbytes
    return 0


# Comparing samples


def difference_in_samples(setting: Setting, data: object, first: Probe, load_again: Callable[[], Probe]) -> str | None:
    """Return how the ranks' samples differ, in words, or None. All ranks call this together.

    `first` is this rank's probe of its `data`, and `load_again` makes another of the same samples.
    """
    group = setting.group
    if _is_same_on_all_ranks(group, "the check of the data", sorted(first.fields.items())):
        return None

    fields_by_rank = group.all_gather_object("the check of the data's fields", first.fields)
    differing = {}  # each field that differs from rank 0's, with a rank on which it does
    for rank, fields in enumerate(fields_by_rank):
        differing.update(dict.fromkeys(_unequal_fields(fields_by_rank[0], fields), rank))
    noisy = _noisy_fields(group, first, load_again, suspects=set(differing))
    if differing.keys() - noisy:
        name = max(differing.keys() - noisy)
        return f"{name} is another on rank {differing[name]} than on rank 0"

    all_fields = set(chain(*fields_by_rank))
    if all_fields - noisy:
        return None
    # Every field is noise, as in a stream that shuffles without a seed. So only the objects can be compared.
    held = [(path, brief(value)) for path, value in holdings.holdings(data, setting.stop_at)]
    if _is_same_on_all_ranks(group, "the check of what the data holds", held):
        return None
    return "its samples change from one load to the next, and its attributes differ"


def _is_same_on_all_ranks(group: Group, topic: str, value: object) -> bool:
    return len(set(group.all_gather_object(topic, fingerprint(value)))) == 1


def _noisy_fields(group: Group, first: Probe, load_again: Callable[[], Probe], suspects: set[str]) -> set[str]:
    """Return the fields that change from one load to the next on some rank. Stop once all `suspects` have."""
    noisy: set[str] = set()
    for _ in range(MOST_RELOADS):
        changed = _unequal_fields(first.fields, load_again().fields)
        noisy.update(*group.all_gather_object("the check for noise", changed))
        if suspects <= noisy:
            break
    return noisy


def _unequal_fields(one: dict[str, str], other: dict[str, str]) -> set[str]:
    return {name for name in one.keys() | other.keys() if one.get(name) != other.get(name)}


def brief(value: object) -> object:
    """Return what to compare of a value that `holdings` has found: of a long array, its shape and some rows."""
    if isinstance(value, holdings.Generator) or (isinstance(value, Tensor) and not has_plain_memory(value)):
        return None
    if isinstance(value, Tensor | np.ndarray) and value.ndim:
        step = len(value) // holdings.LONG + 1
        return tuple(value.shape), value[::step]
    return value


# Comparing an indexed data set without loading it


class _Summary(NamedTuple):
    size: int | None
    checksum: int


def difference_in_layout(setting: Setting, data: object, with_contents: bool) -> str | None:
    """Return how the ranks' data sets differ in size, in words, or None. All ranks call this together.

    `with_contents` also compares the indices of their subsets, and their tensors.
    """
    size = len(data) if isinstance(data, Sized) else None
    checksum = _checksum(data) if with_contents else 0
    first, *others = setting.group.all_gather_object("the check of a data set", _Summary(size, checksum))
    for rank, other in enumerate(others, 1):
        if other.size != first.size:
            return f"rank 0 has {first.size} samples, and rank {rank} has {other.size}"
        if other.checksum != first.checksum:
            return f"rank {rank} has other rows than rank 0"
    return None


def _checksum(data: object) -> int:
    """`hash` of a tuple of integers is the same in every process."""
    if isinstance(data, Subset):
        indices = [int(index) for index in data.indices]
        return hash((zlib.crc32(repr(indices).encode()), _checksum(data.dataset)))
    if isinstance(data, ConcatDataset):
        return hash(tuple(map(_checksum, data.datasets)))
    if isinstance(data, TensorDataset):
        return hash(tuple(_checksum_of_rows(each) for each in data.tensors if has_plain_memory(each)))
    return 0


def _checksum_of_rows(x: Tensor) -> int:
    step = x.nbytes // CHECKED_BYTES + 1
    flat = x.detach()[::step].cpu().flatten().contiguous()
    return zlib.crc32(flat.view(torch.uint8).numpy().data)


# Data that only rank 0 reads


class _HasBatch(Protocol):
    @property
    def data(self) -> object: ...


Item = TypeVar("Item", bound=_HasBatch)


def read_on_first_rank(
    setting: Setting, data: object, read: Callable[[], Iterator[Item]], compare: bool
) -> Iterator[Item]:
    """Return `read()` on rank 0, and no items on the others. All ranks call this together.

    With `compare`, data that may have been split by rank is checked: the other ranks read a first batch too.
    """
    is_first_rank = setting.group.rank == 0
    if not (compare and setting.may_be_split):
        return read() if is_first_rank else iter(())
    items = read()
    first = list(islice(items, 1))
    probe = Probe.of([item.data for item in first], "batch")

    def load_again() -> Probe:
        if is_first_rank:  # it must not read again, since reading may use the data up
            return probe
        return Probe.of([item.data for item in islice(read(), 1)], "batch")

    difference = difference_in_samples(setting, data, probe, load_again)
    if difference:
        report_difference(setting, data, difference)
    return chain(first, items) if is_first_rank else iter(())


# Telling the user


def report_difference(setting: Setting, data: object, difference: str) -> None:
    """Say that rank 0 will load for all ranks. Raise a `UsageError` instead if it may hold only its own part."""
    found = f"The ranks hold different data in {type(data).__name__}: {difference}."
    if setting.may_be_split:
        raise split_by_rank_error(found)
    notice(f"{found} So rank 0 loads it for all, which is slower. The usual causes are {_CAUSES}.", once=True)


def split_by_rank_error(found: str) -> UsageError:
    """Return the error for data that the user's script may have split by rank. `found` is its first sentence."""
    return UsageError(
        f"{found} The program could know its rank when it made this data, as a script does under torchrun or srun, "
        "so rank 0 may hold only its part. Do not split the data by rank: each batch is cut for you. "
        f"If you do not, the usual causes are {_CAUSES}. To seed the script, call pl.seed_everything(0), and give "
        "any generator of your own a manual_seed."
    )
