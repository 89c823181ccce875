"""A training epoch: each batch, and the boundary after it at which a run can stop and resume."""

from typing import Any

from lockstep.lightning_api import pl
from lockstep.trainer.loops import common
from lockstep.trainer.loops.common import interrupt, keep, keepers_of, runner_of


class EpochLoop(pl.loops._TrainingEpochLoop):
    """Runs the training batches of one epoch.

    Note [Resuming]: a checkpoint is written at a boundary between batches, and says how far the last batch has got
    (`phase`), where each loader stands, and what the epoch has gathered in logs, metrics and attributes. Random numbers
    need no saving, since each batch is seeded by its epoch and number. `FitLoop` enters the epoch at that boundary.
    """

    trainer: Any
    _results: Any
    batch_progress: Any
    val_loop: Any
    # How far the last batch has got: "trained", then "validated", then "closed".
    phase = "closed"
    midway = False  # resuming inside an epoch
    stop_later = False
    before_validation: dict | None = None
    feed_state: dict | None = None  # where a resumed epoch's loaders stood
    loaded: dict | None = None  # our part of the checkpoint, until the run has taken it over

    def on_run_start(self, data_fetcher: Any) -> None:
        trainer = self.trainer
        data_fetcher._start_profiler, data_fetcher._stop_profiler = self._on_before_fetch, self._on_after_fetch
        state, self.feed_state = self.feed_state, None
        trainer.fit_loop.feed.start(data_fetcher, trainer.current_epoch, self.batch_progress.current.ready, state)
        runner_of(trainer).uses.clear()  # a tuner, for one, swaps the callbacks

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
        trainer, runner, connector = self.trainer, runner_of(self.trainer), self.trainer._logger_connector
        runner.watchdog.progress(f"step {self.global_step} (epoch {trainer.current_epoch})", is_batch=True)
        try:
            with runner.expect(("train", trainer.current_epoch, self.batch_idx + 1), 0, data_fetcher):
                super().advance(data_fetcher)
        except StopIteration:
            if self._is_in_batch:  # `on_train_batch_start` has returned -1
                runner.end_batch("the end of a shortened epoch")
            raise
        self.phase, is_logged, keepers = "trained", connector.should_update_logs, keepers_of(trainer)
        due = any(each.due() for each in keepers)
        signal, due = runner.end_batch(f"the end of step {self.global_step}", due)
        if keepers and self._run_ends():
            runner.check_finite()
            if not is_logged:  # however short the run
                connector.log_metrics(self._results.metrics(on_step=True)["log"])
        self._at_boundary(signal, due, bool(keepers))

    @property
    def _is_in_batch(self) -> bool:
        return self.batch_progress.current.processed > self.batch_progress.current.completed

    def _broadcast_sigterm_tensor(self) -> None:
        """This would wait for the GPU at every step. The ranks agree on signals at the end of a batch."""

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
            wanted = runner_of(trainer).group.broadcast("the time to validate", wanted)
        wanted = wanted or (self._run_ends() and trainer.enable_validation and bool(keepers_of(trainer)))
        if wanted:
            runner_of(trainer).check_finite()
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
        runner = getattr(self.trainer.strategy, "runner", None)
        if self.trainer.state.fn != "fit" or self.trainer.state.finished or runner is None:
            return state
        if self.loaded is not None:  # the resumed run has not yet taken it over
            return state | {"lockstep": self.loaded}
        fetcher = fit_loop._data_fetcher
        phase = "trained" if self._is_in_batch else self.phase  # an end hook is saving
        interrupted = phase == "trained" and self.before_validation
        carried = interrupted or runner.carry.capture()
        if phase == "validated":  # Lightning resets the metrics that validation logged, after its last hook
            logged = tuple(f"{key.metric}." for key, _ in self.val_loop._results if key.metric)
            carried["metrics"] = {
                name: held for name, held in carried["metrics"].items() if not f"{name}.".startswith(logged)
            }
        state["lockstep"] = runner.carry.for_checkpoint(carried) | {
            "phase": phase,
            "logs": self._results.state(),
            "values": dict(self.trainer._logger_connector._callback_metrics),
            "seed": runner.layout.seed,
            "switched": runner.modes.switched(),
            "feed": fit_loop.feed.state(fetcher) if fetcher is not None else {},
        }
        return state

    def on_load_checkpoint(self, state_dict: dict) -> None:
        super().on_load_checkpoint(state_dict)
        self.loaded = state_dict.get("lockstep")
