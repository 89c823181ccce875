"""The rules for continuing a run.

Note [Resuming from a damaged folder]
A run goes on from last.ckpt or, if that is not whole, from previous.ckpt, which only repeats steps. best.ckpt will not
do: it is saved inside a validation, before the metrics are reset. Every rank reads the file for itself, and rank 0 then
mends the folder: a damaged file is set aside as NAME.damaged, and a whole one takes its place. A run that has lost both
is refused, since starting over would overwrite what is left of it.
"""

import csv
import inspect
import shutil
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from lockstep.callbacks import checkpoints
from lockstep.config import settings
from lockstep.config.settings import Config
from lockstep.datamodule import DataModule
from lockstep.distributed import group
from lockstep.files import DamagedFileError, parsing, replacing, writing
from lockstep.lightning_api import pl
from lockstep.messages import UsageError, notice
from lockstep.run_folder import checkpoint_format, folder, migration
from lockstep.run_folder.paths import OUTPUT_DIR
from lockstep.run_folder.secrets import redacted
from lockstep.trainer.checkpointing.checkpoint_io import AtomicCheckpointIO

LIMITS = ("trainer.max_epochs", "trainer.max_steps", "trainer.max_time")
# Any other top-level key changes what a run computes only through these.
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


def check_unchanged(path: str | Path, before: Config, now: Config, shards: int | None) -> None:
    """Both configs are in their stored form. `shards` is the number that the run has had, pinned or not."""
    old, new = (settings.flatten(redacted({key: each.get(key) for key in MUST_STAY})) for each in (before, now))
    free = tuple(f"{key}." for key in (*MAY_CHANGE, *(key for key in new if OUTPUT_DIR in str(new[key]))))
    old, new = ({key: value for key, value in each.items() if not f"{key}.".startswith(free)} for each in (old, new))
    if new.get("data.shards") in (None, "auto", shards):
        new["data.shards"] = old.get("data.shards")
    for key in old.keys() ^ new.keys():
        side = old if key in old else new
        if side[key] in (None, []) or side[key] in _defaults(key, new):
            del side[key]
    if changed := settings.differences(old, new):
        raise UsageError(
            f"The run in {path} had other settings: {changed}. "
            "Repeat its options to resume it, or start a new run from its weights with ckpt_path. "
            "`lockstep rerun RUN output_dir=RUN resume=true` continues a run with the settings that it stored."
        )


def _defaults(key: str, config: Config) -> list[Any]:
    """What leaving out `key` means: the default of the argument that it sets. `config` is flat.

    So a model can gain an argument, and its earlier runs still resume if the default is the earlier behaviour.
    """
    section, _, name = key.rpartition(".")
    takers: list[Any] = [pl.Trainer] if section == "trainer" else [DataModule] if section == "data" else []
    with suppress(KeyError, ImportError, AttributeError, ValueError):  # building the run reports a wrong name
        target = resolve_name(config[f"{section}._target_"])
        takers = [*getattr(target, "__mro__", (target, object))[:-1], *takers]
    for taker in takers:
        with suppress(KeyError, ValueError):
            default = inspect.signature(taker).parameters[name].default
            return [list(default) if isinstance(default, tuple) else default]
    return []


def find_checkpoint(config: Config, to_store: Config) -> tuple[Path, dict[str, Any]] | tuple[None, None]:
    """The file to resume from and its content, if there is one. See Note [Resuming from a damaged folder]."""
    if not config["resume"]:
        return None, None
    files = [Path(config["output_dir"], "checkpoints", name) for name in ("last.ckpt", "previous.ckpt")]
    for file in files:
        with suppress(DamagedFileError):
            checkpoint = _read_whole(file)
            break
    else:
        _check_nothing_is_lost(Path(config["output_dir"]), to_store, files)
        return None, None
    _carry_over(checkpoint["lockstep"]["config"], config, to_store)
    check_unchanged(config["output_dir"], checkpoint["lockstep"]["config"], to_store, checkpoint["lockstep"]["shards"])
    for key, reached in (("max_epochs", checkpoint["epoch"]), ("max_steps", checkpoint["global_step"])):
        if 0 < (config["trainer"][key] or -1) < reached:
            raise UsageError(f"trainer.{key}={config['trainer'][key]}, but the run has reached {reached}. Raise it.")
    return file, checkpoint


