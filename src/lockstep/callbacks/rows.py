"""Per-sample values of an epoch, for callbacks."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lockstep import trees
from lockstep.lightning_api import pl
from lockstep.sharding import lifetime

CPU = torch.device("cpu")


class _Batch(NamedTuple):
    indices: list[int]  # of its samples in the data set
    value: object


class Rows:
    """Collects per-sample values in a batch-end hook, and returns them in the data set's order.

    A value is a tensor or a list with one row per sample, or a dict or tuple of those. With a `limit`, only the first
    samples that the loader gives are kept.
    """

    def __init__(self, limit: int | None = None) -> None:
        self.limit = limit
        self._batches: list[_Batch] = []
        self._is_full = False

    def add(self, trainer: pl.Trainer, value: object) -> None:
        """Call in `on_validation_batch_end`, `on_test_batch_end` or `on_predict_batch_end`."""
        if self._is_full:
            return
        indices = trainer.strategy.runner.batch.indices  # type: ignore[attr-defined]
        on_cpu = pl.utilities.move_data_to_device(lifetime.to_replicated(value), CPU)
        self._batches.append(_Batch(indices, on_cpu))
        if self.limit is not None:
            self._is_full = sum(len(batch.indices) for batch in self._batches) >= self.limit

    def gather(self, trainer: pl.Trainer) -> Any:
        """Call in an epoch-end hook. Empties the collection; None if nothing was added."""
        batches = self._batches
        self._batches = []
        self._is_full = False
        if not batches:
            return None
        joined = _join([batch.value for batch in batches], [len(batch.indices) for batch in batches])
        indices = [index for batch in batches for index in batch.indices]
        order = sorted(range(len(indices)), key=indices.__getitem__)
        select = partial(_select, order=order[: self.limit], rows=len(indices))
        return trees.map_leaves((Tensor, np.ndarray, list), select, joined)


def _join(values: Sequence[Any], rows: list[int]) -> object:
    """Join the batches' values, which have these numbers of samples. Fields come back as a dict or a tuple."""
    first = values[0]
    if isinstance(first, Mapping):
        return {key: _join([value[key] for value in values], rows) for key in first}
    if isinstance(first, list) and _holds_rows(values, rows):
        return [item for value in values for item in value]
    if isinstance(first, list | tuple):
        return tuple(_join(field, rows) for field in zip(*values, strict=True))
    if isinstance(first, Tensor) and first.ndim:
        return torch.cat(list(values))
    if getattr(first, "ndim", 0):
        return np.concatenate(values)
    if isinstance(first, float | Tensor):  # one number for each batch, such as a loss
        return sum(value * count for value, count in zip(values, rows, strict=True)) / sum(rows)
    return first


def _holds_rows(lists: Sequence[list[object]], rows: list[int]) -> bool:
    """Whether the batches' lists have an item for each sample, unlike a collated batch `[x, y]` of two samples."""
    if [len(each) for each in lists] != rows:
        return False
    shapes = {getattr(item, "shape", None) for item in lists[0]}
    return not trees.holds_fields(lists, rows, if_unsure=len(shapes) > 1)


def _select(value: object, order: list[int], rows: int) -> object:
    """Return these rows of a joined value. One that does not have a row for each sample is left as it is."""
    if isinstance(value, list):
        return [value[row] for row in order]
    if isinstance(value, Tensor | np.ndarray) and value.shape[:1] == (rows,):
        return value[order]
    return value
