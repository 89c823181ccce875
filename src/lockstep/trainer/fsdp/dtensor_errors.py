"""Turns the failure of a hook on one of fsdp's DTensors into a short error with the hook's line."""

import os
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch.distributed.tensor

from lockstep.distributed.fsdp.tensors import SliceError
from lockstep.messages import UsageError
from lockstep.sharding.lines import is_users
from lockstep.trainer.internals import replace_method

_DTENSOR = os.path.dirname(torch.distributed.tensor.__file__) + os.sep
# Exactly these. Their subclasses tell of other faults, such as a lost rank or a full GPU.
_REFUSALS = (RuntimeError, NotImplementedError, AssertionError, ValueError, TypeError, SliceError)


def shorten(trainer: Any, undo: ExitStack) -> None:
    """Lightning calls every hook inside the profiler's context, so that is where their errors pass."""
    profile = trainer.profiler.profile

    @contextmanager
    def watched(action: str) -> Iterator[object]:
        try:
            with profile(action) as result:
                yield result
        except _REFUSALS as error:
            frames = traceback.extract_tb(error.__traceback__)
            own = [each for each in frames if is_users(each.filename)]
            if type(error) not in _REFUSALS or not own or not _is_dtensors(error, frames):
                raise
            raise UsageError(_message(own[-1], error)) from error

    replace_method(trainer.profiler, "profile", watched, undo)


def _is_dtensors(error: Exception, frames: traceback.StackSummary) -> bool:
    """DTensor has no class for its errors. Those from its Python code have frames there, and others only a text."""
    if type(error) is SliceError or any(words in str(error) for words in ("DTensor", "invalid python storage")):
        return True
    return any(each.filename.startswith(_DTENSOR) for each in frames)


def _message(frame: traceback.FrameSummary, error: Exception) -> str:
    cause = str(error).strip().partition("\n")[0].partition(". ")[0][:200]
    return (
        f"{frame.filename}:{frame.lineno} cannot use a DTensor: {cause.rstrip('.!')}.\n  {frame.line}\n"
        "Under fsdp, code outside the steps sees each parameter and gradient as a DTensor, of which a rank holds a "
        "slice. On every rank, .full_tensor() gives the ordinary tensor, and .item() a number. Or use ddp."
    )
