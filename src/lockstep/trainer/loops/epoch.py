"""A training epoch: each batch, and the boundary after it at which a run can stop and resume."""

from typing import Any

from lockstep.batches.collation import Batch
from lockstep.lightning_api import pl
from lockstep.trainer import hooks, internals
from lockstep.trainer.loops import common
from lockstep.trainer.loops.common import call_batch_hooks, executor_of, interrupt, keep, keepers_of


class EpochLoop(pl.loops._TrainingEpochLoop):
    """Runs the training batches of one epoch.

    Note [Resuming]: a checkpoint is written at a boundary between batches, and says how far the last batch has got
    (`phase`), where each loader stands, and what the epoch has gathered in logs, metrics and attributes. Random numbers
    need no saving, since each batch is seeded by its epoch and number. `FitLoop` enters the epoch at that boundary.
    """

    trainer: Any
    _results: Any
    batch_progress: Any
    automatic_optimization: Any
    val_loop: Any
    # How far the last batch has got: "trained", then "validated", then "closed".
    phase = "closed"
    midway = False  # resuming inside an epoch
    stop_later = False
    before_validation: dict | None = None
    feed_state: dict | None = None  # where a resumed epoch's loaders stood
    loaded: dict | None = None  # our part of the checkpoint, until the run has taken it over

    def on_run_start(self, data_fetcher: Any) -> None:
        trainer, module = self.trainer, self.trainer.lightning_module
        data_fetcher._start_profiler, data_fetcher._stop_profiler = self._on_before_fetch, self._on_after_fetch
        state, self.feed_state = self.feed_state, None
        trainer.fit_loop.feed.start(data_fetcher, trainer.current_epoch, self.batch_progress.current.ready, state)
        executor_of(trainer).listeners.clear()  # a tuner, for one, swaps the callbacks
        self._takes_index = internals.has_parameter(module.training_step, "batch_idx", min_args=2)
        self._may_skip_epoch = hooks.overrides(module, "on_train_batch_start")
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
        trainer, executor, connector = self.trainer, executor_of(self.trainer), self.trainer._logger_connector
        key = ("train", trainer.current_epoch, self.batch_idx + 1)
        executor.watchdog.progress(f"step {self.global_step} (epoch {trainer.current_epoch})")
        if internals.takes_iterator(data_fetcher):
            executor.begin(common.iterator_as_batch(next(data_fetcher)), key, 0)
            self._results.rows = 1
            super().advance(data_fetcher)
            self._results.batch = None
            executor.end_step()
            self.phase = "trained"
        else:
            batch: Batch = next(data_fetcher)[0]
            self.batch_progress.is_last_batch = data_fetcher.done
            self._train_on(batch, key)
        keepers = keepers_of(trainer)
        due = any(each.due() for each in keepers)
        signal, due = executor.end_batch(f"the end of step {self.global_step}", "on_train_batch_end", due)
        if not internals.takes_iterator(data_fetcher):
            common.publish(trainer, self._results)
            self.batch_progress.increment_completed()
            if connector.should_update_logs and (trainer.loggers or executor.group.size > 1):  # rank 0 may log alone
                executor.check_finite()
            connector.update_train_step_metrics()
        if keepers and self._run_ends() and not connector.should_update_logs:
            executor.check_finite()
            connector.log_metrics(self._results.metrics(on_step=True)["log"])  # however short the run
        self._results.rows = 0
        self._at_boundary(signal, due, bool(keepers))

    def _train_on(self, batch: Batch, key: tuple) -> None:
        """The hooks, the step and the schedulers."""
        trainer, executor, progress = self.trainer, executor_of(self.trainer), self.batch_progress
        data = executor.begin(batch, key, 0)
        progress.increment_ready()
        trainer._logger_connector.on_batch_start(None)
        self._results.rows, index, output = batch.rows, self.batch_idx, None
        shortened = False
        if data is None:
            self._warning_cache.warn("train_dataloader yielded None, so that batch is skipped.")
        else:
            response = call_batch_hooks(trainer, "on_train_batch_start", data, index)
            shortened = self._may_skip_epoch and -1 in executor.group.exchange("on_train_batch_start", response)
            if shortened:
                progress.increment_by(0, is_last_batch=True)
            else:
                progress.increment_started()
                data = executor.for_step(data, "on_train_batch_start")
                output = self._optimize({"batch": data, "batch_idx": index} if self._takes_index else {"batch": data})
        progress.increment_processed()
        self.update_lr_schedulers("step", update_plateau_schedulers=False)
        if self._num_ready_batches_reached():
            self.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        if shortened:
            del data
            executor.end_batch("the end of a shortened epoch", "on_train_batch_start")
            self._results.rows = 0
            raise StopIteration
        self.phase = "trained"
        call_batch_hooks(trainer, "on_train_batch_end", output, data, index)

    def _optimize(self, arguments: Any) -> Any:
        trainer = self.trainer
        with trainer.profiler.profile("run_training_batch"):
            if trainer.lightning_module.automatic_optimization:
                output = self.automatic_optimization.run(trainer.optimizers[0], self.batch_idx, arguments)
            else:
                output = self.manual_optimization.run(arguments)
        executor_of(trainer).end_step()
        return output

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
        wanted = wanted or (self._run_ends() and trainer.enable_validation and bool(keepers_of(trainer)))
        if wanted:
            executor_of(trainer).check_finite()
            common.publish_to_progress_bar(trainer, self._results)
        return wanted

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
        state, fit_loop = super().on_save_checkpoint(), self.trainer.fit_loop
        executor = getattr(self.trainer.strategy, "executor", None)
        if self.trainer.state.fn != "fit" or self.trainer.state.finished or executor is None:
            return state
        if self.loaded is not None:  # the resumed run has not yet taken it over
            return state | {"lockstep": self.loaded}
        fetcher = fit_loop._data_fetcher
        interrupted = self.phase == "trained" and self.before_validation
        carried = interrupted or executor.carry.capture()
        if self.phase == "validated":  # Lightning resets the metrics that validation logged, after its last hook
            logged = tuple(f"{key.metric}." for key, _ in self.val_loop._results if key.metric)
            carried["metrics"] = {
                name: held for name, held in carried["metrics"].items() if not f"{name}.".startswith(logged)
            }
        state["lockstep"] = executor.carry.for_checkpoint(carried) | {
            "phase": self.phase,
            "logs": self._results.state(),
            "values": dict(self.trainer._logger_connector._callback_metrics),
            "seed": executor.layout.seed,
            "feed": fit_loop.feed.state(fetcher) if fetcher is not None else {},
        }
        return state

    def on_load_checkpoint(self, state_dict: dict) -> None:
        super().on_load_checkpoint(state_dict)
        self.loaded = state_dict.get("lockstep")
