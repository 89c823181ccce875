"""A logger's failure never costs a run, and no logger stands between a stop signal and the checkpoint."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

from lockstep.distributed import stop_signals
from lockstep.loggers.history import History
from lockstep.messages import notice
from lockstep.patches import patch

GUARDED_METHODS = ("log_metrics", "log_samples", "save", "finalize")
FAILURES_IN_A_ROW = 3  # after which a method is no longer called, since each failure may take long


@contextmanager
def guarded(loggers: Iterable[object]) -> Iterator[None]:
    """Inside this context, a logger's error becomes a warning, and its calls wait while a stop signal is handled.

    History is left as it is. It is part of the run: a checkpoint counts its rows, so they must be written first.
    """
    with ExitStack() as undo:
        for logger in loggers:
            if not isinstance(logger, History):
                _Guard(logger).install(undo)
        yield


@contextmanager
def failure_reported(logger: object) -> Iterator[None]:
    """Turn an error inside this context into a one-line warning about the logger."""
    try:
        yield
    except Exception as error:
        description = f"{type(error).__name__}: {str(error).strip()}"
        reason = description.splitlines()[0].rstrip(".: ")
        notice(f"Warning: {type(logger).__name__} failed ({reason}), so it may lack some values.", once=True)


class _Call(NamedTuple):
    method_name: str
    run: Callable[[], object]


class _Guard:
    """Makes one logger's calls in order. While a stop signal waits for its checkpoint, they wait too."""

    def __init__(self, logger: object) -> None:
        self._logger = logger
        self._waiting: deque[_Call] = deque()
        self._failures = dict.fromkeys(GUARDED_METHODS, 0)  # in a row

    def install(self, undo: ExitStack) -> None:
        undo.callback(self._make_waiting_calls)
        for name in GUARDED_METHODS:
            is_guarded_already = name in vars(self._logger)
            if hasattr(self._logger, name) and not is_guarded_already:
                patch(self._logger, name, partial(self._call, name, getattr(self._logger, name)), undo)

    def _call(self, name: str, method: Callable[..., object], /, *args: object, **kwargs: object) -> None:
        self._waiting.append(_Call(name, partial(method, *args, **kwargs)))
        if not stop_signals.received:
            self._make_waiting_calls()

    def _make_waiting_calls(self) -> None:
        while self._waiting:
            call = self._waiting.popleft()
            if self._failures[call.method_name] >= FAILURES_IN_A_ROW:
                continue
            self._failures[call.method_name] += 1  # taken back if the call succeeds
            with failure_reported(self._logger):
                call.run()
                self._failures[call.method_name] = 0
