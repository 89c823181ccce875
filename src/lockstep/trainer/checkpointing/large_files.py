"""Writes and reads a checkpoint without holding all its tensors in memory. The file is an ordinary one of torch's."""

import mmap
import pickle
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor, UntypedStorage

from lockstep import trees

Checkpoint = dict[str, Any]  # as Lightning has it. Any hook may add entries.
_READ_ONCE = ("state_dict", "optimizer_states")  # the entries that a run copies from, and does not keep


class Pending:
    """Tensors that are made when their turn comes to be written. A checkpoint holds stand-ins for them."""

    _archive: torch._C.PyTorchFileWriter  # while it saves

    def __init__(self) -> None:
        self._makers: dict[int, Callable[[], Tensor]] = {}  # by the address of the stand-in

    def stand_in(self, like: Tensor, make: Callable[[], Tensor]) -> Tensor:
        """Return a stand-in of the shape and dtype of `like`. `make` gives the real tensor, contiguous and on the CPU.

        A stand-in's memory is never touched, so the system never provides it.
        """
        if not like.numel():
            return make()
        untouched = mmap.mmap(-1, like.numel() * like.element_size(), flags=mmap.MAP_PRIVATE)
        tensor = torch.frombuffer(untouched, dtype=like.dtype).view(like.shape)
        self._makers[tensor.data_ptr()] = make
        return tensor

    def save(self, checkpoint: Checkpoint, file: BinaryIO) -> None:
        """As `torch.save`, which has no hook between two tensors. So this object takes the place of its archive."""
        with torch.serialization._open_zipfile_writer(file) as self._archive:
            torch.serialization._save(checkpoint, self, pickle, torch.serialization.DEFAULT_PROTOCOL, False)

    def write_record(self, name: str, content: UntypedStorage | bytes | str, size: int) -> None:
        """torch calls this for each entry of the archive."""
        if isinstance(content, UntypedStorage) and content.data_ptr() in self._makers:
            make = self._makers[content.data_ptr()]
            content = make().untyped_storage()
        self._archive.write_record(name, content, size)  # type: ignore[arg-type]


def load_mapped(path: str | Path, weights_only: bool | None = True) -> Checkpoint:
    """As `torch.load` to the CPU, but the weights and the optimizers' state are read from the file as they are used.

    Copy what you keep of those. Any of them keeps all that has been read in memory.
    """
    can_map = zipfile.is_zipfile(path)  # torch's old format cannot be mapped
    checkpoint = torch.load(path, map_location="cpu", weights_only=weights_only, mmap=can_map)
    if isinstance(checkpoint, dict) and "state_dict" in checkpoint:
        kept = {key: value for key, value in checkpoint.items() if key not in _READ_ONCE}
        checkpoint.update(trees.map_leaves(Tensor, copy_out, kept, is_leaf=is_opaque))
    return checkpoint


def is_opaque(value: object) -> bool:
    """Whether a walk over a checkpoint leaves this closed. Hyperparameters may be of a class that raises when read."""
    return not isinstance(value, dict | list | tuple)


def copy_out(tensor: Tensor) -> Tensor:
    """Return a copy with memory of its own. Not by `deepcopy`, which would copy all of a storage that it shares."""
    copied = tensor.detach().clone()
    if isinstance(tensor, torch.nn.Parameter):
        return torch.nn.Parameter(copied, tensor.requires_grad)
    return copied.requires_grad_(tensor.requires_grad)
