"""Chooses Lightning's spelling for a command, by the classes that its config names."""

import os
import signal
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Any

from lockstep import spelling
from lockstep.config.settings import Config

PATIENCE = 300  # seconds for the user's imports; the run itself then reports one that is stuck
_OURS = ("lockstep.", f"{spelling.DEFAULT}.", f"{spelling.UNIFIED}.")  # these follow the choice


def choose_for_configs(configs: Iterable[Config]) -> None:
    def targets() -> Iterable[str]:
        for config in configs:
            extras = [entry for key in ("callbacks", "logger") for entry in (config.get(key) or {}).values()]
            for entry in (config.get("model"), config.get("data"), *extras):
                if isinstance(entry, dict) and "_target_" in entry:
                    yield entry["_target_"]

    _choose(targets)


def choose_for_checkpoint(path: str, trusted: list[str]) -> None:
    def targets() -> Iterable[str]:
        import torch

        from lockstep.run_folder import trust as trust_rules

        config = torch.load(path, map_location="cpu", weights_only=True, mmap=True)["lockstep"]["config"]
        named = [config[key].get("_target_") for key in ("model", "data")]
        return [target for target in named if trust_rules.is_trusted(target, trusted)]  # importing runs code

    _choose(targets)


def _choose(targets: Callable[[], Iterable[str]]) -> None:
    """Sets the variable that `spelling.chosen` reads, which workers and cluster jobs inherit.

    The user's code is imported in a child that is thrown away: it may start threads or CUDA, which the workers' fork
    would not survive, and it would fix the spelling as a side effect.
    """
    if os.environ.get(spelling.VARIABLE) or "lockstep.lightning_api" in sys.modules or not find_spec("lightning"):
        return
    import torchmetrics  # noqa: F401 - with torch, most of the child's wait, and this process needs both anyway

    sys.stdout.flush()
    if (child := os.fork()) == 0:
        unified = False
        try:
            signal.alarm(PATIENCE)
            for descriptor in (1, 2):  # the run will repeat whatever is printed or raised here
                os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
            unified = _needed(targets()) == spelling.UNIFIED
        finally:
            os._exit(42 if unified else 0)
    if os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 42:
        os.environ[spelling.VARIABLE] = spelling.UNIFIED


def _needed(targets: Iterable[str]) -> str:
    """The spelling of the first class that derives from Lightning directly, or else the one that was imported."""
    for target in targets:
        with suppress(Exception):
            found: Any = None if target.startswith(_OURS) else resolve_name(target)
            ours = any(base.__module__.startswith("lockstep.") for base in found.__mro__)
            if not ours and (name := spelling.of(found)):
                return name
    return spelling.UNIFIED if spelling.UNIFIED in sys.modules else spelling.DEFAULT
