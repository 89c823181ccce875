"""What a step does to the world outside its tensors, when every rank runs it."""

import os
import socket
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch

from lockstep.distributed import one_rank
from lockstep.messages import UsageError
from lockstep.sharding import lifetime
from lockstep.sharding.lines import user_line
from lockstep.sharding.mesh import Mesh

_appended: dict[str, str] | None = None  # during a step under ddp: the files opened for appending, and by which line


class Effects:
    def __init__(self, trainer: Any, mesh: Mesh, undo: ExitStack) -> None:
        self.trainer, self.mesh = trainer, mesh
        self._appended: dict[str, str] = {}
        self._logs: dict[str, tuple[int, str]] = {}  # for each name, the handshakes before it, and its line
        self._meetings = 0
        if mesh.peers:
            _listen_to_open()

    @contextmanager
    def as_on_one_device(self) -> Iterator[None]:
        """Libraries find one rank, and loggers get whole tensors."""
        global _appended
        if self.mesh.peers is None:
            yield
            return
        trainer = self.trainer
        state = vars(trainer.lightning_module)
        loggers = trainer.loggers
        own_print = "print" in state
        trainer.loggers = list(map(_Whole, loggers))
        _appended = self._appended
        whole_print = _Whole(trainer.lightning_module.print)
        # Functions, here and for `log`, which a step's `deepcopy` of the module leaves alone.
        state.setdefault("print", lambda *args, **kwargs: whole_print(*args, **kwargs))
        try:
            with one_rank.stepping():
                yield
        finally:
            trainer.loggers = loggers
            _appended = None
            if not own_print:
                del state["print"]

    @contextmanager
    def watching_logs(self) -> Iterator[None]:
        module = self.trainer.lightning_module
        state, earlier = vars(module), vars(module).get("log")
        log = module.log
        state["log"] = lambda *args, **kwargs: self._log(log, *args, **kwargs)
        try:
            yield
        finally:
            state["log"] = earlier
            if earlier is None:
                del state["log"]

    @torch.compiler.disable
    def _log(self, log: Callable, name: str, *args: Any, **kwargs: Any) -> None:
        if self.mesh.batch.in_per_shard:
            raise lifetime.NeedsWhole("it logs a value")
        if self.mesh.sync.collectives != self._meetings:  # else its value has not come from the other ranks just now
            self._meetings = self.mesh.sync.collectives
            self._logs[name] = self._meetings, user_line()
        log(name, *args, **kwargs)

    def report(self) -> tuple:
        return {name: count for name, (count, _) in self._logs.items()}, list(self._appended)

    def check(self, reports: Sequence[tuple]) -> None:
        logs, files = zip(*reports, strict=True)
        own_logs, own_files, self._logs, self._appended, self._meetings = self._logs, self._appended, {}, {}, 0
        for name, (count, line) in own_logs.items():
            if any(other.get(name, count) != count for other in logs):
                raise UsageError(
                    f"The ranks compute the value {name!r} at {line} in different orders, and would mix it with "
                    "another. If that is a loop over a set, loop over sorted(...) instead."
                )
        ranks = Counter(file for own in files for file in own)
        for file, line in own_files.items():
            if ranks[file] > 1:
                raise UsageError(
                    f"The line at {line} appends to {file} on every rank, which repeats what it writes. Call "
                    "lockstep.gather_rows on what it needs, and then write under `if self.trainer.is_global_zero:`."
                )


@cache
def _listen_to_open() -> None:
    host = socket.gethostname()

    def listen(event: str, arguments: tuple) -> None:
        if _appended is not None and event == "open" and arguments[2] & os.O_APPEND and type(arguments[0]) is not int:
            path = os.path.abspath(os.fsdecode(arguments[0]))
            if not path.startswith("/dev/"):
                _appended[f"{host}:{path}"] = user_line()

    sys.addaudithook(listen)


class _Whole:
    """A logger, its experiment, or a method of those. Only rank 0 reads their arguments, so all gather them first."""

    def __init__(self, target: Any) -> None:
        object.__setattr__(self, "_target", target)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._target)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._target, name)
        return _Whole(value) if name == "experiment" or callable(value) else value

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._target, name, value)

    def __getitem__(self, key: Any) -> Any:
        return _Whole(self._target[key])

    def __setitem__(self, key: Any, value: Any) -> None:
        self._target[key] = lifetime.to_replicated(value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = lifetime.to_replicated((args, kwargs))
        return self._target(*args, **kwargs)
