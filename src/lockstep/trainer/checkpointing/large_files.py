"""Writes and reads a checkpoint without holding all its tensors in memory. The file is an ordinary one of torch's."""

import copy
import mmap
import pickle
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

Place = tuple[object, ...]  # the keys and indices that lead to a value
_READ_ONCE = ("state_dict", "optimizer_states")  # the entries that a run copies from, and does not keep


class Pending:
    """Tensors that are made when their turn comes to be written. A checkpoint holds stand-ins for them."""

    def __init__(self) -> None:
        self._makers: dict[int, Callable[[], Tensor]] = {}  # by the address of the stand-in
        self._archive: Any = None

    def stand_in(self, like: Tensor, make: Callable[[], Tensor]) -> Tensor:
        """Its memory is never touched, so the system never provides it. `make` gives a contiguous tensor on the CPU."""
        if not like.numel():
            return make()
        untouched = mmap.mmap(-1, like.numel() * like.element_size(), flags=mmap.MAP_PRIVATE)
        tensor = torch.frombuffer(untouched, dtype=like.dtype).view(like.shape)
        self._makers[tensor.data_ptr()] = make
        return tensor

    def save(self, checkpoint: dict[str, Any], file: BinaryIO) -> None:
        """As `torch.save`, which has no hook between two tensors. So this object takes the place of its archive."""
        with torch.serialization._open_zipfile_writer(file) as self._archive:
            torch.serialization._save(checkpoint, self, pickle, torch.serialization.DEFAULT_PROTOCOL, False)

    def write_record(self, name: str, content: Any, size: int) -> None:
        if isinstance(content, torch.UntypedStorage) and content.data_ptr() in self._makers:
            content = self._makers[content.data_ptr()]().untyped_storage()
        self._archive.write_record(name, content, size)


def load_mapped(path: str | Path, weights_only: bool | None = True) -> Any:
    """As `torch.load` to the CPU, but the weights and the optimizers' state are read from the file as they are used.

    Copy what you keep of those. Any of them keeps all that has been read in memory.
    """
    can_map = zipfile.is_zipfile(path)  # torch's old format cannot be mapped
    checkpoint = torch.load(path, map_location="cpu", weights_only=weights_only, mmap=can_map)
    if isinstance(checkpoint, dict) and "state_dict" in checkpoint:
        kept = {key: value for key, value in checkpoint.items() if key not in _READ_ONCE}
        checkpoint.update(map_tensors(kept, lambda tensor, _: copy_out(tensor)))
    return checkpoint


def copy_out(tensor: Tensor) -> Tensor:
    """Not `deepcopy`, which would copy the whole of a storage that the tensor is a part of."""
    copied = tensor.detach().clone()
    if isinstance(tensor, torch.nn.Parameter):
        return torch.nn.Parameter(copied, tensor.requires_grad)
    return copied.requires_grad_(tensor.requires_grad)


def map_tensors(value: Any, function: Callable[[Tensor, Place], Any], place: Place = ()) -> Any:
    """A copy with the function applied to each tensor. A state dict keeps its `_metadata`, which loading needs."""
    if isinstance(value, Tensor):
        return function(value, place)
    if type(value) in (list, tuple):
        return type(value)(map_tensors(item, function, (*place, at)) for at, item in enumerate(value))
    if isinstance(value, dict):
        value = copy.copy(value)
        for key, item in value.items():
            value[key] = map_tensors(item, function, (*place, key))
    return value
