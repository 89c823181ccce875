"""`lockstep.load`: the model from a checkpoint alone. The checkpoint may be a stranger's, as for eval.py."""

import random
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from lockstep import DataModule, UsageError, checkpoints, notice, search_paths
from lockstep.checkpoints import Checkpoint
from lockstep.config import build, objects, settings
from lockstep.evaluating import Data
from lockstep.lightning_api import is_overridden, pl
from lockstep.run_folder import checkpoint_format
from lockstep.run_folder.plain import Config, flatten
from lockstep.run_folder.secrets import refuse_redacted
from lockstep.run_folder.trust import check_harmless

__all__ = ["load", "load_data"]


def load(path: str | Path, trust: Sequence[str] = (), overrides: Mapping[str, object] = {}) -> pl.LightningModule:
    """Return the model of a checkpoint that train.py wrote: on the CPU, in eval mode, in the precision of its training.

    `trust` names further packages whose code the checkpoint's config may call. `overrides` gives values again
    that the run did not store, as in {"model.api_key": key}.
    """
    checkpoint, config = _read(path, trust, overrides)
    refuse_redacted(flatten(config["model"], "model."), given=overrides)
    with pl.utilities.seed.isolate_rng(include_cuda=False):
        _seed(config["seed"])
        from_data = checkpoint_format.record_in(checkpoint)["model_args"]
        if from_data is None:
            refuse_redacted(flatten(config["data"], "data."), given=overrides)
            from_data = _model_args_from_the_data(config, checkpoint, path)
        _seed(config["seed"])
        model = _build(config["model"], from_data)
        checkpoints.load_base(model, checkpoint, path)
    if not hasattr(model, "on_load_checkpoint"):  # in either spelling of Lightning
        raise UsageError(f"The config in {path} names {type(model).__name__}, which is no LightningModule.")
    if config["precision"] == "64-true":
        model.double()  # first, or the weights are rounded
    model.configure_model()
    checkpoints.load_weights(model, checkpoint, path)
    return model.eval()


def load_data(path: str | Path, trust: Sequence[str] = (), overrides: Mapping[str, object] = {}) -> Data:
    """Return the data module, with what it had fitted, such as classes or columns. It reads no file until `setup`."""
    checkpoint, config = _read(path, trust, overrides)
    refuse_redacted(flatten(config["data"], "data."), given=overrides)
    return _build_data(config, checkpoint)


def _read(path: str | Path, trust: Sequence[str], overrides: Mapping[str, object]) -> tuple[Checkpoint, Config]:
    """Return the checkpoint, and the parts of its config that are used, checked and with the overrides."""
    trusted = [trust] if isinstance(trust, str) else list(trust)
    search_paths.distrust(path)
    search_paths.make_code_importable(trusted)
    checkpoint = checkpoint_format.read(Path(path).expanduser())
    record = checkpoint_format.record_in(checkpoint)
    stored = record["config"]
    if not _is_complete(stored) or not isinstance(record["model_args"] or {}, dict):
        raise UsageError(f"The config in {path} has no model, data, trainer or seed. The file is damaged.")
    check_harmless([stored["model"], stored["data"]], trusted)
    check_harmless(record["model_args"], trusted, interpolated=False)

    config = {
        "model": stored["model"],
        "data": dict.fromkeys(settings.SHARED_DATA_KEYS) | stored["data"],
        "seed": stored["seed"],
        "precision": stored["trainer"].get("precision"),
    }
    for key, value in overrides.items():
        if key not in flatten(config):
            raise UsageError(f"The model and the data of {path} have no option {key}. Check its spelling.")
        *sections, name = key.split(".")
        node = config
        for section in sections:
            node = node[section]
        node[name] = value
    return checkpoint, config


def _is_complete(stored: Config) -> bool:
    if not all(isinstance(stored.get(key), dict) for key in ("model", "data", "trainer")):
        return False
    seed = stored.get("seed")
    return "_target_" in stored["model"] and type(seed) is int and 0 <= seed < 2**32


def _build(section: Config, from_data: Config) -> pl.LightningModule:
    """Call the class here. `instantiate` would refuse the other spelling of Lightning, which only a Trainer minds."""
    make = objects.instantiate("model", section | {"_partial_": True})
    return make(**objects.left_open(section, objects.arguments_of(make.func), from_data))


def _build_data(config: Config, checkpoint: Checkpoint) -> Data:
    split_record = checkpoint_format.record_in(checkpoint)["split_record"]
    return build.data(config, checkpoint_format.data_state(checkpoint), split_record)


def _seed(seed: int) -> None:
    """Seed as for the training, since a model may draw values that its state dict lacks. GPUs are left alone."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def _model_args_from_the_data(config: Config, checkpoint: Checkpoint, path: str | Path) -> Config:
    """For a checkpoint that could not store them, since they are not plain values."""
    data = _build_data(config, checkpoint)
    if not (isinstance(data, DataModule) and is_overridden("model_args", data, DataModule)):
        return {}
    try:
        data.prepare_data()
        data.setup("fit")
    except (UsageError, OSError) as error:
        state = checkpoint_format.data_state(checkpoint)
        if not state:
            raise UsageError(
                f"The model in {path} takes arguments from its data, which cannot be read: {error}"
            ) from error
        notice(f"The data of {path} cannot be read, so the model is built from what was fitted on it.")
        data = build.data(config, state)
        assert isinstance(data, DataModule)
    return data.model_args()
