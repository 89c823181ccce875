"""eval.py: rebuild the model and the data from a checkpoint, then measure and predict."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from lockstep.callbacks.mistakes import Mistakes
from lockstep.callbacks.pictures import PredictionPictures
from lockstep.callbacks.training_data import TrainingData
from lockstep.checkpoints import load_weights
from lockstep.config import build, options, settings
from lockstep.config.options import Request
from lockstep.config.settings import Config
from lockstep.datamodule import DataModule
from lockstep.distributed import group
from lockstep.launch.topology import WorkerSpec
from lockstep.lightning_api import is_overridden, pl
from lockstep.messages import UsageError, notice
from lockstep.module import Module
from lockstep.run import stages
from lockstep.run_folder import checkpoint_format, folder, predictions, provenance
from lockstep.run_folder import trust as trust_rules
from lockstep.run_folder.secrets import redacted, refuse_redacted
from lockstep.trainer.checkpointing import partial_checkpoints


def evaluate(unresolved: DictConfig, spec: WorkerSpec, request: Request) -> None:
    with stages.in_run_folder(unresolved, spec) as own:
        checkpoint = checkpoint_format.read(own["ckpt_path"], output_dir=own["output_dir"])
        config = with_stored_config(own, checkpoint["lockstep"]["config"], request)
        path = Path(config["output_dir"])

        pl.seed_everything(config["seed"], verbose=False)
        data, from_data = stages.load_data(
            config,
            checkpoint_format.data_state(checkpoint),
            spec,
            checkpoint_format.record_in(checkpoint)["split_record"],
        )
        data = _without_used_samples(data, config, checkpoint, spec)
        if not _names_other_data(request):
            _leave_unscored_if_dealt_anew(data, checkpoint)
        model = build.model(config, from_data, spec)
        if spec.rank == 0:
            partial_checkpoints.load_base(model, checkpoint, own["ckpt_path"])
        loggers = build.loggers(config)
        callbacks = build.instantiate_all(config, "callbacks")
        if draws := bool(config["data"].get("images")) and is_overridden("draw_predictions", model, Module):
            callbacks.append(PredictionPictures(path / "predictions"))
        if is_overridden("mistakes", model, Module):
            callbacks.append(Mistakes(path, names=_file_names(data)))
        shards = config["data"]["shards"]
        if shards != "auto":  # evaluation does not depend on the cut, so it may use more devices than were pinned
            shards = max(shards or 1, len(spec.devices) * spec.tasks.nodes)
        trainer = build.trainer(config, spec, callbacks, loggers, shards)
        trainer.precision_plugin.convert_module(model)  # first, or float64 weights are rounded
        load_weights(model, checkpoint, own["ckpt_path"], spec.rank == 0)
        del checkpoint  # it may be large
        notice(f"Evaluating {type(model).__name__} from {own['ckpt_path']}: {spec}.")

        with stages.logging_to(loggers, config):
            values = stages.measure("val", trainer, model, data) | stages.measure("test", trainer, model, data)
            if spec.rank == 0:  # first, so that a failed prediction loses no metric
                folder.write_config(path, redacted(config))
                provenance.record(path, spec)
                folder.write_metrics(path, values)
            rows = _predict(trainer, model, data)
            stages.end_stage()
            if spec.rank == 0:
                if rows:
                    written = predictions.write(path, rows, *_known_of_samples(data))
                    notice(f"Wrote {written}{', and the pictures in predictions/' if draws else ''}.")
                stages.show(values, config)


def with_stored_config(own: Config, trained: Config, request: Request) -> Config:
    """Only the model, the data, the seed and the precision come from the checkpoint, and only once they are checked."""
    taken: Config = {key: trained.get(key) for key in ("model", "data", "seed")}
    if not all(isinstance(taken[key], dict) for key in ("model", "data")):
        raise UsageError(f"The config in {own['ckpt_path']} has no model or no data. The file is damaged.")
    taken["data"] = dict.fromkeys(options.SHARED_DATA_KEYS) | taken["data"]
    trust_rules.check_harmless(taken, own["trust"])
    taken = _overridden(taken, request.on_stored_config)
    refuse_redacted(settings.flatten(taken), given=list(map(options.key_of, request.on_stored_config)))
    config = own | taken
    flat = settings.flatten(trained)
    config["trainer"]["precision"] = own["trainer"]["precision"] or flat.get("trainer.precision")
    pictures, draw = own.get("callbacks", {}).get("pictures"), flat.get("callbacks.pictures.draw._target_")
    if pictures and "draw" not in pictures and trust_rules.is_trusted(draw, own["trust"]):
        pictures["draw"] = {"_target_": draw, "_partial_": True}
        if "callbacks.pictures.rows" not in map(options.key_of, request.overrides):
            pictures["rows"] = flat.get("callbacks.pictures.rows")
    settings.check(config)
    return config


def _overridden(taken: Config, overrides: list[str]) -> Config:
    config: Any = OmegaConf.create(taken)
    for override in sorted(overrides, key=lambda each: "." in options.key_of(each)):  # groups first
        key = options.key_of(override)
        if key in ("data", "model"):
            shared = {name: config.data[name] for name in options.SHARED_DATA_KEYS if key == "data"}
            config[key] = OmegaConf.to_container(Request("train", [override]).compose(check=False)[key]) | shared  # type: ignore[operator]
        else:
            OmegaConf.update(config, key, options.value_of(override), merge=False)
    resolved = settings.resolve(config)
    return {key: resolved[key] for key in taken}


def _without_used_samples(data: Any, config: Config, checkpoint: dict[str, Any], spec: WorkerSpec) -> Any:
    """For other data than the training's, and a checkpoint that knows that one only by a fingerprint."""
    state, splits = checkpoint_format.data_state(checkpoint) or {}, {*getattr(data, "splits", ())}
    if "fingerprint" not in state or "seen" in state or splits & {"train", "test"} != {"test"}:
        return data
    trained = dict.fromkeys(options.SHARED_DATA_KEYS) | checkpoint["lockstep"]["config"]["data"]
    settings.make_paths_absolute(trained)
    if all(config["data"].get(key) == trained.get(key) for key in ("path", "root", "images")):
        notice("The data is not as it was in training, and the checkpoint does not list its samples. None is scored.")
        data.splits = {"predict": data.splits[data.predicted_split()]}
        return data
    original, seen = config | {"data": trained}, None
    with suppress(UsageError):
        if "train" in (own := stages.load_data(original, state, spec)[0]).splits:  # so it is unchanged
            seen = own.state_dict().get("seen")
            if not seen:  # a text lists its samples only as it takes its fingerprint
                seen = (
                    stages.load_data(original, state | {"fingerprint": "", "seen": None}, spec)[0]
                    .state_dict()
                    .get("seen")
                )
    if not seen:
        notice("The training data is gone or has changed, so samples that it shares with this data are scored too.")
    return stages.load_data(config, state | {"seen": seen}, spec)[0] if seen else data


