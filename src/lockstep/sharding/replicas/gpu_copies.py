"""The weights' copies on the other GPUs of a process, for `dp`.

A copy is made once for each batch, and again if the weight is written to meanwhile. Its version does not tell that:
fused optimizers, `.data` and custom kernels leave it alone. But torch can mark a storage as copy-on-write, and takes
the mark off when anything asks for the memory's address in order to write. With no second owner, nothing is copied.
Some kernels ask so only to read, so the mark is put back after a call that is known to read.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from lockstep.sharding.memory import Geometry


class GpuCopies:
    """Keeps a copy of each weight on each GPU that asks for it.

    Whole storages are copied, so that weights which lie side by side still do, as cuDNN's RNNs want them.
    """

    def __init__(self) -> None:
        self._copies: WeakKeyDictionary[UntypedStorage, dict[torch.device, Tensor]] = WeakKeyDictionary()
        self._up_to_date: set[tuple[int, torch.device]] = set()  # the storage's id, and the copy's device
        self._handed_out: list[Tensor] = []  # the weights that have been asked for, in order

    def on(self, weight: Tensor, device: torch.device) -> Tensor:
        """Return the weight's values on a device. As long as its storage is the same, so is the result's memory."""
        if device == weight.device:
            return weight.detach()
        self.refresh(weight, device)
        copy = self._copies[weight.untyped_storage()][device]
        return Geometry.of(weight).within(copy.untyped_storage())

    def refresh(self, weight: Tensor, device: torch.device) -> None:
        """Copy the weight's storage to the device, unless the copy there is up to date."""
        self._handed_out.append(weight)
        storage = weight.untyped_storage()
        copies = self._copies.setdefault(storage, {})
        may_have_changed = not torch._C._is_cow_tensor(weight)  # type: ignore[attr-defined]
        if may_have_changed:
            self._up_to_date -= {(id(storage), each) for each in copies}
        if device in copies and (id(storage), device) in self._up_to_date:
            return
        storage_bytes = torch.empty(0, dtype=torch.uint8, device=weight.device).set_(storage)
        if device not in copies:
            copies[device] = torch.empty_like(storage_bytes, device=device)
        copies[device].resize_(len(storage_bytes)).copy_(storage_bytes)
        self._up_to_date.add((id(storage), device))
        _mark_unchanged(weight)

    @contextmanager
    def only_read(self) -> Iterator[None]:
        """Wrap a call that writes to none of the weights that it asks for. They get their marks back afterwards."""
        start = len(self._handed_out)
        yield
        for weight in self._handed_out[start:]:
            _mark_unchanged(weight)
        del self._handed_out[start:]

    def expire(self) -> None:
        """Call after each batch. Code that keeps a weight's address, as an optimizer might, can write past the mark."""
        self._up_to_date.clear()
        self._handed_out.clear()


def _mark_unchanged(weight: Tensor) -> None:
    """Mark the weight's storage as copy-on-write."""
    # torch refuses memory that is not its own. Such a weight is never marked, and so is copied at each use.
    with suppress(RuntimeError), torch.no_grad():
        torch._lazy_clone(weight)
