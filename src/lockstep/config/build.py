"""From a resolved config to the data, the model, the callbacks, the loggers and the Trainer."""

from collections.abc import Callable, Sequence
from functools import partial

import hydra
from torch import nn
from torchmetrics import Metric, MetricCollection

import lockstep
from lockstep import DataModule, Module, UsageError, ranks
from lockstep.config import compatibility, optimizers, starting_weights
from lockstep.config.objects import arguments_of, instantiate, locate, respelled
from lockstep.config.settings import OPTIONAL_DATA_KEYS, SHARED_DATA_KEYS
from lockstep.evaluating import Data
from lockstep.launch import WorkerSpec
from lockstep.lightning_api import LightningEnvironment, pl, profiler_of
from lockstep.loggers import History
from lockstep.run_folder.plain import Config
from lockstep.trainer.shard_count import Shards


def data(config: Config, state: Config | None = None, split_record: Config | None = None) -> Data:
    """Return the data module, or None if the model brings its own loaders. It has read no file yet.

    `state` and `split_record` are a checkpoint's: what the data module had fitted, and how it had split the data.
    """
    own = {key: value for key, value in config["data"].items() if key not in SHARED_DATA_KEYS}
    shared = {key: config["data"].get(key) for key in SHARED_DATA_KEYS}
    for key in OPTIONAL_DATA_KEYS:
        if shared[key] is None:
            del shared[key]
    if "_target_" not in own:
        _refuse_ignored(shared, [], "the model has its own loaders")
        return None

    built = instantiate("data", own, shared)
    compatibility.check_kinds(_model_class(config), built)
    accepted = arguments_of(locate("data", own["_target_"])).named
    _refuse_ignored(shared, list(accepted), f"{type(built).__name__} has no such argument")
    if state:
        built.load_state_dict(state)
    if split_record and isinstance(built, DataModule):
        built.split_record = split_record
    return built


def _refuse_ignored(shared: Config, accepted: list[str], reason: str) -> None:
    for key in OPTIONAL_DATA_KEYS:
        is_asked_for = key in shared and shared[key] is not False
        if is_asked_for and key not in accepted:
            raise UsageError(
                f"data.{key} would be ignored, since {reason}. "
                "Leave it out, or use a lockstep.DataModule that passes on its **kwargs."
            )


def load(data: Data, spec: WorkerSpec) -> Config:
    """Download and read the data, and return the model's arguments that come from it. All ranks call this together."""
    if not isinstance(data, DataModule):
        return {}  # the Trainer sets it up
    # Each node downloads once. The first goes before the others, in case they share a disk.
    for is_turn_of_first_node in (True, False):
        if spec.local_rank == 0 and (spec.tasks.node == 0) == is_turn_of_first_node:
            data.prepare_data()
        ranks.barrier("the download of the data")
    data.setup("fit")
    return ranks.broadcast("the model's arguments", data.model_args())  # the data is rank 0's, if it differs


def model(config: Config, from_data: Config, spec: WorkerSpec | None = None) -> pl.LightningModule:
    """Return a new model, with the config's optimizer and scheduler. `from_data` is what `load` returned.

    With the `spec` of an fsdp run, all ranks call this together, and only the first gets real weights.
    """
    compatibility.check_arguments(_model_class(config), config, from_data)
    make = partial(_construct, config, from_data)
    if spec is not None and spec.strategy == "fsdp" and spec.size > 1:
        built = ranks.build_one_copy(make, len(spec.devices))
    else:
        built = make()
    if isinstance(built, Module) and "optimizer" in config:
        optimizers.configure(built, config)
    elif "parts" in (config.get("optimizer") or {}):
        raise UsageError(f"optimizer.parts would be ignored, since {type(built).__name__} is no lockstep.Module.")
    if config.get("compile"):
        _compile(built)
    return built


def _construct(config: Config, from_data: Config) -> pl.LightningModule:
    pl.seed_everything(config["seed"], verbose=False)
    built = instantiate("model", config["model"], from_data)
    if not isinstance(built, pl.LightningModule):
        raise UsageError(f"model._target_ must name a LightningModule, and {type(built)} is none.")
    return built


def _model_class(config: Config) -> Callable[..., object]:
    if "_target_" not in (config.get("model") or {}):
        raise UsageError("The config names no model. Choose one with model=NAME or model._target_=my.Model.")
    return locate("model", config["model"]["_target_"])


