"""A training epoch: each batch, and the boundary after it at which a run can stop and resume."""

from functools import cached_property
from typing import Any

from pytorch_lightning.loops import _TrainingEpochLoop
from pytorch_lightning.loops.optimization.automatic import ClosureResult, _AutomaticOptimization
from pytorch_lightning.trainer import call
from pytorch_lightning.utilities.signature_utils import is_param_in_hook_signature

from lockstep.parallel import gradients
from lockstep.parallel.loops.common import call_batch_hooks, executor_of, interrupt, keep, keepers_of
from lockstep.parallel.shards import Batch


class Optimization(_AutomaticOptimization):
    def _make_zero_grad_fn(self, batch_idx: int, optimizer: Any) -> Any:
        self.stale: list = []
        heard, zero_grad = executor_of(self.trainer).heard, super()._make_zero_grad_fn(batch_idx, optimizer)
        if zero_grad is None or heard["on_before_zero_grad"] or heard["optimizer_zero_grad"]:
            return zero_grad
        self.stale = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        return None

    def _training_step(self, kwargs: Any) -> ClosureResult:
        gradients.take(self.stale)  # now: Lightning would drop the old gradients only once the new ones exist
        # Unlike Lightning's, this lets a distributed step return None: the ranks skip it together.
        output = call._call_strategy_hook(self.trainer, "training_step", *kwargs.values())
        return ClosureResult.from_training_step_output(output, self.trainer.accumulate_grad_batches)


class EpochLoop(_TrainingEpochLoop):
    trainer: Any
    _results: Any
    batch_progress: Any
    # How far the last batch has got: "trained", then "validated", then "closed".
    phase = "closed"
    midway = False  # resuming inside an epoch
    stop_later = False
    before_validation: dict | None = None
    loaded: dict | None = None  # our part of the checkpoint, until the run has taken it over

    @cached_property
    def takes_index(self) -> bool:
        return is_param_in_hook_signature(self.trainer.lightning_module.training_step, "batch_idx", min_args=2)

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
        if trainer.strategy.may_skip_epoch and -1 in executor.group.exchange("on_train_batch_start", response):
            progress.increment_by(0, is_last_batch=True)
            progress.increment_processed()
            self.update_lr_schedulers("epoch", update_plateau_schedulers=False)
            executor.settle("the end of a shortened epoch")
            raise StopIteration
        progress.increment_started()
        arguments: Any = {"batch": view, "batch_idx": index} if self.takes_index else {"batch": view}
        output = self.automatic_optimization.run(trainer.optimizers[0], index, arguments)
        progress.increment_processed()
        self.update_lr_schedulers("step", update_plateau_schedulers=False)
        if self._num_ready_batches_reached():
            self.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        self.phase = "trained"
        call_batch_hooks(trainer, "on_train_batch_end", output if batch.shards else None, view, index)
        keepers = keepers_of(trainer)
        signal, due = executor.settle(f"the end of step {self.global_step}", any(each.due() for each in keepers))
        trainer._logger_connector.on_batch_end()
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
        }
        return state

    def on_load_checkpoint(self, state_dict: dict) -> None:
        super().on_load_checkpoint(state_dict)
        self.loaded = state_dict.get("lockstep")
