"""The stages of `lockstep export`: find example inputs, convert, check the file against the model, and write it."""

import io
import json
import logging
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.config import build, objects, options
from lockstep.config.options import Request
from lockstep.config.settings import Config, flatten
from lockstep.files import write_atomically
from lockstep.lightning_api import is_overridden, pl
from lockstep.messages import UsageError, notice
from lockstep.module import Module
from lockstep.run.evaluation import with_stored_config
from lockstep.run.export.to_folder import export_folder
from lockstep.run.exporter import TOLERANCE, Exporter, FolderExporter, Inputs
from lockstep.run.loading import load
from lockstep.run_folder import checkpoint_format
from lockstep.run_folder.secrets import REDACTED

EXAMPLE_ROWS = 3
CHECKED_ROWS = (1, 2, 7)  # other batch sizes than the example's, to show that the size is free
METADATA = "lockstep.json"
ONNX_BYTES = 2**31  # protobuf's limit


@torch.no_grad()
def export(own: Config, request: Request, output: Path, description: Path | None, merge: bool) -> None:
    """`output` is a file if it has a `description`, and else a folder."""
    checkpoint = checkpoint_format.read(own["ckpt_path"])
    trained = checkpoint["lockstep"]["config"]
    config = with_stored_config(own, trained, request)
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
        _export_file(model, exporter, build.data(config, checkpoint_format.data_state(checkpoint)), output, description)


def _given_again(config: Config, trained: Config, request: Request) -> Config:
    """The only options that may change: secrets, and the model's `locations`, which say where its base model is."""
    before = flatten(trained.get("model"), "model.")
    model_class = objects.locate("model", str(before.get("model._target_")))
    locations = [f"model.{name}" for name in getattr(model_class, "locations", ())]
    given = {
        key: value for key, value in flatten(config).items() if key in locations or REDACTED in str(before.get(key))
    }
    for key in map(options.key_of, request.on_stored_config):
        if options.root_of(key) == "model" and key not in given:
            raise UsageError(f"The model is exported as it was trained. Leave {key} out.")
    return given


def _export_file(model: pl.LightningModule, exporter: Exporter, data: Any, output: Path, description: Path) -> None:
    is_onnx, was_double = output.suffix.lower() == ".onnx", model.dtype == torch.float64
    if is_onnx and was_double:
        notice("Exporting in float32, since ONNX Runtime lacks many operations in float64.")
        model.float()
    rows = _example_rows(model, exporter, data)
    if was_double:
        rows = tuple(each.to(model.dtype) if each.is_floating_point() else each for each in rows)
    example = _take(rows, EXAMPLE_ROWS)
    text = json.dumps(_describe(model, exporter, example, data), indent=1, ensure_ascii=False, default=_plain)

    content, run = _convert(_as_onnx if is_onnx else _as_program, exporter, example, text)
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


def _exporter(model: Any) -> Exporter | FolderExporter:
    if is_overridden("exporter", model, Module):
        return model.exporter()
    if not is_overridden("forward", model):
        raise UsageError(f"{type(model).__name__} has no forward method, which is what gets exported. Define one.")
    return Exporter(model)


def _example_rows(model: pl.LightningModule, exporter: Exporter, data: Any) -> Inputs:
    """Lightning's `example_input_array` if the model has one, and else a batch of the data."""
    given: Any = model.example_input_array
    if given is None:
        rows = exporter.inputs_in(_first_batch(data or model))
    elif isinstance(given, Mapping):
        rows = [given.get(each.name) for each in exporter.arguments[: len(given)]]
    else:
        rows = given if isinstance(given, list | tuple) else [given]
    if not rows or not all(isinstance(each, Tensor) and each.dim() and len(each) for each in rows):
        raise UsageError(
            f"The arguments of {type(model).__name__}.forward must be tensors with a row for each sample, and none "
            "such were found. Set self.example_input_array to a tuple with a few rows for each of them."
        )
    return tuple(rows)


def _first_batch(source: Any) -> Any:
    try:
        for stage, hook in (("fit", "predict"), ("fit", "val"), ("test", "test"), ("fit", "train")):
            if is_overridden(f"{hook}_dataloader", source):
                source.setup("predict" if hook == "predict" else stage)
                loaders = getattr(source, f"{hook}_dataloader")()
                for loader in loaders if isinstance(loaders, list | tuple) else [loaders]:
                    for batch in loader:
                        return batch
    except (UsageError, OSError) as error:
        if hasattr(source, "made_up_batch"):
            notice("The run's data cannot be read, so the file is checked on made-up samples.")
            return source.made_up_batch()
        raise UsageError(
            f"Export checks the file on a few samples, and the run's data cannot be read: {error} "
            "Other data of the same kind will do, given as for eval.py: data.root=DIR, for example."
        ) from error
    return None


