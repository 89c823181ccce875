"""A copy of a checkpoint in one block of the host's memory, which a thread can write while training goes on."""

import ctypes
import io
import mmap
import pickle
from typing import Generic, TypeGuard, TypeVar

import torch
from torch import Tensor, UntypedStorage

ALIGNMENT = 64  # bytes

T = TypeVar("T")
_Address = tuple[torch.device, int, int]  # of a storage: its device, its first byte and its size


class CheckpointCopier(Generic[T]):
    """Takes a checkpoint apart into its tensors' storages and a pickle of the rest. Tied weights stay tied."""

    def __init__(self, checkpoint: T) -> None:
        self._structure = io.BytesIO()
        pickler = _Pickler(self._structure)
        pickler.dump(checkpoint)
        self._tensors = pickler.tensors
        self._storages = {_address(tensor): tensor.untyped_storage() for tensor in self._tensors}
        self._offsets: dict[_Address, int] = {}
        self.size = ALIGNMENT  # of the block that it needs, which cannot be empty
        for address, storage in self._storages.items():
            self._offsets[address] = self.size
            padding = -storage.nbytes() % ALIGNMENT
            self.size += storage.nbytes() + padding

    def copy_into(self, block: mmap.mmap) -> T:
        """Return the copy, whose tensors lie in `block`."""
        copies = {}
        for address, storage in self._storages.items():
            room = torch.frombuffer(block, dtype=torch.uint8, count=storage.nbytes(), offset=self._offsets[address])
            copies[address] = room.untyped_storage()
            if storage.device.type == "cpu":  # torch's threads would wait for each other at every tensor
                ctypes.memmove(room.data_ptr(), storage.data_ptr(), storage.nbytes())
            else:
                copies[address].copy_(storage)
        self._structure.seek(0)
        return _Unpickler(self._structure, self._tensors, copies).load()


class _Pickler(pickle.Pickler):
    """Writes a plain tensor as its index in `tensors`."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []

    def persistent_id(self, value: object) -> int | None:
        if not _is_only_memory(value):
            return None
        self.tensors.append(value)
        return len(self.tensors) - 1


class _Unpickler(pickle.Unpickler):
    """Reads such an index as the same view of the storage's copy."""

    def __init__(self, file: io.BytesIO, tensors: list[Tensor], copies: dict[_Address, UntypedStorage]) -> None:
        super().__init__(file)
        self._tensors = tensors
        self._copies = copies

    def persistent_load(self, index: int) -> Tensor:
        original = self._tensors[index]
        storage = self._copies[_address(original)]
        view = torch.empty(0, dtype=original.dtype, device="cpu")
        return view.set_(storage, original.storage_offset(), original.size(), original.stride())


def _is_only_memory(value: object) -> TypeGuard[Tensor]:
    """Whether it is a tensor and no more than a view of a storage. Any other is pickled, which copies it too."""
    if type(value) is not Tensor or value.layout != torch.strided or value.is_nested or not value.numel():
        return False
    if value.is_meta or value.is_quantized or value.is_conj() or value.is_neg():
        return False
    return not value.requires_grad and not vars(value)


def _address(tensor: Tensor) -> _Address:
    storage = tensor.untyped_storage()
    return tensor.device, storage.data_ptr(), storage.nbytes()
