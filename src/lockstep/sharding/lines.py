"""Finds the line of the user's code that an error or a notice should name."""

import os
import sys
import sysconfig
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_INSTALLED = tuple(sysconfig.get_path(name) + os.sep for name in ("purelib", "stdlib"))


def is_users(file: str) -> bool:
    """Whether a file of code is the user's own, and not a library's."""
    return not file.startswith((_OURS, "<frozen", *_INSTALLED))


def user_line() -> str:
    """The innermost line of the user's own code, or else of the library that called torch."""
    frame: FrameType | None = sys._getframe(1)
    library = ""
    while frame is not None and frame.f_code is not call_step.__code__:
        file = frame.f_code.co_filename
        if not file.startswith((_OURS, _TORCH, "<frozen", "<eval_with_key")):
            if not file.startswith(_INSTALLED):
                return f"{file}:{frame.f_lineno}"
            library = library or f"{file}:{frame.f_lineno}"
        frame = frame.f_back
    return library or "the step"


def library_line() -> str:
    """The innermost line of an installed library other than torch, if the user's code has called one."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not call_step.__code__:
        file = frame.f_code.co_filename
        if not file.startswith((_OURS, _TORCH, "<frozen", "<eval_with_key")):
            return f"{file}:{frame.f_lineno}" if file.startswith(_INSTALLED) else ""
        frame = frame.f_back
    return ""


def call_step(function: Callable, *args: Any, **kwargs: Any) -> Any:
    """Marks where a step begins on the stack, so that `user_line` does not blame the script that started the run."""
    return function(*args, **kwargs)
