"""Checkpoints that are written whole or not at all, at once or on a thread, and checked when they are read."""

import mmap
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch

from lockstep.files import check_archive, replacing, within_memory
from lockstep.lightning_api import pl
from lockstep.trainer.checkpointing.copier import CheckpointCopier
from lockstep.trainer.checkpointing.large_files import Checkpoint, Pending, load_mapped

Write = Callable[[Checkpoint, Path, Pending | None], None]
_Around = AbstractContextManager[object]


class AtomicCheckpointIO(pl.plugins.TorchCheckpointIO):
    """The strategies' default. A path with a protocol, such as s3://, is left to Lightning."""

    _write_later: Write | None = None  # see `BackgroundWriter.taking_over`

    def save_checkpoint(self, checkpoint: Checkpoint, path: str | Path, storage_options: object = None) -> None:
        if "://" in str(path) or storage_options is not None:
            super().save_checkpoint(checkpoint, path, storage_options)
        else:
            self._save(checkpoint, Path(path), None)

    def save_pending(self, checkpoint: Checkpoint, path: str | Path, pending: Pending) -> None:
        """For a local path, and a checkpoint with stand-ins. They are all written when this returns."""
        self._save(checkpoint, Path(path), pending)

    def _save(self, checkpoint: Checkpoint, path: Path, pending: Pending | None) -> None:
        if self._write_later is None:
            _write(checkpoint, path, pending)
        else:
            self._write_later(checkpoint, path, pending)

    def load_checkpoint(self, path: str | Path, *args: Any, **kwargs: Any) -> Checkpoint:
        check_archive(path)
        with within_memory(f"the checkpoint {path}"):
            return super().load_checkpoint(path, *args, **kwargs)

    def load_mapped(self, path: str | Path, weights_only: bool | None) -> Checkpoint:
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
        self._writes: dict[Path, Future[None]] = {}
        self._blocks: dict[Path, mmap.mmap] = {}
        self._failed = False

    def __reduce__(self) -> tuple[type["BackgroundWriter"], tuple[()]]:
        return BackgroundWriter, ()  # a Trainer can be pickled, and a thread cannot

    @contextmanager
    def taking_over(self, plugin: pl.plugins.CheckpointIO, path: Path, around: _Around) -> Iterator[None]:
        """Wraps one `trainer.save_checkpoint(path)`. The write happens inside `around`, whenever that is."""
        if not isinstance(plugin, AtomicCheckpointIO):  # a user's own plugin writes as it likes
            with around:
                yield
            return
        plugin._write_later = partial(self._save, path, around)
        try:
            yield
        finally:
            del plugin._write_later

    def check(self) -> None:
        """Raise the error of a write that has failed, once."""
        finished = [path for path, write in self._writes.items() if write.done()]
        for path in finished:
            self._writes.pop(path).result()

    def wait(self) -> None:
        """Wait until all is on the disk."""
        if self._thread is not None:
            self._thread.shutdown()
        self._thread = None
        self._failed = False
        self.check()

    def close(self) -> None:
        self._blocks.clear()
        self.wait()

    def _save(
        self, expected: Path, around: _Around, checkpoint: Checkpoint, path: Path, pending: Pending | None
    ) -> None:
        if path != expected:  # a hook saves a file of its own, and expects to find it
            _write(checkpoint, path, pending)
        elif pending is not None:  # the point of which is that there is no copy
            self._write_now(checkpoint, path, around, pending)
        else:
            self._copy_and_write_later(checkpoint, path, around)

    def _write_now(self, checkpoint: Checkpoint, path: Path, around: _Around, pending: Pending | None) -> None:
        self.wait()
        with around:
            _write(checkpoint, path, pending)

    def _copy_and_write_later(self, checkpoint: Checkpoint, path: Path, around: _Around) -> None:
        if path in self._writes:
            self._writes[path].exception()  # waits for it, since it reads the block
        self.check()
        copier = CheckpointCopier(checkpoint)
        if path not in self._blocks or len(self._blocks[path]) < copier.size:
            self._blocks.pop(path, None)
            if 2 * copier.size > psutil.virtual_memory().available:  # a pause is better than to be killed
                self._write_now(checkpoint, path, around, None)
                return
            self._blocks[path] = mmap.mmap(-1, copier.size)  # shared, so that a fork does not copy it
        if self._thread is None:
            self._thread = ThreadPoolExecutor(1, "checkpoints")
        copy = copier.copy_into(self._blocks[path])
        self._writes[path] = self._thread.submit(self._write_on_thread, copy, path, around)

    def _write_on_thread(self, checkpoint: Checkpoint, path: Path, around: _Around) -> None:
        if self._failed:
            return
        self._failed = True  # and it stays so if the write raises
        with around:
            _write(checkpoint, path, None)
        self._failed = False


def _write(checkpoint: Checkpoint, path: Path, pending: Pending | None) -> None:
    with replacing(path) as file:
        try:
            if pending is None:
                torch.save(checkpoint, file)
            else:
                pending.save(checkpoint, file)
        except RuntimeError as error:
            if isinstance(error.__context__, OSError):  # torch reports a full disk as a corrupt archive
                raise error.__context__ from None
            raise error from None
