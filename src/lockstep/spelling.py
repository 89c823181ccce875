"""Lightning is published under two names, whose classes do not mix. This module chooses one, without importing it."""

import os
import sys
from functools import cache

from lockstep.messages import UsageError

VARIABLE = "LOCKSTEP_LIGHTNING"
DEFAULT, UNIFIED = "pytorch_lightning", "lightning.pytorch"


@cache
def chosen() -> str:
    """The first call decides for the whole process, since Lockstep's classes then derive from that package's."""
    name = os.environ.get(VARIABLE)
    if not name:
        if UNIFIED not in sys.modules or DEFAULT in sys.modules:
            return DEFAULT
        name = os.environ[VARIABLE] = UNIFIED  # for the processes that we start, which import in another order
    if name not in (DEFAULT, UNIFIED, "lightning"):
        raise UsageError(f"{VARIABLE}={name} is not valid. It must be {DEFAULT} or {UNIFIED}.")
    return DEFAULT if name == DEFAULT else UNIFIED


def of(kind: type) -> str | None:
    """The spelling that a class derives from, if any."""
    homes = [f"{base.__module__}." for base in kind.__mro__]
    return next((name for home in homes for name in (DEFAULT, UNIFIED) if home.startswith(f"{name}.")), None)


def refuse_mixing(thing: object) -> None:
    if (other := of(type(thing))) not in (None, chosen()):
        raise UsageError(
            f"{type(thing).__name__} comes from {other}, but Lockstep is using {chosen()}, and the two spellings of "
            f"Lightning do not mix. Import only one of them, before you use Lockstep, or set {VARIABLE}={other}."
        )
