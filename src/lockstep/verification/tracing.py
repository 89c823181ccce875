"""Notes all that a trial computes: losses, weights, logs, outputs, predictions and attributes."""

import logging
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from numbers import Number
from pathlib import Path, PurePath
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torchmetrics import Metric

from lockstep.lightning_api import pl
from lockstep.sharding import lifetime

NUMERIC = (Tensor, np.ndarray, Number, np.bool_)
ROUNDING = 1e-12  # of float64 gradients, as a share of the largest
DEEPEST = 12  # objects can refer to each other in a circle
_BUILT_IN = {*vars(pl.LightningModule()), "_hparams_initial"}
_OPAQUE = (type, ModuleType, PurePath, logging.Logger, pl.Trainer, pl.loggers.Logger, Metric, torch.optim.Optimizer)


@dataclass
class Trace:
    """What one trial computed."""

    values: dict[str, dict[str, list]] = field(default_factory=dict)  # by kind and name, in the order of time
    weight_gaps: list[dict[str, tuple[float, float]]] = field(default_factory=list)  # largest and typical, by batch
    coarse: bool = False  # the model computes a part of its loss in float32
    error: str | None = None


class Tracer(pl.Callback):
    """Fills a trace. Weights are not kept, but measured against those that the first trial left in `scratch`."""

    def __init__(self, scratch: Path, callbacks: list[Any]) -> None:
        self.scratch, self.trace, self.logger = scratch, Trace(), _Logger(self.note)
        self._callbacks = [
            each for each in callbacks if not type(each).__module__.startswith((pl.__name__, "lockstep."))
        ]

    def note(self, kind: str, name: str, value: Any) -> None:
        self.trace.values.setdefault(kind, {}).setdefault(name, []).append(_plain(value))

    def on_train_batch_start(self, trainer: pl.Trainer, *_: Any) -> None:
        self._watch = _Float32Watch() if not (self.scratch / "weights 0").exists() else None
        if self._watch:
            self._watch.__enter__()

    @torch.no_grad()
    def on_before_optimizer_step(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, optimizer: torch.optim.Optimizer
    ) -> None:
        """Take the rounding out of gradients that are truly 0, as for a bias before BatchNorm.

        Adam divides a gradient by its own size, and so would make real steps of it, other ones on each layout.
        All gradients shrink by the same amount, since a threshold could itself be crossed by rounding.
        """
        found = (weight.grad for group in optimizer.param_groups for weight in group["params"])
        gradients = [each for each in found if each is not None and each.dtype == torch.float64 and each.numel()]
        gradients = [each for each in gradients if not each.is_sparse]
        noise = ROUNDING * max((each.abs().max().item() for each in gradients), default=0)
        if math.isfinite(noise):
            for gradient in gradients:
                gradient.copy_(nn.functional.softshrink(gradient, noise))

    def on_train_batch_end(self, trainer: Any, pl_module: pl.LightningModule, outputs: Any, *_: Any) -> None:
        if self._watch:
            self._watch.__exit__(None, None, None)
            self.trace.coarse = self._watch.seen
        if not trainer.is_global_zero:
            return
        self.note("loss", "loss", float((outputs or {}).get("loss", 0)))
        path = self.scratch / f"weights {len(self.trace.weight_gaps)}"
        weights = {name: value for name, value in pl_module.state_dict().items() if isinstance(value, Tensor)}
        if not path.exists():
            torch.save(weights, path)
        first = torch.load(path, weights_only=True, mmap=True)
        gaps = {name: _gaps(value, first.get(name)) for name, value in weights.items() if value.numel()}
        self.trace.weight_gaps.append(gaps)

    def on_validation_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, *_: Any, **__: Any) -> None:
        self.note("outputs", "validation_step", lifetime.to_replicated(outputs))

    def _note_state(self, trainer: Any, module: pl.LightningModule) -> None:
        """Before the module's own hook, which may clear what it has gathered."""
        for name, owner in (("self", module), *((type(each).__name__, each) for each in self._callbacks)):
            for spelled, value in _data_in(owner, name, {id(module)}):
                self.note("state", spelled, value)
        for name, value in trainer.callback_metrics.items():
            self.note("logged", name, value)

    on_train_epoch_end = on_validation_epoch_end = on_test_epoch_end = on_predict_epoch_end = _note_state  # type: ignore[assignment]
    on_validation_end = on_train_end = on_test_end = _note_state  # type: ignore[assignment]


