"""A logger's failure never costs a run, and no logger stands between a stop signal and the checkpoint."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from lockstep.distributed import processes
from lockstep.loggers.history import History
from lockstep.messages import notice

CALLS = ("log_metrics", "log_samples", "save", "finalize")
FAILURES_IN_A_ROW = 3  # after which a call is no longer made, since each failure may take long


@contextmanager
def guarded(loggers: Iterable[Any]) -> Iterator[None]:
    """History is left as it is. It is part of the run: a checkpoint counts its rows, so they must come first."""
    with ExitStack() as stack:
        for logger in loggers:
            if not isinstance(logger, History):
                guard = _Guard(logger)
                stack.callback(guard.catch_up)
                for name in CALLS:
                    if hasattr(logger, name) and name not in vars(logger):  # else it is guarded already
                        setattr(logger, name, partial(guard.call, name, getattr(logger, name)))
                        stack.callback(delattr, logger, name)
        yield


@contextmanager
def failure_reported(logger: Any) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        reason = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0].rstrip(".: ")
        notice(f"Warning: {type(logger).__name__} failed ({reason}), so it may lack some values.", once=True)


class _Guard:
    """Makes one logger's calls in order. While a stop signal waits for its checkpoint, they wait too."""

    def __init__(self, logger: Any) -> None:
        self.logger = logger
        self.waiting: deque[tuple[str, Callable[[], Any]]] = deque()
        self.failures = dict.fromkeys(CALLS, 0)

    def call(self, name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        self.waiting.append((name, partial(method, *args, **kwargs)))
        if not processes.received:
            self.catch_up()

    def catch_up(self) -> None:
        while self.waiting:
            name, call = self.waiting.popleft()
            if self.failures[name] < FAILURES_IN_A_ROW:
                self.failures[name] += 1
                with failure_reported(self.logger):
                    call()
                    self.failures[name] = 0
