"""Per-sample values of an epoch, for callbacks."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from lockstep.lightning_api import pl
from lockstep.sharding import lifetime

CPU = torch.device("cpu")


class Rows:
    """Collects per-sample values in a batch-end hook, and returns them in the data set's order.

    A value is a tensor or a list with one row per sample, or a dict or tuple of those. With a `limit`, only the first
    samples that the loader gives are kept.
    """

    def __init__(self, limit: int | None = None) -> None:
        self.limit = limit
        self._parts: list[tuple[list[int], Any]] = []
        self._full = False

    def add(self, trainer: pl.Trainer, value: Any) -> None:
        """Call in `on_validation_batch_end`, `on_test_batch_end` or `on_predict_batch_end`."""
        if self._full:
            return
        batch = trainer.strategy.runner.batch  # type: ignore[attr-defined]
        self._parts.append((batch.indices, pl.utilities.move_data_to_device(lifetime.to_replicated(value), CPU)))
        self._full = self.limit is not None and sum(len(indices) for indices, _ in self._parts) >= self.limit

    def gather(self, trainer: pl.Trainer) -> Any:
        """Call in an epoch-end hook. Empties the collection; None if nothing was added."""
        parts, self._parts, self._full = self._parts, [], False
        indices = [index for own, _ in parts for index in own]
        merged = _joined([value for _, value in parts], [len(own) for own, _ in parts]) if parts else None
        return _select(merged, sorted(range(len(indices)), key=indices.__getitem__)[: self.limit], len(indices))


def _joined(values: list[Any], rows: list[int]) -> Any:
    """A tuple, and a list of tensors that have the rows, hold fields. Any other list holds the rows."""
    first = values[0]
    if isinstance(first, Mapping):
        return {key: _joined([value[key] for value in values], rows) for key in first}
    if isinstance(first, list | tuple) and not (
        isinstance(first, list) and [*map(len, values)] == rows and not _are_fields(values, rows)
    ):
        return tuple(_joined(list(field), rows) for field in zip(*values, strict=True))
    if isinstance(first, list):
        return [item for value in values for item in value]
    if getattr(first, "ndim", 0):
        return torch.cat(values) if isinstance(first, torch.Tensor) else np.concatenate(values)
    is_number = isinstance(first, float | torch.Tensor)  # one for each batch, such as a loss
    return sum(value * count for value, count in zip(values, rows, strict=True)) / sum(rows) if is_number else first


def _are_fields(values: list[list], rows: list[int]) -> bool:
    """A collated batch `[x, y]` of two samples."""
    pairs = zip(values, rows, strict=True)
    shapes = [[getattr(item, "shape", ())[:1] == (count,) for item in value] for value, count in pairs]
    return all(map(all, shapes)) and len({item.shape for item in values[0]}) > 1


def _select(value: Any, order: list[int], rows: int) -> Any:
    if isinstance(value, Mapping):
        return {key: _select(item, order, rows) for key, item in value.items()}
    if isinstance(value, torch.Tensor | np.ndarray):
        return value[order] if value.shape[:1] == (rows,) else value
    if isinstance(value, list) and len(value) == rows:
        return [value[at] for at in order]
    return tuple(_select(item, order, rows) for item in value) if isinstance(value, list | tuple) else value