class _Logger(pl.loggers.logger.DummyLogger):
    """Notes every logged value. Its `experiment` accepts any call."""

    def __init__(self, note: Callable[[str, str, Any], None]) -> None:
        super().__init__()
        self._note = note

    def log_metrics(self, metrics: dict[str, float], step: int | None = None) -> None:
        for name in metrics.keys() - {"epoch"}:
            self._note("logged", name, metrics[name])


class _Float32Watch(TorchFunctionMode):
    """Sees whether a float64 model goes through float32, as Hugging Face's losses do."""

    seen = False

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.seen |= isinstance(result, Tensor) and result.dtype == torch.float32 and result.requires_grad
        return result


def _gaps(value: Tensor, first: Tensor | None) -> tuple[float, float]:
    if first is None or first.shape != value.shape:
        return float("inf"), float("inf")
    gap = (value.double() - first.double()).masked_fill(value == first, 0).abs().nan_to_num(float("inf"))
    return gap.max().item(), gap.square().mean().sqrt().item()


def _data_in(owner: Any, name: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """The tensors, numbers and text in its attributes, layers and helper objects, but for the state dict's."""
    parts = dict(enumerate(owner)) if isinstance(owner, list | tuple | deque) else _fields(owner) or {}
    if isinstance(owner, nn.Module):
        parts = {key: value for key, value in parts.items() if key not in _BUILT_IN} | dict(owner.named_children())
    for key, value in parts.items():
        inner = f"{name}[{key!r}]" if isinstance(owner, Mapping | list | tuple | deque) else f"{name}.{key}"
        if _is_data(value):
            yield inner, value
        elif id(value) not in seen and not isinstance(value, (*_OPAQUE, Tensor)):
            seen.add(id(value))
            yield from _data_in(value, inner, seen)


def _is_data(value: Any) -> bool:
    """Unlike a figure, a file or a layer."""
    if isinstance(value, Mapping | list | tuple | deque | set):
        return all(map(_is_data, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, (*NUMERIC, str, bytes, type(None))) and not isinstance(value, nn.Parameter)


def _fields(value: Any) -> Mapping | None:
    """The named parts of a dict, a layer, a dataclass or a plain object."""
    if isinstance(value, Mapping):
        return value
    is_opaque = isinstance(value, _OPAQUE) or (callable(value) and not isinstance(value, nn.Module))
    return None if is_opaque else getattr(value, "__dict__", None) or None


def _plain(value: Any, depth: int = DEEPEST) -> Any:
    """A copy in built-in containers, which any process can load."""
    if isinstance(value, Tensor | np.ndarray):
        if isinstance(value, Tensor):
            value = value.detach().to_dense().cpu()
            value = (value.double() if value.is_floating_point() else value).numpy()
        is_large = value.size > 2**18 and value.dtype.kind in "biufc"
        return (
            [value.shape, value.sum(), value.reshape(-1)[:: value.size // 2**16].copy()] if is_large else value.copy()
        )
    if depth and (parts := _fields(value)) is not None:
        return {str(key): _plain(part, depth - 1) for key, part in parts.items()}
    if depth and isinstance(value, list | tuple | deque | set):
        return [_plain(item, depth - 1) for item in (sorted(value, key=str) if isinstance(value, set) else value)]
    return value if isinstance(value, (*NUMERIC, str, bytes, type(None))) else type(value).__name__
