"""Validation and test."""

from typing import Any

from lockstep.batches.loaders.collation import host_generators_kept
from lockstep.distributed import one_rank
from lockstep.lightning_api import pl
from lockstep.trainer.checkpointing.swaps import Swaps
from lockstep.trainer.loops import common
from lockstep.trainer.loops.common import agree, interrupt, keep, keepers_of, runner_of
from lockstep.trainer.step.feed import Feed, unopened


class FedLoop:
    """What evaluation and prediction do alike: their fetcher reads a `Feed` instead of the user's loaders."""

    trainer: Any
    _combined_loader: Any
    _data_fetcher: Any
    feed: Any = None

    def setup_data(self) -> None:
        with one_rank.loading(is_alone=False):
            super().setup_data()  # type: ignore[misc]

    def reset(self) -> None:
        trainer, combined = self.trainer, self._combined_loader
        if self.feed is None or self.feed.combined is not combined:
            if self.feed is not None:
                self.feed.close()
            self.feed = Feed(self, trains=False)
        with unopened(combined):
            super().reset()  # type: ignore[misc]
        runner_of(trainer).uses.clear()
        with host_generators_kept():  # a stream's first batch is read now, and hooks follow
            self.feed.start(self._data_fetcher)

    def teardown(self) -> None:
        super().teardown()  # type: ignore[misc]
        self.feed = None


class EvaluationLoop(FedLoop, pl.loops._EvaluationLoop):
    """One validation, sanity check or test."""

    _results: Any
    samples = 0  # of the last evaluation
    values: dict[str, float]  # that it logged
    _swaps: Swaps | None = None  # of a validation that a stop signal may cut short, to save

    def run(self) -> Any:
        trainer, runner = self.trainer, runner_of(self.trainer)
        self.samples, self.values = 0, {}
        runner.before_epoch_hooks()
        if trainer.sanity_checking:
            untouched = runner.carry.snapshot()
            outputs = super().run()
            runner.carry.undo(untouched)
            return outputs
        if trainer.state.fn == "fit":
            loop: Any = trainer.fit_loop.epoch_loop
            loop.before_validation = runner.carry.capture()
            self._swaps = Swaps(trainer) if keepers_of(trainer) else None
        outputs = super().run()
        runner.agree_on_stop_and_save("the end of an evaluation")
        return outputs

    def on_run_start(self) -> None:
        runner_of(self.trainer).watchdog.progress("the start of an evaluation")
        super().on_run_start()

    def on_run_end(self) -> Any:
        runner_of(self.trainer).before_epoch_hooks()
        return super().on_run_end()

    def _evaluation_step(self, batch: Any, batch_idx: int, dataloader_idx: int, dataloader_iter: Any) -> None:
        trainer, runner = self.trainer, runner_of(self.trainer)
        stage = "test" if trainer.testing else "validation"
        runner.watchdog.progress(f"{stage} batch {batch_idx}", is_batch=True)
        with runner.expect(("evaluate", dataloader_idx, batch_idx), dataloader_idx, self._data_fetcher):
            super()._evaluation_step(batch, batch_idx, dataloader_idx, dataloader_iter)
        self.samples += runner.batch.rows
        signal, _ = runner.end_batch(f"the end of {stage} batch {batch_idx}")
        if signal and trainer.state.fn == "fit" and not trainer.sanity_checking:
            loop: Any = trainer.fit_loop.epoch_loop
            if loop._should_accumulate() or (self._swaps and not self._swaps.undo()):
                return
            loop.phase = "trained"  # a long validation would outlast the grace period, so it is done again later
            keep(trainer)
        interrupt(signal)

    def _store_dataloader_outputs(self) -> None:
        common.publish_to_progress_bar(self.trainer, self._results)
        super()._store_dataloader_outputs()

    def _on_evaluation_epoch_end(self) -> None:
        trainer = self.trainer
        super()._on_evaluation_epoch_end()
        if not trainer.sanity_checking:
            agree(trainer, "on_test_epoch_end" if trainer.testing else "on_validation_epoch_end")
            trainer._logger_connector.on_epoch_end()  # again, with the values that were agreed
        for values in (*self._logged_outputs, self._results.metrics(on_step=False)["callback"]):
            self.values |= {name: float(value) for name, value in values.items() if value.numel() == 1}
