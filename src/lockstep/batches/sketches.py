"""A sketch is a small summary of an indexed data set, by which a later run can tell whether it has the same data.

It covers a few samples from all over the data set. Each is loaded under a fixed seed, so that augmentation repeats.
Floating-point values are compared with a tolerance, since another processor or number of threads rounds them
differently.
"""

import os
import random
import time
from collections import defaultdict
from pathlib import PurePath
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lockstep.batches.fingerprints import fingerprint, leaves_by_field
from lockstep.batches.generators import Generators
from lockstep.batches.loaders import workers
from lockstep.batches.randomness import host_generators_kept
from lockstep.distributed import one_rank

MOST_SAMPLES = 64
FEWEST_SAMPLES = 8
SECONDS = 5  # after which a slow data set is sketched with fewer than the most samples
TOLERANCE = 1e-4  # relative to the norm of a sample's values
RELOADS = 3  # since noise with few values, such as a flip, may come out the same by chance
FILE_BYTES = 2**16  # that are read of a file which a sample names
_WEIGHTS = np.random.RandomState(0).standard_normal(4099)  # random, so that values which swap places change the sum


class Field(TypedDict):
    """One field of the samples, such as their labels."""

    digest: str  # of all but the floating-point values
    sums: list[float]  # for each sample, those values' weighted sum
    norms: list[float]  # and their norm


class Sketch(TypedDict):
    """These are plain values, since checkpoints hold them."""

    size: int  # of the data set
    count: int  # of the samples that were loaded
    fields: dict[str, Field]


def can_sketch(loader: object) -> bool:
    """Whether this is a DataLoader whose data set has a length and an index."""
    if not isinstance(loader, DataLoader):
        return False
    return hasattr(loader.dataset, "__len__") and not isinstance(loader.dataset, IterableDataset)


def of(loader: DataLoader, count: int | None = None) -> Sketch:
    """Return the sketch of a loader's data set. It has `count` samples, or else as many as there is time for."""
    options: dict[str, Any] = {}
    # In a worker if the loader has any. A file that was opened here would be shared by all later workers.
    if loader.num_workers and workers.can_be_used():
        options = workers.options(loader) | {"num_workers": 1, "persistent_workers": False}
    with host_generators_kept(), one_rank.loading(is_alone=True):
        [sketch] = workers.start(DataLoader(_Sketcher(loader.dataset, count), batch_size=None, **options))
    return sketch


def matches(loader: DataLoader, earlier: Sketch) -> bool:
    """Whether a loader's data set is the one that was sketched.

    A field that differs from one load to the next, as noise without a seed does, says nothing and is left out.
    """
    if len(loader.dataset) != earlier["size"]:  # type: ignore[arg-type]
        return False
    now = of(loader, earlier["count"])
    differing = _differing_fields(earlier, now)
    for _ in range(RELOADS):
        if differing:
            differing -= _differing_fields(now, of(loader, earlier["count"]))
    return not differing


def _differing_fields(one: Sketch, other: Sketch) -> set[str]:
    names = one["fields"].keys() | other["fields"].keys()
    return {name for name in names if not _is_close(one["fields"].get(name), other["fields"].get(name))}


def _is_close(one: Field | None, other: Field | None) -> bool:
    if one is None or other is None or one["digest"] != other["digest"]:
        return False
    tolerances = TOLERANCE * np.array(one["norms"])
    return bool(np.allclose(one["sums"], other["sums"], rtol=0, atol=tolerances))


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
            for index in _spread_indices(size)[: self.count]:
                if self.count is None and count >= FEWEST_SAMPLES and time.monotonic() > deadline:
                    break
                generators.seed(index)
                for name, leaves in leaves_by_field([self._sample(index)]).items():
                    _add_sample(fields[name], leaves)
                count += 1
        return Sketch(size=size, count=count, fields=dict(fields))

    def _sample(self, index: int) -> object:
        try:
            return self.dataset[index]
        except Exception as error:  # the run may never ask for this one. If it does, it reports the error.
            return {"error": type(error).__name__}


def _spread_indices(size: int) -> list[int]:
    """Return one index in each of equal stretches of the data set, shuffled, so that the first few are spread too."""
    draw = random.Random(0)  # only `random()` is the same in every version of Python
    if size <= MOST_SAMPLES:
        indices = list(range(size))
    else:
        indices = [(stretch * size + int(draw.random() * size)) // MOST_SAMPLES for stretch in range(MOST_SAMPLES)]
    return sorted(indices, key=lambda _: draw.random())


def _add_sample(field: Field, leaves: list[object]) -> None:
    """Add one sample's values of a field to its sketch."""
    exact = []
    floats = [np.zeros(0)]
    for leaf in map(_content_if_file, leaves):
        if isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.layout == torch.strided:
            floats.append(leaf.detach().cpu().double().numpy().ravel())
        elif isinstance(leaf, float | np.floating) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f"):
            floats.append(np.ravel(leaf))
        else:
            exact.append(leaf)
    values = np.nan_to_num(np.concatenate(floats), posinf=0, neginf=0)
    field["digest"] = fingerprint([field["digest"], exact, len(values)])
    field["sums"].append(float((values * np.resize(_WEIGHTS, len(values))).sum()))
    field["norms"].append(float(np.sqrt(np.square(values).sum())))


def _content_if_file(leaf: object) -> object:
    """Return the start of a file in place of its name, so that the data may move to another folder."""
    if isinstance(leaf, str | PurePath) and os.path.isfile(leaf) and os.access(leaf, os.R_OK):
        with open(leaf, "rb") as file:
            return file.read(FILE_BYTES)
    return leaf
