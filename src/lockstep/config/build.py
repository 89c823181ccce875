"""From a resolved config to the data, the model and the Trainer."""

import inspect
from collections.abc import Mapping
from typing import Any

import hydra
import torch
from hydra.errors import InstantiationException
from torch import nn
from torchmetrics import Metric, MetricCollection

from lockstep.config.options import OPTIONAL_DATA_KEYS, SHARED_DATA_KEYS
from lockstep.config.settings import Config
from lockstep.datamodule import DataModule
from lockstep.distributed import group
from lockstep.launch.topology import WorkerSpec
from lockstep.lightning_api import pl
from lockstep.loggers.history import History
from lockstep.messages import UsageError, notice
from lockstep.module import Module
from lockstep.run_folder import stored
from lockstep.trainer.strategies import DDPStrategy, DPStrategy


def instantiate(key: str, config: Config, optional: Mapping[str, Any] = {}) -> Any:
    """Hydra's, with short errors for a wrong name or argument. `optional` ones go only to a class that has them."""
    name = config["_target_"]
    target = _locate(key, name)
    arguments = {each: value for each, value in config.items() if not (each.startswith("_") and each.endswith("_"))}
    known, open_ended = _parameters(target)
    for each, value in arguments.items():
        if each not in known and not open_ended:
            raise UsageError(f"{key}.{each} is not an argument of {name}, which takes: {', '.join(known) or 'none'}.")
        kind = known[each].annotation if each in known else None
        if kind in (int, float) and not isinstance(value, int | kind):
            expected = "a whole number" if kind is int else "a number"
            raise UsageError(f"{key}.{each}={value} is not valid. It must be {expected}.")
    extra = {each: value for each, value in optional.items() if each in known and config.get(each) is None}
    try:
        # The extras come from the user's files, so they bypass Hydra, which would read "${...}" in them.
        make = hydra.utils.instantiate({**config, "_partial_": True}, _convert_="all")
    except InstantiationException as error:
        raise UsageError(f"Cannot build {key}: {' '.join(str(error).split())}") from error
    return make if config.get("_partial_") else make(**extra)


def _locate(key: str, name: str) -> Any:
    try:
        return hydra.utils._locate(name)
    except (ImportError, ValueError) as error:
        cause = error.__cause__
        if (
            cause
            and not (isinstance(cause, ModuleNotFoundError) and _names_target(cause, name))
            and not isinstance(cause, AttributeError)
        ):
            raise cause from None  # a bug in the user's file
        raise UsageError(
            f"{key}._target_={name} cannot be found. Check the spelling, and that it is importable."
        ) from error


def _names_target(error: ModuleNotFoundError, name: str) -> bool:
    return f"{name}.".startswith(f"{error.name}.")


def _parameters(target: Any) -> tuple[dict[str, inspect.Parameter], bool]:
    """The named arguments, through every `**kwargs` to the base classes, and whether any others are taken too."""
    known: dict[str, inspect.Parameter] = {}
    chain = (
        [vars(base)["__init__"] for base in target.__mro__[:-1] if "__init__" in vars(base)]
        if isinstance(target, type)
        else [target]
    )
    for function in chain:
        parameters = inspect.signature(function).parameters.values()
        known = {
            p.name: p for p in parameters if p.name != "self" and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
        } | known
        if not any(p.kind is p.VAR_KEYWORD for p in parameters):
            # A plain LightningModule may keep its `**kwargs` as hyperparameters.
            return known, function is not chain[0] and not issubclass(target, DataModule | Module)
    return known, bool(chain)


def data(config: Config, state: dict | None = None) -> Any:
    """None if the model brings its own loaders."""
    own = {key: value for key, value in config["data"].items() if key not in SHARED_DATA_KEYS}
    shared = {key: config["data"].get(key) for key in SHARED_DATA_KEYS}
    shared = {key: value for key, value in shared.items() if value is not None or key not in OPTIONAL_DATA_KEYS}
    built = instantiate("data", own, shared) if "_target_" in own else None
    taken = _parameters(_locate("data", own["_target_"]))[0] if "_target_" in own else {}
    for key in (key for key in OPTIONAL_DATA_KEYS if key in shared and key not in taken):
        if isinstance(built, DataModule):  # whose subclass need not pass on every argument
            setattr(built, key, shared[key])
        elif shared[key] is not False:
            owner = own.get("_target_", "a model with its own loaders")
            raise UsageError(
                f"data.{key} would be ignored, since {owner} has no such argument. "
                "Add it there, or derive the data from lockstep.DataModule."
            )
    if state and built is not None:
        built.load_state_dict(state)
    return built


def load(data: Any, spec: WorkerSpec) -> dict[str, Any]:
    """Download once per node, one node after another in case they share a disk. Returns the model's arguments."""
    if not isinstance(data, DataModule):
        return {}
    for first_node in (True, False):
        if spec.local_rank == 0 and (spec.tasks.node == 0) == first_node:
            data.prepare_data()
        group.current.exchange("the download of the data")
    data.setup("fit")
    return data.model_args()


