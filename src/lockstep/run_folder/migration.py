"""Brings what an earlier release stored up to date, as it is read. No other module knows the earlier forms."""

import re
from contextlib import suppress
from pkgutil import resolve_name
from typing import Any

from lockstep.run_folder.paths import OF_THIS_START, OUTPUT_DIR

# For a run.json that lists no interpolations: those of the config files that were shipped with it.
INTERPOLATIONS = {
    "scheduler.max_lr": "${optimizer.lr}",
    "scheduler.mode": "${monitor.mode}",
    "callbacks.early_stopping.monitor": "${monitor.key}",
    "callbacks.early_stopping.mode": "${monitor.mode}",
    "callbacks.sample.context": "${data.length}",
}
_IMAGE_FOLDER = "lockstep_examples.data.image_folder.ImageFolder"
_NAMES_A_PLACE = re.compile(r"(dir|path|folder|file)$")


def upgrade_config(config: Any, was_cut: bool = False) -> None:
    """A config that names its `output_dir` also has that path wherever its files said `${output_dir}`.

    Such a config comes from a run folder, or from a copy of its config.yaml that serves as an experiment.
    """
    folder = config.get("output_dir")
    if isinstance(folder, str) and folder and "${" not in folder:
        for section in ("model", "trainer", "callbacks", "logger"):
            _name_folder(config.get(section), folder)
        if isinstance(trainer := config.get("trainer"), dict):
            # It was false by default. Only a run that has had BatchNorm by shard is to go on that way.
            trainer["sync_batchnorm"] = bool(trainer.get("sync_batchnorm")) or not was_cut
        for key in OF_THIS_START:
            config.pop(key, None)


def _name_folder(section: Any, folder: str) -> None:
    for key, value in section.items() if isinstance(section, dict) else ():
        if isinstance(value, str) and _NAMES_A_PLACE.search(str(key)) and f"{value}/".startswith(f"{folder}/"):
            section[key] = OUTPUT_DIR + value.removeprefix(folder)
        _name_folder(value, folder)


def keep_earlier_defaults(before: dict[str, Any], config: dict[str, Any]) -> None:
    """For resuming. A picture run from before `data.crop` goes on with the recipe that it has had."""
    if "crop" in config["data"] and "crop" not in before["data"] and _is_image_folder(config["data"]):
        del config["data"]["crop"]
        config["data"]["transforms"] = before["data"].get("transforms")
        if "label_smoothing" not in before["model"]:
            config["model"].pop("label_smoothing", None)


def _is_image_folder(data: dict[str, Any]) -> bool:
    """A data module of the user's own may have a `crop` too, which means something else."""
    with suppress(KeyError, ImportError, AttributeError, ValueError):  # building the run reports a wrong name
        return any(
            f"{base.__module__}.{base.__name__}" == _IMAGE_FOLDER for base in resolve_name(data["_target_"]).__mro__
        )
    return False


def upgrade_checkpoint(checkpoint: dict[str, Any]) -> None:
    record = checkpoint["lockstep"]
    upgrade_config(record["config"], was_cut=record.get("shards", 1) != 1)
    data = record["config"].get("data")
    target = data.get("_target_") if isinstance(data, dict) else None
    # A run that has split its data without regard to copies keeps those splits.
    record["split_record"] = {"separates_copies": False} | (record.get("split_record") or {})
    record.setdefault("model_args", None)
    record.setdefault("fit", 1)
    record.setdefault("remembered", {})
    record.setdefault("data_class", str(target).rpartition(".")[2])
