"""Which code a stored config may call. A checkpoint or a run folder from a stranger is data, and must stay so."""

import importlib.util
import os
import re
from collections.abc import Iterable
from pathlib import Path
from pkgutil import resolve_name

import torch

from lockstep import UsageError, search_paths, spelling
from lockstep.run_folder.plain import is_under

# The packages whose layers and data modules any checkpoint may name.
_LIBRARIES = ("lockstep_examples", "lockstep_data", "torch.nn", "torchvision.transforms")
# What a rerun may name besides: layers, optimizers, schedulers, transforms, callbacks, loggers and profilers.
_CLASS_FOR_TRAINING = (
    r"(torch\.nn|torch\.optim(\.lr_scheduler)?|torchvision\.transforms(\.v2)?"
    r"|(lockstep|pytorch_lightning|lightning\.pytorch)\.(callbacks|loggers|profilers))\.[A-Z]\w*"
)
_DOTTED_NAME = r"[^\W_]\w*(\.(?!__)\w+)+"


def check_harmless(config: object, trusted: list[str], interpolated: bool = True) -> None:
    """Refuse a checkpoint's config, or a part of it, that names untrusted code or could read the environment.

    `interpolated` says whether Hydra will see the values, and so fill in a "${...}" in them.
    """
    if isinstance(config, str):
        if (interpolated and "${" in config) or _is_process_file(config):
            raise UsageError(
                f"The checkpoint's config holds {config!r}, which could read your environment. It is refused."
            )
    elif isinstance(config, dict):
        if "_target_" in config and not is_trusted(config["_target_"], trusted):
            raise UsageError(
                f"The checkpoint's config names {config['_target_']!r}, which is neither in your configs nor a model, "
                "layer or data class of your project. If you trust it, add trust=[ITS_PACKAGE]."
            )
        check_harmless([*config.keys(), *config.values()], trusted, interpolated)
    elif isinstance(config, list | tuple | set):
        for item in config:
            check_harmless(item, trusted, interpolated)


def _is_process_file(text: str) -> bool:
    return "\0" in text or os.path.realpath(os.path.expanduser(text)).startswith("/proc/")


def is_trusted(target: object, trusted: list[str]) -> bool:
    """Whether a checkpoint's model or data may call this `_target_`. `trusted` are the packages that the user adds."""
    if not isinstance(target, str) or not re.fullmatch(_DOTTED_NAME, target):
        return False
    if target in _targets_in_own_configs("model", "data", "experiment") or _is_in(target, trusted):
        return True
    if not _is_known_code(target):  # asked first, since importing runs code too
        return False
    try:
        found = resolve_name(target)
    except (ImportError, AttributeError):
        return False
    if not isinstance(found, type):
        return False
    if not (issubclass(found, torch.nn.Module) or _is_data_module(found)):
        return False
    # The class must be defined there, and not merely imported into an allowed module.
    return _is_known_code(f"{found.__module__}.{found.__name__}")


def may_train_with(target: object, trusted: list[str]) -> bool:
    """Whether a rerun may call this `_target_`. It also needs optimizers, callbacks and loggers. Imports nothing."""
    if not isinstance(target, str) or not re.fullmatch(_DOTTED_NAME, target):
        return False
    if target in _targets_in_own_configs("") or _is_in(target, trusted):
        return True
    return bool(re.fullmatch(_CLASS_FOR_TRAINING, target)) or _is_defined_in_project(target)


def _is_known_code(target: str) -> bool:
    return _is_in(target, _LIBRARIES) or _is_defined_in_project(target)


def _is_data_module(kind: type) -> bool:
    """In either spelling of Lightning, since this is asked before one is chosen."""
    return any(base.__name__ == "LightningDataModule" and spelling.of(base) for base in kind.__mro__)


def _is_in(target: str, packages: Iterable[str]) -> bool:
    return any(is_under(target, package) for package in packages)


def _is_defined_in_project(target: str) -> bool:
    """Whether a file of the project defines this class. The file is only read, since importing it would run it."""
    module, _, name = target.rpartition(".")
    if not _is_imported_from_project(module.partition(".")[0]):
        return False
    definition = rf"^class {name}\b"
    definition_or_import = rf"{definition}|^from .* import .*\b{name}\b"  # a package may pass on its modules' classes
    for folder in search_paths.code_folders():
        stem = folder.joinpath(*module.split("."))
        for file, pattern in ((stem.with_suffix(".py"), definition), (stem / "__init__.py", definition_or_import)):
            if file.is_file() and re.search(pattern, file.read_text(), re.MULTILINE):
                return True
    return False


def _is_imported_from_project(package: str) -> bool:
    """An installed package of the same name would be imported first."""
    spec = importlib.util.find_spec(package)
    if spec is None:
        return False
    locations = spec.submodule_search_locations or [spec.origin or ""]
    return any(Path(location).parent in search_paths.code_folders() for location in locations)


def _targets_in_own_configs(*groups: str) -> set[str]:
    """Return each `_target_` in these groups of the project's and Lockstep's config files. "" is all groups."""
    targets: set[str] = set()
    for folder in search_paths.config_folders():
        for group in groups:
            for file in (folder / group).rglob("*.yaml"):
                targets.update(re.findall(r"_target_:\s*['\"]?([\w.]+)", file.read_text()))
    return targets
