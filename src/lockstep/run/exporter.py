"""A model as a file that runs without Lockstep: ONNX, or a `torch.export` program. Or else as a folder."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lockstep import trees

__all__ = ["Exporter", "FolderExporter", "Inputs", "largest_gap"]

Inputs = tuple[Tensor, ...]
TOLERANCE = 1e-4  # of an output's largest value


class Exporter:
    """Exports a `forward` whose arguments are tensors with a row for each sample.

    A model's `free_axes`, such as {"text": {1: "length"}}, names further sizes that may vary. A model that needs more
    than that returns a subclass from its method `exporter()`.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.free_axes: Mapping[str, Mapping[int, str]] = getattr(module, "free_axes", {})
        parameters = inspect.signature(module.forward).parameters.values()
        self.arguments = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]

    def inputs_in(self, batch: Any) -> Sequence[object]:
        """Return what `forward` needs of a batch: a dict's fields by name, or else the first few, before the labels."""
        needed = [each.name for each in self.arguments if each.default is each.empty or each is self.arguments[0]]
        if isinstance(batch, Mapping):
            return [batch.get(name) for name in needed]
        parts = list(batch) if isinstance(batch, list | tuple) else [batch]
        return (parts + [None] * len(needed))[: len(needed)]

    def axes(self, example: Inputs) -> dict[str, dict[int, str]]:
        """Return each input's name, and the names of its sizes that may vary."""
        names = [each.name for each in self.arguments[: len(example)]]
        return {name: {0: "batch", **self.free_axes.get(name, {})} for name in names}

    def outputs(self, inputs: Inputs, run: Callable[..., object] | None = None) -> dict[str, Tensor]:
        """Return what the model, or `run`, gives: by a dict's keys or a named tuple's fields, or else by position."""
        result = (run or self.module)(*inputs)
        tensors = trees.leaves(Tensor, result)
        names = list(result) if isinstance(result, Mapping) else getattr(result, "_fields", ())
        if len(names) != len(tensors) or set(names) & set(self.axes(inputs)):
            names = ["output"] if len(tensors) == 1 else [f"output_{at}" for at in range(len(tensors))]
        return dict(zip(map(str, names), tensors, strict=True))

    def to_program(self, example: Inputs) -> torch.export.ExportedProgram:
        shapes = [dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in self.axes(example).values()]
        return torch.export.export(self.module, example, dynamic_shapes=shapes)

    def to_onnx(self, example: Inputs) -> bytes:
        axes = self.axes(example)
        output_names = list(self.outputs(example))
        exported = torch.onnx.export(
            self.to_program(example),
            input_names=list(axes),
            output_names=output_names,
            dynamic_shapes=list(axes.values()),
            verbose=False,
        )
        assert exported is not None
        return exported.model_proto.SerializeToString()

    def difference(self, found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> float:
        """Return how far a file's outputs are from the model's."""
        return largest_gap(found, expected)


class FolderExporter(ABC):
    """What `exporter()` returns for a model that is written as a folder, in the format of another library."""

    @abstractmethod
    def outputs(self) -> dict[str, Tensor]:
        """Return what the model gives for some made-up inputs."""

    @abstractmethod
    def write(self, folder: Path, merge: bool) -> None:
        """Fill the empty `folder`. `merge` is the command's option: the whole model, and not only its adapters."""

    @abstractmethod
    def outputs_of(self, folder: Path, merge: bool) -> dict[str, Tensor]:
        """Load `folder` as its user would, and give its outputs for the same inputs."""


def largest_gap(found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> float:
    """Return the largest gap between two sets of outputs, as a share of the expected output's largest value."""
    gaps = []
    for own, wanted in zip(found.values(), expected.values(), strict=True):
        if own.shape != wanted.shape:
            return torch.inf
        if not wanted.is_floating_point():
            gaps.append(0.0 if torch.equal(own, wanted) else torch.inf)
            continue
        differing = own != wanted  # so that a -inf in both, as in masked logits, is no gap
        if differing.any():
            scale = wanted.nan_to_num(0, 0, 0).abs().max()
            shares = (own - wanted)[differing].abs() / scale
            gaps.append(float(shares.nan_to_num(torch.inf, torch.inf).max()))
    return max(gaps, default=0.0)
