"""train.py: train, then test the best checkpoint."""

import shlex
from collections.abc import Sized
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from lockstep.callbacks.checkpoints import Checkpoints, state_in
from lockstep.callbacks.monitor_check import MonitorCheck
from lockstep.callbacks.not_finite import KeepNotFinite
from lockstep.callbacks.schedules import RebuildSchedules
from lockstep.checkpoints import load_weights
from lockstep.config import build, settings
from lockstep.config.settings import Config
from lockstep.distributed import group
from lockstep.distributed.processes import Interrupted
from lockstep.launch.topology import WorkerSpec
from lockstep.launch.worker import stopping_together
from lockstep.lightning_api import is_overridden, pl
from lockstep.loggers.history import History
from lockstep.messages import notice
from lockstep.run import elastic, resuming, stages, workers
from lockstep.run_folder import checkpoint_format, folder, provenance
from lockstep.run_folder.paths import OUTPUT_DIR
from lockstep.run_folder.record import RunRecord
from lockstep.trainer.checkpointing import partial_checkpoints


def train(unresolved: DictConfig, spec: WorkerSpec) -> None:
    if earlier := elastic.earlier_folder(spec):
        unresolved.output_dir = earlier
        unresolved.resume = True
    with stages.in_run_folder(unresolved, spec) as config:
        workers.restart_in(config["output_dir"])
        elastic.remember(config["output_dir"], spec)
        try:
            with stopping_together():
                values = _train(config, unresolved, spec)
        except Interrupted:
            if not config.get("sweep"):
                _say_how_to_resume(config)
            raise
        if spec.rank == 0 and not config.get("sweep"):
            stages.show(values, config)


def _train(config: Config, unresolved: DictConfig, spec: WorkerSpec) -> dict[str, float]:
    path, to_store = Path(config["output_dir"]), settings.stored_form(unresolved)
    resume_from, last = resuming.find_checkpoint(config, to_store)
    resuming.check_folder_is_shared(config, last)
    if group.current.broadcast("whether the run is finished", last is not None and resuming.is_finished(config)):
        notice("This run is finished. To train it further, raise trainer.max_epochs or max_steps.")
        if resume_from and resume_from.name != "last.ckpt":
            notice(f"Warning: its last.ckpt is damaged or gone, so it would go on from {resume_from.name}.")
        return folder.read_metrics(path)

    pl.seed_everything(config["seed"], verbose=False)
    with stages.telling_the_sweep(config):
        if last is None:
            data, from_data = stages.load_data(config, None, spec)
        else:
            data, from_data = stages.load_data(
                config, checkpoint_format.data_state(last), spec, checkpoint_format.record_in(last)["split_record"]
            )
    model = build.model(config, from_data, spec)
    if spec.rank == 0:  # the strategy gives the other ranks these weights
        if last is None:
            build.load_starting_weights(model, config, from_data)
        else:
            partial_checkpoints.load_base(model, last, resume_from)

    loggers, callbacks = build.loggers(config), build.instantiate_all(config, "callbacks")
    history = next(logger for logger in loggers if isinstance(logger, History))
    # Every run has checkpoints, whichever callbacks are chosen, or it could not resume.
    options = (config.get("callbacks") or {}).get("checkpoints") or {}
    checkpoints = Checkpoints(path / "checkpoints", config["monitor"]["key"], config["monitor"]["mode"], **options)
    record = RunRecord(path, to_store, settings.interpolations(unresolved), spec, history, from_data)
    again = shlex.join(["lockstep", "rerun", str(path)]) if config.get("sweep") else provenance.resume_command(path)
    callbacks = [MonitorCheck(), record, RebuildSchedules(), checkpoints, KeepNotFinite(path, again), *callbacks]
    if config.get("search"):
        from lockstep.run.sweeps.pruning import Pruning  # Optuna is an extra

        callbacks.append(Pruning(config["monitor"]["key"], **config["search"]))
    trainer = build.trainer(config, spec, callbacks, loggers, _shards(config, spec, last))
    if not stages.can_measure("val", model, data):
        trainer.limit_val_batches = 0
    _announce(spec, model, data, last)
    del last  # Lightning reads it again, and it may be large
    if resume_from:
        checkpoints.state_in_best = _mend_checkpoints(config, spec, resume_from)

    with stages.logging_to(loggers, config):
        trainer.fit(model, datamodule=data, ckpt_path=resume_from, weights_only=True)
        stages.show_profile(trainer)
        if trainer.should_stop:
            notice(f"Stopped early, after {trainer.global_step} steps.")
        values = _load_best(config, spec, model) | stages.measure("test", trainer, model, data)
        if spec.rank == 0:
            folder.write_metrics(path, values)
    return values


def _shards(config: Config, spec: WorkerSpec, last: dict | None) -> Any:
    """A resumed run keeps its number where the results depend on it. That pins it only on other devices."""
    asked, devices = config["data"]["shards"], len(spec.devices) * spec.tasks.nodes
    depends = config["trainer"].get("deterministic") or not config["trainer"].get("sync_batchnorm", True)
    if last is None or not depends or (asked in (None, "auto") and last["lockstep"]["shards"] == devices):
        return asked
    return last["lockstep"]["shards"]


def _mend_checkpoints(config: Config, spec: WorkerSpec, resume_from: Path) -> dict[str, Any]:
    """Returns the checkpoint callback's state in best.ckpt."""
    state = None
    if spec.rank == 0:
        resuming.mend_last(resume_from)
        state = state_in(resuming.read_best(config))
    return group.current.broadcast("the best score", state)


def _load_best(config: Config, spec: WorkerSpec, model: pl.LightningModule) -> dict[str, float]:
    """On rank 0, whose weights the strategy gives to the others. Returns the values of their validation."""
    path = Path(config["output_dir"], "checkpoints", "best.ckpt")
    stages.end_stage()
    values = {}
    if spec.rank == 0:
        best = resuming.read_best(config)
        load_weights(model, best, path)
        values = state_in(best)["best"]
    if is_overridden("on_load_checkpoint", model):  # it may set more than weights
        group.current.all_gather_object("the reading of the best checkpoint")
        if spec.rank != 0:
            model.on_load_checkpoint(checkpoint_format.read(path, output_dir=OUTPUT_DIR))
    return values


def _announce(spec: WorkerSpec, model: pl.LightningModule, data: Any, last: dict | None) -> None:
    splits = {name: rows for name, rows in getattr(data, "splits", {}).items() if name != "predict"}
    sizes = ", ".join(f"{len(rows):,} {name}" for name, rows in splits.items() if isinstance(rows, Sized))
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
