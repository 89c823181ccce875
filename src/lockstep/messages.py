"""What Lockstep says to the user."""

import sys

_silent = False


class UsageError(Exception):
    """Bad input. The commands print the message without a traceback, so it must name the cause and the fix."""


def notice(text: str) -> None:
    """Print a message once per run, however many processes reach this line."""
    if not _silent:
        clear_progress_bar = "\r\033[K" if sys.stderr.isatty() else ""
        print(clear_progress_bar + text, file=sys.stderr, flush=True)


def silence_notices(silent: bool) -> None:
    global _silent
    _silent = silent
