"""A training epoch: each batch, and the boundary after it at which a run can stop and resume."""

from typing import Any

from pytorch_lightning.loops import _TrainingEpochLoop
from pytorch_lightning.utilities.model_helpers import is_overridden
from pytorch_lightning.utilities.signature_utils import is_param_in_hook_signature

from lockstep.batches.shards import Batch
from lockstep.trainer.loops.common import call_batch_hooks, executor_of, interrupt, keep, keepers_of, publish


class EpochLoop(_TrainingEpochLoop):
    trainer: Any
    _results: Any
    batch_progress: Any
    automatic_optimization: Any
    # How far the last batch has got: "trained", then "validated", then "closed".
    phase = "closed"
    midway = False  # resuming inside an epoch
    stop_later = False
    before_validation: dict | None = None
    loaded: dict | None = None  # our part of the checkpoint, until the run has taken it over

    def on_run_start(self, data_fetcher: Any) -> None:
        super().on_run_start(data_fetcher)
        module = self.trainer.lightning_module
        self._takes_index = is_param_in_hook_signature(module.training_step, "batch_idx", min_args=2)
        self._may_skip_epoch = is_overridden("on_train_batch_start", module)
        self.automatic_optimization.prepare()

    @property
    def done(self) -> bool:
        return self.phase == "closed" and super().done

    def reset(self) -> None:
        if not self.midway:
            super().reset()
        self.midway = False

    def advance(self, data_fetcher: Any) -> None:
        if self.phase != "closed":  # resumed between a batch and its validation
            self._skip_next_val = self.phase == "validated"
            return
        trainer, executor, progress = self.trainer, executor_of(self.trainer), self.batch_progress
        index = self.batch_idx + 1
        executor.watchdog.progress(f"step {self.global_step} (epoch {trainer.current_epoch})")
        batch: Batch = next(data_fetcher)[0]
        progress.is_last_batch = data_fetcher.done
        view = executor.begin(batch, ("train", trainer.current_epoch, index), 0)
        progress.increment_ready()
        trainer._logger_connector.on_batch_start(view)
        self._results.rows = batch.rows
        response = call_batch_hooks(trainer, "on_train_batch_start", view, index)
        if self._may_skip_epoch and -1 in executor.group.exchange("on_train_batch_start", response):
            progress.increment_by(0, is_last_batch=True)
            progress.increment_processed()
            self.update_lr_schedulers("epoch", update_plateau_schedulers=False)
            executor.agree_on_stop_and_save("the end of a shortened epoch")
            raise StopIteration
        progress.increment_started()
        arguments: Any = {"batch": view, "batch_idx": index} if self._takes_index else {"batch": view}
        if trainer.lightning_module.automatic_optimization:
            output = self.automatic_optimization.run(trainer.optimizers[0], index, arguments)
        else:
            output = self.manual_optimization.run(arguments)
        progress.increment_processed()
        self.update_lr_schedulers("step", update_plateau_schedulers=False)
        if self._num_ready_batches_reached():
            self.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        self.phase = "trained"
        call_batch_hooks(trainer, "on_train_batch_end", output if batch.shards else None, view, index)
        keepers = keepers_of(trainer)
        signal, due = executor.agree_on_stop_and_save(
            f"the end of step {self.global_step}", any(each.due() for each in keepers)
        )
        publish(trainer, self._results)
        progress.increment_completed()
        trainer._logger_connector.update_train_step_metrics()
        if keepers and self._run_ends() and not trainer._logger_connector.should_update_logs:
            trainer._logger_connector.log_metrics(self._results.metrics(on_step=True)["log"])  # however short the run
        self._results.rows = 0
        self._at_boundary(signal, due, bool(keepers))

    def _at_boundary(self, signal: int, due: bool, kept: bool) -> None:
        trainer = self.trainer
        trainer.should_stop, self.stop_later = trainer.should_stop or self.stop_later, False
        if self._should_accumulate():
            if kept:  # half an accumulation cannot be saved, so a stop waits for the other half
                self.stop_later, trainer.should_stop = trainer.should_stop, False
            return
        if signal or due:
            keep(trainer)
        interrupt(signal)

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        trainer = self.trainer
        once_an_epoch = trainer.check_val_every_n_epoch and trainer.val_check_batch == trainer.num_training_batches
        if once_an_epoch and not (self._num_ready_batches_reached() or self._run_ends()):
            return False  # Lightning would first inspect the module, at every step
        wanted = super()._should_check_val_fx(data_fetcher)
        if trainer._val_check_time_interval is not None:
            wanted = executor_of(trainer).group.broadcast("the time to validate", wanted)
        return wanted or (self._run_ends() and trainer.enable_validation and bool(keepers_of(trainer)))

    def _run_ends(self) -> bool:
        trainer = self.trainer
        last_epoch = self._num_ready_batches_reached() and trainer.current_epoch + 1 == trainer.max_epochs
        stopped = trainer.should_stop and trainer.fit_loop._can_stop_early
        return last_epoch or stopped or 0 <= self.max_steps <= self.global_step

    def on_advance_end(self, data_fetcher: Any) -> None:
        self.phase = "validated"  # as seen by whatever saves at the validation's end
        super().on_advance_end(data_fetcher)
        self.phase, self.before_validation = "closed", None
        if self._run_ends() and not self._num_ready_batches_reached():
            keep(self.trainer)  # before Lightning counts the epoch as finished, so that the run can go on from here

    def on_save_checkpoint(self) -> dict:
        state, executor = super().on_save_checkpoint(), executor_of(self.trainer)
        if self.trainer.state.fn != "fit" or self.trainer.state.finished:
            return state
        interrupted = self.phase == "trained" and self.before_validation
        state["lockstep"] = executor.carry.for_checkpoint(interrupted or executor.carry.capture()) | {
            "phase": self.phase,
            "logs": self._results.state(),
            "values": dict(self.trainer._logger_connector._callback_metrics),
            "seed": executor.layout.seed,
            "runner": executor.state(),
        }
        return state

    def on_load_checkpoint(self, state_dict: dict) -> None:
        super().on_load_checkpoint(state_dict)
        self.loaded = state_dict.get("lockstep")