def _compile(module: nn.Module) -> None:
    """Compile in place and layer by layer, so that the keys of the state dict stay as they are."""
    for child in module.children():
        if isinstance(child, Metric | MetricCollection):
            continue
        if isinstance(child, nn.ModuleList | nn.ModuleDict):  # these are never called themselves
            _compile(child)
        else:
            child.compile()


def load_starting_weights(module: pl.LightningModule, config: Config, from_data: Config) -> None:
    """Load those of `ckpt_path`, if it is given, and else the model's own pretrained ones."""
    if config["ckpt_path"]:
        starting_weights.load(module, config, from_data)
    elif isinstance(module, Module):
        module.load_pretrained()


def callbacks(config: Config) -> list[pl.Callback]:
    return [instantiate(key, section) for key, section in _chosen(config, "callbacks").items()]


def loggers(config: Config) -> list[pl.loggers.Logger]:
    """Every run has a metrics.csv. Its logger comes last, so that `trainer.logger` is the one that the user chose."""
    chosen = [instantiate(key, section) for key, section in _chosen(config, "logger").items()]
    histories = [logger for logger in chosen if isinstance(logger, History)]
    others = [logger for logger in chosen if not isinstance(logger, History)]
    return others + (histories or [History(config["output_dir"])])


def _chosen(config: Config, group: str) -> dict[str, Config]:
    """Return the group's sections that have a `_target_`. An experiment may set options of one that is not chosen."""
    sections = config.get(group) or {}
    return {f"{group}.{name}": section for name, section in sections.items() if section and "_target_" in section}


def trainer(
    config: Config,
    spec: WorkerSpec,
    callbacks: Sequence[pl.Callback],
    loggers: Sequence[pl.loggers.Logger],
    shards: Shards,
) -> pl.Trainer:
    """Return a Trainer with the options under `trainer`, and Lockstep's strategy for the devices of `spec`."""
    accelerator = spec.devices[0].type
    given = {key: value for key, value in config["trainer"].items() if key not in ("gpus", "devices", "accelerator")}
    options = {
        "default_root_dir": config["output_dir"],
        "enable_checkpointing": any(isinstance(each, pl.callbacks.Checkpoint) for each in callbacks),
        "enable_progress_bar": any(isinstance(each, pl.callbacks.ProgressBar) for each in callbacks),
        "enable_autolog_hparams": False,  # the loggers get the whole config
        **hydra.utils.instantiate(respelled(given), _convert_="all"),
    }
    if options["precision"] == "16-mixed":  # on a CPU, Lightning would quietly use bfloat16
        precision = pl.plugins.MixedPrecision(options.pop("precision"), accelerator)
        options["plugins"] = [precision, *options.get("plugins", ())]
    if options["enable_progress_bar"] is False:
        callbacks = [each for each in callbacks if not isinstance(each, pl.callbacks.ProgressBar)]
    strategy = _strategy(config, spec, shards)
    try:
        built = pl.Trainer(
            accelerator=accelerator, strategy=strategy, callbacks=list(callbacks), logger=list(loggers), **options
        )
    except (TypeError, ValueError) as error:
        raise UsageError(f"The trainer's settings are not valid: {error}") from error
    if options.get("profiler"):  # without a file name it would only log its table, and Lightning's log is silenced
        profiler = profiler_of(built)
        profiler.dirpath = profiler.dirpath or f"{config['output_dir']}/profile"
        profiler.filename = profiler.filename or "profile"
    return built


def _strategy(config: Config, spec: WorkerSpec, shards: Shards) -> pl.strategies.Strategy:
    make: Callable[..., pl.strategies.Strategy]
    if spec.strategy == "fsdp":
        make = partial(lockstep.FSDPStrategy, blocks=(config.get("fsdp") or {}).get("blocks"))
    elif spec.has_ranks:
        make = lockstep.DDPStrategy
    else:
        make = lockstep.DPStrategy
    return make(
        shards=shards,
        timeout=config["timeout"],
        nonfinite=config.get("nonfinite", "stop"),
        seed=config["seed"],
        parallel_devices=list(spec.devices),
        cluster_environment=LightningEnvironment(),
        sync_batchnorm=config["trainer"].get("sync_batchnorm", True),
        strict=config.get("strict", False),
        rehearse=config.get("rehearse", True),
    )
