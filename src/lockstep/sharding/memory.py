"""How tensors lie in their storages."""

from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage


class Geometry(NamedTuple):
    """A tensor's place in its storage, apart from the storage itself."""

    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, x: Tensor) -> "Geometry":
        return cls(x.dtype, int(x.storage_offset()), x.shape, x.stride())

    def within(self, storage: UntypedStorage) -> Tensor:
        """A tensor with this geometry on the given storage. It has a version counter of its own."""
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, self.offset, self.shape, self.strides)


def has_plain_memory(x: Tensor) -> bool:
    """Whether a storage and a `Geometry` say all about the tensor's values."""
    if type(x) not in (Tensor, torch.nn.Parameter) or x.layout != torch.strided:
        return False
    return not (x.is_nested or x.is_quantized or x.is_conj() or x.is_neg() or x._is_zerotensor())


def without_repeats(x: Tensor) -> Tensor:
    """A view with each element of an expanded tensor once. torch refuses to write to the expanded one."""
    if x.layout != torch.strided or 0 not in x.stride():
        return x
    index = [slice(1) if stride == 0 else slice(None) for stride in x.stride()]
    return x[tuple(index)]


def tensors_on(storage: UntypedStorage) -> int:
    """How many tensors use the storage."""
    return torch._C._storage_Use_Count(storage._cdata) - 1  # the storage's Python object counts too
