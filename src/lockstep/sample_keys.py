"""The keys of a data module's samples, and what follows from them: its copies, and what a stored run has not used.

A key is a hash of a sample's content: see seen.py. For what counts as a copy, see Note [Copies].
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, Subset, TensorDataset

from lockstep import splits
from lockstep.messages import notice
from lockstep.seen import SPLITS, Seen, fingerprints, row_fingerprints


def of_inputs(data: object) -> np.ndarray | None:
    """Return the keys of a list of texts or of a TensorDataset, and None for any other data set.

    Integer tensors after the first are taken for labels and left out, so that a sample with a corrected label is
    still the same sample.
    """
    if isinstance(data, list):
        if all(isinstance(each, str) for each in data):
            return fingerprints(data)
        return None
    tensors = _tensors_in(data)
    if not tensors:
        return None
    first, *others = tensors
    inputs = [first, *(each for each in others if each.is_floating_point())]
    return row_fingerprints(*map(_bytes_by_row, inputs))


class KeyedSplits:
    """The keys of several data sets. `key_of` returns those of one data set, or None if it has none."""

    def __init__(self, data_sets: Mapping[str, Dataset], key_of: Callable[[Dataset], np.ndarray | None]) -> None:
        self.keys = fingerprints([])  # of all data sets that have any, end to end
        self.rows: dict[str, np.ndarray] = {}  # for each of those data sets, its positions in `keys`
        self._data_sets: list[Dataset] = []
        for name, data in data_sets.items():
            keys = key_of(data)
            if keys is not None:
                self.rows[name] = np.arange(len(keys)) + len(self.keys)
                self.keys = np.concatenate([self.keys, keys])
                self._data_sets.append(data)
        self.is_complete = len(self.rows) == len(data_sets)  # every data set has keys

    # Comparing with a stored run, whose keys are `trained`

    def seen(self) -> Seen:
        return Seen.of(self.keys, self.rows)

    def may_be_rounded(self, trained: Seen) -> bool:
        """Whether the keys differ from the run's as rounding would make them: in held-out samples too, and in place."""
        before = trained.keys(*SPLITS)
        if len(before) != len(self.keys):
            return False
        has_changed = before != self.keys
        has_moved = np.isin(self.keys[has_changed], before).any()
        first_held_out = len(trained.keys("train"))
        return bool(not has_moved and has_changed[first_held_out:].any())

    def unused_rows(self, trained: Seen, owner: str) -> dict[str, list[int]]:
        """Return the rows to score in the "val" and "test" data sets of other data. `owner` names the data module."""
        if not self.is_complete or not len(trained.keys("train")):
            notice(
                "The data is not as it was in training, and any of its samples may have been trained on, so none is "
                f"scored. To have them told apart, give {owner} a `sample_keys` method before training."
            )
            return {}
        rows = dict(self.rows)
        if "test" in rows:  # new samples test, and the old validation samples still validate
            if "val" not in rows:
                rows["val"] = rows["test"][:0]
            elif np.array_equal(self.keys[rows["val"]], self.keys[rows["test"]]):
                rows["val"] = rows["test"]  # `split` gave both all rows. Count each sample once.
            chosen = trained.held_out(self.keys, pool=rows["val"], test=rows["test"])
        else:
            chosen = trained.held_out(self.keys, val=rows.get("val"))
        return {name: _within(rows[name], part) for name, part in chosen.items() if len(part)}

    # Copies

    def copy_groups_of_rows(self, parts: Sequence[np.ndarray]) -> np.ndarray | None:
        """Return the group of copies of each row that was drawn into `parts`.

        Return None unless each part has become one of the data sets, in order.
        """
        positions = np.empty(sum(map(len, parts)), dtype=np.int64)  # of each drawn row in `keys`
        remaining = iter(self.rows.values())
        for part in filter(len, parts):
            match = next((rows for rows in remaining if len(rows) == len(part)), None)
            if match is None:
                return None
            positions[part] = match
        return splits.copy_groups(self._keys_with_integers[positions], self._is_equal_by_chance[positions])

    def trained_samples(self) -> Seen:
        """Return the keys by which to know copies of the training samples later."""
        rows = self.rows["train"]
        return Seen.of(self._keys_with_integers, {"train": rows[~self._is_equal_by_chance[rows]]})

    def rows_without_copies(self, earlier: Seen) -> dict[str, list[int]]:
        """Return the other rows of each data set that has copies of training samples.

        `earlier` is a stored run's `trained_samples()`. Those count as training samples too.
        """
        keys = self._keys_with_integers
        trained = np.concatenate([earlier.keys("train"), keys[self.rows.get("train", [])]])
        is_trained_on = np.isin(keys, trained) & ~self._is_equal_by_chance
        if is_trained_on.all() and 0 < len(np.unique(trained)) < splits.FEWEST and len(self.rows) > 1:
            splits.warn_of_too_few()
            return {}
        kept = splits.without_copies(self.rows, is_trained_on)
        return {name: _within(rows, kept[name]) for name, rows in self.rows.items() if len(kept[name]) < len(rows)}

    @cached_property
    def _keys_with_integers(self) -> np.ndarray:
        """The keys that decide what a copy is. Integer tensors may be inputs, such as a pair's second text."""
        parts = [fingerprints([])]
        for data, rows in zip(self._data_sets, self.rows.values(), strict=True):
            keys = self.keys[rows]
            integers = [each for each in _tensors_in(data)[1:] if not each.is_floating_point()]
            if integers:
                keys = row_fingerprints(keys, *map(_bytes_by_row, integers))
            parts.append(keys)
        return np.concatenate(parts)

    @cached_property
    def _is_equal_by_chance(self) -> np.ndarray:
        """A mask over `keys`. Only data sets of tensors that all have the same columns can tell."""
        tensors = [_tensors_in(data) for data in self._data_sets]
        if len(set(map(_column_types, tensors))) != 1 or not tensors[0]:
            return np.zeros(len(self.keys), dtype=bool)
        return splits.equal_by_chance(self._keys_with_integers, _columns(tensors))


