"""Reading and writing checkpoint files outside a Trainer. Reading one never runs code from it."""

import os
import pickle
from contextlib import suppress
from pathlib import Path

import torch

from lockstep.files import DamagedFileError, check_archive, within_memory
from lockstep.lightning_api import pl
from lockstep.messages import UsageError
from lockstep.trainer.checkpointing import partial_checkpoints
from lockstep.trainer.checkpointing.checkpoint_io import AtomicCheckpointIO
from lockstep.trainer.checkpointing.large_files import load_mapped
from lockstep.trainer.checkpointing.partial_checkpoints import KEY as PARTIAL_KEY
from lockstep.trainer.checkpointing.partial_checkpoints import (
    Checkpoint,
    full_state,
    given_state,
    load_base,
    note_base,
)
from lockstep.trainer.checkpointing.resume_state import is_plain

__all__ = [
    "PARTIAL_KEY",
    "Checkpoint",
    "full_state",
    "given_state",
    "is_plain",
    "load_base",
    "load_base_to_fine_tune",
    "load_weights",
    "make_missing_layers",
    "note_base",
    "read",
    "write",
]


def read(path: str | Path) -> object:
    """Return what `torch.save` wrote to the file, or raise a short error that says what is wrong with it."""
    check_archive(path)
    try:
        with within_memory(f"the checkpoint {path} ({os.path.getsize(path) / 2**20:,.0f} MB)"):
            return load_mapped(path)
    except UsageError:
        raise
    except FileNotFoundError:
        raise DamagedFileError(f"There is no checkpoint file {path}. All nodes must see the same folder.") from None
    except (PermissionError, IsADirectoryError) as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Name a checkpoint file that you may read.") from None
    except Exception as error:  # a damaged file can fail anywhere in the unpickler
        if isinstance(error, pickle.UnpicklingError) and _holds_objects(path):
            raise UsageError(
                f"{path} holds Python objects, and loading them could run any code. "
                "If you trust the file, load it yourself and save only its state_dict."
            ) from error
        raise DamagedFileError(
            f"{path} is cut short, unreadable or no checkpoint. Copy it again, or use another."
        ) from error


def _holds_objects(path: str | Path) -> bool:
    with suppress(Exception):
        return bool(torch.serialization.get_unsafe_globals_in_checkpoint(path))
    return False


def write(checkpoint: Checkpoint, path: Path) -> None:
    """Write the file whole or not at all."""
    AtomicCheckpointIO().save_checkpoint(checkpoint, path)


def make_missing_layers(model: pl.LightningModule, checkpoint: Checkpoint) -> None:
    """Call `configure_model` if the checkpoint has weights that the model lacks. Else a Trainer will."""
    # Not by the state dict, for which a rank of fsdp would fetch every weight.
    own = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))
    if any(name not in own and not name.endswith("_extra_state") for name in checkpoint["state_dict"]):
        model.configure_model()


def load_weights(
    model: pl.LightningModule, checkpoint: Checkpoint, path: str | Path, is_first_rank: bool = True
) -> None:
    """Give the model the weights of a checkpoint that was read from `path`.

    What a partial checkpoint leaves out is loaded on the first rank only. See Note [Partial checkpoints].
    """
    model.on_load_checkpoint(checkpoint)
    if is_first_rank:  # outside the `try`, so that a bug in load_pretrained keeps its traceback
        load_base(model, checkpoint, path)
    problem = f"The weights in {path} do not fit the model. Use the code and options it had."
    try:
        unfit = partial_checkpoints.load(model, checkpoint, path, model.strict_loading, is_first_rank)
    except RuntimeError as error:
        cause = " ".join(str(error).split())[:300]
        raise UsageError(f"{problem} {cause}") from error
    if unfit:
        raise UsageError(f"{problem} Only one of the two has {', '.join(unfit[:3])}.")


def load_base_to_fine_tune(model: pl.LightningModule, checkpoint: Checkpoint, path: str | Path) -> set[str]:
    """Load the pretrained weights that a partial checkpoint was trained on, and return their names.

    The model may be another than the checkpoint's, so only the weights that it has are loaded and checked.
    """
    record = partial_checkpoints.record_in(checkpoint)
    own = full_state(model)
    record["omitted"] = [name for name in record["omitted"] if name in own]
    load_base(model, checkpoint, path)
    partial_checkpoints.check_base(model, record, path)
    return set(record["omitted"])
