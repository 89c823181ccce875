"""Prediction.

Under ddp a `BasePredictionWriter` gets all rows on rank 0, and batches of no rows on the other ranks. So it writes
each row once, whether it writes a file for each rank or on rank 0 only.
"""

from typing import Any

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from lockstep.lightning_api import pl
from lockstep.sharding import lifetime
from lockstep.trainer import hooks
from lockstep.trainer.loops.common import call_batch_hooks, call_step, executor_of, iterator_as_batch
from lockstep.trainer.loops.evaluation import FedLoop


class PredictionLoop(FedLoop, pl.loops._PredictionLoop):
    """One call of `Trainer.predict`."""

    def on_run_start(self) -> None:
        executor_of(self.trainer).watchdog.progress("the start of prediction")
        self._writers = hooks.writers(self.trainer)
        super().on_run_start()

    def _predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int, dataloader_iter: Any) -> None:
        executor = executor_of(self.trainer)
        executor.watchdog.progress(f"prediction batch {batch_idx}")
        key = (executor.layout.prediction_seed, dataloader_idx, batch_idx)
        if dataloader_iter is not None:
            executor.begin(iterator_as_batch(dataloader_iter), key, dataloader_idx)
            super()._predict_step(batch, batch_idx, dataloader_idx, dataloader_iter)
        else:
            self._predict(executor.begin(batch, key, dataloader_idx), batch_idx, dataloader_idx)
        if executor.layout.world is not None:
            executor.end_batch(f"the end of prediction batch {batch_idx}", "on_predict_batch_end")

    def _predict(self, data: Any, batch_idx: int, dataloader_idx: int) -> None:
        trainer, executor, progress = self.trainer, executor_of(self.trainer), self.batch_progress
        arguments = self._build_kwargs(data, batch_idx, dataloader_idx if self.num_dataloaders > 1 else None)
        self.current_batch_indices = indices = executor.batch.indices
        progress.increment_ready()
        call_batch_hooks(trainer, "on_predict_batch_start", *arguments.values())
        arguments["batch"] = executor.for_step(data, "on_predict_batch_start")
        progress.increment_started()
        output = call_step(trainer, "predict_step", *self._build_step_args_from_hook_kwargs(arguments, "predict_step"))
        if output is None:
            self._warning_cache.warn("predict returned None. If that is on purpose, ignore this warning.")
        progress.increment_processed()
        is_kept = self._return_predictions or any(writer.interval.on_epoch for writer in self._writers)
        output = lifetime.ordinary(output) if is_kept else output
        self._call_end_hooks(output, *arguments.values())
        progress.increment_completed()
        if is_kept:
            self.epoch_batch_indices[dataloader_idx].append(indices)
            self._predictions[dataloader_idx].append(pl.utilities.move_data_to_device(output, torch.device("cpu")))

    def _call_end_hooks(self, output: Any, data: Any, *numbers: int) -> None:
        trainer, executor, hook = self.trainer, executor_of(self.trainer), "on_predict_batch_end"
        writers = [each for each in self._writers if each.interval.on_batch] if executor.group.size > 1 else []
        writing = [each for each in executor.listeners[hook] if each.owner in writers]
        others = [each for each in executor.listeners[hook] if each not in writing]
        call_batch_hooks(trainer, hook, output, data, *numbers, only=others)
        if writing:
            output, data = lifetime.ordinary((output, data))
            if executor.group.rank:
                output, data = _without_rows(output, executor.batch.rows), _without_rows(data, executor.batch.rows)
                self.current_batch_indices = []
            call_batch_hooks(trainer, hook, output, data, *numbers, only=writing)

    def _on_predict_epoch_end(self) -> Any:
        if executor_of(self.trainer).group.rank == 0 or not any(each.interval.on_epoch for each in self._writers):
            return super()._on_predict_epoch_end()
        everything = self._predictions
        self._predictions = [
            [_without_rows(output, len(own)) for output, own in zip(outputs, indices, strict=True)]
            for outputs, indices in zip(everything, self.epoch_batch_indices, strict=True)
        ]
        self.epoch_batch_indices = [[[] for _ in outputs] for outputs in everything]
        super()._on_predict_epoch_end()
        self._predictions = everything
        return self.predictions if self.return_predictions else None


def _without_rows(value: Any, rows: int) -> Any:
    """The same structure with no rows: what a batch of no samples would have given."""

    def emptied(part: Any) -> Any:
        if isinstance(part, list):
            # A list of tensors that each have all the rows is a structure, as torch's collation makes it.
            columns = part and all(getattr(each, "shape", ())[:1] == (rows,) for each in part)
            return [_without_rows(each, rows) for each in part] if columns or len(part) != rows else []
        if not part.ndim:
            return part
        dimension = part.shape.index(rows) if rows in part.shape else 0
        return part[(slice(None),) * dimension + (slice(0),)]

    return apply_to_collection(value, (Tensor, np.ndarray, list), emptied)
