"""`lockstep export` to a file: find example inputs, convert, check the file against the model, and write it."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from lockstep import UsageError, notice
from lockstep.evaluating import Data
from lockstep.files import write_atomically
from lockstep.lightning_api import is_overridden, pl
from lockstep.run.export.formats import convert
from lockstep.run.exporter import TOLERANCE, Exporter, Inputs

EXAMPLE_ROWS = 3
CHECKED_ROWS = (1, 2, 7)  # other batch sizes than the example's, to show that the size is free
# The loaders from which an example may come, in order, each with the stage that sets it up.
_LOADERS = {"predict": "predict", "val": "fit", "test": "test", "train": "fit"}


def export_file(model: pl.LightningModule, exporter: Exporter, data: Data, output: Path, description: Path) -> None:
    """Write the model to `output`, and what a program needs to know about it to `description`."""
    is_onnx = output.suffix.lower() == ".onnx"
    was_double = model.dtype == torch.float64
    if is_onnx and was_double:
        notice("Exporting in float32, since ONNX Runtime lacks many operations in float64.")
        model.float()
    rows = _example_rows(model, exporter, data)
    if was_double:
        rows = tuple(each.to(model.dtype) if each.is_floating_point() else each for each in rows)
    example = _take(rows, EXAMPLE_ROWS)
    text = json.dumps(_describe(model, exporter, example, data), indent=1, ensure_ascii=False, default=_plain)

    content, run = convert(exporter, example, text, is_onnx)
    gap = _check(exporter, rows, run)

    write_atomically(output, content)
    try:
        write_atomically(description, text + "\n")
    except BaseException:
        output.unlink()  # or it would block the next try
        raise
    print(
        f"Wrote {output} ({len(content) / 1e3:,.0f} kB), and in {description.name} its inputs, outputs and classes.\n"
        f"On batches of {', '.join(map(str, CHECKED_ROWS))} samples it is within {gap:.1e} of the model's output."
    )


def _example_rows(model: pl.LightningModule, exporter: Exporter, data: Data) -> Inputs:
    """Return Lightning's `example_input_array` if the model has one, and else the inputs in a batch of the data."""
    given = model.example_input_array
    rows: Sequence[object]
    if given is None:
        rows = exporter.inputs_in(_first_batch(data or model))
    elif isinstance(given, Mapping):
        rows = [given.get(each.name) for each in exporter.arguments[: len(given)]]
    elif isinstance(given, list | tuple):
        rows = given
    else:
        rows = [given]
    tensors = [each for each in rows if isinstance(each, Tensor) and each.dim() and len(each)]
    if not rows or len(tensors) < len(rows):
        raise UsageError(
            f"The arguments of {type(model).__name__}.forward must be tensors with a row for each sample, and none "
            "such were found. Set self.example_input_array to a tuple with a few rows for each of them."
        )
    return tuple(tensors)


def _first_batch(source: pl.LightningDataModule | pl.LightningModule) -> object:
    try:
        for split, stage in _LOADERS.items():
            if not is_overridden(f"{split}_dataloader", source):
                continue
            source.setup(stage)
            loaders = getattr(source, f"{split}_dataloader")()
            if not isinstance(loaders, list | tuple):
                loaders = [loaders]
            for loader in loaders:
                for batch in loader:
                    return batch
    except (UsageError, OSError) as error:
        made_up_batch = getattr(source, "made_up_batch", None)
        if made_up_batch:
            notice("The run's data cannot be read, so the file is checked on made-up samples.")
            return made_up_batch()
        raise UsageError(
            f"Export checks the file on a few samples, and the run's data cannot be read: {error} "
            "Other data of the same kind will do, given as for eval.py: data.root=DIR, for example."
        ) from error
    return None


def _take(rows: Inputs, count: int) -> Inputs:
    """Return `count` rows of each input, going round again if it has fewer."""
    return tuple(each[torch.arange(count) % len(each)] for each in rows)


def _describe(model: pl.LightningModule, exporter: Exporter, example: Inputs, data: Data) -> dict[str, object]:
    """Return what a program needs to know to use the file."""
    inputs = {}
    for (name, free_axes), tensor in zip(exporter.axes(example).items(), example, strict=True):
        shape = [free_axes.get(dim, size) for dim, size in enumerate(tensor.shape)]
        inputs[name] = {"dtype": _dtype(tensor), "shape": shape}
    outputs = {name: {"dtype": _dtype(each), "rank": each.dim()} for name, each in exporter.outputs(example).items()}
    if not outputs:
        raise UsageError(f"{type(model).__name__}.forward returns no tensor, so there is nothing to export.")
    state = {} if data is None else data.state_dict()
    facts = {
        "model": type(model).__name__,
        "inputs": inputs,
        "outputs": outputs,
        "classes": getattr(model, "classes", None),
        "preparation": getattr(model, "preparation", None) or getattr(data, "preparation", None),
        # Not which samples the run has seen: that is large, and tells of the training data.
        "fitted": {key: value for key, value in state.items() if key not in ("seen", "split")},
    }
    return {key: value for key, value in facts.items() if value}


def _dtype(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _plain(value: object) -> object:
    """Give JSON a tensor or an array as a list, and anything else as text."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _check(exporter: Exporter, rows: Inputs, run: Callable[..., object]) -> float:
    """Return the largest difference between the file and the model, or refuse the file if that is too large."""
    gaps = []
    for attempt, count in enumerate(CHECKED_ROWS):
        inputs = _shortened(exporter, _take(rows, count), eighths=attempt)
        expected = exporter.outputs(inputs)
        try:
            found = exporter.outputs(inputs, run)
        except Exception as error:  # ONNX Runtime's errors share no narrower type
            cause = " ".join(str(error).split())[:300]
            raise UsageError(f"The exported model fails on a batch of {count}: {cause} Nothing was written.") from error
        gap = exporter.difference(found, expected)
        if not gap <= TOLERANCE:  # NaN fails too
            raise UsageError(
                f"On a batch of {count}, the exported model differs from the trained one by {gap:.1e} of its "
                "output, so nothing was written. Does forward draw random numbers, give NaN, or treat some batch "
                "sizes apart?"
            )
        gaps.append(gap)
    return max(gaps)


def _shortened(exporter: Exporter, inputs: Inputs, eighths: int) -> Inputs:
    """Cut so many eighths off each of the model's `free_axes`, to show that these sizes are free too."""
    shortened = []
    for name, tensor in zip(exporter.axes(inputs), inputs, strict=True):
        for dim in exporter.free_axes.get(name, ()):
            size = tensor.shape[dim]
            tensor = tensor.narrow(dim, 0, size - size * eighths // 8).contiguous()
        shortened.append(tensor)
    return tuple(shortened)
