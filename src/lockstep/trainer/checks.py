"""Refuses at the start what cannot give one device's result, and says what to do instead."""

import sys
import zlib

from torch import Tensor

from lockstep import spelling
from lockstep.distributed.group import Group
from lockstep.lightning_api import callbacks_of, datamodule_of, pl
from lockstep.messages import UsageError
from lockstep.trainer.one_program.tensor_sync import different_models_error

_STEP_END = """{name}.{stage}_step_end is from Lightning 1, and is never called. Move its code into the step:

    def {stage}_step(self, batch, batch_idx):
        predictions = self(batch[0])
        self.metric.update(predictions, batch[1])   # it sees the whole batch
        return self.loss(predictions, batch[1])

Code that must see the outputs belongs in on_{hook}_batch_end(self, outputs, batch, batch_idx)."""


def admit_to_other_spelling(strategy_class: type) -> None:
    """Get the strategy past the other spelling's Trainer, which would call it an invalid name, to our own refusal."""
    for name in (spelling.DEFAULT, spelling.UNIFIED):
        if name in sys.modules and name != spelling.chosen():
            sys.modules[name].strategies.Strategy.register(strategy_class)


def check_spelling(trainer: pl.Trainer) -> None:
    for part in (trainer.lightning_module, datamodule_of(trainer), *callbacks_of(trainer), *trainer.loggers):
        spelling.refuse_mixing(part)


def check_module(module: pl.LightningModule) -> None:
    name = type(module).__name__
    for stage, hook in (("training", "train"), ("validation", "validation"), ("test", "test")):
        if callable(getattr(module, f"{stage}_step_end", None)):
            raise UsageError(_STEP_END.format(name=name, stage=stage, hook=hook))


def check_same_layers(tensors: dict[str, Tensor], group: Group) -> None:
    """Check that all ranks have the same weights and buffers in the same order, before rank 0's overwrite them."""
    shapes = {name: tuple(x.shape) for name, x in tensors.items()}
    checksums = group.all_gather_object("the check of the model", zlib.crc32(repr(shapes).encode()))
    if len(set(checksums)) == 1:
        return
    everyones = group.all_gather_object("the check of the model's layers", shapes)
    for name in sorted(set().union(*everyones)):
        by_rank = [of_rank.get(name) for of_rank in everyones]
        if len(set(by_rank)) > 1:
            raise different_models_error(name, by_rank)
    raise UsageError("The ranks have made the model's layers in different orders. Sort a set before you loop over it.")
