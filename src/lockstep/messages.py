"""What Lockstep says to the user."""

import sys

_CLEAR_LINE = "\r\033[K"

_silent = False
_said: set[str] = set()  # the notices that are printed only once


class UsageError(Exception):
    """Bad input. The commands print the message without a traceback, so it must name the cause and the fix."""


def notice(text: str, once: bool = False) -> None:
    """Print a message on one rank, however many reach this line. With `once`, not if it has been printed before."""
    if _silent:
        return
    if once:
        if text in _said:
            return
        _said.add(text)
    if sys.stderr.isatty():
        text = _CLEAR_LINE + text  # a progress bar may be there
    print(text, file=sys.stderr, flush=True)


def silence_notices(silent: bool) -> None:
    """Turn this process's notices off, as on every rank but the first, or on again."""
    global _silent
    _silent = silent
