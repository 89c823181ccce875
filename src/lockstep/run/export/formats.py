"""Converts a model to ONNX or to a `torch.export` program, and reads the result back."""

import io
import logging
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep import UsageError
from lockstep.run.exporter import Exporter, Inputs

METADATA = "lockstep.json"
ONNX_BYTES = 2**31  # protobuf's limit


class Converted(NamedTuple):
    content: bytes  # of the file
    run: Callable[..., object]  # runs what was read back from those bytes


def convert(exporter: Exporter, example: Inputs, description: str, to_onnx: bool) -> Converted:
    """Trace the model on `example`. The file also holds the `description`."""
    logging.disable(logging.ERROR)  # the exporters warn by the screenful, and the check that follows is what counts
    try:
        with warnings.catch_warnings(action="ignore"):
            if to_onnx:
                return _as_onnx(exporter, example, description)
            return _as_program(exporter, example, description)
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


def _as_program(exporter: Exporter, example: Inputs, description: str) -> Converted:
    program = exporter.to_program(example)
    program.example_inputs = None  # they are rows of the user's data
    file = io.BytesIO()
    torch.export.save(program, file, extra_files={METADATA: description})
    content = file.getvalue()
    return Converted(content, torch.export.load(io.BytesIO(content)).module())


def _as_onnx(exporter: Exporter, example: Inputs, description: str) -> Converted:
    import onnx
    import onnxruntime

    if sum(each.nbytes for each in exporter.module.parameters()) >= ONNX_BYTES:
        raise UsageError("One ONNX file holds less than 2 GiB, and this model is larger. Use output=model.pt2.")
    graph = onnx.load_from_string(exporter.to_onnx(example))
    graph.metadata_props.add(key=METADATA, value=description)
    content = graph.SerializeToString()
    onnxruntime.set_default_logger_severity(4)  # fatal only; a failure is raised all the same
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])

    def run(*inputs: Tensor) -> list[Tensor]:
        named = dict(zip(exporter.axes(inputs), inputs, strict=True))
        found = session.run(None, {each.name: named[each.name].numpy() for each in session.get_inputs()})
        return [torch.from_numpy(each) for each in found]

    return Converted(content, run)
