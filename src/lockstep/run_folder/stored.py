"""Reading checkpoints. One from a stranger is data: it can name the classes of a model, and nothing else."""

import importlib.util
import os
import pickle
import re
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch

from lockstep import search_paths, spelling
from lockstep.files import DamagedFileError, check_archive, within_memory
from lockstep.messages import UsageError
from lockstep.run_folder import migration, paths
from lockstep.trainer.checkpointing import partial_checkpoints
from lockstep.trainer.checkpointing.large_files import load_mapped

FORMAT = 1
_LIBRARIES = ("lockstep_examples", "torch.nn", "torchvision.transforms")
_CLASS_FOR_TRAINING = (
    r"(torch\.nn|torch\.optim(\.lr_scheduler)?|torchvision\.transforms(\.v2)?"
    r"|(lockstep|pytorch_lightning|lightning\.pytorch)\.(callbacks|loggers|profilers))\.[A-Z]\w*"
)
_DOTTED_NAME = r"[^\W_]\w*(\.(?!__)\w+)+"


def read(path: str | Path, foreign: bool = False, output_dir: str | Path | None = None) -> dict[str, Any]:
    """`foreign` admits a checkpoint that Lockstep did not write, which has weights but no config.

    `output_dir` is what the config's `${output_dir}` becomes. The default is the run folder that the file is in now.
    """
    checkpoint = _load(path)
    record = checkpoint.get("lockstep") if isinstance(checkpoint, dict) else None
    if record is None and foreign and isinstance(checkpoint, dict):
        if "state_dict" not in checkpoint:
            return {"state_dict": checkpoint}
        return {key: checkpoint[key] for key in ("state_dict", partial_checkpoints.KEY) if key in checkpoint}
    if not isinstance(record, dict) or not isinstance(record.get("config"), dict) or "state_dict" not in checkpoint:
        raise UsageError(f"{path} was not written by Lockstep and has no config. Fine-tune from it with train.py.")
    if record.get("format") != FORMAT:
        raise UsageError(f"{path} has format {record.get('format')}, and this Lockstep reads {FORMAT}. Upgrade it.")
    migration.upgrade_checkpoint(checkpoint)
    holder = Path(path).absolute().parent
    home = holder.parent if holder.name == "checkpoints" else holder
    record["config"] = paths.placed(record["config"], output_dir or home)
    return checkpoint


def _load(path: str | Path) -> Any:
    check_archive(path)
    try:
        with within_memory(f"the checkpoint {path} ({os.path.getsize(path) / 2**20:,.0f} MB)"):
            return load_mapped(path)
    except UsageError:
        raise
    except FileNotFoundError:
        raise DamagedFileError(f"There is no checkpoint file {path}. All nodes must see the same folder.") from None
    except (PermissionError, IsADirectoryError) as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Name a checkpoint file that you may read.") from None
    except Exception as error:  # a damaged file can fail anywhere in the unpickler
        if isinstance(error, pickle.UnpicklingError) and _holds_objects(path):
            raise UsageError(
                f"{path} holds Python objects, and loading them could run any code. "
                "If you trust the file, load it yourself and save only its state_dict."
            ) from error
        raise DamagedFileError(
            f"{path} is cut short, unreadable or no checkpoint. Copy it again, or use another."
        ) from error


def _holds_objects(path: str | Path) -> bool:
    with suppress(Exception):
        return bool(torch.serialization.get_unsafe_globals_in_checkpoint(path))
    return False


def data_state(checkpoint: dict[str, Any]) -> dict[str, Any] | None:
    """What the data module had fitted. Lightning files it under the module's class name."""
    return checkpoint.get(checkpoint["lockstep"]["data_class"])


