"""Checkpoints that are written whole or not at all, and checked when they are read."""

import ctypes
import io
import mmap
import pickle
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from lockstep.files import check_archive, replacing, within_memory
from lockstep.lightning_api import pl
from lockstep.trainer.checkpointing.large_files import Pending, load_mapped

ALIGNMENT = 64  # bytes

Write = Callable[[dict[str, Any], Path, Pending | None], None]


class AtomicCheckpointIO(pl.plugins.TorchCheckpointIO):
    """The strategies' default. A path with a protocol, such as s3://, is left to Lightning."""

    _write_later: Write | None = None  # see `BackgroundWriter.taking_over`

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        if "://" in str(path) or storage_options is not None:
            return super().save_checkpoint(checkpoint, path, storage_options)
        (self._write_later or _write)(checkpoint, Path(path), None)

    def save_pending(self, checkpoint: dict[str, Any], path: str | Path, pending: Pending) -> None:
        """For a local path, and a checkpoint with stand-ins. They are all written when this returns."""
        (self._write_later or _write)(checkpoint, Path(path), pending)

    def load_checkpoint(self, path: str | Path, *args: Any, **kwargs: Any) -> dict[str, Any]:
        check_archive(path)
        with within_memory(f"the checkpoint {path}"):
            return super().load_checkpoint(path, *args, **kwargs)

    def load_mapped(self, path: str | Path, weights_only: bool | None) -> dict[str, Any]:
        """For a local path. See `large_files.load_mapped`."""
        check_archive(path)
        with within_memory(f"the checkpoint {path}"):
            return load_mapped(path, weights_only)


class BackgroundWriter:
    """Writes checkpoints on a thread, in order, so that training pauses only while they are copied.

    Each file has one block of memory for that, since to touch new memory takes longer than the copy. So a file's next
    copy waits for its last write. After a failed write no other is tried.
    """

    def __init__(self) -> None:
        self._thread: ThreadPoolExecutor | None = None
        self._writes: dict[Path, Future] = {}
        self._blocks: dict[Path, mmap.mmap] = {}
        self._failed = False

    def __reduce__(self) -> tuple:
        return BackgroundWriter, ()  # a Trainer can be pickled, and a thread cannot

    @contextmanager
    def taking_over(self, plugin: Any, path: Path, around: AbstractContextManager) -> Iterator[None]:
        """For one `trainer.save_checkpoint(path)`. The write happens inside `around`."""

        def write_now(checkpoint: dict[str, Any], pending: Pending | None) -> None:
            self.wait()
            with around:
                _write(checkpoint, path, pending)

        def write_later(checkpoint: dict[str, Any], target: Path, pending: Pending | None) -> None:
            if target != path:  # a hook saves a file of its own, and expects to find it
                return _write(checkpoint, target, pending)
            if pending is not None:  # the point of which is that there is no copy
                return write_now(checkpoint, pending)
            if path in self._writes:
                self._writes[path].exception()
            self.check()
            snapshot = _Snapshot(checkpoint)
            if len(self._blocks.get(path, b"")) < snapshot.size:
                self._blocks.pop(path, None)
                if 2 * snapshot.size > psutil.virtual_memory().available:  # a pause is better than to be killed
                    return write_now(checkpoint, None)
                self._blocks[path] = mmap.mmap(-1, snapshot.size)  # shared, so that a fork does not copy it
            self._thread = self._thread or ThreadPoolExecutor(1, "checkpoints")
            self._writes[path] = self._thread.submit(self._write, snapshot.copy_into(self._blocks[path]), path, around)

        if isinstance(plugin, AtomicCheckpointIO):
            plugin._write_later = write_later
            try:
                yield
            finally:
                del plugin._write_later
        else:  # a user's own plugin writes as it likes
            with around:
                yield

    def _write(self, checkpoint: dict[str, Any], path: Path, around: AbstractContextManager) -> None:
        if not self._failed:
            self._failed = True
            with around:
                _write(checkpoint, path)
            self._failed = False

    def check(self) -> None:
        """Raises the error of a write that has failed, once."""
        for path in [path for path, write in self._writes.items() if write.done()]:
            self._writes.pop(path).result()

    def wait(self) -> None:
        """Until all is on the disk."""
        if self._thread is not None:
            self._thread.shutdown()
        self._thread, self._failed = None, False
        self.check()

    def close(self) -> None:
        self._blocks.clear()
        self.wait()


def _write(checkpoint: dict[str, Any], path: Path, pending: Pending | None = None) -> None:
    with replacing(path) as file:
        try:
            if pending is None:
                torch.save(checkpoint, file)
            else:
                pending.save(checkpoint, file)
        except RuntimeError as error:  # torch reports a full disk as a corrupt archive
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


class _Snapshot:
    """Takes a checkpoint apart, to copy it into one block of the host's memory. Tied weights stay tied."""

    def __init__(self, checkpoint: dict[str, Any]) -> None:
        tensors: list[Tensor] = []

        class Pickler(pickle.Pickler):
            def persistent_id(self, value: Any) -> int | None:
                if not _is_only_memory(value):
                    return None
                tensors.append(value)
                return len(tensors) - 1

        self._structure, self._tensors = io.BytesIO(), tensors
        Pickler(self._structure).dump(checkpoint)
        self._storages = {_address(tensor): tensor.untyped_storage() for tensor in tensors}
        sizes = (storage.nbytes() + -storage.nbytes() % ALIGNMENT for storage in self._storages.values())
        *self._starts, self.size = accumulate(sizes, initial=ALIGNMENT)  # a block cannot be empty

    def copy_into(self, block: mmap.mmap) -> dict[str, Any]:
        tensors, copies = self._tensors, {}
        for (address, storage), start in zip(self._storages.items(), self._starts, strict=True):
            room = torch.frombuffer(block, dtype=torch.uint8, count=storage.nbytes(), offset=start)
            copies[address] = room.untyped_storage()
            if storage.device.type == "cpu":  # torch's threads would wait for each other at every tensor
                ctypes.memmove(room.data_ptr(), storage.data_ptr(), storage.nbytes())
            else:
                copies[address].copy_(storage)

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, number: int) -> Tensor:
                tensor = tensors[number]
                place = tensor.storage_offset(), tensor.size(), tensor.stride()
                return torch.empty(0, dtype=tensor.dtype, device="cpu").set_(copies[_address(tensor)], *place)

        self._structure.seek(0)
        copy = Unpickler(self._structure).load()
        tensors.clear()  # the classes above last until the collector runs, and must not keep any memory
        copies.clear()
        return copy


def _is_only_memory(value: Any) -> bool:
    """Whether a tensor is no more than a view of a storage. Any other is pickled, which copies it too."""
    if type(value) is not Tensor or value.layout != torch.strided or value.is_nested or not value.numel():
        return False
    return not any(
        (value.is_meta, value.is_quantized, value.is_conj(), value.is_neg(), value.requires_grad, vars(value))
    )


def _address(tensor: Tensor) -> tuple:
    storage = tensor.untyped_storage()
    return tensor.device, storage.data_ptr(), storage.nbytes()
