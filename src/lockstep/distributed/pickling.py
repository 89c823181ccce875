"""Turns the objects that ranks send each other into bytes."""

import io
import pickle
import sys
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lockstep.messages import UsageError

ALIGNMENT = 16  # bytes, the size of the widest number


def dumps(value: Any) -> memoryview:
    """For `pickle.loads` in another rank of the same program."""
    buffer = io.BytesIO()
    _Pickler(buffer, pickle.HIGHEST_PROTOCOL).dump(value)
    return buffer.getbuffer()


def dumps_apart(value: Any, device: torch.device) -> tuple[bytes, Tensor]:
    """The value without its tensors on this device, and their bytes, which stay there. For `loads_apart`."""
    buffer = io.BytesIO()
    pickler = _ApartPickler(buffer, device)
    pickler.dump(value)
    return buffer.getvalue(), torch.cat(pickler.pieces)


def loads_apart(data: bytes, flat: Tensor) -> Any:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            found = super().find_class(module, name)
            return partial(_piece, flat) if found is _piece else found

    return Unpickler(io.BytesIO(data)).load()


class _Pickler(pickle.Pickler):
    """Sends tensors as plain bytes. torch's own pickling is slow, and would put them on the sender's GPU."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and value.__module__ != "builtins" and not _is_importable(value):
            return _class_like, (value.__bases__[0], _description(value))
        if isinstance(value, Tensor) and value.is_sparse:
            return _sparse, (value._indices(), value._values(), tuple(value.shape), value.is_coalesced())
        if not isinstance(value, Tensor) or value.layout != torch.strided:
            return NotImplemented
        flat = torch.empty(value.shape, dtype=value.dtype).copy_(value.detach()).view(-1)
        return _tensor, (flat.view(torch.uint8).numpy().tobytes(), value.dtype, tuple(value.shape), value.is_cuda)


class _ApartPickler(_Pickler):
    """Collects the bytes of the tensors on one device, and pickles only where they lie."""

    def __init__(self, buffer: io.BytesIO, device: torch.device) -> None:
        super().__init__(buffer, pickle.HIGHEST_PROTOCOL)
        self._padding = torch.zeros(ALIGNMENT, dtype=torch.uint8, device=device)
        self.pieces, self._length = [self._padding[:0]], 0

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or value.layout != torch.strided or value.device != self._padding.device:
            return super().reducer_override(value)
        flat = torch.empty(value.shape, dtype=value.dtype, device=value.device).copy_(value.detach()).view(-1)
        start, gap = self._length, -flat.nbytes % ALIGNMENT
        self.pieces += [flat.view(torch.uint8), self._padding[:gap]]
        self._length += flat.nbytes + gap
        return _piece, (start, start + flat.nbytes, value.dtype, tuple(value.shape))


def _piece(flat: Tensor, start: int, stop: int, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return flat[start:stop].view(dtype).view(shape).clone()  # a view would keep all ranks' bytes alive


def _tensor(data: bytes, dtype: torch.dtype, shape: tuple[int, ...], on_gpu: bool) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype)
    tensor.view(-1).view(torch.uint8).numpy()[:] = np.frombuffer(data, np.uint8)
    return tensor.cuda() if on_gpu else tensor


def _sparse(indices: Tensor, values: Tensor, shape: tuple[int, ...], coalesced: bool) -> Tensor:
    return torch.sparse_coo_tensor(indices, values, shape, is_coalesced=coalesced, check_invariants=False)


def _is_importable(kind: type) -> bool:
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
