"""Refuses at the start what cannot give one device's result, and says what to do instead."""

import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from lockstep import spelling
from lockstep.distributed.group import Group
from lockstep.lightning_api import pl
from lockstep.messages import UsageError
from lockstep.trainer import internals
from lockstep.trainer.one_program.module_state import other_weights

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
    """Whether we can form this loader's batches ourselves. Any other is read as it is, by rank 0."""
    if not isinstance(loader, DataLoader):
        return False
    if any(getattr(type(loader), name) is not getattr(DataLoader, name) for name in ("__iter__", "_get_iterator")):
        return False
    is_stream = isinstance(loader.dataset, IterableDataset)
    return loader.batch_sampler is not None and (is_stream or internals.sized_len(loader.batch_sampler) is not None)


def unsplit(loader: Any, group: Group, undo: ExitStack) -> None:
    """Have a DistributedSampler from before the run give all samples, as it does on one device."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    sampler = getattr(loader, "sampler", None)
    for each in (batch_sampler, sampler, getattr(batch_sampler, "sampler", None), getattr(sampler, "sampler", None)):
        if isinstance(each, DistributedSampler) and each.num_replicas == group.size > 1:
            size = len(each.dataset)  # type: ignore[arg-type]
            whole = {"num_replicas": 1, "rank": 0, "num_samples": size, "total_size": size}
            undo.callback(vars(each).update, {name: vars(each)[name] for name in whole if name in vars(each)})
            vars(each).update(whole)


class OfFirstRanksLength:
    """Stands for a loader on a rank where it has another length than on rank 0, whose batches all ranks take."""

    def __init__(self, loader: Any, length: int) -> None:
        self.loader = loader
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator:
        return iter(self.loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("loader"), name)


def own_loader(loader: Any) -> Any:
    return loader.loader if isinstance(loader, OfFirstRanksLength) else loader


def with_first_ranks_length(loader: Any, group: Group) -> Any:
    """Lightning plans an epoch by the loader's length."""
    if group.size == 1:
        return loader
    loader = own_loader(loader)
    length = internals.sized_len(loader)
    first = group.broadcast("the length of a loader", length)
    return loader if length == first else OfFirstRanksLength(loader, first)


def check_same_layers(tensors: dict[str, Tensor], group: Group) -> None:
    """Before rank 0's weights and buffers are sent, in place, to the others."""
    shapes = {name: tuple(x.shape) for name, x in tensors.items()}
    if len(set(group.all_gather_object("the check of the model", zlib.crc32(repr(shapes).encode())))) == 1:
        return
    everyones = group.all_gather_object("the check of the model's layers", shapes)
    for name in sorted(set().union(*everyones)):
        if len({each.get(name) for each in everyones}) > 1:
            raise other_weights(name, [each.get(name) for each in everyones])
    raise UsageError("The ranks have made the model's layers in different orders. Sort a set before you loop over it.")
