"""What a step does to the world outside its tensors, when every rank runs it: logging, printing and writing files."""

import os
import socket
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch

from lockstep.distributed import one_rank
from lockstep.lightning_api import pl
from lockstep.messages import UsageError
from lockstep.sharding import lifetime
from lockstep.sharding.lines import user_line
from lockstep.sharding.mesh import Mesh

_appended: dict[str, str] | None = None  # during a step under ddp: the files opened for appending, and by which line


class _Log(NamedTuple):
    """A call of `self.log` that came right after a collective."""

    collectives: int  # how many the batch had had by then
    line: str


class EffectsReport(NamedTuple):
    """What a rank's steps have done in one batch."""

    logs: dict[str, int]  # by name, the number of collectives before the value was logged
    files: list[str]  # that were opened for appending


class Effects:
    """Makes those effects one device's where that is possible, and ends the run where it is not."""

    def __init__(self, trainer: pl.Trainer, mesh: Mesh) -> None:
        self._trainer = trainer
        self._mesh = mesh
        # Of the batch under way
        self._appended: dict[str, str] = {}
        self._logs: dict[str, _Log] = {}
        self._collectives = 0  # before the latest `self.log`
        if mesh.peers:
            _listen_to_open()

    @contextmanager
    def as_on_one_device(self) -> Iterator[None]:
        """Wraps a step. Libraries find one rank, and loggers and `self.print` get whole tensors."""
        global _appended
        if self._mesh.peers is None:
            yield
            return
        trainer = self._trainer
        attributes = vars(trainer.lightning_module)
        loggers = trainer.loggers
        has_own_print = "print" in attributes
        trainer.loggers = [_Gathering(logger) for logger in loggers]  # type: ignore[misc]
        _appended = self._appended
        gathering_print = _Gathering(trainer.lightning_module.print)
        # A function, here and for `log`, since a step's `deepcopy` of the module leaves functions alone.
        attributes.setdefault("print", lambda *args, **kwargs: gathering_print(*args, **kwargs))
        try:
            with one_rank.stepping():
                yield
        finally:
            trainer.loggers = loggers
            _appended = None
            if not has_own_print:
                del attributes["print"]

    @contextmanager
    def watching_logs(self) -> Iterator[None]:
        """Wraps a step, and notes its calls of `self.log`."""
        module = self._trainer.lightning_module
        attributes = vars(module)
        own_log = attributes.get("log")
        log = module.log
        attributes["log"] = lambda *args, **kwargs: self._log(log, *args, **kwargs)
        try:
            yield
        finally:
            attributes["log"] = own_log
            if own_log is None:
                del attributes["log"]

    @torch.compiler.disable
    def _log(self, log: Callable[..., None], name: str, *args: object, **kwargs: object) -> None:
        if self._mesh.batch.in_per_shard:
            raise lifetime.NeedsWhole("it logs a value")
        collectives = self._mesh.sync.collectives
        if collectives != self._collectives:  # else the value has not come from the other ranks just now
            self._collectives = collectives
            self._logs[name] = _Log(collectives, user_line())
        log(name, *args, **kwargs)

    def report(self) -> EffectsReport:
        return EffectsReport({name: log.collectives for name, log in self._logs.items()}, list(self._appended))

    def check(self, reports: Sequence[EffectsReport]) -> None:
        """Compare all ranks' reports at the end of a batch, and start afresh for the next."""
        logs = self._logs
        appended = self._appended
        self._logs = {}
        self._appended = {}
        self._collectives = 0
        for name, log in logs.items():
            if any(report.logs.get(name, log.collectives) != log.collectives for report in reports):
                raise UsageError(
                    f"The ranks compute the value {name!r} at {log.line} in different orders, and would mix it with "
                    "another. If that is a loop over a set, loop over sorted(...) instead."
                )
        writers = Counter(file for report in reports for file in report.files)
        for file, line in appended.items():
            if writers[file] > 1:
                raise UsageError(
                    f"The line at {line} appends to {file} on every rank, which repeats what it writes. Call "
                    "lockstep.gather_rows on what it needs, and then write under `if self.trainer.is_global_zero:`."
                )


@cache
def _listen_to_open() -> None:
    """Python cannot remove an audit hook. So a process gets one, which does nothing outside a step."""
    host = socket.gethostname()

    def listen(event: str, arguments: tuple[Any, ...]) -> None:
        if _appended is None or event != "open":
            return
        file, _mode, flags = arguments
        if flags & os.O_APPEND and type(file) is not int:
            path = os.path.abspath(os.fsdecode(file))
            if not path.startswith("/dev/"):
                _appended[f"{host}:{path}"] = user_line()

    sys.addaudithook(listen)


class _Gathering:
    """Stands for a logger, its experiment, or a method of those, and gathers the sharded tensors that it is given.

    Only rank 0 reads a logger's arguments, and it could not gather them alone.
    """

    _target: Any

    def __init__(self, target: object) -> None:
        object.__setattr__(self, "_target", target)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance(self.logger, WandbLogger)` holds in a step too."""
        return type(self._target)

    def __getattr__(self, name: str) -> object:
        value = getattr(self._target, name)
        if name == "experiment" or callable(value):
            return _Gathering(value)
        return value

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._target, name, value)

    def __getitem__(self, key: object) -> "_Gathering":
        return _Gathering(self._target[key])

    def __setitem__(self, key: object, value: object) -> None:
        self._target[key] = lifetime.to_replicated(value)

    def __call__(self, *args: object, **kwargs: object) -> object:
        args, kwargs = lifetime.to_replicated((args, kwargs))
        return self._target(*args, **kwargs)
