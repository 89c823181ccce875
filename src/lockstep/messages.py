"""What Lockstep says to the user."""

import sys

_silent = False
_said: set[str] = set()


class UsageError(Exception):
    """Bad input. The commands print the message without a traceback, so it must name the cause and the fix."""


def notice(text: str, once: bool = False) -> None:
    """Print a message on one rank, however many reach this line. With `once`, not if it has been printed before."""
    if not _silent and not (once and text in _said):
        if once:
            _said.add(text)
        clear_progress_bar = "\r\033[K" if sys.stderr.isatty() else ""
        print(clear_progress_bar + text, file=sys.stderr, flush=True)


def silence_notices(silent: bool) -> None:
    global _silent
    _silent = silent
