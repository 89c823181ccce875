"""The loop over epochs, and where a resumed run enters it. See Note [Resuming]."""

from contextlib import ExitStack
from typing import Any

from lockstep.distributed import one_rank
from lockstep.lightning_api import pl
from lockstep.trainer.installed import runner_of
from lockstep.trainer.internals import call_callbacks, call_module
from lockstep.trainer.loops.epoch import EpochLoop, EpochState
from lockstep.trainer.loops.feed import Feed, FeedState, unopened
from lockstep.trainer.loops.logged_values import agree_on_logged_values, publish_to_progress_bar
from lockstep.trainer.loops.stopping import save_last, stop_if_signalled


class FitLoop(pl.loops._FitLoop):
    """Runs the epochs."""

    epoch_loop: EpochLoop
    epoch_progress: Any  # Lightning's own type lacks the counters `started` and `processed`
    feed: Feed | None = None  # once the data is set up

    @property
    def done(self) -> bool:
        """An epoch that was begun is closed, even with no step left, so that its values are logged."""
        if self.epoch_loop.resumes_midway and self.trainer.current_epoch != self.max_epochs:
            return False
        return super().done

    def run(self) -> None:
        self.setup_data()  # first, since it loads the loaders' own states only while Lightning is restarting
        if self._loaded_from_state_dict:
            self._resume()
        super().run()

    # Data

    def setup_data(self) -> None:
        self._during_setup = ExitStack()
        with self._during_setup, one_rank.loading(is_alone=False):
            super().setup_data()
        del self._during_setup

    def _load_combined_loader_states(self) -> None:
        """The last thing that `setup_data` does before it opens new loaders, and so the place to make their `Feed`."""
        super()._load_combined_loader_states()
        assert self._combined_loader is not None
        if self.feed is not None:
            self.feed.close()
        self.feed = Feed(self.trainer, self._combined_loader, self._data_source, trains=True)
        self._during_setup.enter_context(unopened(self._combined_loader))

    def feed_state(self) -> FeedState:
        """Return where the training loaders stand."""
        if self._data_fetcher is None:
            return {}
        assert self.feed is not None
        return self.feed.state(self._data_fetcher)

    def teardown(self) -> None:
        super().teardown()
        self.feed = None

    # Resuming

    def _resume(self) -> None:
        """Set the counters to the checkpoint's boundary.

        This replaces Lightning's restart logic, which repeats or skips batches, validations and plateau steps.
        """
        loop = self.epoch_loop
        epochs = self.epoch_progress
        batches = loop.batch_progress
        self.on_iteration_done()
        loop.on_iteration_done()
        loop.val_loop.on_iteration_done()
        loop.val_loop.batch_progress.reset_on_run()
        if loop.loaded:  # a checkpoint of stock Lightning's has nothing of ours
            self.trainer._logger_connector._callback_metrics.update(loop.loaded.get("values", {}))

        loop.resumes_midway = epochs.current.started > epochs.current.processed
        if loop.resumes_midway:
            loop.phase = loop.loaded.get("phase", "trained") if loop.loaded else "trained"
            batches.total.completed = batches.total.processed
            batches.current.completed = batches.current.processed
        elif epochs.current.completed < epochs.current.processed and loop._num_ready_batches_reached():
            # An epoch-end hook has saved, before the plateau scheduler's turn.
            epochs.current.processed -= 1
            loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
            epochs.current.processed += 1
        for counters in (epochs.total, epochs.current):
            counters.ready = counters.processed
            counters.started = counters.processed
            counters.completed = counters.processed

    def _restore(self, loaded: EpochState) -> None:
        """Give the module and the logs what the checkpoint's epoch had gathered."""
        runner = runner_of(self.trainer)
        runner.module_state.load(loaded)
        if runner.modes is not None and "switched" in loaded:  # else the first step finds out
            runner.modes.resume(loaded["switched"])
        self.epoch_loop._results.restore(loaded["logs"])

    # Starts and ends

    def on_run_start(self) -> None:
        super().on_run_start()
        runner_of(self.trainer).agree_on_stop_and_save("the start of training")

    def on_advance_start(self) -> None:
        """Start an epoch."""
        loop = self.epoch_loop
        runner = runner_of(self.trainer)
        loaded = loop.loaded
        loop.loaded = None
        if loaded and not loop.resumes_midway:
            assert self.feed is not None
            self._restore(loaded)
            loop._results.reset()
            self.feed.catch_up(self.trainer.current_epoch - 1, loaded.get("feed", {}))
        runner.watchdog.progress(f"the start of epoch {self.trainer.current_epoch}")
        runner.reseed("epoch", self.trainer.current_epoch)
        super().on_advance_start()
        loop.loaded = None  # a tuner in one of the hooks leaves its own behind
        if loaded and loop.resumes_midway:  # after the hooks, which may reset what the epoch has gathered so far
            self._restore(loaded)
            loop.feed_state = loaded.get("feed")
        runner.agree_on_stop_and_save("the start of an epoch")

    def on_advance_end(self) -> None:
        """End an epoch as Lightning does, but with the ranks agreeing before a callback acts on a logged value."""
        trainer = self.trainer
        loop = self.epoch_loop
        connector = trainer._logger_connector
        runner = runner_of(trainer)
        is_whole_epoch = loop._num_ready_batches_reached()
        runner.finite.raise_if_found()
        runner.before_epoch_hooks()
        publish_to_progress_bar(trainer, loop._results)
        connector.epoch_end_reached()
        self.epoch_progress.increment_processed()

        call_callbacks(trainer, "on_train_epoch_end", monitoring_callbacks=False)
        call_module(trainer, "on_train_epoch_end")
        agree_on_logged_values(trainer, "on_train_epoch_end")
        call_callbacks(trainer, "on_train_epoch_end", monitoring_callbacks=True)
        connector.on_epoch_end()

        if is_whole_epoch:
            loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
        loop._batches_that_stepped -= 1  # logged at the epoch's last step, not at the next one
        connector.update_train_epoch_metrics()
        loop._batches_that_stepped += 1
        self.epoch_progress.increment_completed()

        signal, _ = runner_of(trainer).agree_on_stop_and_save("the end of an epoch")
        if is_whole_epoch:
            save_last(trainer)
        stop_if_signalled(signal)

    def on_run_end(self) -> None:
        super().on_run_end()
        runner_of(self.trainer).after_epoch_hooks()

    def _warn_if_modules_in_eval_mode(self) -> None:
        """Lightning's warning is left out: the parts that `Modes` leaves in eval mode are frozen on purpose."""
