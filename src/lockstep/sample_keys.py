"""The keys of a data module's samples, and what follows from them: its copies, and what a stored run has not used."""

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
    """For a list of texts, and for tensors. Whole numbers after the first tensor are labels, which may be corrected."""
    if isinstance(data, list):
        return fingerprints(data) if all(isinstance(each, str) for each in data) else None
    tensors = _tensors_in(data)
    if not tensors:
        return None
    inputs = [tensors[0], *(each for each in tensors[1:] if each.is_floating_point())]
    return row_fingerprints(*map(_bytes_by_row, inputs))


class KeyedSplits:
    """`keys` has the keys of those data sets that have any, end to end, and `rows` says which are whose."""

    def __init__(self, data_sets: Mapping[str, Dataset], key_of: Callable[[Dataset], np.ndarray | None]) -> None:
        self.keys = fingerprints([])
        self.rows: dict[str, np.ndarray] = {}
        self._data_sets = []
        for name, data in data_sets.items():
            own = key_of(data)
            if own is not None:
                self.rows[name] = np.arange(len(own)) + len(self.keys)
                self.keys = np.concatenate([self.keys, own])
                self._data_sets.append(data)
        self.is_complete = len(self.rows) == len(data_sets)

    def seen(self) -> Seen:
        return Seen.of(self.keys, self.rows)

    def may_be_rounded(self, trained: Seen) -> bool:
        """Whether the keys differ from a run's as rounding would make them: in held-out samples too, and in place."""
        before = trained.keys(*SPLITS)
        if len(before) != len(self.keys):
            return False
        has_changed = before != self.keys
        has_moved = np.isin(self.keys[has_changed], before).any()
        return bool(not has_moved and has_changed[len(trained.keys("train")) :].any())

    def unused_rows(self, trained: Seen, owner: str) -> dict[str, list[int]]:
        """For "val" and "test" of other data than a run's: the rows of each data set to score."""
        if not self.is_complete or not len(trained.keys("train")):
            notice(
                "The data is not as it was in training, and any of its samples may have been trained on, so none is "
                f"scored. To have them told apart, give {owner} a `sample_keys` method before training."
            )
            return {}
        rows = dict(self.rows)
        if "test" in rows:  # new samples test, and the old validation samples still validate
            is_same = "val" in rows and np.array_equal(self.keys[rows["val"]], self.keys[rows["test"]])
            rows["val"] = rows["test"] if is_same else rows.get("val", rows["test"][:0])
            chosen = trained.held_out(self.keys, rows["val"], test=rows["test"])
        else:
            chosen = trained.held_out(self.keys, val=rows.get("val"))
        return {name: (part - rows[name][0]).tolist() for name, part in chosen.items() if len(part)}

    # See Note [Copies].

    def copy_groups_of_rows(self, parts: Sequence[np.ndarray]) -> np.ndarray | None:
        """The group of each row that was drawn into `parts`. None unless each part has become a data set, in order."""
        places = np.empty(sum(map(len, parts)), dtype=np.int64)
        remaining = iter(self.rows.values())
        for part in filter(len, parts):
            own = next((rows for rows in remaining if len(rows) == len(part)), None)
            if own is None:
                return None
            places[part] = own
        return splits.copy_groups(self._whole_keys[places], self._by_chance[places])

    def trained_samples(self) -> Seen:
        rows = self.rows["train"]
        return Seen.of(self._whole_keys, {"train": rows[~self._by_chance[rows]]})

    def rows_without_copies(self, earlier: Seen) -> dict[str, list[int]]:
        """For each data set with copies of training samples, its other rows. `earlier` is a run's `trained_samples`."""
        trained = np.concatenate([earlier.keys("train"), self._whole_keys[self.rows.get("train", [])]])
        is_trained_on = np.isin(self._whole_keys, trained) & ~self._by_chance
        if is_trained_on.all() and 0 < len(np.unique(trained)) < splits.FEWEST and len(self.rows) > 1:
            splits.warn_of_too_few()
            return {}
        kept = splits.without_copies(self.rows, is_trained_on)
        return {
            name: (kept[name] - rows[0]).tolist() for name, rows in self.rows.items() if len(kept[name]) < len(rows)
        }

    @cached_property
    def _whole_keys(self) -> np.ndarray:
        """With the whole numbers too. Those may be inputs after all, such as the second text of a pair."""
        keys = [fingerprints([])]
        for data, rows in zip(self._data_sets, self.rows.values(), strict=True):
            others = [each for each in _tensors_in(data)[1:] if not each.is_floating_point()]
            keys.append(row_fingerprints(self.keys[rows], *map(_bytes_by_row, others)) if others else self.keys[rows])
        return np.concatenate(keys)

    @cached_property
    def _by_chance(self) -> np.ndarray:
        tensors = [_tensors_in(each) for each in self._data_sets]
        shapes = {tuple((x.shape[1:], x.dtype) for x in each) for each in tensors}
        if len(shapes) != 1 or not tensors[0]:
            return np.zeros(len(self.keys), dtype=bool)
        return splits.equal_by_chance(self._whole_keys, _columns(tensors))


def _tensors_in(data: object) -> list[Tensor]:
    """With a row for each sample. Empty for any other kind of data set."""
    if isinstance(data, Subset):
        rows = torch.from_numpy(np.asarray(data.indices, dtype=np.int64))
        return [each[rows] for each in _tensors_in(data.dataset)]
    if not isinstance(data, TensorDataset):
        return []
    is_plain = all(each.layout == torch.strided and len(each) == len(data) for each in data.tensors)
    return list(data.tensors) if is_plain and data.tensors[0].numel() else []


def _columns(tensors: Sequence[Sequence[Tensor]]) -> Iterator[np.ndarray]:
    """Of several data sets' tensors, end to end."""
    for parts in zip(*tensors, strict=True):
        flat = [part.detach().reshape(len(part), -1) for part in parts]
        for at in range(flat[0].shape[1]):
            column = torch.cat([each[:, at].cpu() for each in flat])
            yield (column.double() if column.is_floating_point() else column).numpy()


def _bytes_by_row(x: Tensor) -> np.ndarray:
    return x.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().reshape(len(x), -1)