def _names_other_data(request: Request) -> bool:
    keys = [options.key_of(each) for each in request.on_stored_config if options.root_of(each) == "data"]
    return any(key.removeprefix("data.") not in options.SHARED_DATA_KEYS for key in keys)


def _leave_unscored_if_dealt_anew(data: Any, checkpoint: dict[str, Any]) -> None:
    """For a data module that splits by itself, under the run's own options."""
    record = TrainingData()
    record.load_state_dict(checkpoint["lockstep"])
    if group.current.broadcast("the check of the splits", record.may_be_dealt_anew(data)):
        notice(
            "Both the training and the held-out samples have changed since the run, so samples may have moved from one "
            "to the other. None is scored. To score them all the same, give one of the data's own options again."
        )
        data.splits = {"predict": data.splits[data.predicted_split()]}


def _known_of_samples(data: Any) -> tuple[Mapping[str, Sequence[Any]], Sequence[Any] | None]:
    """A loader of the user's own may give other samples, or another order, than the split that they name."""
    if isinstance(data, DataModule) and not is_overridden("predict_dataloader", data, DataModule):
        return data.identifiers(data.predicted_split()), data.true_values(data.predicted_split())
    return {}, None


def _file_names(data: Any) -> dict[str, Sequence[Any]]:
    """Of the samples that are scored in each split, where the data module has them."""
    names: dict[str, Sequence[Any]] = {}
    for split in ("val", "test"):
        is_plain = isinstance(data, DataModule) and not is_overridden(f"{split}_dataloader", data, DataModule)
        if is_plain and split in data.splits and (files := data.identifiers(split).get("file")) is not None:
            names[split] = [files[row] for row in data.scored_rows.get(split, range(len(files)))]
    return names


def _forward_takes_a_batch(model: pl.LightningModule, data: Any) -> bool:
    """Without a predict_step, Lightning calls `forward` with the batch, labels and all, as its one argument."""
    try:
        inspect.signature(model.forward).bind("the batch")
    except TypeError:
        return False
    if isinstance(data, DataModule) and not is_overridden("predict_dataloader", data, DataModule):
        return is_overridden("forward", model) and not isinstance(
            next(iter(data.predict_dataloader()), []), list | tuple
        )
    return is_overridden("forward", model)


def _predict(trainer: Any, model: pl.LightningModule, data: Any) -> list[Any]:
    if not (is_overridden("predict_step", model) or _forward_takes_a_batch(model, data)):
        notice(f"{type(model).__name__} has no predict_step, so there are no predictions.")
        return []
    trainer.limit_predict_batches = trainer.limit_test_batches or 1.0
    if isinstance(data, DataModule) or is_overridden("predict_dataloader", data or model):
        return trainer.predict(model, datamodule=data)
    stage = next((stage for stage in ("test", "val") if stages.can_measure(stage, model, data)), None)
    if stage is None or not is_overridden("predict_step", model):  # `forward` alone would be handed the labels too
        notice("There are no predictions: they need a predict_dataloader, or a predict_step for the test data.")
        return []
    return trainer.predict(model, getattr(data or model, f"{stage}_dataloader")())
