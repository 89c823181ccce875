"""Finds the data in a user's objects, and copies it into a form that another process can load and compare."""

import logging
from collections import deque
from collections.abc import Hashable, Iterator, Mapping
from numbers import Number
from pathlib import PurePath
from types import ModuleType

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lockstep.lightning_api import pl

NUMERIC = (Tensor, np.ndarray, Number, np.bool_)
NUMERIC_KINDS = "biufc"  # of NumPy's dtypes: bool, signed, unsigned, float and complex
MAX_DEPTH = 12  # objects can refer to each other in a circle
MAX_ELEMENTS = 2**18  # of an array that is copied whole
SAMPLED_ELEMENTS = 2**16  # of a larger one, about

_DATA = (*NUMERIC, str, bytes, type(None))
_SEQUENCES = (list, tuple, deque)
# Their attributes are not looked at.
_OPAQUE = (type, ModuleType, PurePath, logging.Logger, pl.Trainer, pl.loggers.Logger, Metric, torch.optim.Optimizer)
# Those that torch and Lightning give a module. They include its parameters and buffers.
_BUILT_IN_ATTRIBUTES = {*vars(pl.LightningModule()), "_hparams_initial"}


def find_data(owner: object, name: str, seen: set[int]) -> Iterator[tuple[str, object]]:
    """Yield the tensors, numbers and text in an object's attributes, layers and helpers, apart from the state dict.

    Each comes with its spelling, such as `self.head.scores[0]` if `name` is "self". `seen` has the ids of the objects
    to leave out, and gains those that are visited.
    """
    is_indexed = isinstance(owner, (Mapping, *_SEQUENCES))
    for key, value in _parts(owner).items():
        spelling = f"{name}[{key!r}]" if is_indexed else f"{name}.{key}"
        if _is_data(value):
            yield spelling, value
        elif id(value) not in seen and not isinstance(value, (*_OPAQUE, Tensor)):
            seen.add(id(value))
            yield from find_data(value, spelling, seen)


def snapshot(value: object, depth: int = MAX_DEPTH) -> object:
    """Return a copy made of dicts, lists, NumPy arrays, numbers and text. Anything else gives its class name."""
    if isinstance(value, Tensor):
        tensor = value.detach().to_dense().cpu()
        if tensor.is_floating_point():
            tensor = tensor.double()  # NumPy has no bfloat16
        return _snapshot_of_array(tensor.numpy())
    if isinstance(value, np.ndarray):
        return _snapshot_of_array(value)
    if depth > 0:
        fields = _fields(value)
        if fields is not None:
            return {str(key): snapshot(field, depth - 1) for key, field in fields.items()}
        if isinstance(value, set):
            value = sorted(value, key=str)
        if isinstance(value, _SEQUENCES):
            return [snapshot(item, depth - 1) for item in value]
    if isinstance(value, _DATA):
        return value
    return type(value).__name__


def _snapshot_of_array(array: np.ndarray) -> object:
    """A copy, or for a large array its shape, its sum and an even sample."""
    if array.size <= MAX_ELEMENTS or array.dtype.kind not in NUMERIC_KINDS:
        return array.copy()
    stride = array.size // SAMPLED_ELEMENTS
    return [array.shape, array.sum(), array.reshape(-1)[::stride].copy()]


def _parts(owner: object) -> Mapping[Hashable, object]:
    """A container's items, or an object's attributes. For a module, its children and what the user's code has set."""
    if isinstance(owner, _SEQUENCES):
        return dict(enumerate(owner))
    parts = _fields(owner) or {}
    if not isinstance(owner, nn.Module):
        return parts
    own_parts = {key: value for key, value in parts.items() if key not in _BUILT_IN_ATTRIBUTES}
    own_parts.update(owner.named_children())
    return own_parts


def _fields(value: object) -> Mapping[Hashable, object] | None:
    """The named parts of a dict, a layer, a dataclass or a plain object. None for anything else."""
    if isinstance(value, Mapping):
        return value
    is_function = callable(value) and not isinstance(value, nn.Module)
    if is_function or isinstance(value, _OPAQUE):
        return None
    return getattr(value, "__dict__", None) or None


def _is_data(value: object) -> bool:
    """Whether it is numbers and text through and through, unlike a figure, a file or a layer."""
    if isinstance(value, Mapping):
        return all(map(_is_data, value.values()))
    if isinstance(value, (*_SEQUENCES, set)):
        return all(map(_is_data, value))
    return isinstance(value, _DATA) and not isinstance(value, nn.Parameter)
