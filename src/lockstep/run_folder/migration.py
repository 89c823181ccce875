"""Brings what an earlier release stored up to date, as it is read. No other module knows the earlier forms."""

import re
from collections.abc import Callable
from contextlib import suppress
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from lockstep.run_folder.paths import OF_THIS_START, OUTPUT_DIR
from lockstep.run_folder.plain import Config

if TYPE_CHECKING:
    from lockstep.checkpoints import Checkpoint
    from lockstep.evaluating import Data

# For a run.json that lists no interpolations: those of the config files that were shipped with it.
_INTERPOLATIONS = {
    "scheduler.max_lr": "${optimizer.lr}",
    "scheduler.mode": "${monitor.mode}",
    "callbacks.early_stopping.monitor": "${monitor.key}",
    "callbacks.early_stopping.mode": "${monitor.mode}",
    "callbacks.sample.context": "${data.length}",
}
_IMAGE_FOLDER = "lockstep_examples.data.image_folder.ImageFolder"
_NAMES_A_PLACE = re.compile(r"(dir|path|folder|file)$")


def upgrade_checkpoint(checkpoint: "Checkpoint") -> None:
    """Give the entry "lockstep" all the keys of today's `Record`."""
    record = checkpoint["lockstep"]
    upgrade_config(record["config"], was_cut=record.get("shards", 1) != 1)
    # A run that has split its data without regard to copies keeps those splits.
    record["split_record"] = {"separates_copies": False} | (record.get("split_record") or {})
    record.setdefault("model_args", None)
    record.setdefault("fit", 1)
    record.setdefault("remembered", {})
    data = record["config"].get("data")
    target = data.get("_target_") if isinstance(data, dict) else None
    record.setdefault("data_class", str(target).rpartition(".")[2])


def upgrade_start(start: Config) -> Config:
    """Return an entry of run.json with the keys that a rerun reads. `code` is None if it has no digests."""
    return {"interpolations": _INTERPOLATIONS, "stages": None, "code": None, "data": {}} | start


def upgrade_config(config: Config, was_cut: bool = False) -> None:
    """Untie a config from its folder, in place. `was_cut` says whether its run had several shards.

    A config that names its `output_dir` also has that path wherever its files said `${output_dir}`. Such a config
    comes from a run folder, or from a copy of its config.yaml that serves as an experiment.
    """
    folder = config.get("output_dir")
    if not (isinstance(folder, str) and folder) or "${" in folder:
        return
    for section in ("model", "trainer", "callbacks", "logger"):
        _name_folder(config.get(section), folder)
    trainer = config.get("trainer")
    if isinstance(trainer, dict):
        # It was false by default. Only a run that has had BatchNorm by shard is to go on that way.
        trainer["sync_batchnorm"] = bool(trainer.get("sync_batchnorm")) or not was_cut
    for key in OF_THIS_START:
        config.pop(key, None)


def _name_folder(section: object, folder: str) -> None:
    if not isinstance(section, dict):
        return
    for key, value in section.items():
        if isinstance(value, str) and _NAMES_A_PLACE.search(str(key)) and f"{value}/".startswith(f"{folder}/"):
            section[key] = OUTPUT_DIR + value.removeprefix(folder)
        _name_folder(value, folder)


def keep_earlier_defaults(before: Config, config: Config) -> None:
    """For resuming. A picture run from before `data.crop` goes on with the recipe that it has had."""
    if "crop" in config["data"] and "crop" not in before["data"] and _is_image_folder(config["data"]):
        del config["data"]["crop"]
        config["data"]["transforms"] = before["data"].get("transforms")
        if "label_smoothing" not in before["model"]:
            config["model"].pop("label_smoothing", None)


def _is_image_folder(data: Config) -> bool:
    """A data module of the user's own may have a `crop` too, which means something else."""
    with suppress(KeyError, ImportError, AttributeError, ValueError):  # building the run reports a wrong name
        bases = resolve_name(data["_target_"]).__mro__
        return any(f"{base.__module__}.{base.__name__}" == _IMAGE_FOLDER for base in bases)
    return False


def lacks_list_of_samples(state: Config) -> bool:
    """Whether a reader's state knows its training data only by a fingerprint of the whole."""
    return "fingerprint" in state and "seen" not in state


def with_list_of_samples(state: Config, load_training_data: Callable[[Config], "Data"]) -> Config:
    """Return such a state with the list, which the reader makes when it reads the unchanged training data again."""
    data = load_training_data(state)
    if data is None or "train" not in getattr(data, "splits", {}):  # a reader offers no training on changed data
        return state
    seen = data.state_dict().get("seen")
    if not seen:  # the reader of texts lists its samples only as it takes a fingerprint
        data = load_training_data(state | {"fingerprint": "", "seen": None})
        seen = data and data.state_dict().get("seen")
    return state | {"seen": seen} if seen else state
