"""Fine-tuning from `ckpt_path`: which of a checkpoint's weights the new model takes."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from lockstep.config.objects import instantiate
from lockstep.config.settings import Config
from lockstep.lightning_api import pl
from lockstep.messages import UsageError, notice
from lockstep.run_folder import checkpoint_format
from lockstep.trainer.checkpointing import partial_checkpoints
from lockstep.trainer.checkpointing.partial_checkpoints import full_state, given_state

State = dict[str, Tensor]


def load(module: pl.LightningModule, config: Config, from_data: Mapping[str, Any]) -> None:
    """Tensors are matched by name and shape, and classes by name. What has no match starts afresh."""
    path = config["ckpt_path"]
    checkpoint = checkpoint_format.read_weights(path)
    omitted = _load_omitted(module, checkpoint, path)
    partial_checkpoints.note_base(module)
    if config["trainer"]["precision"] == "64-true":
        module.double()  # first, or the weights are rounded
    own = {key: value for key, value in full_state(module).items() if key not in omitted}
    given = {key: value for key, value in given_state(checkpoint).items() if isinstance(value, Tensor)}
    old, new = checkpoint_format.stored_classes(checkpoint), config["model"].get("classes") or from_data.get("classes")
    if old and isinstance(new, list | tuple) and old != list(new):
        for key, axis in _class_axes(own, config, from_data, new).items():
            if key in given:
                given[key] = by_class_name(own[key], given[key], axis, new, old)
        added = [str(name) for name in new if name not in old]
        others = f" These start afresh: {', '.join(added[:6])}{', …' if added[6:] else ''}." if added else ""
        notice(f"{len(new) - len(added)} of {len(new)} classes are in {path} under the same name.{others}")
    fitting = {key: given[key] for key in own if key in given and given[key].shape == own[key].shape}
    # A part of the model may be new, or a part of the checkpoint unused. If most of both is, it is another model.
    if not fitting or 2 * len(fitting) < min(len(own), len(given)):
        raise UsageError(
            f"Only {len(fitting)} of the {len(given)} tensors in {path} fit {type(module).__name__}, which has "
            f"{len(own)}. Choose the experiment and the model options that it was trained with."
        )
    module.load_state_dict(fitting, strict=False)
    fresh = [key for key in own if key not in fitting]
    others = f" {len(fresh)} that do not fit start afresh: {', '.join(fresh[:6])}." if fresh else ""
    notice(f"Starting from {len(fitting)} tensors of {path}.{others}")


def _load_omitted(module: pl.LightningModule, checkpoint: dict[str, Any], path: str) -> set[str]:
    """The pretrained weights that a partial checkpoint was trained on, as far as the new model has them."""
    record = partial_checkpoints.record_in(checkpoint)
    own = full_state(module)
    record["omitted"] = [name for name in record["omitted"] if name in own]
    partial_checkpoints.load_base(module, checkpoint, path)
    partial_checkpoints.check_base(module, record, path)
    return set(record["omitted"])


def _class_axes(own: State, config: Config, from_data: Mapping[str, Any], classes: Sequence[Any]) -> dict[str, int]:
    """The tensors that grow when the model is built with one more class, each with the axis that grows."""
    with pl.utilities.seed.isolate_rng(include_cuda=False):
        options = {key: value for key, value in config["model"].items() if key != "classes"}
        larger = full_state(instantiate("model", options, {**from_data, "classes": [*classes, "one more"]}))
    return {
        key: axis
        for key in own.keys() & larger.keys()
        for axis, size in enumerate(own[key].shape)
        if larger[key].shape[axis] != size
    }


def by_class_name(fresh: Tensor, trained: Tensor, axis: int, new: Sequence[Any], old: Sequence[Any]) -> Tensor:
    """`fresh`, with `trained`'s rows for classes of the same name. A class may have several rows, as for a box."""
    result, rows = fresh.clone(), fresh.shape[axis] // len(new)
    shape = [rows * len(old) if at == axis else size for at, size in enumerate(fresh.shape)]
    if rows * len(new) == fresh.shape[axis] and list(trained.shape) == shape:
        places = {name: at for at, name in enumerate(old)}
        for at, name in enumerate(new):
            if name in places:
                result.narrow(axis, at * rows, rows).copy_(trained.narrow(axis, places[name] * rows, rows))
    return result