def _within(rows: np.ndarray, chosen: np.ndarray) -> list[int]:
    """Turn positions in `KeyedSplits.keys` into indices of the data set that lies at `rows`."""
    return (chosen - rows[0]).tolist()


def _tensors_in(data: object) -> list[Tensor]:
    """Return a data set's tensors, each with a row for each sample. Other kinds of data set have none."""
    if isinstance(data, Subset):
        rows = torch.from_numpy(np.asarray(data.indices, dtype=np.int64))
        return [each[rows] for each in _tensors_in(data.dataset)]
    if not isinstance(data, TensorDataset):
        return []
    is_plain = all(each.layout == torch.strided and len(each) == len(data) for each in data.tensors)
    if not is_plain or not data.tensors[0].numel():
        return []
    return list(data.tensors)


def _column_types(tensors: Sequence[Tensor]) -> tuple[tuple[torch.Size, torch.dtype], ...]:
    return tuple((each.shape[1:], each.dtype) for each in tensors)


def _columns(tensors: Sequence[Sequence[Tensor]]) -> Iterator[np.ndarray]:
    """Yield each column of several data sets' tensors, with the data sets end to end."""
    for parts in zip(*tensors, strict=True):
        tables = [part.detach().reshape(len(part), -1) for part in parts]
        for index in range(tables[0].shape[1]):
            column = torch.cat([table[:, index].cpu() for table in tables])
            if column.is_floating_point():
                column = column.double()  # NumPy has no bfloat16
            yield column.numpy()


def _bytes_by_row(x: Tensor) -> np.ndarray:
    flat = x.detach().cpu().contiguous().view(-1)
    return flat.view(torch.uint8).numpy().reshape(len(x), -1)