def split_record(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """How `lockstep.DataModule` had split the data."""
    return checkpoint["lockstep"]["split_record"]


def classes(checkpoint: dict[str, Any]) -> list[Any] | None:
    """The names of the classes that the model was built with, if the checkpoint has them."""
    record = checkpoint.get("lockstep") or {"config": {}}
    homes = (record["config"].get("model") or {}, record.get("model_args") or {})
    return next((list(home["classes"]) for home in homes if isinstance(home.get("classes"), list | tuple)), None)


def load_weights(model: Any, checkpoint: dict[str, Any], path: str | Path, is_first_rank: bool = True) -> None:
    """What a partial checkpoint leaves out is loaded on the first rank only. See Note [Partial checkpoints]."""
    model.on_load_checkpoint(checkpoint)
    problem = f"The weights in {path} do not fit the model. Use the code and options it had."
    if is_first_rank:  # here, so that a bug in load_pretrained keeps its traceback
        partial_checkpoints.load_base(model, checkpoint, path)
    try:
        unfit = partial_checkpoints.load(model, checkpoint, path, model.strict_loading, is_first_rank)
    except RuntimeError as error:
        raise UsageError(f"{problem} {' '.join(str(error).split())[:300]}") from error
    if unfit:
        raise UsageError(f"{problem} Only one of the two has {', '.join(unfit[:3])}.")


def check_harmless(config: Any, trusted: list[str], interpolated: bool = True) -> None:
    """`interpolated` says whether Hydra will see the values, and so fill in a "${...}" in them."""
    if isinstance(config, str) and ((interpolated and "${" in config) or _is_process_file(config)):
        raise UsageError(f"The checkpoint's config holds {config!r}, which could read your environment. It is refused.")
    if isinstance(config, dict):
        if "_target_" in config and not is_trusted(config["_target_"], trusted):
            raise UsageError(
                f"The checkpoint's config names {config['_target_']!r}, which is neither in your configs nor a model, "
                "layer or data class of your project. If you trust it, add trust=[ITS_PACKAGE]."
            )
        config = [*config, *config.values()]
    if isinstance(config, list | tuple | set):
        for item in config:
            check_harmless(item, trusted, interpolated)


def _is_process_file(text: str) -> bool:
    return "\0" in text or os.path.realpath(os.path.expanduser(text)).startswith("/proc/")


def is_trusted(target: Any, trusted: list[str]) -> bool:
    if not isinstance(target, str) or not re.fullmatch(_DOTTED_NAME, target):
        return False
    if target in _own_targets("model", "data", "experiment") or _inside(target, trusted):
        return True
    # Importing runs code too, so the package is checked first.
    if not (_inside(target, _LIBRARIES) or _defined_in_project(target)):
        return False
    try:
        found = resolve_name(target)
    except (ImportError, AttributeError):
        return False
    if not (isinstance(found, type) and (issubclass(found, torch.nn.Module) or _is_data_module(found))):
        return False
    home = f"{found.__module__}.{found.__name__}"  # not merely imported into an allowed module
    return _inside(home, _LIBRARIES) or _defined_in_project(home)


def may_train_with(target: Any, trusted: list[str]) -> bool:
    """For a rerun, which also needs optimizers, callbacks and loggers. It imports nothing."""
    if not isinstance(target, str) or not re.fullmatch(_DOTTED_NAME, target):
        return False
    is_named = target in _own_targets("") or _inside(target, trusted)
    return is_named or bool(re.fullmatch(_CLASS_FOR_TRAINING, target)) or _defined_in_project(target)


def _is_data_module(kind: type) -> bool:
    """In either spelling of Lightning, since this is asked before one is chosen."""
    return any(base.__name__ == "LightningDataModule" and spelling.of(base) for base in kind.__mro__)


def _inside(target: str, packages: Any) -> bool:
    return any(f"{target}.".startswith(f"{package}.") for package in packages)


def _defined_in_project(target: str) -> bool:
    """Whether a file of the project defines this class. The file is only read, since importing it would run it."""
    module, _, name = target.rpartition(".")
    stems = [folder.joinpath(*module.split(".")) for folder in search_paths.code_folders()]
    spec = importlib.util.find_spec(module.partition(".")[0])
    roots = [Path(each).parent for each in (spec.submodule_search_locations or [spec.origin or ""])] if spec else []
    # An installed package of the same name would be imported first.
    if not set(roots) & set(search_paths.code_folders()):
        return False
    files = [file for stem in stems for file in (stem.with_suffix(".py"), stem / "__init__.py") if file.is_file()]
    pattern = rf"^(class {name}\b|from .* import .*\b{name}\b)"
    return any(
        re.search(pattern if file.stem == "__init__" else rf"^class {name}\b", file.read_text(), re.M) for file in files
    )


def _own_targets(*groups: str) -> set[str]:
    files = [
        file
        for folder in search_paths.config_folders()
        for group in groups
        for file in (folder / group).rglob("*.yaml")
    ]
    return {target for file in files for target in re.findall(r"_target_:\s*['\"]?([\w.]+)", file.read_text())}
