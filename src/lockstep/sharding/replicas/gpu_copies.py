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
    """Whole storages are copied, so that weights which lie side by side still do, as cuDNN's RNNs want them."""

    def __init__(self) -> None:
        self._copies: WeakKeyDictionary[UntypedStorage, dict[torch.device, Tensor]] = WeakKeyDictionary()
        self._current: set[tuple[int, torch.device]] = set()  # by the storage's id
        self._handed_out: list[Tensor] = []

    def on(self, weight: Tensor, device: torch.device) -> Tensor:
        """The weight's values on a device. As long as its storage is the same, so is the memory of the result."""
        if device == weight.device:
            return weight.detach()
        self.refresh(weight, device)
        return Geometry.of(weight).within(self._copies[weight.untyped_storage()][device].untyped_storage())

    def refresh(self, weight: Tensor, device: torch.device) -> None:
        self._handed_out.append(weight)
        storage = weight.untyped_storage()
        copies = self._copies.setdefault(storage, {})
        if not torch._C._is_cow_tensor(weight):  # type: ignore[attr-defined]
            self._current -= {(id(storage), each) for each in copies}
        if device in copies and (id(storage), device) in self._current:
            return
        original = torch.empty(0, dtype=torch.uint8, device=weight.device).set_(storage)
        if device not in copies:
            copies[device] = torch.empty_like(original, device=device)
        copies[device].resize_(len(original)).copy_(original)
        self._current.add((id(storage), device))
        _mark(weight)

    @contextmanager
    def only_read(self) -> Iterator[None]:
        """For a call that writes to none of the weights that it asks for."""
        start = len(self._handed_out)
        yield
        for weight in self._handed_out[start:]:
            _mark(weight)
        del self._handed_out[start:]

    def expire(self) -> None:
        """Call after each batch. Code that keeps a weight's address, as an optimizer might, leaves the mark on."""
        self._current.clear()
        self._handed_out.clear()


def _mark(weight: Tensor) -> None:
    # torch refuses memory that is not its own. Such a weight is never marked, and so is copied at each use.
    with suppress(RuntimeError), torch.no_grad():
        torch._lazy_clone(weight)
