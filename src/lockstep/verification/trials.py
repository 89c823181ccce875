"""Trains a model for a few steps in float64 under one layout, in processes of its own."""

import itertools
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

from lockstep.batches.randomness import seed_host
from lockstep.batches.shards import cut
from lockstep.engine import modes
from lockstep.launch import launcher
from lockstep.launch.topology import WorkerSpec
from lockstep.lightning_api import pl
from lockstep.messages import UsageError, silence_notices
from lockstep.run import stages
from lockstep.trainer import checks
from lockstep.trainer.strategies import DDPStrategy, DPStrategy

GRADIENT_SAMPLE = 100_000


@dataclass
class Subject:
    build: Callable[
        [WorkerSpec], tuple[pl.LightningModule, dict[str, Any]]
    ]  # the model, and the data for `Trainer.fit`
    shards: int | None  # if pinned
    seed: int = 0
    trainer_options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Variant:
    strategy: str = "single"
    devices: int = 1
    shards: int | None = None
    layers_in_eval: bool = False  # with dropout and BatchNorm in eval mode
    part: tuple[int, int] | None = None  # train on this part, of so many, of the first batch and nothing else

    def __str__(self) -> str:
        return f"{self.shards} shards in turn" if self.shards else f"{self.strategy} on {self.devices}"


@dataclass
class Trace:
    losses: list[float] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    weight_gaps: list[dict[str, float]] = field(default_factory=list)  # from the first trial's, after each batch
    first_gradient: Any = None
    layers: list[str] = field(default_factory=list)
    draws: bool = False
    changed_attributes: dict[str, Any] = field(default_factory=dict)


def run(subject: Subject, variant: Variant, scratch: Path) -> Trace:
    """The first trial in `scratch` leaves its weights there, and later ones measure theirs against them."""

    def work(spec: WorkerSpec) -> None:
        silence_notices(True)
        trace = _train(subject, variant, spec, scratch)
        if spec.rank == 0:
            (scratch / "trace").write_bytes(pickle.dumps(trace))

    if launcher.launch(work, WorkerSpec(variant.strategy, (torch.device("cpu"),) * variant.devices), timeout=300):
        raise UsageError(f"The check could not finish under {variant}. The error is above.")
    return pickle.loads((scratch / "trace").read_bytes())


def _train(subject: Subject, variant: Variant, spec: WorkerSpec, scratch: Path) -> Trace:
    pl.seed_everything(subject.seed, verbose=False)
    model, data = subject.build(spec)
    base: Any = DDPStrategy if variant.strategy == "ddp" else DPStrategy

    class Uneven(base):
        def process_dataloader(self, loader: Any) -> Any:
            checks.check_loader(loader, self.group)
            return super().process_dataloader(_shortened(loader, subject, variant, model))

    tracer = _Tracer(variant, scratch)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    options: dict[str, Any] = quiet | {"precision": "64-true", "max_epochs": 2} | subject.trainer_options
    given = options.pop("callbacks", None) or []
    strategy = Uneven(
        variant.shards or subject.shards,
        seed=subject.seed,
        parallel_devices=list(spec.devices),
        cluster_environment=pl.plugins.environments.LightningEnvironment(),
    )
    callbacks = [*given, tracer] if isinstance(given, list | tuple) else [given, tracer]
    trainer: Any = pl.Trainer(strategy=strategy, callbacks=callbacks, **options)
    trainer.fit(model, **data)
    trace = tracer.trace
    trace.metrics = {name: float(value) for name, value in trainer.callback_metrics.items() if value.numel() == 1}
    if variant.part is None and data.keys() <= {"datamodule"}:
        trace.metrics |= stages.measure("test", trainer, model, data.get("datamodule"))
    return trace


def _shortened(loader: DataLoader, subject: Subject, variant: Variant, model: nn.Module) -> DataLoader:
    """Two batches that neither 2 nor 3 devices divide, then one with fewer samples than there are devices."""
    least = 2 * max(subject.shards or 0, 3) + 1
    sizes = [size for size in range(least, least + 12) if size % 2 and size % 3][:2]
    if not any(isinstance(layer, nn.BatchNorm1d) for layer in model.modules()):  # it cannot take a single sample
        sizes.append(2)
    seed_host(subject.seed)
    own = [list(map(int, batch)) for batch in itertools.islice(loader.batch_sampler, len(sizes))]  # type: ignore[arg-type]
    batches = [
        batch[: min(size, max(len(batch) - at % 2, 1))]
        for at, (batch, size) in enumerate(zip(own, sizes, strict=False))
    ]
    if variant.part is not None:
        batches = [cut(batches[0], variant.part[1])[variant.part[0]]]
    return DataLoader(loader.dataset, batch_sampler=batches, collate_fn=loader.collate_fn)


class _Tracer(pl.Callback):
    def __init__(self, variant: Variant, scratch: Path) -> None:
        self.variant, self.scratch, self.trace = variant, scratch, Trace()

    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        for layer in pl_module.modules():
            if self.variant.layers_in_eval and not list(layer.children()) and modes.cut_dependent_layers(layer):
                layer.eval()
        self.trace.layers = modes.cut_dependent_layers(pl_module)

    def on_after_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self.variant.part is not None and self.trace.first_gradient is None:
            grads = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in pl_module.parameters()]
            flat = torch.cat([grad.flatten() for grad in grads])
            self.trace.first_gradient = np.array(flat[:: 1 + len(flat) // GRADIENT_SAMPLE].numpy())

    def on_train_batch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: Any, *_: Any) -> None:
        if not trainer.is_global_zero or self.variant.part is not None:
            return
        path = self.scratch / f"weights {len(self.trace.losses)}"
        self.trace.losses.append(float(outputs.get("loss", 0)))
        weights = {name: value for name, value in pl_module.state_dict().items() if isinstance(value, torch.Tensor)}
        if not path.exists():
            torch.save(weights, path)
        first = torch.load(path, weights_only=True, mmap=True)
        gaps = {name: (value.double() - first[name].double()).abs() for name, value in weights.items() if value.numel()}
        self.trace.weight_gaps.append({name: gap.max().item() for name, gap in gaps.items()})
