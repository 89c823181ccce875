"""Passes many tensors from a loader worker as one block of shared memory. torch's queue would open a file for each."""

import io
import pickle
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from lockstep.distributed import pickling
from lockstep.sharding.memory import has_plain_memory

ALIGNMENT = 64  # bytes


class Packed(NamedTuple):
    pickled: bytes
    memory: Tensor | None  # the arrays and tensors that the pickle refers to, end to end
    sizes: list[int]


def packed(value: Any) -> Any:
    """Outside a worker, the value itself."""
    if get_worker_info() is None:
        return value
    file = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    _Pickler(file, pickle.HIGHEST_PROTOCOL, buffer_callback=buffers.append).dump(value)
    if not buffers:
        return Packed(file.getvalue(), None, [])
    arrays = [np.frombuffer(each.raw(), np.uint8) for each in buffers]
    sizes = [len(array) for array in arrays]
    starts = _starts(sizes)
    memory = torch.empty(0, dtype=torch.uint8).set_(torch.UntypedStorage._new_shared(starts[-1] + ALIGNMENT))
    for start, array in zip(starts, arrays, strict=False):
        memory.numpy()[start : start + len(array)] = array
    return Packed(file.getvalue(), memory, sizes)


def unpacked(value: Any) -> Any:
    """Its arrays and tensors stay in the shared memory."""
    if not isinstance(value, Packed):
        return value
    memory = np.empty(0) if value.memory is None else value.memory.numpy()
    buffers = [memory[start : start + size] for start, size in zip(_starts(value.sizes), value.sizes, strict=False)]
    return pickle.loads(value.pickled, buffers=buffers)


def _starts(sizes: list[int]) -> list[int]:
    return list(accumulate((size + -size % ALIGNMENT for size in sizes), initial=0))


class _Pickler(pickling.Pickler):
    """Gives a tensor's memory as an array, which pickle then leaves out."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Tensor and has_plain_memory(value) and value.is_cpu and value.numel() > 1:
            flat = value.detach().contiguous().view(-1)
            return _tensor_in, (flat.view(torch.uint8).numpy(), value.dtype, tuple(value.shape))
        return super().reducer_override(value)


def _tensor_in(memory: np.ndarray, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return torch.from_numpy(memory).view(dtype).view(shape)
