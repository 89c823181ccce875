"""Refuses at the start what cannot give one device's result, and says what to do instead."""

import hashlib
import sys
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset

from lockstep import spelling
from lockstep.distributed.group import Group
from lockstep.lightning_api import pl
from lockstep.messages import UsageError
from lockstep.trainer import internals

_UNCUT = "run on one device with one shard"
_STEP_END = """{name}.{stage}_step_end is from Lightning 1, and is never called. Move its code into the step:

    def {stage}_step(self, batch, batch_idx):
        predictions = self(batch[0])
        self.metric.update(predictions, batch[1])   # metrics, logs and the loss are merged for you
        return self.loss(predictions, batch[1])

Code that must see the outputs belongs in on_{hook}_batch_end(self, outputs, batch, batch_idx)."""


def admit_to_other_spelling(kind: type) -> None:
    """The other spelling's Trainer would speak of an invalid strategy name. Let it go on to our own refusal."""
    for name in {spelling.DEFAULT, spelling.UNIFIED} & sys.modules.keys() - {spelling.chosen()}:
        sys.modules[name].strategies.Strategy.register(kind)


def check_spelling(trainer: Any) -> None:
    for part in (trainer.lightning_module, trainer.datamodule, *trainer.callbacks, *trainer.loggers):
        spelling.refuse_mixing(part)


def check_module(module: pl.LightningModule, is_cut: bool) -> None:
    name = type(module).__name__
    for stage, hook in (("training", "train"), ("validation", "validation"), ("test", "test")):
        if callable(getattr(module, f"{stage}_step_end", None)):
            raise UsageError(_STEP_END.format(name=name, stage=stage, hook=hook))
    if not is_cut:
        return
    for step in ("training_step", "validation_step", "test_step", "predict_step"):
        if internals.has_parameter(getattr(module, step), "dataloader_iter", explicit=True):
            raise UsageError(
                f"{name}.{step} takes dataloader_iter, but a shard is part of a batch. Take `batch`, or {_UNCUT}."
            )
    if any(
        isinstance(part, nn.modules.lazy.LazyModuleMixin) and part.has_uninitialized_params()
        for part in module.modules()
    ):
        raise UsageError(f"{name} has lazy layers without weights. Run one forward pass before you call the Trainer.")


def why_not_cut(loader: Any) -> str | None:
    """What keeps this loader's batches from being cut into shards, and what to do about it."""
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
        return (
            f"Cannot cut the batches of a {type(loader).__name__} into shards. Use a plain torch DataLoader, "
            f"with any custom work in its data set, sampler or collate_fn, or {_UNCUT}."
        )
    stream = isinstance(loader.dataset, IterableDataset)
    if loader.batch_sampler is None or (not stream and internals.sized_len(loader.batch_sampler) is None):
        return (
            "The DataLoader needs a batch_size, or a batch_sampler with a length, to be cut into shards. "
            f"Have the data set give single samples, or {_UNCUT}."
        )
    if isinstance(getattr(loader.batch_sampler, "sampler", loader.sampler), DistributedSampler):
        return (
            "A DistributedSampler pads and splits the data, which is then split again. "
            "Remove it, pass shuffle=True instead, and give the DataLoader the global batch size."
        )
    return None


def check_loader(loader: Any, group: Group) -> None:
    """Refuse a loader that cannot be cut, or whose indices mean other samples on other ranks."""
    if obstacle := why_not_cut(loader):
        raise UsageError(obstacle)
    if group.size == 1 or isinstance(loader.dataset, IterableDataset):
        return
    prints = group.exchange("the check of a loader", (len(loader), _fingerprint(loader.dataset)))
    if len(set(prints)) > 1:
        sizes = ", ".join(f"{size} samples in {batches} batches" for batches, (size, _) in prints)
        raise UsageError(
            f"The ranks hold different data ({sizes}; or the same number, split differently). Give every node the "
            "same files, and seed any random split: random_split(..., generator=torch.Generator().manual_seed(0))."
        )


def _fingerprint(dataset: Any) -> tuple[int | None, str]:
    size, digest = len(dataset) if hasattr(dataset, "__len__") else None, hashlib.sha256()
    while isinstance(dataset, Subset):
        digest.update(repr([int(index) for index in dataset.indices]).encode())
        dataset = dataset.dataset
    return size, digest.hexdigest()
