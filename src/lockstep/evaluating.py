"""Validates, tests and predicts with whatever steps and loaders a model and its data have."""

import inspect
from typing import Literal

from lockstep import ranks
from lockstep.datamodule import DataModule
from lockstep.lightning_api import is_overridden, pl
from lockstep.messages import notice
from lockstep.module import Module
from lockstep.trainer.loops.evaluation import EvaluationLoop

__all__ = ["Data", "Split", "can_measure", "has_standard_loader", "measure", "predict", "wait_for_last_hooks"]

Data = pl.LightningDataModule | None  # None if the model has its own loaders
Split = Literal["val", "test"]


def has_standard_loader(data: DataModule, split: str) -> bool:
    """Whether the loader is `DataModule`'s own. Another may give other samples, or another order, than `splits`."""
    return not is_overridden(f"{split}_dataloader", data, DataModule)


def can_measure(split: Split, model: pl.LightningModule, data: Data) -> bool:
    """Whether there is data for this split, and a step for it."""
    step = "validation_step" if split == "val" else "test_step"
    if isinstance(model, Module):
        has_step = is_overridden(step, model, Module) or is_overridden("evaluation_step", model, Module)
    else:
        has_step = is_overridden(step, model)
    if isinstance(data, DataModule) and has_standard_loader(data, split):
        return has_step and split in data.splits
    return has_step and is_overridden(f"{split}_dataloader", data or model)


def measure(split: Split, trainer: pl.Trainer, model: pl.LightningModule, data: Data) -> dict[str, float]:
    """Return the values that a validation or a test logs, and its number of samples. Without one, return {}."""
    limit = trainer.limit_val_batches if split == "val" else trainer.limit_test_batches
    if limit == 0 or not can_measure(split, model, data):
        return {}
    if split == "val":
        trainer.validate(model, datamodule=data, verbose=False)
        loop = trainer.validate_loop
    else:
        trainer.test(model, datamodule=data, verbose=False)
        loop = trainer.test_loop
    wait_for_last_hooks()
    assert isinstance(loop, EvaluationLoop)
    return {**loop.values, f"{split}/samples": loop.samples}


def predict(trainer: pl.Trainer, model: pl.LightningModule, data: Data) -> list[object]:
    """Return the predictions of each batch. If there can be none, say why and return []."""
    has_step = is_overridden("predict_step", model)
    if not has_step and not _forward_takes_a_batch(model, data):
        notice(f"{type(model).__name__} has no predict_step, so there are no predictions.")
        return []
    trainer.limit_predict_batches = trainer.limit_test_batches or 1.0
    # Without a loader for predictions, the test data serves. `forward` alone would be handed its labels too.
    if isinstance(data, DataModule) or is_overridden("predict_dataloader", data or model):
        batches = trainer.predict(model, datamodule=data)
    elif has_step and can_measure("test", model, data):
        batches = trainer.predict(model, (data or model).test_dataloader())
    elif has_step and can_measure("val", model, data):
        batches = trainer.predict(model, (data or model).val_dataloader())
    else:
        notice("There are no predictions: they need a predict_dataloader, or a predict_step for the test data.")
        return []
    wait_for_last_hooks()
    return list(batches or [])


def _forward_takes_a_batch(model: pl.LightningModule, data: Data) -> bool:
    """Without a predict_step, Lightning calls `forward` with the batch, labels and all, as its one argument."""
    if not is_overridden("forward", model):
        return False
    try:
        inspect.signature(model.forward).bind("the batch")
    except TypeError:
        return False
    if isinstance(data, DataModule) and has_standard_loader(data, "predict"):
        first_batch: object = next(iter(data.predict_dataloader()), [])
        return not isinstance(first_batch, list | tuple)
    return True


def wait_for_last_hooks() -> None:
    """Call after a Trainer's run. Its last hooks may still ask rank 0 for weights. See Note [One copy of the model]."""
    ranks.barrier("the end of a stage")
