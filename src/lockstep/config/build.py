"""From a resolved config to the data, the model and the Trainer."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Literal

import hydra
import torch
from torch import nn
from torchmetrics import Metric, MetricCollection

from lockstep.callbacks.schedules import CheckSchedules
from lockstep.config import fit, starting_weights
from lockstep.config.objects import instantiate, locate, parameters, respelled
from lockstep.config.options import OPTIONAL_DATA_KEYS, SHARED_DATA_KEYS
from lockstep.config.settings import Config
from lockstep.datamodule import DataModule
from lockstep.distributed import group
from lockstep.launch.topology import WorkerSpec
from lockstep.lightning_api import LightningEnvironment, pl
from lockstep.loggers.history import History
from lockstep.messages import UsageError
from lockstep.module import Module
from lockstep.trainer.fsdp import one_copy
from lockstep.trainer.strategies import DDPStrategy, DPStrategy


def data(config: Config, state: dict | None = None, split_record: dict | None = None) -> Any:
    """None if the model brings its own loaders. `state` and `split_record` are a checkpoint's."""
    own = {key: value for key, value in config["data"].items() if key not in SHARED_DATA_KEYS}
    shared = {key: config["data"].get(key) for key in SHARED_DATA_KEYS}
    shared = {key: value for key, value in shared.items() if value is not None or key not in OPTIONAL_DATA_KEYS}
    built, taken = None, {}
    if "_target_" in own:
        built, taken = instantiate("data", own, shared), parameters(locate("data", own["_target_"]))[0]
        fit.check_kinds(_model_class(config), built)
    for key in OPTIONAL_DATA_KEYS:
        if key not in taken and shared.get(key, False) is not False:
            owner = "the model has its own loaders" if built is None else f"{type(built).__name__} has no such argument"
            raise UsageError(
                f"data.{key} would be ignored, since {owner}. "
                "Leave it out, or use a lockstep.DataModule that passes on its **kwargs."
            )
    if state and built is not None:
        built.load_state_dict(state)
    if split_record and isinstance(built, DataModule):
        built.split_record = split_record
    return built


def load(data: Any, spec: WorkerSpec) -> dict[str, Any]:
    """Download once per node, one node after another in case they share a disk. Returns the model's arguments."""
    if not isinstance(data, DataModule):
        return {}
    for first_node in (True, False):
        if spec.local_rank == 0 and (spec.tasks.node == 0) == first_node:
            data.prepare_data()
        group.current.all_gather_object("the download of the data")
    data.setup("fit")
    return group.current.broadcast("the model's arguments", data.model_args())  # the data is rank 0's, if it differs


def model(config: Config, from_data: Mapping[str, Any], spec: WorkerSpec | None = None) -> pl.LightningModule:
    """With the `spec` of an fsdp run, all ranks call this together, and only the first gets real weights."""
    fit.check_arguments(_model_class(config), config, from_data)
    make = partial(_construct, config, from_data)
    if spec is not None and spec.strategy == "fsdp" and spec.size > 1:
        built = one_copy.build(make, group.current, len(spec.devices))
    else:
        built = make()
    if isinstance(built, Module) and "optimizer" in config:
        _set_optimizers(built, config)
        _set_scheduler(built, config)
    elif "parts" in (config.get("optimizer") or {}):
        raise UsageError(f"optimizer.parts would be ignored, since {type(built).__name__} is no lockstep.Module.")
    if config.get("compile"):
        _compile(built)
    return built


def _construct(config: Config, from_data: Mapping[str, Any]) -> pl.LightningModule:
    pl.seed_everything(config["seed"], verbose=False)
    built = instantiate("model", config["model"], from_data)
    if not isinstance(built, pl.LightningModule):
        raise UsageError(f"model._target_ must name a LightningModule, and {type(built)} is none.")
    return built


def _model_class(config: Config) -> Any:
    if "_target_" not in (config.get("model") or {}):
        raise UsageError("The config names no model. Choose one with model=NAME or model._target_=my.Model.")
    return locate("model", config["model"]["_target_"])


def _set_optimizers(module: Module, config: Config) -> None:
    shared = {key: value for key, value in config["optimizer"].items() if key != "parts"}
    module.make_optimizer = _optimizer("optimizer", shared)
    for name, own in (config["optimizer"].get("parts") or {}).items():
        if not isinstance(own, dict):
            raise UsageError(f"optimizer.parts.{name} holds settings. Write optimizer.parts.{name}.lr=VALUE.")
        settings = {"_partial_": True} | own if "_target_" in own else shared | own
        module.make_optimizer_for[name] = _optimizer(f"optimizer.parts.{name}", settings)