def _carry_over(before: Config, *configs: Config) -> None:
    """A run keeps its pinned shards, and BatchNorm by shard, without being asked again."""
    for config in configs:
        migration.keep_earlier_defaults(before, config)
        if config["data"]["shards"] is None:
            config["data"]["shards"] = before["data"].get("shards")
        if before["trainer"].get("sync_batchnorm") is False:
            config["trainer"]["sync_batchnorm"] = False


def _read_whole(file: Path) -> dict[str, Any]:
    """A checkpoint can be sound and still no use for resuming, as when it was stripped to make it smaller."""
    checkpoint = checkpoint_format.read(file, output_dir=OUTPUT_DIR)
    needed = {"epoch", "global_step", "loops", "callbacks", "optimizer_states", "shards", "samples", "history_rows"}
    if missing := needed - checkpoint.keys() - checkpoint["lockstep"].keys():
        raise DamagedFileError(f"{file} lacks {', '.join(sorted(missing))}.")
    return checkpoint


def _check_nothing_is_lost(path: Path, to_store: Config, files: list[Path]) -> None:
    """With no checkpoint the run starts at step 0, which is right only if it never wrote one."""
    fix = "Restore one from a copy, or choose another output_dir, where ckpt_path=FILE can give the weights."
    if damaged := [file.name for file in files if file.exists()]:
        raise UsageError(f"No checkpoint in {files[0].parent} can be resumed. Damaged: {', '.join(damaged)}. {fix}")
    if any((path / name).exists() for name in ("metrics.json", "trials.csv")) or _had_a_checkpoint(path):
        raise UsageError(f"{path} holds results but no checkpoints/last.ckpt to resume. {fix}")
    if (path / "config.yaml").is_file():
        check_unchanged(path, folder.read_config(path), to_store, to_store["data"]["shards"])
        notice(f"The run in {path} has no checkpoint, so it starts again from step 0.")


def _had_a_checkpoint(path: Path) -> bool:
    """Either best.ckpt tells of one, or the history goes past the first epoch, at whose end one is written."""
    with suppress(DamagedFileError):
        if checkpoints.state_in(_read_whole(path / "checkpoints" / "best.ckpt")).get("kept"):
            return True
    history = path / "metrics.csv"
    with parsing(history):
        rows = csv.DictReader(history.read_text(encoding="utf-8").splitlines()) if history.is_file() else []
        return any(float(row["epoch"] or 0) > 0 for row in rows)


def mend_last(source: Path) -> None:
    """On rank 0, once every rank has read `source`."""
    last = source.with_name("last.ckpt")
    if source != last:
        notice(f"Warning: {last} is {_set_aside(last)}. The run goes on from {source.name}.")
        with source.open("rb") as content, replacing(last) as file:
            shutil.copyfileobj(content, file)


def read_best(config: Config) -> dict[str, Any]:
    """On rank 0. If best.ckpt is lost, last.ckpt takes its place."""
    best = Path(config["output_dir"], "checkpoints", "best.ckpt")
    with suppress(DamagedFileError):
        return _read_whole(best)
    last = _read_whole(best.with_name("last.ckpt"))
    notice(f"Warning: {best} is {_set_aside(best)}. The best is now chosen from step {last['global_step']} on.")
    checkpoints.promote(last, config["monitor"]["key"])
    AtomicCheckpointIO().save_checkpoint(last, best)
    return last


def _set_aside(file: Path) -> str:
    """Returns what is wrong with the file, for a message."""
    if not file.exists():
        return "gone"
    with writing(file):
        file.replace(file.with_name(f"{file.name}.damaged"))
    return f"damaged (kept as {file.name}.damaged)"


def check_folder_is_shared(config: Config, last: dict[str, Any] | None) -> None:
    """Each rank reads the checkpoint for itself."""
    found = group.current.all_gather_object(
        "the check of the folder", f"step {last['global_step']}" if last else "nothing"
    )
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
    before, now = settings.flatten(folder.read_config(path)), settings.flatten(config)
    return all(before.get(key) == now.get(key) for key in LIMITS)
