"""Moves the activations that would not fit on a GPU to host memory, until the backward pass needs them.

Whole storages move, and only once nothing but autograd holds them. Any earlier would free nothing, and a later write
would be missed. So weights stay where they are, and every tensor comes back with its strides.
"""

from typing import NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.autograd.graph import saved_tensors_hooks

from lockstep.sharding.memory import Geometry, has_plain_memory, tensors_on
from lockstep.sharding.tensor import natively

SHARE = 0.7  # of a GPU's memory. The rest is for the layer that runs, and for the backward pass.


def is_full(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    return torch.cuda.memory_allocated(device) > SHARE * torch.cuda.get_device_properties(device).total_memory


class _Memory:
    """The storage of some saved tensors, on their device or on the host."""

    def __init__(self, storage: UntypedStorage) -> None:
        self.storage = storage
        self.device = storage.device

    def to(self, device: torch.device) -> UntypedStorage:
        """Return the storage if it is on that device, and otherwise a copy there."""
        if device == self.storage.device:
            return self.storage
        as_bytes = Geometry(torch.uint8, 0, (self.storage.nbytes(),), (1,)).within(self.storage)
        return as_bytes.to(device).untyped_storage()


class _Saved(NamedTuple):
    """What autograd keeps in place of a tensor that it saves for the backward pass."""

    tensor: Tensor  # shares the original's version. It has no values if they are in `memory`.
    version: int
    memory: _Memory | None = None
    geometry: Geometry | None = None


def offloading() -> saved_tensors_hooks:
    """Return the context for a forward pass."""
    on_device: WeakValueDictionary[int, _Memory] = WeakValueDictionary()  # by the storage's id

    def move_to_host(device: torch.device) -> None:
        for key, memory in list(on_device.items()):
            if memory.device == device and not tensors_on(memory.storage):
                memory.storage = memory.to(torch.device("cpu"))
                del on_device[key]

    def pack(tensor: Tensor) -> _Saved:
        if not has_plain_memory(tensor):
            kept = tensor if tensor.grad_fn is None else tensor.detach()  # an output would keep its own node alive
            return _Saved(kept, _version(tensor))
        if is_full(tensor.device):
            move_to_host(tensor.device)
        storage = tensor.untyped_storage()
        memory = on_device.setdefault(id(storage), _Memory(storage))
        shell = tensor.detach()
        shell.data = tensor.new_empty(0)
        return _Saved(shell, tensor._version, memory, Geometry.of(tensor))

    return saved_tensors_hooks(pack, _unpack)


def _unpack(saved: _Saved) -> Tensor:
    # Autograd leaves this check to the hooks.
    if _version(saved.tensor) != saved.version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation: it is at "
            f"version {_version(saved.tensor)}; expected version {saved.version} instead."
        )
    if saved.memory is None or saved.geometry is None:
        return saved.tensor
    return saved.geometry.within(saved.memory.to(saved.memory.device))


def _version(tensor: Tensor) -> int:
    with natively():
        return tensor._version
