"""The parts of an index. In `x[2, :, mask]` the index is the tuple, and its three entries are keys."""

from collections.abc import Sequence
from types import EllipsisType
from typing import TypeGuard

import torch
from torch import Tensor

from lockstep.sharding.rules.table import is_int

Key = int | slice | EllipsisType | Tensor | list[int] | None
Index = Key | tuple[Key, ...]

ALL = slice(None)  # the key `:`


def is_basic(key: Key) -> bool:
    """Whether indexing with this key gives a view."""
    if type(key) is slice:
        return all(each is None or is_int(each) for each in (key.start, key.stop, key.step))
    return key is None or key is ... or is_int(key)


def is_mask(key: Key) -> TypeGuard[Tensor]:
    return isinstance(key, Tensor) and key.dtype == torch.bool and key.ndim > 0


def is_positions(key: Key) -> bool:
    return isinstance(key, Tensor) and key.dtype in (torch.int64, torch.int32) and key.ndim > 0


def as_tuple(index: Index) -> tuple[Key, ...]:
    """The keys of an index, as they are."""
    return index if type(index) is tuple else (index,)  # type: ignore[return-value]  # a named tuple counts as one key


def keys_of(index: Index) -> tuple[Key, ...]:
    """The keys of an index, with a tensor in place of each list of positions."""
    return tuple(torch.tensor(key) if _is_list_of_positions(key) else key for key in as_tuple(index))


def _is_list_of_positions(key: object) -> bool:
    return type(key) is list and len(key) > 0 and all(type(each) is int for each in key)


def without_ellipsis(keys: Sequence[Key], ndim: int) -> list[Key] | None:
    """The keys with `:` for each dimension that they leave out. None if torch will refuse them."""
    ellipses = [at for at, key in enumerate(keys) if key is ...]
    missing = ndim - sum(key is not None and key is not ... for key in keys)
    if len(ellipses) > 1 or missing < 0:
        return None
    at = ellipses[0] if ellipses else len(keys)
    return [*keys[:at], *[ALL] * missing, *keys[at + 1 :]]
