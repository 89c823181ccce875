"""Loads the model that `lockstep export` is to write, and chooses between a file and a folder."""

from pathlib import Path

import torch

from lockstep import Module, UsageError
from lockstep.config import build, objects, stored_config
from lockstep.config.overrides import key_of, root_of
from lockstep.config.request import Request
from lockstep.lightning_api import is_overridden, pl
from lockstep.run.export.to_file import export_file
from lockstep.run.export.to_folder import export_folder
from lockstep.run.exporter import Exporter, FolderExporter
from lockstep.run.loading import load
from lockstep.run_folder import checkpoint_format
from lockstep.run_folder.plain import Config, flatten
from lockstep.run_folder.secrets import REDACTED


@torch.no_grad()
def export(own: Config, request: Request, output: Path, description: Path | None, merge: bool) -> None:
    """`output` is a file if it has a `description`, and else a folder. `own` is the command's config."""
    checkpoint = checkpoint_format.read(own["ckpt_path"])
    trained = checkpoint_format.record_in(checkpoint)["config"]
    config = stored_config.merged(own, trained, request)
    model = load(own["ckpt_path"], own["trust"], _given_again(config, trained, request))
    exporter = _exporter(model)
    name = type(model).__name__
    if isinstance(exporter, FolderExporter):
        if description is not None:
            raise UsageError(f"{name} is exported as a folder. Name one, such as output={output.with_suffix('')}.")
        export_folder(exporter, output, merge)
    elif description is None:
        raise UsageError(f"{name} is exported as a file: output=model.onnx, or output=model.pt2 for torch.export.")
    else:
        data = build.data(config, checkpoint_format.data_state(checkpoint))
        export_file(model, exporter, data, output, description)


def _given_again(config: Config, trained: Config, request: Request) -> Config:
    """Return the only options that may change: secrets, and the model's `locations`, which say where its base is."""
    before = flatten(trained.get("model"), "model.")
    model_class = objects.locate("model", str(before.get("model._target_")))
    locations = [f"model.{name}" for name in getattr(model_class, "locations", ())]
    given = {}
    for key, value in flatten(config).items():
        if key in locations or REDACTED in str(before.get(key)):
            given[key] = value
    for key in map(key_of, request.on_stored_config):
        if root_of(key) == "model" and key not in given:
            raise UsageError(f"The model is exported as it was trained. Leave {key} out.")
    return given


def _exporter(model: pl.LightningModule) -> Exporter | FolderExporter:
    if is_overridden("exporter", model, Module):
        return model.exporter()  # type: ignore[operator]
    if not is_overridden("forward", model):
        raise UsageError(f"{type(model).__name__} has no forward method, which is what gets exported. Define one.")
    return Exporter(model)
