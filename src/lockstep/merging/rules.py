"""Joins what the shards produced into what one device would have produced for the whole batch."""

import copy
import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.utils._pytree import tree_leaves

from lockstep.batches.shards import BatchIndex, Weighted
from lockstep.messages import UsageError


class RaggedError(ValueError):
    """The shards' tensors differ in more than their number of rows."""


def weighted_mean(values: Sequence[Any], weights: Sequence[float]) -> Any:
    total = sum(weights)
    if len(values) == 1 or not total:
        return values[0]
    # A mean over nothing is NaN, and must not spoil the others.
    return sum(value * (weight / total) for value, weight in zip(values, weights, strict=True) if weight)


class Merger:
    """Rows are concatenated, real scalars averaged by samples, and whole numbers added up as counts."""

    def __init__(self, device: torch.device, pad: bool = True) -> None:
        self.device = device
        self.pad = pad
        # Two items from a shard of two samples may be rows or fields. Other batches tell which.
        self._holds_rows: dict[tuple, bool] = {}
        self._dimensions: dict[tuple, int] = {}

    def merge(self, parts: Sequence[Any], sizes: Sequence[int], path: tuple = ()) -> Any:
        present = [(part, size) for part, size in zip(parts, sizes, strict=True) if part is not None]
        if not present:
            return None
        parts, sizes = zip(*present, strict=True)
        first = parts[0]
        if isinstance(first, Weighted):
            return weighted_mean(self._together([part.value for part in parts]), [part.weight for part in parts])
        if isinstance(first, BatchIndex):
            return int(first)
        if isinstance(first, Tensor):
            return self._tensors(self._together(parts), sizes, path)
        if isinstance(first, np.ndarray) and first.ndim:
            return np.concatenate(parts)
        if isinstance(first, Real) and not isinstance(first, bool):
            return sum(parts) if all(isinstance(part, Integral) for part in parts) else weighted_mean(parts, sizes)
        if isinstance(first, Mapping):
            keys = dict.fromkeys(key for part in parts for key in part)
            return {key: self.merge([part.get(key) for part in parts], sizes, (*path, key)) for key in keys}
        if dataclasses.is_dataclass(first):
            merged = copy.copy(first)
            for name in (field.name for field in dataclasses.fields(first)):
                value = self.merge([getattr(part, name) for part in parts], sizes, (*path, name))
                object.__setattr__(merged, name, value)  # it may be frozen
            return merged
        if isinstance(first, list | tuple):
            named = hasattr(first, "_fields")
            items = self.items(parts, sizes, path, False if named else None)
            return type(first)(*items) if named else type(first)(items)
        if len(parts) > 1 and not isinstance(first, str | bytes | bool):
            warnings.warn(
                f"The shards' {type(first).__name__} outputs cannot be joined, so they come as a list, one per shard. "
                "Return tensors in a dict, tuple or dataclass instead.",
                stacklevel=1,
            )
            return list(parts)
        return first

    def items(self, parts: Sequence[Sequence], sizes: Sequence[int], path: tuple, rows: bool | None = None) -> list:
        """Join sequences: end to end if they hold rows, item by item if they hold fields."""
        if self._are_rows(parts, sizes, path) if rows is None else rows:
            return [self._alone(item) for part in parts for item in part]
        return [self.merge(field, sizes, (*path, at)) for at, field in enumerate(zip(*parts, strict=True))]

    def _are_rows(self, parts: Sequence[Sequence], sizes: Sequence[int], path: tuple) -> bool:
        lengths, appended = [len(part) for part in parts], path[-1:] == ("appended",)
        if len(set(lengths)) > 1:
            if appended and self._holds_rows.get(path) is False:
                raise UsageError(
                    f"The step appends a varying number of items to self.{path[0]}, and earlier ones were taken for "
                    f"one per batch. Write self.{path[0]}.extend(items), which always adds rows."
                )
            self._holds_rows[path] = True
        elif path not in self._holds_rows and lengths[0]:
            one_each = lengths == list(sizes)
            if appended and one_each and max(sizes) == 1:  # one per sample, or one per batch? The shapes may tell.
                return any(isinstance(leaf, Tensor) and leaf.ndim and len(leaf) != 1 for leaf in tree_leaves(parts))
            self._holds_rows[path] = one_each if appended else self._look_like_rows(parts[0], sizes[0], one_each)
        return self._holds_rows.get(path, True)

    def _look_like_rows(self, first: Sequence, size: int, one_each: bool) -> bool:
        if isinstance(first, tuple):
            return one_each and all(isinstance(item, str | dict) for item in first)
        if all(isinstance(item, Tensor) for item in first):
            unlike = len({(item.ndim, item.dtype) for item in first}) > 1
            return one_each and not unlike and first[0].shape != (size,)
        return one_each or all(isinstance(item, Real | str) for item in first)

    def _alone(self, item: Any) -> Any:
        """One shard's item, on the main device and without its marks."""
        item = apply_to_collection(item, Weighted, lambda marked: marked.value)
        return apply_to_collection(item, Tensor, lambda tensor: self._together([tensor])[0], allow_frozen=True)

    def _together(self, parts: Sequence[Any]) -> Sequence[Any]:
        """What the step moved to the CPU stays there."""
        if all(not isinstance(part, Tensor) or part.is_cpu for part in parts):
            return parts
        return [part.to(self.device) for part in parts]

    def _tensors(self, parts: Sequence[Tensor], sizes: Sequence[int], path: tuple) -> Tensor:
        # `.squeeze()` takes the rows' dimension from a shard of one sample. Larger shards show what it should be.
        most = max(part.ndim for part in parts)
        if max(sizes) > 1:
            self._dimensions[path] = most
        most = max(most, self._dimensions.get(path, 0))
        if most == 0:
            return weighted_mean(parts, sizes) if parts[0].is_floating_point() else torch.stack(list(parts)).sum()
        parts = [part if part.ndim == most else part.unsqueeze(0) for part in parts]
        if len({part.shape[1:] for part in parts}) > 1:
            parts = self._padded(parts)
        return torch.cat(list(parts))

    def _padded(self, parts: Sequence[Tensor]) -> list[Tensor]:
        if not self.pad:
            raise RaggedError
        warnings.warn("The shards' outputs differ in length, so the shorter ones are padded with zeros.", stacklevel=1)
        shape = [max(lengths) for lengths in zip(*(part.shape[1:] for part in parts), strict=True)]
        padded = [part.new_zeros(len(part), *shape) for part in parts]
        for target, part in zip(padded, parts, strict=True):
            target[tuple(map(slice, part.shape))] = part
        return padded
