"""Validation, test and prediction."""

from typing import Any

import torch
from pytorch_lightning.callbacks import BasePredictionWriter
from pytorch_lightning.loops import _EvaluationLoop, _PredictionLoop
from pytorch_lightning.trainer import call
from pytorch_lightning.utilities import move_data_to_device

from lockstep.batches.shards import Batch
from lockstep.messages import UsageError
from lockstep.trainer.loops.common import agree, call_batch_hooks, call_step, executor_of, interrupt, keep, publish


class EvaluationLoop(_EvaluationLoop):
    _results: Any
    samples = 0  # of the last evaluation
    values: dict[str, float]  # that it logged

    def run(self) -> Any:
        trainer, executor = self.trainer, executor_of(self.trainer)
        self.samples, self.values = 0, {}
        if trainer.sanity_checking:
            untouched = executor.carry.capture(every_list=True)
            outputs = super().run()
            executor.carry.undo(untouched)
            executor.watchdog.stop()  # `train_dataloader` comes next, and may download
            return outputs
        if trainer.state.fn == "fit":
            loop: Any = trainer.fit_loop.epoch_loop
            loop.before_validation = executor.carry.capture()
        outputs = super().run()
        executor.agree_on_stop_and_save("the end of an evaluation")
        return outputs

    def on_run_start(self) -> None:
        executor_of(self.trainer).watchdog.progress("the start of an evaluation")
        super().on_run_start()

    def _evaluation_step(self, batch: Any, batch_idx: int, dataloader_idx: int, dataloader_iter: Any) -> None:
        trainer, executor, progress = self.trainer, executor_of(self.trainer), self.batch_progress
        stage = "test" if trainer.testing else "validation"
        if not isinstance(batch, Batch):
            raise UsageError("Evaluation loaders must run one after another. Return them as a list.")
        executor.watchdog.progress(f"{stage} batch {batch_idx}")
        view = executor.begin(batch, ("evaluate", dataloader_idx, batch_idx), dataloader_idx)
        loader = dataloader_idx if self.num_dataloaders > 1 else None
        arguments = self._build_kwargs(view, batch_idx, loader)
        progress.increment_ready()
        trainer._logger_connector.on_batch_start(view, loader)
        self._results.rows = batch.rows
        if batch.shards:
            call_batch_hooks(trainer, f"on_{stage}_batch_start", *arguments.values())
        progress.increment_started()
        step_arguments = self._build_step_args_from_hook_kwargs(arguments, f"{stage}_step")
        output = call_step(trainer, f"{stage}_step", *step_arguments)
        progress.increment_processed()
        if batch.shards:
            call_batch_hooks(trainer, f"on_{stage}_batch_end", output, *arguments.values())
        signal, _ = executor.agree_on_stop_and_save(f"the end of {stage} batch {batch_idx}")
        publish(trainer, self._results)
        progress.increment_completed()
        self._results.rows = 0
        self.samples += batch.rows
        if not trainer.sanity_checking:
            self._has_run = True
            trainer._logger_connector.update_eval_step_metrics(self._seen_batches_per_dataloader[dataloader_idx])
            self._seen_batches_per_dataloader[dataloader_idx] += 1
        if signal and trainer.state.fn == "fit" and not trainer.sanity_checking:
            loop: Any = trainer.fit_loop.epoch_loop
            if loop._should_accumulate():
                return
            loop.phase = "trained"  # a long validation would outlast the grace period, so it is done again later
            keep(trainer)
        interrupt(signal)

    def _on_evaluation_epoch_end(self) -> None:
        trainer = self.trainer
        hook = "on_test_epoch_end" if trainer.testing else "on_validation_epoch_end"
        call._call_callback_hooks(trainer, hook)
        call._call_lightning_module_hook(trainer, hook)
        if not trainer.sanity_checking:
            agree(trainer, hook)
        trainer._logger_connector.on_epoch_end()
        for values in (*self._logged_outputs, self._results.metrics(on_step=False)["callback"]):
            self.values |= {name: float(value) for name, value in values.items() if value.numel() == 1}


class PredictionLoop(_PredictionLoop):
    def on_run_start(self) -> None:
        executor_of(self.trainer).watchdog.progress("the start of prediction")
        super().on_run_start()

    def _predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int, dataloader_iter: Any) -> None:
        trainer: Any = self.trainer
        executor = executor_of(trainer)
        executor.watchdog.progress(f"prediction batch {batch_idx}")
        view = executor.begin(batch, (executor.layout.prediction_seed, dataloader_idx, batch_idx), dataloader_idx)
        arguments = self._build_kwargs(view, batch_idx, dataloader_idx if self.num_dataloaders > 1 else None)
        self.current_batch_indices = batch.own_indices
        if batch.shards:
            call_batch_hooks(trainer, "on_predict_batch_start", *arguments.values())
        step_arguments = self._build_step_args_from_hook_kwargs(arguments, "predict_step")
        output = call_step(trainer, "predict_step", *step_arguments)
        if batch.shards:
            call_batch_hooks(trainer, "on_predict_batch_end", output, *arguments.values())
        self.batch_progress.increment_by(1)
        writers = any(isinstance(each, BasePredictionWriter) and each.interval.on_epoch for each in trainer.callbacks)
        if self._return_predictions or (writers and batch.shards):
            everyone = [index for indices in batch.indices for index in indices]
            self.epoch_batch_indices[dataloader_idx].append(everyone if self._return_predictions else batch.own_indices)
            self._predictions[dataloader_idx].append(move_data_to_device(executor.predictions, torch.device("cpu")))