def model(config: Config, from_data: Mapping[str, Any]) -> pl.LightningModule:
    pl.seed_everything(config["seed"], verbose=False)
    built = instantiate("model", config["model"], from_data)
    if not isinstance(built, pl.LightningModule):
        raise UsageError(f"model._target_ must name a pytorch_lightning.LightningModule, and {type(built)} is none.")
    if isinstance(built, Module) and "optimizer" in config:
        built.make_optimizer = instantiate("optimizer", config["optimizer"])
        if "_target_" in (config.get("scheduler") or {}):
            built.make_scheduler = instantiate("scheduler", config["scheduler"])
        built.plateau_monitor = config["monitor"]["key"]
        try:
            built.make_optimizer([nn.Parameter(torch.zeros(1, 1))])
        except (ValueError, TypeError, RuntimeError) as error:
            raise UsageError(f"The optimizer's settings are not valid: {error}") from error
    if config.get("compile"):
        _compile(built)
    return built


def _compile(module: nn.Module) -> None:
    """In place and layer by layer, so that the keys of the state dict stay as they are."""
    for child in module.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict) and not isinstance(child, MetricCollection):
            _compile(child)
        elif not isinstance(child, Metric | MetricCollection):
            child.compile()


def load_starting_weights(module: pl.LightningModule, config: Config) -> None:
    """From `ckpt_path`, if given. What does not fit, such as a head for other classes, starts afresh."""
    path = config["ckpt_path"]
    if not path:
        if isinstance(module, Module):
            module.load_pretrained()
        return
    if config["trainer"]["precision"] == "64-true":
        module.double()  # first, or the weights are rounded
    own, given = module.state_dict(), stored.read(path, foreign=True)["state_dict"]
    fitting = {key: given[key] for key in own if getattr(given.get(key), "shape", None) == own[key].shape}
    if not fitting:
        raise UsageError(
            f"None of the weights in {path} fit {type(module).__name__}. Choose the experiment that it is from."
        )
    module.load_state_dict(fitting, strict=False)
    fresh = [key for key in own if key not in fitting]
    others = f" {len(fresh)} that do not fit start afresh: {', '.join(fresh[:6])}." if fresh else ""
    notice(f"Starting from {len(fitting)} tensors of {path}.{others}")


def instantiate_all(config: Config, key: str) -> list[Any]:
    """The callbacks or the loggers. An experiment may set options of one that is not chosen."""
    chosen = {name: entry for name, entry in (config.get(key) or {}).items() if entry and "_target_" in entry}
    return [instantiate(f"{key}.{name}", entry) for name, entry in chosen.items()]


def loggers(config: Config) -> list[Any]:
    """Every run has a metrics.csv, whichever loggers are chosen."""
    chosen = instantiate_all(config, "logger")
    return chosen if any(isinstance(one, History) for one in chosen) else [History(config["output_dir"]), *chosen]


def trainer(
    config: Config, spec: WorkerSpec, callbacks: list[Any], loggers: list[Any], shards: int | str | None
) -> pl.Trainer:
    strategy = (DDPStrategy if spec.strategy == "ddp" else DPStrategy)(
        shards,
        config["timeout"],
        config.get("nonfinite", "stop"),
        config["seed"],
        parallel_devices=list(spec.devices),
        cluster_environment=pl.plugins.environments.LightningEnvironment(),
        **{
            key: config[key]
            for key, usual in (("strict", False), ("rehearse", True))
            if config.get(key, usual) != usual
        },
    )
    options = {key: value for key, value in config["trainer"].items() if key not in ("gpus", "devices", "accelerator")}
    options = hydra.utils.instantiate(options, _convert_="all")
    kind = spec.devices[0].type
    if options["precision"] == "16-mixed":  # on a CPU, Lightning would quietly use bfloat16
        options["plugins"] = [pl.plugins.MixedPrecision(options.pop("precision"), kind), *options.get("plugins", ())]
    defaults = {
        "default_root_dir": config["output_dir"],
        "enable_checkpointing": any(isinstance(one, pl.callbacks.Checkpoint) for one in callbacks),
        "enable_progress_bar": any(isinstance(one, pl.callbacks.ProgressBar) for one in callbacks),
        "enable_autolog_hparams": False,  # the loggers get the whole config
    }
    if options.get("enable_progress_bar") is False:
        callbacks = [one for one in callbacks if not isinstance(one, pl.callbacks.ProgressBar)]
    try:
        return pl.Trainer(
            accelerator=kind, strategy=strategy, callbacks=callbacks, logger=loggers, **defaults | options
        )
    except (TypeError, ValueError) as error:
        raise UsageError(f"The trainer's settings are not valid: {error}") from error
