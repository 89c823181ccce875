"""`lockstep.load`: the model from a checkpoint alone. The checkpoint may be a stranger's, as for eval.py."""

import random
from collections.abc import Mapping, Sequence
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lockstep import search_paths
from lockstep.checkpoints import load_weights
from lockstep.config import build, objects, options
from lockstep.config.settings import Config, flatten
from lockstep.datamodule import DataModule
from lockstep.lightning_api import is_overridden, pl
from lockstep.messages import UsageError, notice
from lockstep.run_folder import checkpoint_format
from lockstep.run_folder import trust as trust_rules
from lockstep.run_folder.secrets import refuse_redacted
from lockstep.trainer.checkpointing import partial_checkpoints


def load(path: str | Path, trust: Sequence[str] = (), overrides: Mapping[str, object] = {}) -> pl.LightningModule:
    """The model of a checkpoint that train.py wrote: on the CPU, in eval mode, in the precision it was trained in.

    `trust` names further packages whose code the checkpoint's config may call. `overrides` gives values again
    that the run did not store, as in {"model.api_key": key}.
    """
    checkpoint, config = _read(path, trust, overrides)
    refuse_redacted(flatten(config["model"], "model."), given=overrides)
    with pl.utilities.seed.isolate_rng(include_cuda=False):
        _seed(config["seed"])
        from_data = checkpoint["lockstep"].get("model_args")
        if from_data is None:
            refuse_redacted(flatten(config["data"], "data."), given=overrides)
            from_data = _model_args_from_the_data(config, checkpoint, path)
        _seed(config["seed"])
        model = _build(config["model"], from_data)
        partial_checkpoints.load_base(model, checkpoint, path)
    if not hasattr(model, "on_load_checkpoint"):
        raise UsageError(f"The config in {path} names {type(model).__name__}, which is no LightningModule.")
    if config["precision"] == "64-true":
        model.double()  # first, or the weights are rounded
    model.configure_model()
    load_weights(model, checkpoint, path)
    return model.eval()


def load_data(path: str | Path, trust: Sequence[str] = (), overrides: Mapping[str, object] = {}) -> Any:
    """The data module, with what it had fitted, such as classes or columns. It reads no file until `setup`."""
    checkpoint, config = _read(path, trust, overrides)
    refuse_redacted(flatten(config["data"], "data."), given=overrides)
    return build.data(
        config, checkpoint_format.data_state(checkpoint), checkpoint_format.record_in(checkpoint)["split_record"]
    )


def _read(path: str | Path, trust: Sequence[str], overrides: Mapping[str, object]) -> tuple[dict[str, Any], Config]:
    """The checkpoint, and the parts of its config that are used, once they are checked."""
    trusted = [trust] if isinstance(trust, str) else list(trust)
    search_paths.distrust(path)
    search_paths.make_code_importable(trusted)
    checkpoint = checkpoint_format.read(Path(path).expanduser())
    record = checkpoint["lockstep"]
    model, data, trainer, seed = map(record["config"].get, ("model", "data", "trainer", "seed"))
    sections = all(isinstance(each, dict) for each in (model, data, trainer, record.get("model_args") or {}))
    if not (sections and "_target_" in model and type(seed) is int and 0 <= seed < 2**32):
        raise UsageError(f"The config in {path} has no model, data, trainer or seed. The file is damaged.")
    trust_rules.check_harmless([model, data], trusted)
    trust_rules.check_harmless(record.get("model_args"), trusted, interpolated=False)
    data = dict.fromkeys(options.SHARED_DATA_KEYS) | data
    config = {"model": model, "data": data, "seed": seed, "precision": trainer.get("precision")}
    for key, value in overrides.items():
        if key not in flatten(config):
            raise UsageError(f"The model and the data of {path} have no option {key}. Check its spelling.")
        *parents, name = key.split(".")
        reduce(getitem, parents, config)[name] = value
    return checkpoint, config


def _build(config: Config, from_data: dict[str, Any]) -> Any:
    """Called here, since `instantiate` would refuse the other spelling of Lightning, which only a Trainer minds."""
    make = objects.instantiate("model", config | {"_partial_": True})
    known, _ = objects.parameters(make.func)
    return make(**{key: value for key, value in from_data.items() if key in known and config.get(key) is None})


def _seed(seed: int) -> None:
    """As for the training, since a model may draw values that its state dict lacks. GPUs are left alone."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def _model_args_from_the_data(config: Config, checkpoint: dict[str, Any], path: str | Path) -> dict[str, Any]:
    """For a checkpoint that lacks them: one from release 0.1.0, or one whose arguments are not plain values."""
    state = checkpoint_format.data_state(checkpoint)
    data = build.data(config, state, checkpoint_format.record_in(checkpoint)["split_record"])
    if not (isinstance(data, DataModule) and is_overridden("model_args", data, DataModule)):
        return {}
    try:
        data.prepare_data()
        data.setup("fit")
    except (UsageError, OSError) as error:
        if not state:
            raise UsageError(
                f"The model in {path} takes arguments from its data, which cannot be read: {error}"
            ) from error
        notice(f"The data of {path} cannot be read, so the model is built from what was fitted on it.")
        data = build.data(config, state)
    return data.model_args()
