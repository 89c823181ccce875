"""Keeps the weights that hooks swap in for a validation, such as a moving average, out of a checkpoint."""

from itertools import chain

from lockstep.lightning_api import callbacks_of, pl
from lockstep.sharding.memory import has_plain_memory
from lockstep.trainer.one_program.checksums import checksums


class Swaps:
    """Knows the weights and buffers that training left. Make one before a validation's first hook."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self._trainer = trainer
        callbacks = callbacks_of(trainer)
        self._averaging = [callback for callback in callbacks if isinstance(callback, pl.callbacks.WeightAveraging)]
        self._before = self._checksums()

    def undo(self) -> bool:
        """Give the module the training's weights and buffers back, in mid-validation. All ranks call this together.

        Returns False, and changes nothing, if only the hooks at the validation's end know how.
        """
        trainer = self._trainer
        for callback in reversed(self._averaging):
            callback.on_validation_epoch_end(trainer, trainer.lightning_module)
        if trainer.strategy.reduce_boolean_decision(self._checksums() == self._before):
            return True
        for callback in self._averaging:
            callback.on_validation_epoch_start(trainer, trainer.lightning_module)
        return False

    def _checksums(self) -> list[int]:
        module = self._trainer.lightning_module
        tensors = chain(module.parameters(), module.buffers())
        local = (x.to_local() if hasattr(x, "to_local") else x for x in tensors)  # fsdp's slices
        return checksums(filter(has_plain_memory, local))
