"""Lightning is published under two names, whose classes do not mix. This module chooses one, without importing it."""

import os
import sys
from functools import cache

from lockstep.messages import UsageError

__all__ = ["DEFAULT", "UNIFIED", "VARIABLE", "chosen", "of", "refuse_mixing"]

VARIABLE = "LOCKSTEP_LIGHTNING"
DEFAULT = "pytorch_lightning"
UNIFIED = "lightning.pytorch"


@cache
def chosen() -> str:
    """Return the package to use: the one that LOCKSTEP_LIGHTNING names, or else the one that the user has imported.

    The first call decides for the whole process, since Lockstep's classes then derive from that package's.
    """
    name = os.environ.get(VARIABLE)
    if name == DEFAULT:
        return DEFAULT
    if name in (UNIFIED, "lightning"):
        return UNIFIED
    if name:
        raise UsageError(f"{VARIABLE}={name} is not valid. It must be {DEFAULT} or {UNIFIED}.")
    if UNIFIED in sys.modules and DEFAULT not in sys.modules:
        os.environ[VARIABLE] = UNIFIED  # for the processes that we start, which import in another order
        return UNIFIED
    return DEFAULT


def of(kind: type) -> str | None:
    """Return the spelling that a class derives from, if any."""
    for base in kind.__mro__:
        for name in (DEFAULT, UNIFIED):
            if f"{base.__module__}.".startswith(f"{name}."):
                return name
    return None


def refuse_mixing(thing: object) -> None:
    """Raise a `UsageError` if the object's class derives from the spelling that was not chosen."""
    other = of(type(thing))
    if other not in (None, chosen()):
        raise UsageError(
            f"{type(thing).__name__} comes from {other}, but Lockstep is using {chosen()}, and the two spellings of "
            f"Lightning do not mix. Import only one of them, before you use Lockstep, or set {VARIABLE}={other}."
        )
