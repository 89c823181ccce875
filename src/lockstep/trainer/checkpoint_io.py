"""Checkpoints that are written whole or not at all, and checked when they are read."""

import io
from pathlib import Path
from typing import Any

import torch

from lockstep.files import check_archive, within_memory, write_atomically
from lockstep.lightning_api import pl


class AtomicCheckpointIO(pl.plugins.TorchCheckpointIO):
    """The strategies' default. A path with a protocol, such as s3://, is left to Lightning."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        if "://" in str(path) or storage_options is not None:
            return super().save_checkpoint(checkpoint, path, storage_options)
        content = io.BytesIO()  # in memory first: torch would report a full disk as a corrupt archive
        torch.save(checkpoint, content)
        write_atomically(Path(path), content.getbuffer())

    def load_checkpoint(self, path: str | Path, *args: Any, **kwargs: Any) -> dict[str, Any]:
        check_archive(path)
        with within_memory(f"the checkpoint {path}"):
            return super().load_checkpoint(path, *args, **kwargs)