def _optimizer(key: str, settings: Config) -> Any:
    make = instantiate(key, settings)
    try:
        make([nn.Parameter(torch.zeros(1, 1))])
    except (ValueError, TypeError, RuntimeError) as error:
        raise UsageError(f"The settings of {key} are not valid: {error}") from error
    return make


def _set_scheduler(module: Module, config: Config) -> None:
    module.plateau_monitor = config["monitor"]["key"]
    settings = dict(config.get("scheduler") or {})
    if "_target_" not in settings:
        return
    if "interval" not in parameters(locate("scheduler", settings["_target_"]))[0]:  # else it is the class's own
        module.scheduler_interval = settings.pop("interval", None)
        if module.scheduler_interval not in (None, "step", "epoch"):
            raise UsageError(f"scheduler.interval={module.scheduler_interval} is not valid. It must be step or epoch.")
    module.make_scheduler = instantiate("scheduler", settings)


def _compile(module: nn.Module) -> None:
    """In place and layer by layer, so that the keys of the state dict stay as they are."""
    for child in module.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict) and not isinstance(child, MetricCollection):
            _compile(child)
        elif not isinstance(child, Metric | MetricCollection):
            child.compile()


def load_starting_weights(module: pl.LightningModule, config: Config, from_data: Mapping[str, Any]) -> None:
    """From `ckpt_path`, if given, and else the model's own pretrained ones."""
    if config["ckpt_path"]:
        starting_weights.load(module, config, from_data)
    elif isinstance(module, Module):
        module.load_pretrained()


def instantiate_all(config: Config, key: str) -> list[Any]:
    """The callbacks or the loggers. An experiment may set options of one that is not chosen."""
    chosen = {name: entry for name, entry in (config.get(key) or {}).items() if entry and "_target_" in entry}
    return [instantiate(f"{key}.{name}", entry) for name, entry in chosen.items()]


def loggers(config: Config) -> list[Any]:
    """Every run has a metrics.csv. It comes last, so that `trainer.logger` is the logger that the user chose."""
    chosen = sorted(instantiate_all(config, "logger"), key=lambda one: isinstance(one, History))
    return chosen if any(isinstance(one, History) for one in chosen) else [*chosen, History(config["output_dir"])]


def _strategy_class(config: Config, spec: WorkerSpec) -> Any:
    if spec.strategy == "fsdp":
        from lockstep.trainer.fsdp.strategy import FSDPStrategy  # which takes a second to import

        return partial(FSDPStrategy, blocks=(config.get("fsdp") or {}).get("blocks"))
    return DDPStrategy if spec.has_ranks else DPStrategy


def trainer(
    config: Config, spec: WorkerSpec, callbacks: list[Any], loggers: list[Any], shards: int | Literal["auto"] | None
) -> pl.Trainer:
    strategy = _strategy_class(config, spec)(
        shards,
        config["timeout"],
        config.get("nonfinite", "stop"),
        config["seed"],
        parallel_devices=list(spec.devices),
        cluster_environment=LightningEnvironment(),
        sync_batchnorm=config["trainer"].get("sync_batchnorm", True),
        strict=config.get("strict", False),
        rehearse=config.get("rehearse", True),
    )
    options = {key: value for key, value in config["trainer"].items() if key not in ("gpus", "devices", "accelerator")}
    options = hydra.utils.instantiate(respelled(options), _convert_="all")
    kind = spec.devices[0].type
    if options["precision"] == "16-mixed":  # on a CPU, Lightning would quietly use bfloat16
        options["plugins"] = [pl.plugins.MixedPrecision(options.pop("precision"), kind), *options.get("plugins", ())]
    defaults = {
        "default_root_dir": config["output_dir"],
        "enable_checkpointing": any(isinstance(one, pl.callbacks.Checkpoint) for one in callbacks),
        "enable_progress_bar": any(isinstance(one, pl.callbacks.ProgressBar) for one in callbacks),
        "enable_autolog_hparams": False,  # the loggers get the whole config
    }
    if "optimizer" in config:
        callbacks = [*callbacks, CheckSchedules()]
    if options.get("enable_progress_bar") is False:
        callbacks = [one for one in callbacks if not isinstance(one, pl.callbacks.ProgressBar)]
    try:
        built = pl.Trainer(
            accelerator=kind, strategy=strategy, callbacks=callbacks, logger=loggers, **defaults | options
        )
    except (TypeError, ValueError) as error:
        raise UsageError(f"The trainer's settings are not valid: {error}") from error
    if options.get("profiler"):  # without a file name it would only log its table, and Lightning's log is silenced
        profiler = built.profiler  # type: ignore[attr-defined]
        profiler.dirpath = profiler.dirpath or f"{config['output_dir']}/profile"
        profiler.filename = profiler.filename or "profile"
    return built
