"""A run goes on only with settings under which it computes the same."""

import inspect
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name

from omegaconf import DictConfig

from lockstep import DataModule, UsageError
from lockstep.config import config_files, settings
from lockstep.config.overrides import root_of
from lockstep.lightning_api import pl
from lockstep.run_folder import migration
from lockstep.run_folder.paths import OF_THIS_START, OUTPUT_DIR
from lockstep.run_folder.plain import Config, flatten, is_under
from lockstep.run_folder.secrets import redacted

LIMITS = ("trainer.max_epochs", "trainer.max_steps", "trainer.max_time")
# Lockstep's other top-level keys change what a run computes only through these.
MUST_STAY = ("seed", "monitor", "model", "data", "optimizer", "scheduler", "trainer", "callbacks")
# These, and whatever lies under them, do not change what the run computes.
MAY_CHANGE = (
    *LIMITS,
    "callbacks.progress", "callbacks.stats", "callbacks.pictures", "callbacks.curves", "callbacks.checkpoints",
    "data.num_workers",
    "trainer.gpus", "trainer.devices", "trainer.accelerator", "trainer.num_nodes", "trainer.profiler",
    "trainer.detect_anomaly", "trainer.log_every_n_steps", "trainer.num_sanity_val_steps",
    "trainer.enable_progress_bar", "trainer.enable_model_summary", "trainer.limit_test_batches",
)  # fmt: skip
_GROUPS = (*MUST_STAY, "logger", "strategy")
_SET_BY_LOCKSTEP = (*settings.COMMAND_KEYS, *OF_THIS_START, "fsdp")


def carry_over(before: Config, config: Config) -> None:
    """Change `config` so that the run keeps its pinned shards, and BatchNorm by shard, without being asked again."""
    migration.keep_earlier_defaults(before, config)
    if config["data"]["shards"] is None:
        config["data"]["shards"] = before["data"].get("shards")
    if before["trainer"].get("sync_batchnorm") is False:
        config["trainer"]["sync_batchnorm"] = False


def options_of_stages(composed: DictConfig) -> list[str]:
    """Return the keys that a project has added for its stages to read: those that are linked to nothing else.

    A key that an interpolation makes or uses, as `paths.data`, counts through the value that it ends up in.
    """
    ours = {root_of(key) for key in (*config_files.shipped_options(), *_GROUPS, *_SET_BY_LOCKSTEP)}
    interpolations = settings.interpolations(composed)
    used = set(re.findall(r"\w+", " ".join(str(text) for text in interpolations.values())))
    keys = flatten(settings.unresolved(composed))
    return [key for key in keys if root_of(key) not in ours | used and key not in interpolations]


def check(path: str | Path, before: Config, now: Config, shards: int | None, own_keys: Sequence[str] = ()) -> None:
    """Refuse other settings than the run in `path` had.

    Both configs are in their stored form. `shards` is the number that the run has had, pinned or not.
    `own_keys` are the `options_of_stages`. One that the run did not have yet may have any value.
    """
    stored = flatten(before)
    own_keys = [key for key in own_keys if key in stored]
    old = _deciding_settings(before, own_keys)
    new = _deciding_settings(now, own_keys)
    for key in [key for key in new if OUTPUT_DIR in str(new[key])]:  # where the run writes
        old.pop(key, None)
        del new[key]
    if new.get("data.shards") in (None, "auto", shards):
        new["data.shards"] = old.get("data.shards")
    # A key that only one side has makes no difference if it holds what leaving it out means.
    for key in old.keys() ^ new.keys():
        side = old if key in old else new
        if side[key] in (None, [], _default(key, new)):
            del side[key]
    changed = settings.differences(old, new)
    if changed:
        raise UsageError(
            f"The run in {path} had other settings: {changed}. "
            "Repeat its options to resume it, or start a new run from its weights with ckpt_path. "
            "`lockstep rerun RUN output_dir=RUN resume=true` continues a run with the settings that it stored."
        )


def _deciding_settings(config: Config, own_keys: Sequence[str]) -> Config:
    flat = flatten(redacted({key: config.get(key) for key in MUST_STAY}))
    flat |= {key: value for key, value in flatten(config).items() if key in own_keys}
    return {key: value for key, value in flat.items() if not any(is_under(key, free) for free in MAY_CHANGE)}


def _default(key: str, flat: Config) -> object:
    """Return the default of the argument that `key` sets, or None if that is not known.

    So a model can gain an argument, and its earlier runs still resume if the default is the earlier behaviour.
    """
    section, _, name = key.rpartition(".")
    takers: list[Callable[..., object]] = []
    with suppress(KeyError, ImportError, AttributeError, ValueError):  # building the run reports a wrong name
        target = resolve_name(flat[f"{section}._target_"])
        takers += target.__mro__[:-1] if isinstance(target, type) else [target]
    if section == "trainer":
        takers.append(pl.Trainer)
    if section == "data":
        takers.append(DataModule)
    for taker in takers:
        with suppress(KeyError, ValueError):
            default = inspect.signature(taker).parameters[name].default
            return list(default) if isinstance(default, tuple) else default  # as YAML would give it
    return None
