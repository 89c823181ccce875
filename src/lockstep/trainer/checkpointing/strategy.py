"""The part of a strategy that saves and loads checkpoints. See Note [Partial checkpoints]."""

from pathlib import Path
from typing import Any

from torch import nn

from lockstep.distributed.watchdog import Watchdog
from lockstep.lightning_api import callbacks_of, pl
from lockstep.trainer.checkpointing import partial_checkpoints
from lockstep.trainer.checkpointing.large_files import Checkpoint
from lockstep.trainer.one_program.collectives import Collectives
from lockstep.trainer.step.runner import Runner

_AVERAGING = (pl.callbacks.StochasticWeightAveraging, pl.callbacks.WeightAveraging)


class Checkpointing(Collectives):
    """Adds to Lightning's saving and loading what a partial checkpoint and an exact resume need."""

    runner: Runner  # of the latest run. Before the first, the strategy lacks it.
    watchdog: Watchdog
    seed: int | None

    def lightning_module_state_dict(self) -> dict[str, object]:
        if hasattr(self, "runner"):
            self.runner.finite.raise_if_found()  # every checkpoint comes this way
        return super().lightning_module_state_dict()

    def save_checkpoint(self, checkpoint: Checkpoint, filepath: str | Path, storage_options: object = None) -> None:
        self.watchdog.take_time()
        if self.is_global_zero:
            module = self.trainer.lightning_module
            checkpoint = partial_checkpoints.with_record(module, checkpoint, self._full_state_of(checkpoint))
        super().save_checkpoint(checkpoint, filepath, storage_options)

    def load_model_state_dict(self, checkpoint: Any, strict: bool = True) -> None:
        module = self.trainer.lightning_module
        path = self.trainer.ckpt_path
        is_fitting = self.trainer.state.fn == "fit"
        self.precision_plugin.convert_module(module)  # first, or float64 weights are rounded
        if self.is_global_zero and is_fitting:
            partial_checkpoints.prepare_to_train(module, checkpoint, path)
        partial_checkpoints.load(module, checkpoint, path, strict, self.is_global_zero)
        if is_fitting:
            partial_checkpoints.complete_for_averaging(module, checkpoint)
            self._take_seed_from(checkpoint)

    def _take_seed_from(self, checkpoint: Checkpoint) -> None:
        """Take the seed that `EpochLoop` has stored, if any. The run needs it before Lightning restores the loops."""
        epoch_loop = checkpoint.get("loops", {}).get("fit_loop", {}).get("epoch_loop.state_dict", {})
        self.seed = epoch_loop.get("lockstep", {}).get("seed", self.seed)

    def _full_state_of(self, checkpoint: Checkpoint) -> partial_checkpoints.StateDict:
        """Return what the checkpoint's state dict was before the module left anything out."""
        averages = self._averages()
        if averages and partial_checkpoints.TRAINING_STATE in checkpoint:  # `WeightAveraging` has put its average there
            return partial_checkpoints.full_state(averages[-1].get_submodule("module"))
        return partial_checkpoints.full_state(self.trainer.lightning_module)

    def _averages(self) -> list[nn.Module]:
        """Return the copies of the model that Lightning's callbacks for weight averaging keep during a `fit`."""
        if self.trainer.state.fn != "fit":
            return []
        averaging = [callback for callback in callbacks_of(self.trainer) if isinstance(callback, _AVERAGING)]
        return [callback._average_model for callback in averaging if callback._average_model]
