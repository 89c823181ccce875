"""Turns the objects that ranks and loader workers send into bytes."""

import hmac
import io
import pickle
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from torch import Tensor

from lockstep.messages import UsageError

SIGNATURE_BYTES = 32

Reduction = tuple[Callable[..., object], tuple[object, ...]]  # as from `__reduce__`: a function, and its arguments


def pickled(value: object) -> bytes:
    """As `pickle.dumps`, with this module's `Pickler` and no signature."""
    buffer = io.BytesIO()
    Pickler(buffer, pickle.HIGHEST_PROTOCOL).dump(value)
    return buffer.getvalue()


def dumps(value: object, key: bytes = b"") -> memoryview:
    """Pickle a value and sign it with `key`, for `loads` in another rank of the same program."""
    content = bytearray(pickled(value))
    content += hmac.digest(key, content, "sha256")
    return memoryview(content)


def loads(data: bytes | memoryview, key: bytes = b"") -> Any:
    """Unpickle what `dumps` made, but only if it was signed with the same key. See Note [Strangers]."""
    message = memoryview(data)
    content = message[:-SIGNATURE_BYTES]
    signature = message[-SIGNATURE_BYTES:]
    if not hmac.compare_digest(hmac.digest(key, content, "sha256"), signature):
        raise UsageError(
            "A message was not signed with this job's secret, so it was not opened. If the nodes share no home "
            "folder, set LOCKSTEP_SECRET to the same random text on each. Otherwise a stranger may have sent it."
        )
    return pickle.loads(content)


class Pickler(pickle.Pickler):
    """Sends a tensor as its own bytes, and also takes classes and functions that cannot be imported.

    torch's own pickling writes the whole storage of a view, and names the sender's GPU.
    """

    def reducer_override(self, value: object) -> Reduction:
        """Say how the receiver rebuilds `value`. NotImplemented leaves that to pickle."""
        if isinstance(value, Tensor):
            return _reduce_tensor(value)
        if isinstance(value, type) and value.__module__ != "builtins" and not _is_importable(value):
            return _find_class, (value.__bases__[0], _describe_class(value))
        if type(value) is FunctionType and not _is_importable(value):
            return pickle.loads, (cloudpickle.dumps(value),)
        return NotImplemented


def _reduce_tensor(tensor: Tensor) -> Reduction:
    if tensor.is_sparse:
        return _rebuild_sparse, (tensor._indices(), tensor._values(), tuple(tensor.shape), tensor.is_coalesced())
    if tensor.layout != torch.strided:
        return NotImplemented
    is_subclass = type(tensor) not in (Tensor, torch.nn.Parameter)
    if is_subclass and tensor.is_cpu:  # it keeps its class, such as torchvision's Image
        return NotImplemented
    contiguous = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
    data = contiguous.view(-1).view(torch.uint8).numpy().tobytes()
    return _rebuild_tensor, (data, tensor.dtype, tuple(tensor.shape), tensor.is_cuda)


def _rebuild_tensor(data: bytes, dtype: torch.dtype, shape: tuple[int, ...], on_gpu: bool) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype)
    tensor.view(-1).view(torch.uint8).numpy()[:] = np.frombuffer(data, np.uint8)
    return tensor.cuda() if on_gpu else tensor


def _rebuild_sparse(indices: Tensor, values: Tensor, shape: tuple[int, ...], coalesced: bool) -> Tensor:
    return torch.sparse_coo_tensor(indices, values, shape, is_coalesced=coalesced, check_invariants=False)


def _is_importable(definition: type | FunctionType) -> bool:
    """Whether its module and name lead back to it, which is how pickle finds a class or a function."""
    found: object = sys.modules.get(definition.__module__)
    for name in definition.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is definition


class _ClassDescription(NamedTuple):
    """What tells a class from the other subclasses of its base."""

    name: str
    module: str
    fields: tuple[str, ...] | None  # of a namedtuple


def _describe_class(cls: type) -> _ClassDescription:
    return _ClassDescription(cls.__qualname__, cls.__module__, getattr(cls, "_fields", None))


def _find_class(base: type, description: _ClassDescription) -> type:
    """Find this rank's twin of a class from a function or a notebook's cell. It runs the same code, so it has one."""
    candidates: list[type] = type.__subclasses__(base)
    for candidate in reversed(candidates):  # the newest definition first
        if candidate.__qualname__ == description.name and _describe_class(candidate) == description:
            return candidate
    raise UsageError(
        f"Another rank sent a {description.name}, a class that this rank has not defined. "
        "Define it outside the step, at the top of a module."
    )
