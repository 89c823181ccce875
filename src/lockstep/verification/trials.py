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
from lockstep.distributed.stop_signals import INTERRUPTED, Interrupted
from lockstep.launch import launcher
from lockstep.launch.topology import WorkerSpec
from lockstep.lightning_api import LightningEnvironment, is_overridden, pl
from lockstep.messages import silence_notices
from lockstep.module import Module
from lockstep.trainer import user_loaders
from lockstep.trainer.strategies import DDPStrategy, DPStrategy
from lockstep.verification.tracing import Trace, Tracer

BATCHES = 3  # of each loader
TIMEOUT = 300  # seconds without progress
_CHOSEN_BY_THE_CHECK = ("accelerator", "devices", "strategy", "num_nodes", "logger")  # the user's are ignored
_TRAINER_DEFAULTS: dict[str, Any] = {
    "precision": "64-true",
    "max_epochs": 2,
    "limit_train_batches": BATCHES,
    "limit_val_batches": BATCHES,
    "limit_test_batches": BATCHES,
    "limit_predict_batches": BATCHES,
    "log_every_n_steps": 1,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


@dataclass
class Subject:
    """What is verified."""

    # Gives the model, and the data as keyword arguments of `Trainer.fit`. Each worker of each trial calls it.
    build: Callable[[WorkerSpec], tuple[pl.LightningModule, dict[str, Any]]]
    shards: int | None  # if pinned
    seed: int = 0
    trainer_options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Variant:
    """A layout: a strategy with its number of devices, or a number of shards on one device."""

    strategy: str = "single"
    devices: int = 1
    shards: int | None = None

    def __str__(self) -> str:
        if self.shards:
            return f"{self.shards} shards on 1"
        return f"{self.strategy} on {self.devices}"


def run(subject: Subject, variant: Variant, scratch: Path) -> Trace:
    """Run one trial, and return what it computed. Raises `Interrupted` if a stop signal ends it.

    The first trial in `scratch` leaves its weights there, and later ones measure theirs against them.
    """
    trace_file = scratch / "trace"

    def work(spec: WorkerSpec) -> None:
        silence_notices(True)
        with one_rank.as_one_rank(group.current):
            trace = _run_in_worker(subject, variant, spec, scratch)
        if spec.rank == 0:
            trace_file.write_bytes(pickle.dumps(trace))

    devices = (torch.device("cpu"),) * variant.devices
    status = launcher.launch(work, WorkerSpec(variant.strategy, devices), TIMEOUT)
    if status > INTERRUPTED:
        raise Interrupted(status - INTERRUPTED)
    if status != 0:
        return Trace(failed=True)
    return pickle.loads(trace_file.read_bytes())


def _run_in_worker(subject: Subject, variant: Variant, spec: WorkerSpec, scratch: Path) -> Trace:
    pl.seed_everything(subject.seed, verbose=False)
    model, data = subject.build(spec)

    options = {key: value for key, value in subject.trainer_options.items() if key not in _CHOSEN_BY_THE_CHECK}
    callbacks = options.pop("callbacks", None) or []
    if not isinstance(callbacks, list | tuple):
        callbacks = [callbacks]
    tracer = Tracer(scratch, callbacks)

    strategy_class = _with_short_loaders(DDPStrategy if variant.strategy == "ddp" else DPStrategy, subject, model)
    strategy = strategy_class(
        variant.shards or subject.shards,
        seed=subject.seed,
        sync_batchnorm=options.pop("sync_batchnorm", True),
        parallel_devices=list(spec.devices),
        cluster_environment=LightningEnvironment(),
    )
    trainer = pl.Trainer(
        accelerator="cpu",
        strategy=strategy,
        callbacks=[*callbacks, tracer],
        logger=tracer.logger,
        **(_TRAINER_DEFAULTS | options),
    )
    _run_stages(trainer, model, data, tracer)
    return tracer.trace


def _run_stages(trainer: pl.Trainer, model: pl.LightningModule, data: dict[str, Any], tracer: Tracer) -> None:
    """Train, test and predict, as far as the model and the data allow."""
    datamodule = data.get("datamodule")
    stand_in = data.get("val_dataloaders") or data.get("train_dataloaders")  # for a stage without its own data
    has_stand_in = isinstance(stand_in, DataLoader)

    if is_overridden("training_step", model):
        trainer.fit(model, **data)
    elif is_overridden("validation_step", model):
        trainer.validate(model, stand_in, datamodule=datamodule, verbose=False)

    if _has_test_step(model):
        if is_overridden("test_dataloader", datamodule or model):
            trainer.test(model, datamodule=datamodule, verbose=False)
        elif has_stand_in:
            trainer.test(model, dataloaders=stand_in, verbose=False)

    if is_overridden("predict_step", model):
        if is_overridden("predict_dataloader", datamodule or model):
            tracer.record("predictions", "predict_step", trainer.predict(model, datamodule=datamodule))
        elif has_stand_in:
            _try_to_predict(trainer, model, stand_in, tracer)


def _has_test_step(model: pl.LightningModule) -> bool:
    if isinstance(model, Module):
        return is_overridden("evaluation_step", model, Module)
    return is_overridden("test_step", model)


def _try_to_predict(trainer: pl.Trainer, model: pl.LightningModule, loader: object, tracer: Tracer) -> None:
    """Predict on another stage's loader. `predict_step` may expect other batches, so a failure need not be a flaw."""
    has_worked = tracer.scratch / "predicts"  # a file, since the trials are separate processes
    try:
        tracer.record("predictions", "predict_step", trainer.predict(model, dataloaders=loader))
    except Exception:
        is_sharded = isinstance(trainer.strategy, DPStrategy | DDPStrategy) and trainer.strategy.shard_count > 1
        if is_sharded and has_worked.exists():  # so it is the layout that fails
            raise
    else:
        has_worked.touch()


def _with_short_loaders(
    base: type[DPStrategy | DDPStrategy], subject: Subject, model: nn.Module
) -> type[DPStrategy | DDPStrategy]:
    """Return a subclass of the strategy that shortens every loader whose batches Lockstep can form itself."""

    class Shortening(base):  # type: ignore[valid-type, misc]
        def process_dataloader(self, loader: DataLoader[object]) -> object:
            if user_loaders.has_samples(loader):
                user_loaders.unsplit(loader, self.group, self._undo)
                loader = _shortened(loader, subject, model)
            return super().process_dataloader(loader)

    return Shortening


def _shortened(loader: DataLoader[object], subject: Subject, model: nn.Module) -> DataLoader[object]:
    """Return a loader of the first few batches, cut to sizes that are awkward to split."""
    sizes = _awkward_batch_sizes(subject.shards, model)
    if isinstance(loader.dataset, IterableDataset):
        batch_size = min(sizes[0], loader.batch_size or 1)
        return DataLoader(loader.dataset, batch_size, collate_fn=loader.collate_fn)

    assert loader.batch_sampler is not None
    seed_host(subject.seed)  # so that a sampler shuffles alike in every trial
    batches = []
    for number, batch in enumerate(itertools.islice(loader.batch_sampler, BATCHES)):
        indices = [int(index) for index in batch]
        available = len(indices)
        if number == 1:  # one fewer, so that the sizes vary even if the loader's batches are small
            available = max(available - 1, 1)
        batches.append(indices[: min(sizes[number], available)])
    return DataLoader(loader.dataset, batch_sampler=batches, collate_fn=loader.collate_fn)


def _awkward_batch_sizes(shards: int | None, model: nn.Module) -> list[int]:
    """Two sizes that neither 2 nor 3 devices divide, then one with fewer samples than there are devices."""
    least = 2 * max(shards or 0, 3) + 1
    indivisible = (size for size in itertools.count(least) if size % 2 != 0 and size % 3 != 0)
    first = next(indivisible)
    second = next(indivisible)
    # BatchNorm cannot take a single value per channel, and with two it blows rounding up.
    if any(isinstance(layer, _BatchNorm) for layer in model.modules()):
        return [first, second, first]
    return [first, second, 2]
