"""Validation and test."""

from collections.abc import Iterator

from torch import Tensor

from lockstep.batches.randomness import host_generators_kept
from lockstep.distributed import one_rank
from lockstep.lightning_api import pl
from lockstep.trainer.checkpointing.swaps import Swaps
from lockstep.trainer.installed import fit_loop_of, runner_of
from lockstep.trainer.internals import DataSource, Fetcher
from lockstep.trainer.loops.feed import Feed, unopened
from lockstep.trainer.loops.logged_values import agree_on_logged_values, publish_to_progress_bar
from lockstep.trainer.loops.stopping import resumable_checkpoints, save_last, stop_if_signalled
from lockstep.trainer.results import Results
from lockstep.trainer.step.runner import BatchEnd, Opened


class FedLoop:
    """A mixin for evaluation and prediction, whose fetcher reads a `Feed` instead of the user's loaders."""

    trainer: pl.Trainer
    _combined_loader: pl.utilities.CombinedLoader | None
    _data_source: DataSource
    _data_fetcher: Fetcher | None
    feed: Feed | None = None  # once the loop has run

    def setup_data(self) -> None:
        with one_rank.loading(is_alone=False):
            super().setup_data()  # type: ignore[misc]

    def reset(self) -> None:
        combined = self._combined_loader
        assert combined is not None
        if self.feed is None or self.feed.combined is not combined:
            if self.feed is not None:
                self.feed.close()
            self.feed = Feed(self.trainer, combined, self._data_source, trains=False)
        with unopened(combined):
            super().reset()  # type: ignore[misc]
        runner_of(self.trainer).hook_uses.clear()  # a tuner, for one, swaps the callbacks
        assert self._data_fetcher is not None
        with host_generators_kept():  # a stream's first batch is read now, and hooks follow
            self.feed.start(self._data_fetcher)

    def teardown(self) -> None:
        super().teardown()  # type: ignore[misc]
        self.feed = None


class EvaluationLoop(FedLoop, pl.loops._EvaluationLoop):
    """One validation, sanity check or test."""

    _results: Results  # type: ignore[assignment]
    samples = 0  # of the last evaluation
    values: dict[str, float]  # that it logged
    _swaps: Swaps | None = None  # of a validation that a stop signal may cut short, to save

    def run(self) -> list[dict[str, Tensor]]:
        trainer = self.trainer
        runner = runner_of(trainer)
        self.samples = 0
        self.values = {}
        runner.before_epoch_hooks()
        if trainer.sanity_checking:
            untouched = runner.module_state.snapshot()
            outputs = super().run()
            runner.module_state.undo(untouched)
            return outputs
        if trainer.state.fn == "fit":
            fit_loop_of(trainer).epoch_loop.before_validation = runner.module_state.capture()
            self._swaps = Swaps(trainer) if resumable_checkpoints(trainer) else None
        outputs = super().run()
        runner.agree_on_stop_and_save("the end of an evaluation")
        return outputs

    def on_run_start(self) -> None:
        runner_of(self.trainer).watchdog.progress("the start of an evaluation")
        super().on_run_start()

    def on_run_end(self) -> list[dict[str, Tensor]]:
        runner_of(self.trainer).before_epoch_hooks()
        return super().on_run_end()

    def _evaluation_step(
        self, batch: object, batch_idx: int, dataloader_idx: int, dataloader_iter: Iterator[object] | None
    ) -> None:
        """Evaluate one batch. See Note [The life of a batch]."""
        runner = runner_of(self.trainer)
        stage = "test" if self.trainer.testing else "validation"
        lightnings_step = super()._evaluation_step

        def evaluate(opened: Opened) -> BatchEnd:
            lightnings_step(opened.take(), batch_idx, dataloader_idx, dataloader_iter)
            return BatchEnd(f"the end of {stage} batch {batch_idx}")

        runner.watchdog.progress(f"{stage} batch {batch_idx}", is_batch=True)
        decision = runner.run_batch(("evaluate", dataloader_idx, batch_idx), dataloader_idx, batch, evaluate)
        self.samples += runner.batch.rows
        if decision.signal:
            self._stop(decision.signal)

    def _stop(self, signal: int) -> None:
        """Act on a stop signal. If training cannot be saved here, the signal waits for the next boundary."""
        trainer = self.trainer
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            epoch_loop = fit_loop_of(trainer).epoch_loop
            if epoch_loop._should_accumulate():
                return
            if self._swaps is not None and not self._swaps.undo():
                return
            epoch_loop.phase = "trained"  # a long validation would outlast the grace period, so it is done again later
            save_last(trainer)
        stop_if_signalled(signal)

    def _store_dataloader_outputs(self) -> None:
        publish_to_progress_bar(self.trainer, self._results)
        super()._store_dataloader_outputs()

    def _on_evaluation_epoch_end(self) -> None:
        trainer = self.trainer
        super()._on_evaluation_epoch_end()
        if not trainer.sanity_checking:
            agree_on_logged_values(trainer, "on_test_epoch_end" if trainer.testing else "on_validation_epoch_end")
            trainer._logger_connector.on_epoch_end()  # again, with the values that were agreed
        for values in (*self._logged_outputs, self._results.metrics(on_step=False)["callback"]):
            self.values |= {name: float(value) for name, value in values.items() if value.numel() == 1}
