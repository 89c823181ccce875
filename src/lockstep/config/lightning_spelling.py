"""Chooses between `pytorch_lightning` and `lightning.pytorch` for a command, by the classes that its config names."""

import os
import signal
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib.util import find_spec
from pkgutil import resolve_name

from lockstep import spelling
from lockstep.run_folder.plain import Config

PATIENCE = 300  # seconds for the user's imports; the run itself then reports one that is stuck
_UNIFIED_STATUS = 42  # the exit status by which the child says `lightning.pytorch`
_FOLLOW_THE_CHOICE = ("lockstep.", f"{spelling.DEFAULT}.", f"{spelling.UNIFIED}.")


def choose_for_configs(configs: Iterable[Config]) -> None:
    targets = []
    for config in configs:
        sections = [config.get("model"), config.get("data")]
        for key in ("callbacks", "logger"):
            sections += (config.get(key) or {}).values()
        targets += [each["_target_"] for each in sections if isinstance(each, dict) and "_target_" in each]
    _choose(lambda: targets)


def choose_for_checkpoint(path: str, trusted: list[str]) -> None:
    def find_targets() -> list[str]:
        import torch

        from lockstep.run_folder import trust

        config = torch.load(path, map_location="cpu", weights_only=True, mmap=True)["lockstep"]["config"]
        named = [config[key].get("_target_") for key in ("model", "data")]
        return [target for target in named if trust.is_trusted(target, trusted)]  # importing runs code

    _choose(find_targets)


def _choose(find_targets: Callable[[], list[str]]) -> None:
    """Set the variable that `spelling.chosen` reads, which workers and cluster jobs inherit.

    The user's code is imported in a child that is thrown away: it may start threads or CUDA, which the workers' fork
    would not survive, and it would fix the spelling as a side effect.
    """
    is_chosen = os.environ.get(spelling.VARIABLE) or "lockstep.lightning_api" in sys.modules
    if is_chosen or not find_spec("lightning"):
        return
    import torchmetrics  # noqa: F401 - with torch, most of the child's wait, and this process needs both anyway

    sys.stdout.flush()
    child = os.fork()
    if child == 0:
        status = 0
        try:
            signal.alarm(PATIENCE)
            for descriptor in (1, 2):  # the run will repeat whatever is printed or raised here
                os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
            if _spelling_of(find_targets()) == spelling.UNIFIED:
                status = _UNIFIED_STATUS
        finally:
            os._exit(status)
    _, wait_status = os.waitpid(child, 0)
    if os.waitstatus_to_exitcode(wait_status) == _UNIFIED_STATUS:
        os.environ[spelling.VARIABLE] = spelling.UNIFIED


def _spelling_of(targets: list[str]) -> str:
    """Return the spelling of the first class that derives from Lightning directly, or else the imported one."""
    for target in targets:
        with suppress(Exception):
            if target.startswith(_FOLLOW_THE_CHOICE):
                continue
            found = resolve_name(target)
            derives_from_ours = any(base.__module__.startswith("lockstep.") for base in found.__mro__)
            name = spelling.of(found)
            if name and not derives_from_ours:
                return name
    return spelling.UNIFIED if spelling.UNIFIED in sys.modules else spelling.DEFAULT
