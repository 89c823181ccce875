"""What a checkpoint records about its run, and the rules for continuing one."""

from pathlib import Path
from typing import Any

import yaml

from lockstep.config import settings
from lockstep.config.settings import Config
from lockstep.distributed import group
from lockstep.files import writing
from lockstep.launch.topology import WorkerSpec
from lockstep.lightning_api import pl
from lockstep.loggers.history import History
from lockstep.messages import UsageError
from lockstep.run_folder import folder, provenance, stored
from lockstep.trainer.resume_state import is_plain

LIMITS = ("trainer.max_epochs", "trainer.max_steps", "trainer.max_time")
# These, and whatever lies under them, do not change what the run computes.
MAY_CHANGE = (
    *LIMITS,
    "name", "sweep", "strategy", "resume", "output_dir", "ckpt_path", "timeout", "compile", "nonfinite", "logger",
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
    if new.get("data.shards") in (None, shards):
        new["data.shards"] = old.get("data.shards")
    if changed := settings.differences(old, new):
        raise UsageError(
            f"The run in {config['output_dir']} had other settings: {changed}. "
            "Repeat its options to resume it, or start a new run from its weights with ckpt_path."
        )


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


class RunRecord(pl.Callback):
    """Writes the run's own entry in each checkpoint, and the folder's first files once the run is sure to begin."""

    def __init__(self, config: Config, spec: WorkerSpec, history: History) -> None:
        self.config, self.spec, self.history = provenance.redacted(config), spec, history
        self.path = Path(config["output_dir"])
        self._samples: int | None = None

    def on_save_checkpoint(self, trainer: Any, pl_module: pl.LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint["lockstep"] = {
            "format": stored.FORMAT,
            "config": self.config,
            "shards": trainer.strategy.shard_count,
            "samples": self._samples,
            "history_rows": self.history.sync(),
            "data_class": type(trainer.datamodule).__qualname__,
        }
        for key in [key for key in checkpoint if "hyper_parameters" in key]:
            if is_plain(checkpoint[key]):
                checkpoint[key] = provenance.redacted(checkpoint[key])
            else:  # `weights_only=True` would refuse the file, and the config has them too
                del checkpoint[key]

    def on_load_checkpoint(self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict) -> None:
        self._samples = checkpoint["lockstep"]["samples"]
        self.history.resume(checkpoint["lockstep"]["history_rows"])

    def on_train_start(self, trainer: Any, pl_module: pl.LightningModule) -> None:
        samples = len(trainer.train_dataloader.dataset)
        if self._samples not in (None, samples):
            raise UsageError(
                f"The run had {self._samples} training samples, and now there are {samples}. Restore the data."
            )
        self._samples = samples
        if trainer.is_global_zero:
            with writing(self.path):
                (self.path / "metrics.json").unlink(missing_ok=True)
            folder.write_config(self.path, self.config)
            provenance.record(self.path, self.spec)
