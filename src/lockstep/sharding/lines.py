"""Finds the line of the user's code that an error or a notice should name."""

import os
import site
import sys
import sysconfig
from collections.abc import Callable
from types import FrameType
from typing import ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")

# How the file names of each kind of code begin
_LOCKSTEP = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
# An environment may take packages from another, so torch's may not be the one that it installs into.
_PACKAGES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), os.path.dirname(os.path.dirname(torch.__file__)))
_INSTALLED = tuple(folder + os.sep for folder in _PACKAGES)
_NEVER_NAMED = (_LOCKSTEP, _TORCH, "<frozen", "<eval_with_key")  # the last is code that torch.fx has generated


def is_users(file: str) -> bool:
    """Whether a file of code is the user's own, and not a library's."""
    return not file.startswith((_LOCKSTEP, "<frozen", *_INSTALLED))


def user_line() -> str:
    """The innermost line of the user's own code, as "file:number", or else that of the library that called torch."""
    frame: FrameType | None = sys._getframe(1)
    in_library = ""
    while frame is not None and frame.f_code is not call_step.__code__:
        file = frame.f_code.co_filename
        if not file.startswith(_NEVER_NAMED):
            if not file.startswith(_INSTALLED):
                return f"{file}:{frame.f_lineno}"
            if not in_library:
                in_library = f"{file}:{frame.f_lineno}"
        frame = frame.f_back
    return in_library or "the step"


def library_line() -> str:
    """The innermost line of an installed library other than torch. Empty if the user's code called torch itself."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not call_step.__code__:
        file = frame.f_code.co_filename
        if not file.startswith(_NEVER_NAMED):
            if file.startswith(_INSTALLED):
                return f"{file}:{frame.f_lineno}"
            break
        frame = frame.f_back
    return ""


def call_step(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Marks where a step begins on the stack, so that `user_line` does not blame the script that started the run."""
    return function(*args, **kwargs)
