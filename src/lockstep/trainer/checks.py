"""Refuses at the start what cannot give one device's result, and says what to do instead."""

import hashlib
import sys
from contextlib import ExitStack
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset

from lockstep import spelling
from lockstep.distributed.group import Group
from lockstep.lightning_api import pl
from lockstep.messages import UsageError
from lockstep.trainer import internals

_STEP_END = """{name}.{stage}_step_end is from Lightning 1, and is never called. Move its code into the step:

    def {stage}_step(self, batch, batch_idx):
        predictions = self(batch[0])
        self.metric.update(predictions, batch[1])   # it sees the whole batch
        return self.loss(predictions, batch[1])

Code that must see the outputs belongs in on_{hook}_batch_end(self, outputs, batch, batch_idx)."""


def admit_to_other_spelling(kind: type) -> None:
    """The other spelling's Trainer would speak of an invalid strategy name. Let it go on to our own refusal."""
    for name in {spelling.DEFAULT, spelling.UNIFIED} & sys.modules.keys() - {spelling.chosen()}:
        sys.modules[name].strategies.Strategy.register(kind)


def check_spelling(trainer: Any) -> None:
    for part in (trainer.lightning_module, trainer.datamodule, *trainer.callbacks, *trainer.loggers):
        spelling.refuse_mixing(part)


def check_module(module: pl.LightningModule) -> None:
    name = type(module).__name__
    for stage, hook in (("training", "train"), ("validation", "validation"), ("test", "test")):
        if callable(getattr(module, f"{stage}_step_end", None)):
            raise UsageError(_STEP_END.format(name=name, stage=stage, hook=hook))


def has_samples(loader: Any) -> bool:
    """Whether we can form this loader's batches ourselves. Any other is read as it is, by every rank."""
    if not isinstance(loader, DataLoader):
        return False
    if any(getattr(type(loader), name) is not getattr(DataLoader, name) for name in ("__iter__", "_get_iterator")):
        return False
    is_stream = isinstance(loader.dataset, IterableDataset)
    return loader.batch_sampler is not None and (is_stream or internals.sized_len(loader.batch_sampler) is not None)


def unsplit(loader: Any, group: Group, undo: ExitStack) -> None:
    """Have a DistributedSampler give all samples, as it does on one device. Each batch is cut afterwards."""
    for owner in (loader, getattr(loader, "batch_sampler", None), getattr(loader, "sampler", None)):
        sampler = getattr(owner, "sampler", None)
        if isinstance(sampler, DistributedSampler) and sampler.num_replicas == group.size > 1:
            size = len(sampler.dataset)  # type: ignore[arg-type]
            whole = {"num_replicas": 1, "rank": 0, "num_samples": size, "total_size": size}
            undo.callback(vars(sampler).update, {name: vars(sampler)[name] for name in whole})
            vars(sampler).update(whole)


def check_loader(loader: Any, group: Group) -> None:
    """Refuse a loader whose indices mean other samples on other ranks."""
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
