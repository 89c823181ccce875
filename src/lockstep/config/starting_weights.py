"""Fine-tuning from `ckpt_path`: which of a checkpoint's weights the new model takes."""

from collections.abc import Sequence

from torch import Tensor

from lockstep import UsageError, checkpoints, notice
from lockstep.config.objects import instantiate
from lockstep.lightning_api import pl
from lockstep.run_folder import checkpoint_format
from lockstep.run_folder.plain import Config

State = dict[str, Tensor]
MOST_LISTED = 6  # names in a notice


def load(model: pl.LightningModule, config: Config, from_data: Config) -> None:
    """Load the tensors that match by name and shape, with classes matched by name. The others start afresh."""
    path = config["ckpt_path"]
    checkpoint = checkpoint_format.read_weights(path)
    pretrained = checkpoints.load_base_to_fine_tune(model, checkpoint, path)
    checkpoints.note_base(model)
    if config["trainer"]["precision"] == "64-true":
        model.double()  # first, or the weights are rounded
    own = {key: value for key, value in checkpoints.full_state(model).items() if key not in pretrained}
    given = {key: value for key, value in checkpoints.given_state(checkpoint).items() if isinstance(value, Tensor)}

    old_classes = checkpoint_format.stored_classes(checkpoint)
    new_classes = config["model"].get("classes") or from_data.get("classes")
    if old_classes and isinstance(new_classes, list | tuple) and old_classes != list(new_classes):
        for key, dim in _class_dims(own, config, from_data, new_classes).items():
            if key in given:
                given[key] = by_class_name(own[key], given[key], dim, new_classes, old_classes)
        _tell_of_classes(new_classes, old_classes, path)

    fitting = {key: given[key] for key in own if key in given and given[key].shape == own[key].shape}
    # A part of the model may be new, or a part of the checkpoint unused. If most of both is, it is another model.
    if not fitting or 2 * len(fitting) < min(len(own), len(given)):
        raise UsageError(
            f"Only {len(fitting)} of the {len(given)} tensors in {path} fit {type(model).__name__}, which has "
            f"{len(own)}. Choose the experiment and the model options that it was trained with."
        )
    model.load_state_dict(fitting, strict=False)
    message = f"Starting from {len(fitting)} tensors of {path}."
    fresh = [key for key in own if key not in fitting]
    if fresh:
        message += f" {len(fresh)} that do not fit start afresh: {', '.join(fresh[:MOST_LISTED])}."
    notice(message)


def _tell_of_classes(new: Sequence[str], old: Sequence[str], path: str) -> None:
    added = [str(name) for name in new if name not in old]
    message = f"{len(new) - len(added)} of {len(new)} classes are in {path} under the same name."
    if added:
        more = ", …" if len(added) > MOST_LISTED else ""
        message += f" These start afresh: {', '.join(added[:MOST_LISTED])}{more}."
    notice(message)


def _class_dims(own: State, config: Config, from_data: Config, classes: Sequence[str]) -> dict[str, int]:
    """Return the tensors that grow when the model is built with one more class, each with the dim that grows."""
    options = {key: value for key, value in config["model"].items() if key != "classes"}
    with pl.utilities.seed.isolate_rng(include_cuda=False):
        larger_model = instantiate("model", options, {**from_data, "classes": [*classes, "one more"]})
        larger = checkpoints.full_state(larger_model)
    dims = {}
    for key in own.keys() & larger.keys():
        for dim, size in enumerate(own[key].shape):
            if larger[key].shape[dim] != size:
                dims[key] = dim
    return dims


def by_class_name(fresh: Tensor, trained: Tensor, dim: int, new: Sequence[str], old: Sequence[str]) -> Tensor:
    """Return a copy of `fresh` that has `trained`'s rows along `dim` for the classes of the same name.

    `new` and `old` name the classes of the two. A class may have several rows, as for the four sides of a box.
    If the shapes do not go with these classes, nothing is taken.
    """
    result = fresh.clone()
    rows, remainder = divmod(fresh.shape[dim], len(new))
    expected_shape = list(fresh.shape)
    expected_shape[dim] = rows * len(old)
    if remainder or list(trained.shape) != expected_shape:
        return result
    old_index = {name: index for index, name in enumerate(old)}
    for index, name in enumerate(new):
        if name in old_index:
            result.narrow(dim, index * rows, rows).copy_(trained.narrow(dim, old_index[name] * rows, rows))
    return result
