"""Passes many tensors from a loader worker as one block of shared memory. torch's queue would open a file for each."""

import io
import pickle
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from lockstep.distributed import pickling
from lockstep.sharding.memory import has_plain_memory

ALIGNMENT = 64  # bytes

Value = TypeVar("Value")


class Packed(NamedTuple):
    """A value on its way from a worker to its rank."""

    pickled: bytes
    memory: Tensor | None  # the arrays and tensors that the pickle refers to, end to end
    sizes: list[int]  # of each of those, in bytes


def pack(value: Value) -> Value | Packed:
    """In a worker, return the value packed for `unpack`. Outside a worker, return the value itself."""
    if get_worker_info() is None:
        return value
    file = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    _Pickler(file, pickle.HIGHEST_PROTOCOL, buffer_callback=buffers.append).dump(value)
    if not buffers:
        return Packed(file.getvalue(), None, [])
    arrays = [np.frombuffer(each.raw(), np.uint8) for each in buffers]
    sizes = [len(array) for array in arrays]
    *starts, end = _offsets(sizes)
    storage = torch.UntypedStorage._new_shared(end + ALIGNMENT)  # never empty, even if all arrays are
    memory = torch.empty(0, dtype=torch.uint8).set_(storage)
    for start, array in zip(starts, arrays, strict=True):
        memory.numpy()[start : start + len(array)] = array
    return Packed(file.getvalue(), memory, sizes)


def unpack(value: object) -> Any:
    """Return the value that `pack` was given. Its arrays and tensors stay in the shared memory."""
    if not isinstance(value, Packed):
        return value
    buffers = []
    if value.memory is not None:
        memory = value.memory.numpy()
        *starts, _ = _offsets(value.sizes)
        buffers = [memory[start : start + size] for start, size in zip(starts, value.sizes, strict=True)]
    return pickle.loads(value.pickled, buffers=buffers)


def _offsets(sizes: list[int]) -> list[int]:
    """Return where each buffer starts, and last where the block ends."""
    padded_sizes = [size + -size % ALIGNMENT for size in sizes]
    return list(accumulate(padded_sizes, initial=0))


class _Pickler(pickling.Pickler):
    """Gives a tensor's memory as an array, which pickle then passes out of band, as a buffer."""

    def reducer_override(self, value: object) -> pickling.Reduction:
        if type(value) is Tensor and has_plain_memory(value) and value.is_cpu and value.numel() > 1:
            flat = value.detach().contiguous().view(-1)
            return _tensor_in, (flat.view(torch.uint8).numpy(), value.dtype, tuple(value.shape))
        return super().reducer_override(value)


def _tensor_in(memory: np.ndarray, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return torch.from_numpy(memory).view(dtype).view(shape)
