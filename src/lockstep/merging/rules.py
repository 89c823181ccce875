"""The ways in which the shards' values can make up the whole batch's."""

from collections.abc import Sequence
from functools import reduce
from numbers import Integral, Number
from operator import and_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lockstep.merging.marks import add_up, weighted_mean
from lockstep.merging.trees import gap


class Parts(NamedTuple):
    """One value from each shard."""

    values: Sequence[Any]
    rows: Sequence[int]
    start: Any = None  # of an attribute, before the step
    weights: Sequence[Any] | None = None  # the `batch_size` given with a logged value

    def of(self, values: Sequence[Any]) -> "Parts":
        """Some part of each of these values."""
        return Parts(values, self.rows)

    def only(self, kept: Sequence[int]) -> "Parts":
        weights = self.weights and [self.weights[at] for at in kept]
        return Parts([self.values[at] for at in kept], [self.rows[at] for at in kept], self.start, weights)


class Rule(NamedTuple):
    """The other fields are for rows."""

    name: str
    dim: int = 0
    ndim: int = 1  # of the result, since `.squeeze()` takes the rows' dimension from a shard of one sample
    fill: Any = None  # for rows that each shard has padded to its own longest
    left: bool = False
    most: int | None = None  # for the first few rows of a batch


SAME, SUM, MEAN, MAX, MIN = map(Rule, ("same", "sum", "mean", "max", "min"))
ADDED = Rule("added")  # a running total: the changes add up
WRITTEN = Rule("written")  # a table of which each shard writes some entries
WEIGHTED = Rule("weighted")  # a mean over the logged `batch_size`
LARGEST = Rule("largest")  # a cache that grows to fit the longest sample
FIRST = Rule("first")  # never learned: what a buffer falls back on
END_TO_END, BY_POSITION = Rule("end to end"), Rule("by position")  # for lists and tuples


def default(parts: Parts) -> Rule:
    """Without evidence: tensors are rows, real scalars are means, and whole numbers are sums."""
    ndim = max(getattr(value, "ndim", 0) for value in parts.values)
    if ndim:
        return Rule("rows", 0, ndim)
    if all(map(_is_whole, parts.values)):
        return SUM
    return MEAN if all(map(_is_number, parts.values)) else SAME


def candidates(parts: Parts, whole: Any, is_state: bool) -> list[Rule]:
    """Every rule that values of this kind could follow."""
    if isinstance(whole, set | frozenset):
        return [SUM]
    if not all(isinstance(value, Tensor | Number | np.bool_) for value in (*parts.values, whole)):
        return [SAME]
    ndim = getattr(whole, "ndim", 0)
    rows = [Rule(name, dim, ndim) for name in ("rows", "blocks") for dim in range(ndim)]
    given = [WRITTEN] if ndim and parts.start is not None else []
    given += [rule for rule, known in ((ADDED, parts.start), (WEIGHTED, parts.weights)) if known is not None]
    return [
        *rows,
        SAME,
        *given,
        SUM,
        *([] if _is_whole(whole) else [MEAN]),
        MAX,
        MIN,
        *([LARGEST] if ndim and is_state else []),
    ]


def refinements(rule: Rule, parts: Parts, whole: Any) -> list[Rule]:
    """What a rule for rows must become to give this whole: limited to its length, or padded as it is."""
    if rule.name != "rows" or getattr(whole, "ndim", 0) != rule.ndim:
        return [rule]
    if (joined := apply(rule, parts)) is not None:
        is_shorter = rule.most is None and 0 < whole.shape[rule.dim] < joined.shape[rule.dim]
        return [rule._replace(most=whole.shape[rule.dim]) if is_shorter else rule]
    found = []
    masks = parts.of([torch.ones_like(torch.as_tensor(value), dtype=torch.bool) for value in parts.values])
    for left in (False, True):
        real = apply(rule._replace(fill=False, left=left), masks)
        if real is not None and real.shape == getattr(whole, "shape", None) and not real.all():
            found.append(rule._replace(fill=whole[~real].flatten()[0].item(), left=left))
    return found


