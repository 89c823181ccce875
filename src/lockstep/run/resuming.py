"""The rules for continuing a run."""

import inspect
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import yaml

from lockstep.config import settings
from lockstep.config.settings import Config
from lockstep.datamodule import DataModule
from lockstep.distributed import group
from lockstep.lightning_api import pl
from lockstep.messages import UsageError
from lockstep.run_folder import provenance, stored

LIMITS = ("trainer.max_epochs", "trainer.max_steps", "trainer.max_time")
# These, and whatever lies under them, do not change what the run computes.
MAY_CHANGE = (
    *LIMITS,
    "name", "sweep", "strategy", "resume", "output_dir", "ckpt_path", "timeout", "compile", "nonfinite", "logger",
    "strict", "rehearse", "hparams_search", "search", "fsdp",
    "callbacks.progress", "callbacks.pictures", "callbacks.curves", "callbacks.checkpoints", "data.num_workers",
    "trainer.gpus", "trainer.devices", "trainer.accelerator", "trainer.num_nodes", "trainer.profiler",
    "trainer.detect_anomaly", "trainer.log_every_n_steps", "trainer.num_sanity_val_steps",
    "trainer.enable_progress_bar", "trainer.enable_model_summary", "trainer.limit_test_batches",
)  # fmt: skip
_PREFIXES = tuple(f"{key}." for key in MAY_CHANGE)


def check_unchanged(before: Config, config: Config, shards: int | None) -> None:
    """`shards` is the number that the run has had, whether or not it was pinned."""
    old, new = (
        {key: value for key, value in settings.flatten(each).items() if not f"{key}.".startswith(_PREFIXES)}
        for each in (before, provenance.redacted(config))
    )
    if new.get("data.shards") in (None, "auto", shards):
        new["data.shards"] = old.get("data.shards")
    for key in old.keys() ^ new.keys():
        side = old if key in old else new
        if side[key] in (None, []) or side[key] in _defaults(key, new):
            del side[key]
    if changed := settings.differences(old, new):
        raise UsageError(
            f"The run in {config['output_dir']} had other settings: {changed}. "
            "Repeat its options to resume it, or start a new run from its weights with ckpt_path."
        )


def _defaults(key: str, config: Config) -> list[Any]:
    """What leaving out `key` means: the default of the argument that it sets. `config` is flat.

    So a release can add a key, and earlier runs still resume, if the argument's default is the earlier behaviour.
    """
    section, _, name = key.rpartition(".")
    takers: list[Any] = {"trainer": [pl.Trainer], "data": [DataModule]}.get(section, [])
    with suppress(KeyError, ImportError, AttributeError, ValueError):  # building the run reports a wrong name
        target = resolve_name(config[f"{section}._target_"])
        takers = [*getattr(target, "__mro__", (target, object))[:-1], *takers]
    for taker in takers:
        with suppress(KeyError, ValueError):
            default = inspect.signature(taker).parameters[name].default
            return [list(default) if isinstance(default, tuple) else default]
    return []


def find_checkpoint(config: Config) -> dict[str, Any] | None:
    path = Path(config["output_dir"])
    last = path / "checkpoints" / "last.ckpt"
    if not config["resume"]:
        return None
    if not last.is_file():
        if any((path / name).exists() for name in ("metrics.json", "trials.csv")):
            raise UsageError(f"{path} holds results but no checkpoints/last.ckpt to resume. Choose another output_dir.")
        if (path / "config.yaml").is_file():
            check_unchanged(_written_config(path), config, config["data"]["shards"])
        return None
    checkpoint = stored.read(last)
    check_unchanged(checkpoint["lockstep"]["config"], config, checkpoint["lockstep"]["shards"])
    for key, reached in (("max_epochs", checkpoint["epoch"]), ("max_steps", checkpoint["global_step"])):
        if 0 < (config["trainer"][key] or -1) < reached:
            raise UsageError(f"trainer.{key}={config['trainer'][key]}, but the run has reached {reached}. Raise it.")
    return checkpoint


def check_folder_is_shared(config: Config, last: dict[str, Any] | None) -> None:
    """Each rank reads the checkpoint for itself."""
    found = group.current.exchange("the check of the folder", f"step {last['global_step']}" if last else "nothing")
    for rank, other in enumerate(found):
        if other != found[0]:
            raise UsageError(
                f"Rank 0 finds {found[0]} in {config['output_dir']}/checkpoints/last.ckpt, but rank {rank} finds "
                f"{other}. Put output_dir on a file system that all nodes share."
            )


def is_finished(config: Config) -> bool:
    """metrics.json is written last, and removed when a run goes on."""
    path = Path(config["output_dir"])
    if not (path / "metrics.json").is_file() or not (path / "config.yaml").is_file():
        return False
    before, now = settings.flatten(_written_config(path)), settings.flatten(config)
    return all(before.get(key) == now.get(key) for key in LIMITS)


def _written_config(path: Path) -> Config:
    return yaml.safe_load((path / "config.yaml").read_text(encoding="utf-8"))
