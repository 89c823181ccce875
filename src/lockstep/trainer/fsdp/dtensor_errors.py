"""Turns the failure of a hook on one of fsdp's DTensors into a short error with the hook's line."""

import os
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch.distributed.tensor

from lockstep.distributed.fsdp.dtensor_patches import SliceError
from lockstep.lightning_api import pl
from lockstep.messages import UsageError
from lockstep.patches import patch
from lockstep.sharding.lines import is_users

_DTENSOR_FOLDER = os.path.dirname(torch.distributed.tensor.__file__) + os.sep
# Exactly these. Their subclasses tell of other faults, such as a lost rank or a full GPU.
_REFUSALS = (RuntimeError, NotImplementedError, AssertionError, ValueError, TypeError, SliceError)


def shorten(trainer: pl.Trainer, undo: ExitStack) -> None:
    """Shorten the errors of this trainer's hooks until `undo` is closed.

    Lightning calls every hook inside the profiler's context, so that is where their errors pass.
    """
    profiler = trainer.profiler  # type: ignore[attr-defined]
    stock_profile = profiler.profile

    @contextmanager
    def profile(action: str) -> Iterator[object]:
        try:
            with stock_profile(action) as result:
                yield result
        except _REFUSALS as error:
            frames = traceback.extract_tb(error.__traceback__)
            user_frames = [frame for frame in frames if is_users(frame.filename)]
            if type(error) not in _REFUSALS or not user_frames or not _comes_from_dtensor(error, frames):
                raise
            raise UsageError(_message(user_frames[-1], error)) from error

    patch(profiler, "profile", profile, undo)


def _comes_from_dtensor(error: Exception, frames: traceback.StackSummary) -> bool:
    """DTensor has no class for its errors. Those from its Python code have frames there, and others only a text."""
    if type(error) is SliceError or any(words in str(error) for words in ("DTensor", "invalid python storage")):
        return True
    return any(frame.filename.startswith(_DTENSOR_FOLDER) for frame in frames)


def _message(frame: traceback.FrameSummary, error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    first_sentence = first_line.partition(". ")[0]
    cause = first_sentence[:200].rstrip(".!")
    return (
        f"{frame.filename}:{frame.lineno} cannot use a DTensor: {cause}.\n  {frame.line}\n"
        "Under fsdp, code outside the steps sees each parameter and gradient as a DTensor, of which a rank holds a "
        "slice. On every rank, .full_tensor() gives the ordinary tensor, and .item() a number. Or use ddp."
    )
