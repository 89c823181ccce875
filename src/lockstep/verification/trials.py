"""Trains a model for a few steps in float64 under one layout, in processes of its own."""

import itertools
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.data import DataLoader, IterableDataset

from lockstep.batches.randomness import seed_host
from lockstep.distributed import group, one_rank
from lockstep.launch import launcher
from lockstep.launch.topology import WorkerSpec
from lockstep.lightning_api import LightningEnvironment, is_overridden, pl
from lockstep.messages import silence_notices
from lockstep.module import Module
from lockstep.trainer import checks
from lockstep.trainer.strategies import DDPStrategy, DPStrategy
from lockstep.verification.tracing import Trace, Tracer

BATCHES = 3


@dataclass
class Subject:
    """What is verified. `build` gives the model, and the data as `Trainer.fit` takes it."""

    build: Callable[[WorkerSpec], tuple[pl.LightningModule, dict[str, Any]]]
    shards: int | None  # if pinned
    seed: int = 0
    trainer_options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Variant:
    """A layout."""

    strategy: str = "single"
    devices: int = 1
    shards: int | None = None

    def __str__(self) -> str:
        return f"{self.shards} shards on 1" if self.shards else f"{self.strategy} on {self.devices}"


def run(subject: Subject, variant: Variant, scratch: Path) -> Trace:
    """The first trial in `scratch` leaves its weights there, and later ones measure theirs against them."""

    def work(spec: WorkerSpec) -> None:
        silence_notices(True)
        with one_rank.shown(group.current):
            trace = _trial(subject, variant, spec, scratch)
        if spec.rank == 0:
            (scratch / "trace").write_bytes(pickle.dumps(trace))

    if launcher.launch(work, WorkerSpec(variant.strategy, (torch.device("cpu"),) * variant.devices), timeout=300):
        return Trace(error="The error is above.")
    return pickle.loads((scratch / "trace").read_bytes())


def _trial(subject: Subject, variant: Variant, spec: WorkerSpec, scratch: Path) -> Trace:
    pl.seed_everything(subject.seed, verbose=False)
    model, data = subject.build(spec)
    base: Any = DDPStrategy if variant.strategy == "ddp" else DPStrategy
    options = {key: value for key, value in subject.trainer_options.items() if key not in _LAYOUT}
    given = options.pop("callbacks", None) or []
    callbacks = list(given) if isinstance(given, list | tuple) else [given]
    tracer = Tracer(scratch, callbacks)

    class Traced(base):
        def process_dataloader(self, loader: Any) -> Any:
            if checks.has_samples(loader):
                checks.unsplit(loader, self.group, self._undo)
                loader = _shortened(loader, subject, model)
            return super().process_dataloader(loader)

    strategy = Traced(
        variant.shards or subject.shards,
        seed=subject.seed,
        sync_batchnorm=options.pop("sync_batchnorm", True),
        parallel_devices=list(spec.devices),
        cluster_environment=LightningEnvironment(),
    )
    quiet = dict.fromkeys(("enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    limits = {f"limit_{stage}_batches": BATCHES for stage in ("train", "val", "test", "predict")}
    chosen: dict[str, Any] = (
        quiet | limits | {"precision": "64-true", "max_epochs": 2, "log_every_n_steps": 1} | options
    )
    trainer: Any = pl.Trainer(
        accelerator="cpu", strategy=strategy, callbacks=[*callbacks, tracer], logger=tracer.logger, **chosen
    )
    _run_stages(trainer, model, data, tracer)
    return tracer.trace


_LAYOUT = ("accelerator", "devices", "strategy", "num_nodes", "logger")  # the check chooses these


def _run_stages(trainer: Any, model: Any, data: dict[str, Any], tracer: Tracer) -> None:
    """Train, test and predict, as far as the model and the data allow."""
    source, held_out = data.get("datamodule"), data.get("val_dataloaders") or data.get("train_dataloaders")
    if is_overridden("training_step", model):
        trainer.fit(model, **data)
    elif is_overridden("validation_step", model):
        trainer.validate(model, held_out, datamodule=source, verbose=False)
    for stage in ("test", "predict"):
        owner = source or model
        has_own = is_overridden(f"{stage}_dataloader", owner)
        step = "evaluation_step" if stage == "test" and isinstance(model, Module) else f"{stage}_step"
        parent = Module if step == "evaluation_step" else None
        if not is_overridden(step, model, parent) or not (has_own or isinstance(held_out, DataLoader)):
            continue
        loaders = {"datamodule": source} if has_own else {"dataloaders": held_out}
        if stage == "test":
            trainer.test(model, verbose=False, **loaders)
            continue
        try:
            tracer.note("predictions", "predict_step", trainer.predict(model, **loaders))
        except Exception:
            if has_own or (trainer.strategy.shard_count > 1 and (tracer.scratch / "predicts").exists()):
                raise  # else it expects batches of another kind than these
        else:
            (tracer.scratch / "predicts").touch()


def _shortened(loader: DataLoader, subject: Subject, model: nn.Module) -> DataLoader:
    """Two batches that neither 2 nor 3 devices divide, then one with fewer samples than there are devices."""
    least = 2 * max(subject.shards or 0, 3) + 1
    sizes = [size for size in range(least, least + 12) if size % 2 and size % 3][:2]
    if isinstance(loader.dataset, IterableDataset):
        return DataLoader(loader.dataset, min(sizes[0], loader.batch_size or 1), collate_fn=loader.collate_fn)
    # BatchNorm cannot take a single value per channel, and with two it blows rounding up.
    sizes.append(sizes[0] if any(isinstance(layer, _BatchNorm) for layer in model.modules()) else 2)
    seed_host(subject.seed)
    own = [list(map(int, batch)) for batch in itertools.islice(loader.batch_sampler, BATCHES)]  # type: ignore[arg-type]
    batches = [
        batch[: min(size, max(len(batch) - at % 2, 1))]
        for at, (batch, size) in enumerate(zip(own, sizes, strict=False))
    ]
    return DataLoader(loader.dataset, batch_sampler=batches, collate_fn=loader.collate_fn)
