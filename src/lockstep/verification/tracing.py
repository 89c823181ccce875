"""Records all that a trial computes: losses, weights, logs, outputs, predictions and attributes."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lockstep.lightning_api import pl
from lockstep.sharding import lifetime
from lockstep.verification.snapshots import find_data, snapshot

T = TypeVar("T")
Kind = Literal["logged", "outputs", "predictions", "state"]

ROUNDING = 1e-12  # of float64 gradients, as a share of the largest


class WeightGap(NamedTuple):
    """How far the elements of a state dict's tensor are from the first trial's."""

    largest: float
    typical: float  # the root mean square


@dataclass
class Trace:
    """What one trial computed. Every list is in the order of time."""

    losses: list[float] = field(default_factory=list)  # one for each training batch
    weight_gaps: list[dict[str, WeightGap]] = field(default_factory=list)  # after each such batch, by tensor
    values: dict[Kind, dict[str, list[object]]] = field(default_factory=dict)  # snapshots of all else, by name
    coarse: bool = False  # the model computes a part of its loss in float32
    failed: bool = False  # the trial ended with an error, which it has printed


class Tracer(pl.Callback):
    """Fills a trace. Weights are not kept, but measured against those that the first trial left in `scratch`."""

    def __init__(self, scratch: Path, callbacks: Iterable[pl.Callback]) -> None:
        self.scratch = scratch
        self.trace = Trace()
        self.logger = _TracingLogger(self)
        libraries = (pl.__name__, "lockstep.")
        self._user_callbacks = [
            callback for callback in callbacks if not type(callback).__module__.startswith(libraries)
        ]
        self._float32_watch: _Float32Watch | None = None

    def record(self, kind: Kind, name: str, value: object) -> None:
        by_name = self.trace.values.setdefault(kind, {})
        by_name.setdefault(name, []).append(snapshot(value))

    def on_train_batch_start(self, trainer: pl.Trainer, *_: object) -> None:
        self._float32_watch = None
        if not self._weights_file(0).exists():  # so only in the first trial's first batch
            self._float32_watch = _Float32Watch()
            self._float32_watch.__enter__()

    @torch.no_grad()
    def on_before_optimizer_step(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, optimizer: torch.optim.Optimizer
    ) -> None:
        """Take the rounding out of gradients that are truly 0, as for a bias before BatchNorm.

        Adam divides a gradient by its own size, and so would make real steps of it, other ones on each layout.
        All gradients shrink by the same amount, since a threshold could itself be crossed by rounding.
        """
        gradients = _dense_float64_gradients(optimizer)
        largest = max((gradient.abs().max().item() for gradient in gradients), default=0)
        noise = ROUNDING * largest
        if math.isfinite(noise):
            for gradient in gradients:
                gradient.copy_(nn.functional.softshrink(gradient, noise))

    def on_train_batch_end(
        self,
        trainer: pl.Trainer,
        pl_module: pl.LightningModule,
        outputs: Tensor | Mapping[str, Tensor] | None,
        *_: object,
    ) -> None:
        if self._float32_watch is not None:
            self._float32_watch.__exit__(None, None, None)
            self.trace.coarse = self._float32_watch.seen
        if not trainer.is_global_zero:
            return
        loss = outputs.get("loss", 0) if isinstance(outputs, Mapping) else 0  # Lightning wraps a bare loss in a dict
        self.trace.losses.append(float(loss))
        self.trace.weight_gaps.append(self._measure_weights(pl_module))

    def on_validation_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: object, *_: object, **__: object
    ) -> None:
        self.record("outputs", "validation_step", lifetime.to_replicated(outputs))

    def _record_state(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Record the attributes and the metrics. This runs before the module's own hook, which may clear them."""
        owners: list[tuple[str, object]] = [("self", pl_module)]
        owners += [(type(callback).__name__, callback) for callback in self._user_callbacks]
        for name, owner in owners:
            for spelling, value in find_data(owner, name, seen={id(pl_module)}):
                self.record("state", spelling, value)
        for name, value in trainer.callback_metrics.items():
            self.record("logged", name, value)

    on_train_epoch_end = on_validation_epoch_end = on_test_epoch_end = on_predict_epoch_end = _record_state
    on_validation_end = on_train_end = on_test_end = _record_state

    def _weights_file(self, batch: int) -> Path:
        return self.scratch / f"weights {batch}"

    def _measure_weights(self, module: pl.LightningModule) -> dict[str, WeightGap]:
        weights = {name: value for name, value in module.state_dict().items() if isinstance(value, Tensor)}
        path = self._weights_file(len(self.trace.weight_gaps))
        if not path.exists():
            torch.save(weights, path)
        first = torch.load(path, weights_only=True, mmap=True)
        return {name: _weight_gap(weight, first.get(name)) for name, weight in weights.items() if weight.numel()}


class _TracingLogger(pl.loggers.logger.DummyLogger):
    """Records every logged value. Its `experiment` accepts any call."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._record = tracer.record

    def log_metrics(self, metrics: dict[str, float], step: int | None = None) -> None:
        for name in metrics.keys() - {"epoch"}:
            self._record("logged", name, metrics[name])


class _Float32Watch(TorchFunctionMode):
    """Sees whether a float64 model goes through float32, as Hugging Face's losses do."""

    seen = False

    def __torch_function__(
        self,
        func: Callable[..., T],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> T:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.dtype == torch.float32 and result.requires_grad:
            self.seen = True
        return result


def _dense_float64_gradients(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    gradients = []
    for param_group in optimizer.param_groups:
        for weight in param_group["params"]:
            gradient = weight.grad
            if gradient is None or gradient.is_sparse:
                continue
            if gradient.dtype == torch.float64 and gradient.numel():
                gradients.append(gradient)
    return gradients


def _weight_gap(weight: Tensor, first: Tensor | None) -> WeightGap:
    if first is None or first.shape != weight.shape:
        return WeightGap(math.inf, math.inf)
    gaps = weight.double() - first.double()
    gaps = gaps.masked_fill(weight == first, 0)  # equal infinities would give NaN
    gaps = gaps.abs().nan_to_num(math.inf)
    return WeightGap(largest=gaps.max().item(), typical=gaps.square().mean().sqrt().item())