def _take(rows: Inputs, count: int) -> Inputs:
    return tuple(each[torch.arange(count) % len(each)] for each in rows)


def _describe(model: nn.Module, exporter: Exporter, example: Inputs, data: Any) -> dict[str, Any]:
    """What a program needs to know to use the file."""
    inputs = {
        name: {"dtype": _dtype(each), "shape": [axes.get(at, size) for at, size in enumerate(each.shape)]}
        for (name, axes), each in zip(exporter.axes(example).items(), example, strict=True)
    }
    outputs = {name: {"dtype": _dtype(each), "rank": each.dim()} for name, each in exporter.outputs(example).items()}
    if not outputs:
        raise UsageError(f"{type(model).__name__}.forward returns no tensor, so there is nothing to export.")
    facts = {
        "model": type(model).__name__,
        "inputs": inputs,
        "outputs": outputs,
        "classes": getattr(model, "classes", None),
        "preparation": getattr(model, "preparation", None) or getattr(data, "preparation", None),
        # Not which samples the run has seen: that is large, and tells of the training data.
        "fitted": data and {key: value for key, value in data.state_dict().items() if key not in ("seen", "split")},
    }
    return {key: value for key, value in facts.items() if value}


def _dtype(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _convert(convert: Callable[..., Any], exporter: Exporter, example: Inputs, text: str) -> tuple[bytes, Callable]:
    """Gives the file's content, and a function that runs what was read back from it."""
    logging.disable(logging.ERROR)  # the exporters warn by the screenful, and the check that follows is what counts
    try:
        with warnings.catch_warnings(action="ignore"):
            return convert(exporter, example, text)
    except UsageError:
        raise
    except Exception as error:  # the model has just run on these inputs, so this is a limit of the exporter
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:400]
        raise UsageError(
            f"{type(exporter.module).__name__}.forward cannot be exported: {cause}\n"
            "It must not branch on a tensor's values or fix the batch size. Nothing was written."
        ) from error
    finally:
        logging.disable(logging.NOTSET)


def _as_program(exporter: Exporter, example: Inputs, text: str) -> tuple[bytes, Callable]:
    content, program = io.BytesIO(), exporter.to_program(example)
    program.example_inputs = None  # they are rows of the user's data
    torch.export.save(program, content, extra_files={METADATA: text})
    return content.getvalue(), torch.export.load(io.BytesIO(content.getvalue())).module()


def _as_onnx(exporter: Exporter, example: Inputs, text: str) -> tuple[bytes, Callable]:
    import onnx
    import onnxruntime

    if sum(each.nbytes for each in exporter.module.parameters()) >= ONNX_BYTES:
        raise UsageError("One ONNX file holds less than 2 GiB, and this model is larger. Use output=model.pt2.")
    graph = onnx.load_from_string(exporter.to_onnx(example))
    graph.metadata_props.add(key=METADATA, value=text)
    content = graph.SerializeToString()
    onnxruntime.set_default_logger_severity(4)  # fatal only; a failure is raised all the same
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])

    def run(*inputs: Tensor) -> list[Tensor]:
        named = dict(zip(exporter.axes(inputs), inputs, strict=True))
        found = session.run(None, {each.name: named[each.name].numpy() for each in session.get_inputs()})
        return [torch.from_numpy(each) for each in found]

    return content, run


def _check(exporter: Exporter, rows: Inputs, run: Callable) -> float:
    """The largest difference between the file and the model."""
    gaps = []
    for at, count in enumerate(CHECKED_ROWS):
        inputs = list(_take(rows, count))
        for position, name in enumerate(exporter.axes(rows)):
            for axis in exporter.free_axes.get(name, ()):  # shorter each time, to show that these are free too
                size = inputs[position].shape[axis]
                inputs[position] = inputs[position].narrow(axis, 0, size - size * at // 8).contiguous()
        expected = exporter.outputs(tuple(inputs))
        try:
            found = exporter.outputs(tuple(inputs), run)
        except Exception as error:  # ONNX Runtime's errors share no narrower type
            cause = " ".join(str(error).split())[:300]
            raise UsageError(f"The exported model fails on a batch of {count}: {cause} Nothing was written.") from error
        gaps.append(exporter.difference(found, expected))
        if not gaps[-1] <= TOLERANCE:
            raise UsageError(
                f"On a batch of {count}, the exported model differs from the trained one by {gaps[-1]:.1e} of its "
                "output, so nothing was written. Does forward draw random numbers, give NaN, or treat some batch "
                "sizes apart?"
            )
    return max(gaps)