def apply(rule: Rule, parts: Parts, rounding: float = 0.0) -> Any:
    """None if the rule cannot hold for these values."""
    values, name = parts.values, rule.name
    if name == "first":
        return values[0]
    if name == "same":
        return values[0] if all(gap(value, values[0], rounding) <= 1 for value in values[1:]) else None
    if name == "sum" and all(isinstance(value, set | frozenset) for value in values):
        return values[0].union(*values[1:])
    if not all(isinstance(value, Tensor | Number | np.bool_) for value in values):
        return None
    if name in ("rows", "blocks"):
        return _rows(rule, parts)
    if name == "largest":
        return max(values, key=lambda value: getattr(value, "nbytes", 0))
    if len({getattr(value, "shape", ()) for value in values}) > 1:
        return None
    if name == "written":
        return _written(parts)
    if name in ("max", "min"):
        return _extreme(name, values)
    if not all(map(_is_number, values)):
        return None
    if name == "sum":
        return add_up(values)
    if name == "added":
        if not _is_number(parts.start) or getattr(parts.start, "shape", ()) not in (
            (),
            getattr(values[0], "shape", ()),
        ):
            return None
        return sum((value - parts.start for value in values[1:]), values[0])
    weights = parts.rows if name == "mean" else parts.weights
    if weights is None or None in weights:
        return None
    # Equal values stay as they are: a learning rate, say, which rounding would disturb.
    if isinstance(values[0], float) and all(value == values[0] for value in values):
        return values[0]
    mean = weighted_mean(values, weights)
    if all(isinstance(value, Tensor) and value.dtype == torch.float64 and not value.ndim for value in values):
        return torch.where(reduce(and_, [value == values[0] for value in values]), values[0], mean)
    return mean


def _is_number(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.dtype != torch.bool
    return isinstance(value, Number) and not isinstance(value, bool)


def _is_whole(value: Any) -> bool:
    if isinstance(value, Tensor):
        return _is_number(value) and not (value.is_floating_point() or value.is_complex())
    return _is_number(value) and isinstance(value, Integral)


def _written(parts: Parts) -> Tensor | None:
    """A later shard's entry stands, as a later sample's would."""
    table = parts.values[0]
    if not isinstance(parts.start, Tensor) or parts.start.shape != getattr(table, "shape", None):
        return None
    for value in parts.values[1:]:
        table = torch.where(torch.isclose(value, parts.start.to(value), 0, 0, equal_nan=True), table, value)
    return table


def _extreme(name: str, values: Sequence[Any]) -> Any:
    if not any(isinstance(value, Tensor) for value in values):
        return None if isinstance(values[0], complex) else (max if name == "max" else min)(values)
    tensors = [torch.as_tensor(value) for value in values]
    if tensors[0].is_complex() or tensors[0].is_sparse:
        return None
    return reduce(torch.maximum if name == "max" else torch.minimum, tensors)


def _rows(rule: Rule, parts: Parts) -> Tensor | None:
    dim, pairs = rule.dim, zip(parts.values, parts.rows, strict=True)
    pairs = [(value, rows) for value, rows in pairs if isinstance(value, Tensor)]  # type: ignore[assignment]
    values = [value.unsqueeze(dim) if value.ndim == rule.ndim - 1 and rows == 1 else value for value, rows in pairs]
    if len(values) < len(parts.values):
        return None
    values = [value for value in values if value.numel() or value.ndim == rule.ndim] or values  # `torch.empty(0)`
    if any(value.ndim != rule.ndim for value in values):
        return None
    if len({(value.shape[:dim], value.shape[dim + 1 :]) for value in values}) > 1:
        if rule.fill is None:
            return None
        values = _padded(values, rule)
    if rule.name == "rows":
        return torch.cat(values, dim)[(*[slice(None)] * dim, slice(rule.most))]
    # Several blocks of rows one after another, as when two views of a batch are concatenated.
    blocks = values[0].shape[dim] // parts.rows[0]
    if blocks < 2 or [value.shape[dim] for value in values] != [blocks * rows for rows in parts.rows]:
        return None
    return torch.cat([value.unflatten(dim, (blocks, -1)) for value in values], dim + 1).flatten(dim, dim + 1)


def _padded(values: list[Tensor], rule: Rule) -> list[Tensor]:
    longest = [max(lengths) for lengths in zip(*(value.shape for value in values), strict=True)]
    padded = []
    for value in values:
        shape = [*longest[: rule.dim], value.shape[rule.dim], *longest[rule.dim + 1 :]]
        own = zip(shape, value.shape, strict=True)
        padded.append(value.new_full(shape, rule.fill))
        padded[-1][tuple(slice(full - used, full) if rule.left else slice(used) for full, used in own)] = value
    return padded
