"""`breakpoint()` in a run that has a timeout, or several ranks on one terminal."""

import os
import pdb
import sys
from typing import Any

from lockstep.distributed import watchdog


class _Debugger(pdb.Pdb):
    def interaction(self, *arguments: Any) -> None:
        with watchdog.held():
            super().interaction(*arguments)


def install(rank: int) -> None:
    """Only the first rank stops. The others go on, and wait for it at their next collective."""
    if rank > 0:
        sys.breakpointhook = lambda *_, **__: None
    elif sys.breakpointhook is sys.__breakpointhook__ and not os.environ.get("PYTHONBREAKPOINT"):
        sys.breakpointhook = _stop


def _stop(*_: Any, **__: Any) -> None:
    _Debugger(nosigint=True).set_trace(sys._getframe(1))  # Ctrl-C stays the run's
