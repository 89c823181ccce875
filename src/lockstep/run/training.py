"""train.py: train, then test the best checkpoint."""

from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from lockstep.callbacks.checkpoints import Checkpoints
from lockstep.callbacks.monitor_check import MonitorCheck
from lockstep.callbacks.schedules import RebuildSchedules
from lockstep.config import build
from lockstep.config.settings import Config
from lockstep.distributed import group
from lockstep.distributed.processes import Interrupted
from lockstep.launch.topology import WorkerSpec
from lockstep.lightning_api import pl
from lockstep.loggers.history import History
from lockstep.messages import notice
from lockstep.run import resuming, stages
from lockstep.run_folder import folder, provenance, stored
from lockstep.run_folder.record import RunRecord


def train(unresolved: DictConfig, spec: WorkerSpec) -> None:
    with stages.in_run_folder(unresolved, spec) as config:
        try:
            values = _train(config, spec)
        except Interrupted:
            if not config.get("sweep"):
                _say_how_to_resume(config)
            raise
        if spec.rank == 0 and not config.get("sweep"):
            stages.show(values, config)


def _train(config: Config, spec: WorkerSpec) -> dict[str, float]:
    path, last = Path(config["output_dir"]), resuming.find_checkpoint(config)
    resuming.check_folder_is_shared(config, last)
    if group.current.broadcast("whether the run is finished", last is not None and resuming.is_finished(config)):
        notice("This run is finished. To train it further, raise trainer.max_epochs.")
        return folder.read_metrics(path)

    pl.seed_everything(config["seed"], verbose=False)
    data = build.data(config, stored.data_state(last) if last else None)
    model = build.model(config, build.load(data, spec))
    if last is None and spec.rank == 0:  # the strategy gives the other ranks these weights
        build.load_starting_weights(model, config)

    loggers, callbacks = build.loggers(config), build.instantiate_all(config, "callbacks")
    history = next(logger for logger in loggers if isinstance(logger, History))
    # Not left to the choice of callbacks, since none may lose the run.
    options = (config.get("callbacks") or {}).get("checkpoints") or {}
    checkpoints = Checkpoints(path / "checkpoints", config["monitor"]["key"], config["monitor"]["mode"], **options)
    shards = last["lockstep"]["shards"] if last else config["data"]["shards"]
    record = RunRecord(config, spec, history)
    callbacks = [MonitorCheck(), record, RebuildSchedules(), checkpoints, *callbacks]
    trainer = build.trainer(config, spec, callbacks, loggers, shards)
    if not stages.can_measure("val", model, data):
        trainer.limit_val_batches = 0
    _announce(spec, model, data, last)
    resume_from = checkpoints.last_model_path if last else None
    del last  # Lightning reads it again, and it may be large

    with stages.logging_to(loggers, config):
        trainer.fit(model, datamodule=data, ckpt_path=resume_from, weights_only=True)
        if trainer.should_stop:
            notice(f"Stopped early, after {trainer.global_step} steps.")
        if spec.rank == 0:  # the strategy gives the other ranks these weights
            model.load_state_dict(stored.read(checkpoints.best_model_path)["state_dict"])
        values = checkpoints.best_values | stages.measure("test", trainer, model, data)
        if spec.rank == 0:
            folder.write_config(path, record.config)
            folder.write_metrics(path, values)
    return values


def _announce(spec: WorkerSpec, model: pl.LightningModule, data: Any, last: dict | None) -> None:
    sizes = ", ".join(
        f"{len(rows):,} {name}" for name, rows in getattr(data, "splits", {}).items() if name != "predict"
    )
    weights = sum(parameter.numel() for parameter in model.parameters())
    source = "" if data is None else f" on {type(data).__name__}"
    counts = f" ({sizes})" if sizes else ""
    notice(f"Training {type(model).__name__} ({weights:,} parameters){source}{counts}: {spec}.")
    if last:
        notice(f"Resuming at step {last['global_step']}.")


def _say_how_to_resume(config: Config) -> None:
    saved = Path(config["output_dir"], "checkpoints", "last.ckpt").is_file()
    again = provenance.resume_command(config["output_dir"])
    notice(f"Stopped by a signal{'' if saved else ', before the first checkpoint'}. To resume:\n  {again}")
