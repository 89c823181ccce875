"""Turns the objects that ranks and loader workers send into bytes."""

import hmac
import io
import pickle
import sys
from functools import reduce
from types import FunctionType
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor

from lockstep.messages import UsageError

SIGNATURE = 32  # bytes


def pickled(value: Any) -> bytes:
    buffer = io.BytesIO()
    Pickler(buffer, pickle.HIGHEST_PROTOCOL).dump(value)
    return buffer.getvalue()


def dumps(value: Any, key: bytes = b"") -> memoryview:
    """For `loads` in another rank of the same program."""
    content = bytearray(pickled(value))
    content += hmac.digest(key, content, "sha256")
    return memoryview(content)


def loads(data: Any, key: bytes = b"") -> Any:
    """Only what was signed with the same key. See Note [Strangers]."""
    content, signature = memoryview(data)[:-SIGNATURE], memoryview(data)[-SIGNATURE:]
    if not hmac.compare_digest(hmac.digest(key, content, "sha256"), signature):
        raise UsageError(
            "A message was not signed with this job's secret, so it was not opened. If the nodes share no home "
            "folder, set LOCKSTEP_SECRET to the same random text on each. Otherwise a stranger may have sent it."
        )
    return pickle.loads(content)


class Pickler(pickle.Pickler):
    """Sends a tensor's bytes. torch's own pickling writes all that a view is of, and names the sender's GPU."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and value.__module__ != "builtins" and not _is_importable(value):
            return _class_like, (value.__bases__[0], _description(value))
        if type(value) is FunctionType and not _is_importable(value):
            return pickle.loads, (cloudpickle.dumps(value),)
        if isinstance(value, Tensor) and value.is_sparse:
            return _sparse, (value._indices(), value._values(), tuple(value.shape), value.is_coalesced())
        if not isinstance(value, Tensor) or value.layout != torch.strided:
            return NotImplemented
        if type(value) not in (Tensor, torch.nn.Parameter) and value.is_cpu:  # torchvision's Image, for one, stays one
            return NotImplemented
        flat = torch.empty(value.shape, dtype=value.dtype).copy_(value.detach()).view(-1)
        return _tensor, (flat.view(torch.uint8).numpy().tobytes(), value.dtype, tuple(value.shape), value.is_cuda)


def _tensor(data: bytes, dtype: torch.dtype, shape: tuple[int, ...], on_gpu: bool) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype)
    tensor.view(-1).view(torch.uint8).numpy()[:] = np.frombuffer(data, np.uint8)
    return tensor.cuda() if on_gpu else tensor


def _sparse(indices: Tensor, values: Tensor, shape: tuple[int, ...], coalesced: bool) -> Tensor:
    return torch.sparse_coo_tensor(indices, values, shape, is_coalesced=coalesced, check_invariants=False)


def _is_importable(kind: type | FunctionType) -> bool:
    path = kind.__qualname__.split(".")
    return reduce(lambda owner, name: getattr(owner, name, None), path, sys.modules.get(kind.__module__)) is kind


def _description(kind: type) -> tuple:
    return kind.__qualname__, kind.__module__, getattr(kind, "_fields", None)


def _class_like(base: type, description: tuple) -> type:
    """For a class from a function or a notebook's cell. This rank runs the same code, so it has defined one too."""
    kinds: list[type] = type.__subclasses__(base)
    for kind in reversed(kinds):
        if kind.__qualname__ == description[0] and _description(kind) == description:
            return kind
    raise UsageError(
        f"Another rank sent a {description[0]}, a class that this rank has not defined. "
        "Define it outside the step, at the top of a module."
    )
