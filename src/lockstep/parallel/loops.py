"""Lightning's loops, extended to run shards, to decide as one, and to resume exactly. Uses its private names."""

from functools import cached_property
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import BasePredictionWriter, Checkpoint
from pytorch_lightning.loops import _EvaluationLoop, _FitLoop, _PredictionLoop, _TrainingEpochLoop
from pytorch_lightning.loops.optimization.automatic import ClosureResult, _AutomaticOptimization
from pytorch_lightning.trainer import call
from pytorch_lightning.utilities import move_data_to_device
from pytorch_lightning.utilities.signature_utils import is_param_in_hook_signature
from torch.utils._pytree import tree_leaves

from lockstep.messages import UsageError, notice
from lockstep.parallel import gradients, processes
from lockstep.parallel.executor import Executor
from lockstep.parallel.logs import Results
from lockstep.parallel.shards import Batch


class Keeper(Checkpoint):
    """A callback that the loop asks to save, on all ranks, at the points from which a run resumes exactly."""

    def due(self) -> bool:
        raise NotImplementedError

    def keep(self, trainer: pl.Trainer) -> None:
        raise NotImplementedError


def install(trainer: pl.Trainer, shard_count: int) -> None:
    """The Trainer has built its loops before it meets the strategy, so they change class in place."""
    epoch_loop = trainer.fit_loop.epoch_loop
    trainer.fit_loop.__class__, epoch_loop.__class__ = FitLoop, EpochLoop
    epoch_loop.automatic_optimization.__class__ = Optimization
    trainer.predict_loop.__class__ = PredictionLoop
    metric_named: Any = trainer.lightning_module.get_submodule
    for loop in (epoch_loop, epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
        loop._results = Results(loop is epoch_loop, metric_named, shard_count)  # type: ignore[assignment]
        if loop is not epoch_loop:
            loop.__class__ = EvaluationLoop
    vars(epoch_loop).pop("takes_index", None)


def position(trainer: pl.Trainer) -> tuple[int, int]:
    return trainer.current_epoch, trainer.fit_loop.epoch_loop.batch_progress.current.ready


def optimizer_steps_next(trainer: pl.Trainer) -> bool:
    return not trainer.fit_loop.epoch_loop._should_accumulate()


def stored_seed(checkpoint: dict, default: int | None) -> int | None:
    state = checkpoint.get("loops", {}).get("fit_loop", {}).get("epoch_loop.state_dict", {})
    return state.get("lockstep", {}).get("seed", default)


def _executor(trainer: pl.Trainer) -> Executor:
    return trainer.strategy.executor  # type: ignore[attr-defined]


def _keepers(trainer: Any) -> list[Keeper]:
    return [callback for callback in trainer.callbacks if isinstance(callback, Keeper)]


def _hooks(trainer: pl.Trainer, name: str, *arguments: Any) -> Any:
    executor = _executor(trainer)
    if not executor.heard[name]:
        return None
    with executor.batch_hooks():
        call._call_callback_hooks(trainer, name, *arguments)
        return call._call_lightning_module_hook(trainer, name, *arguments)


def _keep(trainer: pl.Trainer) -> None:
    for keeper in _keepers(trainer):
        keeper.keep(trainer)


def _interrupt(number: int) -> None:
    if number:
        processes.received = 0
        raise processes.Interrupted(number)


def _agree(trainer: Any, topic: str) -> None:
    """Make what the epoch hooks logged the same on every rank, before anything acts on it."""
    group = _executor(trainer).group
    if group.size > 1:
        differing = trainer._results.agree(group.exchange(topic, trainer._results.state()))
        monitored = {getattr(each, "monitor", None) for each in (*trainer.callbacks, *trainer.lr_scheduler_configs)}
        for name in differing.keys() & monitored - trainer.strategy.warned:
            trainer.strategy.warned.add(name)
            values = ", ".join(f"{value:.6g} on rank {rank}" for rank, value in differing[name].items())
            notice(
                f"Warning: the monitored value {name} differs between ranks: {values}. All ranks act on the first. "
                "To get one device's value, log it in the step, or compute it from a metric or a list on the module."
            )


def _versions(batch: Any) -> list[tuple[torch.Tensor, int]]:
    return [(leaf, leaf._version) for leaf in tree_leaves(batch) if isinstance(leaf, torch.Tensor)]


class Optimization(_AutomaticOptimization):
    def _make_zero_grad_fn(self, batch_idx: int, optimizer: Any) -> Any:
        self.stale: list = []
        heard, zero_grad = _executor(self.trainer).heard, super()._make_zero_grad_fn(batch_idx, optimizer)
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
    before_validation: dict | None = None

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
        trainer, executor, progress = self.trainer, _executor(self.trainer), self.batch_progress
        index = self.batch_idx + 1
        executor.watchdog.progress(f"step {self.global_step} (epoch {trainer.current_epoch})")
        batch: Batch = next(data_fetcher)[0]
        progress.is_last_batch = data_fetcher.done
        view = executor.begin(batch, ("train", trainer.current_epoch, index), 0)
        progress.increment_ready()
        trainer._logger_connector.on_batch_start(view)
        self._results.rows = batch.rows
        watched = [] if batch.whole is None else _versions(view)
        response = _hooks(trainer, "on_train_batch_start", view, index)
        if any(tensor._version != version for tensor, version in watched):  # it is a copy, so the change would be lost
            raise UsageError(
                "An on_train_batch_start hook changed the batch in place, which the shards cannot see. "
                "Change it in on_after_batch_transfer or in training_step instead."
            )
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
        _hooks(trainer, "on_train_batch_end", output if batch.shards else None, view, index)
        keepers = _keepers(trainer)
        signal, due = executor.settle(f"the end of step {self.global_step}", any(each.due() for each in keepers))
        trainer._logger_connector.on_batch_end()
        progress.increment_completed()
        trainer._logger_connector.update_train_step_metrics()
        if keepers and self._run_ends() and not trainer._logger_connector.should_update_logs:
            trainer._logger_connector.log_metrics(self._results.metrics(on_step=True)["log"])  # however short the run
        self._results.rows = 0
        self._at_boundary(signal, due, bool(keepers))

    def _at_boundary(self, signal: int, due: bool, kept: bool) -> None:
        trainer, state = self.trainer, vars(self)
        trainer.should_stop |= state.pop("stop_later", False)
        if self._should_accumulate():
            if kept:  # half an accumulation cannot be saved, so a stop waits for the other half
                state["stop_later"], trainer.should_stop = trainer.should_stop, False
            return
        if signal or due:
            _keep(trainer)
        _interrupt(signal)

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        trainer = self.trainer
        wanted = super()._should_check_val_fx(data_fetcher)
        if trainer._val_check_time_interval is not None:
            wanted = _executor(trainer).group.broadcast("the time to validate", wanted)
        return wanted or (self._run_ends() and trainer.enable_validation and bool(_keepers(trainer)))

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
            _keep(self.trainer)  # before Lightning counts the epoch as finished, so that the run can go on from here

    def on_save_checkpoint(self) -> dict:
        state, executor = super().on_save_checkpoint(), _executor(self.trainer)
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


class FitLoop(_FitLoop):
    epoch_loop: EpochLoop
    epoch_progress: Any

    @property
    def done(self) -> bool:
        return not (self.epoch_loop.midway and self.epoch_loop.phase != "closed") and super().done

    def run(self) -> None:
        if self._loaded_from_state_dict:
            self._resume()
        super().run()

    def _resume(self) -> None:
        """Replace Lightning's restart logic, which repeats or skips batches, validations and plateau steps."""
        loop, epochs, batches = self.epoch_loop, self.epoch_progress, self.epoch_loop.batch_progress
        for each in (self, loop, loop.val_loop):
            each.on_iteration_done()
        loop.val_loop.batch_progress.reset_on_run()
        loaded = getattr(loop, "loaded", None) or {}
        self.trainer._logger_connector._callback_metrics.update(loaded.get("values", {}))
        loop.midway = epochs.current.started > epochs.current.processed
        if loop.midway:
            loop.phase = loaded.get("phase", "trained")
            batches.total.completed, batches.current.completed = batches.total.processed, batches.current.processed
        elif epochs.current.completed < epochs.current.processed and loop._num_ready_batches_reached():
            epochs.current.processed -= 1  # saved by an epoch-end hook, before the plateau scheduler's turn
            loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
            epochs.current.processed += 1
        for counters in (epochs.total, epochs.current):
            counters.ready = counters.started = counters.completed = counters.processed

    def on_advance_start(self) -> None:
        loop, executor = self.epoch_loop, _executor(self.trainer)
        loaded = vars(loop).pop("loaded", None)
        if loaded and not loop.midway:
            self._restore(loaded)
            loop._results.reset()
        executor.watchdog.progress(f"the start of epoch {self.trainer.current_epoch}")
        executor.reseed("epoch", self.trainer.current_epoch)
        super().on_advance_start()
        if loaded and loop.midway:  # after the hooks, which may reset what the epoch has gathered so far
            self._restore(loaded)
        executor.settle("the start of an epoch")

    def _restore(self, loaded: dict) -> None:
        _executor(self.trainer).carry.load(loaded)
        self.epoch_loop._results.restore(loaded["logs"])

    def on_run_start(self) -> None:
        super().on_run_start()
        _executor(self.trainer).settle("the start of training")

    def on_advance_end(self) -> None:
        trainer, loop, connector = self.trainer, self.epoch_loop, self.trainer._logger_connector
        whole_epoch = loop._num_ready_batches_reached()
        connector.epoch_end_reached()
        self.epoch_progress.increment_processed()
        call._call_callback_hooks(trainer, "on_train_epoch_end", monitoring_callbacks=False)
        call._call_lightning_module_hook(trainer, "on_train_epoch_end")
        _agree(trainer, "on_train_epoch_end")
        call._call_callback_hooks(trainer, "on_train_epoch_end", monitoring_callbacks=True)
        connector.on_epoch_end()
        if whole_epoch:
            loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
        loop._batches_that_stepped -= 1  # logged at the epoch's last step, not at the next one
        connector.update_train_epoch_metrics()
        loop._batches_that_stepped += 1
        self.epoch_progress.increment_completed()
        signal, _ = _executor(trainer).settle("the end of an epoch")
        if whole_epoch:
            _keep(trainer)
        _interrupt(signal)

    def _warn_if_modules_in_eval_mode(self) -> None:
        """Those that are left in eval mode are frozen on purpose."""


class EvaluationLoop(_EvaluationLoop):
    _results: Any
    samples = 0  # of the last evaluation
    values: dict[str, float]  # that it logged

    def run(self) -> Any:
        trainer, executor = self.trainer, _executor(self.trainer)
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
        executor.settle("the end of an evaluation")
        return outputs

    def on_run_start(self) -> None:
        _executor(self.trainer).watchdog.progress("the start of an evaluation")
        super().on_run_start()

    def _evaluation_step(self, batch: Any, batch_idx: int, dataloader_idx: int, dataloader_iter: Any) -> None:
        trainer, executor, progress = self.trainer, _executor(self.trainer), self.batch_progress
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
            _hooks(trainer, f"on_{stage}_batch_start", *arguments.values())
        progress.increment_started()
        step_arguments = self._build_step_args_from_hook_kwargs(arguments, f"{stage}_step")
        output = call._call_strategy_hook(trainer, f"{stage}_step", *step_arguments)
        progress.increment_processed()
        if batch.shards:
            _hooks(trainer, f"on_{stage}_batch_end", output, *arguments.values())
        signal, _ = executor.settle(f"the end of {stage} batch {batch_idx}")
        trainer._logger_connector.on_batch_end()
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
            _keep(trainer)
        _interrupt(signal)

    def _on_evaluation_epoch_end(self) -> None:
        trainer = self.trainer
        hook = "on_test_epoch_end" if trainer.testing else "on_validation_epoch_end"
        call._call_callback_hooks(trainer, hook)
        call._call_lightning_module_hook(trainer, hook)
        if not trainer.sanity_checking:
            _agree(trainer, hook)
        trainer._logger_connector.on_epoch_end()
        for values in (*self._logged_outputs, self._results.metrics(on_step=False)["callback"]):
            self.values |= {name: float(value) for name, value in values.items() if value.numel() == 1}


class PredictionLoop(_PredictionLoop):
    def on_run_start(self) -> None:
        _executor(self.trainer).watchdog.progress("the start of prediction")
        super().on_run_start()

    def _predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int, dataloader_iter: Any) -> None:
        trainer: Any = self.trainer
        executor = _executor(trainer)
        executor.watchdog.progress(f"prediction batch {batch_idx}")
        view = executor.begin(batch, ("evaluate", dataloader_idx, batch_idx), dataloader_idx)
        arguments = self._build_kwargs(view, batch_idx, dataloader_idx if self.num_dataloaders > 1 else None)
        self.current_batch_indices = batch.own_indices
        if batch.shards:
            _hooks(trainer, "on_predict_batch_start", *arguments.values())
        step_arguments = self._build_step_args_from_hook_kwargs(arguments, "predict_step")
        output = call._call_strategy_hook(trainer, "predict_step", *step_arguments)
        if batch.shards:
            _hooks(trainer, "on_predict_batch_end", output, *arguments.values())
        self.batch_progress.increment_by(1)
        writers = any(isinstance(each, BasePredictionWriter) and each.interval.on_epoch for each in trainer.callbacks)
        if self._return_predictions or (writers and batch.shards):
            everyone = [index for indices in batch.indices for index in indices]
            self.epoch_batch_indices[dataloader_idx].append(everyone if self._return_predictions else batch.own_indices)
            self._predictions[dataloader_idx].append(move_data_to_device(executor.predictions, torch.device("cpu")))
