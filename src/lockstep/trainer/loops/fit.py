"""The loop over epochs, and where a resumed run enters it."""

from contextlib import ExitStack
from typing import Any

from lockstep.distributed import one_rank
from lockstep.lightning_api import pl
from lockstep.trainer.internals import call_callbacks, call_module
from lockstep.trainer.loops.common import agree, interrupt, keep, publish_to_progress_bar, runner_of
from lockstep.trainer.loops.epoch import EpochLoop
from lockstep.trainer.step.feed import Feed, unopened


class FitLoop(pl.loops._FitLoop):
    """Runs the epochs. See Note [Resuming] in `EpochLoop`."""

    feed: Any = None
    epoch_loop: EpochLoop
    epoch_progress: Any

    @property
    def done(self) -> bool:
        """An epoch that was begun is closed, even with no step left, so that its values are logged."""
        to_close = self.epoch_loop.midway and self.trainer.current_epoch != self.max_epochs
        return not to_close and super().done

    def run(self) -> None:
        self.setup_data()  # first, since it loads the loaders' own states only while Lightning is restarting
        if self._loaded_from_state_dict:
            self._resume()
        super().run()

    def setup_data(self) -> None:
        with ExitStack() as self._setting_up, one_rank.loading(is_alone=False):
            super().setup_data()
        del self._setting_up

    def _load_combined_loader_states(self) -> None:
        """The last thing that `setup_data` does before it opens new loaders."""
        super()._load_combined_loader_states()
        if self.feed is not None:
            self.feed.close()
        self.feed = Feed(self, trains=True)
        self._setting_up.enter_context(unopened(self._combined_loader))

    def teardown(self) -> None:
        super().teardown()
        self.feed = None

    def _resume(self) -> None:
        """Replace Lightning's restart logic, which repeats or skips batches, validations and plateau steps."""
        loop, epochs, batches = self.epoch_loop, self.epoch_progress, self.epoch_loop.batch_progress
        for each in (self, loop, loop.val_loop):
            each.on_iteration_done()
        loop.val_loop.batch_progress.reset_on_run()
        loaded = loop.loaded or {}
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
        loop, runner = self.epoch_loop, runner_of(self.trainer)
        loaded, loop.loaded = loop.loaded, None
        if loaded and not loop.midway:
            self._restore(loaded)
            loop._results.reset()
            self.feed.catch_up(self.trainer.current_epoch - 1, loaded.get("feed", {}))
        runner.watchdog.progress(f"the start of epoch {self.trainer.current_epoch}")
        runner.reseed("epoch", self.trainer.current_epoch)
        super().on_advance_start()
        loop.loaded = None  # a tuner in one of the hooks leaves its own behind
        if loaded and loop.midway:  # after the hooks, which may reset what the epoch has gathered so far
            self._restore(loaded)
            loop.feed_state = loaded.get("feed")
        runner.agree_on_stop_and_save("the start of an epoch")

    def _restore(self, loaded: dict) -> None:
        runner = runner_of(self.trainer)
        runner.carry.load(loaded)
        if runner.modes is not None and "switched" in loaded:  # else the first step finds out
            runner.modes.resume(loaded["switched"])
        self.epoch_loop._results.restore(loaded["logs"])

    def on_run_start(self) -> None:
        super().on_run_start()
        runner_of(self.trainer).agree_on_stop_and_save("the start of training")

    def on_advance_end(self) -> None:
        trainer, loop, connector = self.trainer, self.epoch_loop, self.trainer._logger_connector
        whole_epoch = loop._num_ready_batches_reached()
        runner_of(trainer).check_finite()
        runner_of(trainer).before_epoch_hooks()
        publish_to_progress_bar(trainer, loop._results)
        connector.epoch_end_reached()
        self.epoch_progress.increment_processed()
        call_callbacks(trainer, "on_train_epoch_end", monitoring_callbacks=False)
        call_module(trainer, "on_train_epoch_end")
        agree(trainer, "on_train_epoch_end")
        call_callbacks(trainer, "on_train_epoch_end", monitoring_callbacks=True)
        connector.on_epoch_end()
        if whole_epoch:
            loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
        loop._batches_that_stepped -= 1  # logged at the epoch's last step, not at the next one
        connector.update_train_epoch_metrics()
        loop._batches_that_stepped += 1
        self.epoch_progress.increment_completed()
        signal, _ = runner_of(trainer).agree_on_stop_and_save("the end of an epoch")
        if whole_epoch:
            keep(trainer)
        interrupt(signal)

    def on_run_end(self) -> None:
        super().on_run_end()
        runner_of(self.trainer).after_epoch_hooks()

    def _warn_if_modules_in_eval_mode(self) -> None:
        """Those that are left in eval mode are frozen on purpose."""
