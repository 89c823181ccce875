"""Knows any indexed data set again by a few of its samples, taken from all over it.

Each is loaded under a fixed seed, so that augmentation repeats. Floating-point values are compared with a tolerance,
since another processor or number of threads rounds them differently.
"""

import os
import random
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import SequenceKey, keystr, tree_flatten_with_path
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lockstep.batches.generators import Generators
from lockstep.batches.loaders import workers
from lockstep.batches.loaders.bookmarks import fingerprint
from lockstep.batches.loaders.collation import host_generators_kept
from lockstep.distributed import one_rank

MOST_SAMPLES = 64
FEWEST_SAMPLES, SECONDS = 8, 5  # of a slow data set, fewer are taken
TOLERANCE = 1e-4
RELOADS = 3  # since noise with few values, such as a flip, may come out the same by chance
FILE_BYTES = 2**16
_WEIGHTS = np.random.RandomState(0).standard_normal(4099)


class Field(TypedDict):
    """One field of the samples, such as their labels."""

    digest: str  # of all but the floating-point values
    sums: list[float]  # for each sample, those values' weighted sum
    norms: list[float]


class Sketch(TypedDict):
    """Plain values, for a checkpoint."""

    size: int
    count: int  # of the samples that were loaded
    fields: dict[str, Field]


def can_sketch(loader: object) -> bool:
    if not isinstance(loader, DataLoader):
        return False
    return hasattr(loader.dataset, "__len__") and not isinstance(loader.dataset, IterableDataset)


def of(loader: DataLoader, count: int | None = None) -> Sketch:
    """Loads in a worker if the loader has any. A file that was opened here would be shared by all later workers."""
    options: dict[str, Any] = {}
    if loader.num_workers and workers.can_be_used():
        options = workers.options(loader) | {"num_workers": 1, "persistent_workers": False}
    with host_generators_kept(), one_rank.loading(is_alone=True):
        own = DataLoader(_Sketcher(loader.dataset, count), batch_size=None, **options)
        [sketch] = workers.start(own)
    return sketch


def matches(loader: DataLoader, earlier: Sketch) -> bool:
    """A field that differs from one load to the next, as noise without a seed does, says nothing and is left out."""
    if len(loader.dataset) != earlier["size"]:  # type: ignore[arg-type]
        return False
    now = of(loader, earlier["count"])
    differing = differing_fields(earlier, now)
    for _ in range(RELOADS):
        if differing:
            differing -= differing_fields(now, of(loader, earlier["count"]))
    return not differing


def differing_fields(one: Sketch, other: Sketch) -> set[str]:
    names = one["fields"].keys() | other["fields"].keys()
    return {name for name in names if not _is_close(one["fields"].get(name), other["fields"].get(name))}


def _is_close(one: Field | None, other: Field | None) -> bool:
    if one is None or other is None or one["digest"] != other["digest"]:
        return False
    return bool(np.allclose(one["sums"], other["sums"], rtol=0, atol=TOLERANCE * np.array(one["norms"])))


class _Sketcher(Dataset):
    """A data set whose one item is the sketch of another."""

    def __init__(self, dataset: Dataset, count: int | None) -> None:
        self.dataset = dataset
        self.count = count

    def __len__(self) -> int:
        return 1

    def __getitem__(self, _: int) -> Sketch:
        size = len(self.dataset)  # type: ignore[arg-type]
        generators = Generators(self.dataset, (), "sketch")
        fields: dict[str, Field] = defaultdict(lambda: Field(digest="", sums=[], norms=[]))
        deadline = time.monotonic() + SECONDS
        count = 0
        with generators.kept():
            for index in _places(size)[: self.count]:
                if self.count is None and count >= FEWEST_SAMPLES and time.monotonic() > deadline:
                    break
                generators.seed(index)
                for name, leaves in _by_field(self._sample(index)).items():
                    _add(fields[name], leaves)
                count += 1
        return Sketch(size=size, count=count, fields=dict(fields))

    def _sample(self, index: int) -> object:
        try:
            return self.dataset[index]
        except Exception as error:  # the run may never ask for this one. If it does, it reports the error.
            return {"error": type(error).__name__}


def _places(size: int) -> list[int]:
    """One in each of equal stretches, in an order whose beginning is spread out too."""
    count = min(size, MOST_SAMPLES)
    draw = random.Random(0)  # only `random()` is the same in every version of Python
    places = [(at * size + int(draw.random() * size)) // count if count < size else at for at in range(count)]
    return sorted(places, key=lambda _: draw.random())


def _by_field(sample: object) -> dict[str, list[object]]:
    """An inner list is one field."""
    fields = defaultdict(list)
    for path, leaf in tree_flatten_with_path(sample)[0]:
        inner = [key for key in path[1:] if not isinstance(key, SequenceKey)]
        fields[keystr((*path[:1], *inner))].append(leaf)
    return fields


def _add(field: Field, leaves: list[object]) -> None:
    exact, numbers = [], [np.zeros(0)]
    for leaf in _contents(leaves):
        if isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.layout == torch.strided:
            numbers.append(leaf.detach().cpu().double().numpy().ravel())
        elif isinstance(leaf, float | np.floating) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f"):
            numbers.append(np.ravel(leaf))
        else:
            exact.append(leaf)
    values = np.nan_to_num(np.concatenate(numbers), posinf=0, neginf=0)
    field["digest"] = fingerprint([field["digest"], exact, len(values)])
    field["sums"].append(float((values * np.resize(_WEIGHTS, len(values))).sum()))
    field["norms"].append(float(np.sqrt(np.square(values).sum())))


def _contents(leaves: list[object]) -> Iterator[object]:
    """A file's name stands for its content, so that the data may move."""
    for leaf in leaves:
        if isinstance(leaf, str | PurePath) and os.path.isfile(leaf) and os.access(leaf, os.R_OK):
            with open(leaf, "rb") as file:
                yield file.read(FILE_BYTES)
        else:
            yield leaf
