"""A training epoch: each batch, and the boundary after it at which a run can stop and resume.

Note [Resuming]
A checkpoint is written at a boundary between batches. It says how far the last batch has got (`phase`), where each
loader stands, and what the epoch has gathered in logs, metrics and attributes. Random numbers need no saving, since
each batch is seeded by its epoch and number. `FitLoop` enters the epoch at that boundary.
"""

from typing import Any, Literal, NotRequired

from torch import Tensor

from lockstep.lightning_api import pl
from lockstep.trainer import internals
from lockstep.trainer.checkpointing.resume_state import Captured, StoredState
from lockstep.trainer.installed import fit_loop_of, runner_of
from lockstep.trainer.internals import Fetcher
from lockstep.trainer.loops.evaluation import EvaluationLoop
from lockstep.trainer.loops.feed import FeedState
from lockstep.trainer.loops.logged_values import publish_to_progress_bar
from lockstep.trainer.loops.stopping import resumable_checkpoints, save_last, stop_if_signalled
from lockstep.trainer.results import Results, StoredTally
from lockstep.trainer.step.runner import BatchEnd, Decision, Opened

# How far the last batch has got. A validation may follow its training, and then Lightning counts it as done.
Phase = Literal["trained", "validated", "closed"]


class EpochState(StoredState):
    """What `EpochLoop` adds to a checkpoint, beside what steps have gathered on the module."""

    phase: Phase
    logs: list[StoredTally]
    values: dict[str, Tensor]  # the Trainer's `callback_metrics`
    seed: int
    switched: NotRequired[list[str]]  # see `Modes.switched`
    feed: FeedState


class _OpenedFetcher(Fetcher):
    """Stands for the fetcher in Lightning's `advance`, which fetches by itself, and gives it the batch that is open."""

    def __init__(self, opened: Opened, is_last: bool) -> None:
        self._opened = opened
        self.done = is_last

    def __next__(self) -> tuple[object, int, int]:
        return self._opened.take(), 0, 0  # training ignores the batch's and the loader's index


class EpochLoop(pl.loops._TrainingEpochLoop):
    """Runs the training batches of one epoch."""

    _results: Results  # type: ignore[assignment]
    val_loop: EvaluationLoop
    batch_progress: Any  # Lightning's own type lacks the counters `started` and `processed`

    # These have defaults here, since `loops.install` calls no `__init__`.
    phase: Phase = "closed"
    resumes_midway = False  # the run is resuming inside an epoch
    before_validation: Captured | None = None  # the module's state, for a validation that is cut short and done again
    feed_state: FeedState | None = None  # where a resumed epoch's loaders stood
    loaded: EpochState | None = None  # our part of the checkpoint, until the run has taken it over
    _stop_is_postponed = False
    _step_was_logged = False

    @property
    def done(self) -> bool:
        return self.phase == "closed" and super().done

    def reset(self) -> None:
        if not self.resumes_midway:
            super().reset()
        self.resumes_midway = False

    def on_run_start(self, data_fetcher: Fetcher) -> None:
        trainer = self.trainer
        data_fetcher._start_profiler = self._on_before_fetch
        data_fetcher._stop_profiler = self._on_after_fetch
        feed = fit_loop_of(trainer).feed
        assert feed is not None
        feed_state = self.feed_state
        self.feed_state = None
        feed.start(data_fetcher, trainer.current_epoch, self.batch_progress.current.ready, feed_state)
        runner_of(trainer).hook_uses.clear()  # a tuner, for one, swaps the callbacks

    def advance(self, data_fetcher: Fetcher) -> None:
        """Train on one batch. See Note [The life of a batch]."""
        if self.phase != "closed":  # resumed between a batch and its validation
            self._skip_next_val = self.phase == "validated"
            return
        if self.restarting:  # a tuner in a hook has loaded a checkpoint, and Lightning might drop the fetched batch
            self.restarting = False
        trainer = self.trainer
        runner = runner_of(trainer)
        checkpoints = resumable_checkpoints(trainer)
        lightnings_advance = super().advance
        step_fetches = internals.takes_iterator(data_fetcher)

        def train(opened: Opened) -> BatchEnd:
            try:
                lightnings_advance(data_fetcher if step_fetches else _OpenedFetcher(opened, data_fetcher.done))
            except StopIteration:
                if not self._is_in_batch:  # the step has found its `dataloader_iter` empty
                    raise
                return BatchEnd("the end of a shortened epoch")
            self.phase = "trained"
            self._step_was_logged = trainer._logger_connector.should_update_logs  # before `should_stop` is agreed on
            return BatchEnd(f"the end of step {self.global_step}", any(callback.due() for callback in checkpoints))

        runner.watchdog.progress(f"step {self.global_step} (epoch {trainer.current_epoch})", is_batch=True)
        runner.after_epoch_hooks()  # before the fetch, in which the ranks send each other data
        batch = None if step_fetches else next(data_fetcher)[0]
        decision = runner.run_batch(("train", trainer.current_epoch, self.batch_idx + 1), 0, batch, train)
        if self.phase != "trained":  # `on_train_batch_start` has returned -1
            raise StopIteration
        if checkpoints and self._run_ends():
            self._log_last_step()
        self._at_boundary(decision, can_resume=bool(checkpoints))

    @property
    def _is_in_batch(self) -> bool:
        """Whether the batch is past its step, and its end hooks have not finished."""
        return self.batch_progress.current.processed > self.batch_progress.current.completed

    def _log_last_step(self) -> None:
        """Log the run's last step, however short the run."""
        runner_of(self.trainer).finite.raise_if_found()
        if not self._step_was_logged:
            self.trainer._logger_connector.log_metrics(self._results.metrics(on_step=True)["log"])

    def _at_boundary(self, decision: Decision, can_resume: bool) -> None:
        """Save and stop as the ranks have decided, unless gradients are being accumulated."""
        trainer = self.trainer
        trainer.should_stop = trainer.should_stop or self._stop_is_postponed
        self._stop_is_postponed = False
        if self._should_accumulate():
            if can_resume:  # half an accumulation cannot be saved, so a stop waits for the other half
                self._stop_is_postponed = trainer.should_stop
                trainer.should_stop = False
            return
        if decision.signal or decision.save:
            save_last(trainer)
        stop_if_signalled(decision.signal)

    def _should_check_val_fx(self, data_fetcher: Fetcher) -> bool:
        """Whether to validate now. A run that can be resumed also validates after its last step."""
        trainer = self.trainer
        validates = super()._should_check_val_fx(data_fetcher)
        if trainer._val_check_time_interval is not None:  # type: ignore[attr-defined]
            # Each rank has its own clock.
            validates = runner_of(trainer).group.broadcast("the time to validate", validates)
        if not validates and self._run_ends():
            validates = trainer.enable_validation and bool(resumable_checkpoints(trainer))
        if validates:
            runner_of(trainer).finite.raise_if_found()
            publish_to_progress_bar(trainer, self._results)
        return validates

    def _run_ends(self) -> bool:
        """Whether the last batch was the run's last."""
        trainer = self.trainer
        ends_last_epoch = self._num_ready_batches_reached() and trainer.current_epoch + 1 == trainer.max_epochs
        stops_early = trainer.should_stop and trainer.fit_loop._can_stop_early
        return ends_last_epoch or stops_early or 0 <= self.max_steps <= self.global_step

    def on_advance_end(self, data_fetcher: Fetcher) -> None:
        self.phase = "validated"  # as seen by whatever saves at the validation's end
        super().on_advance_end(data_fetcher)
        self.phase = "closed"
        self.before_validation = None
        if self._run_ends() and not self._num_ready_batches_reached():
            save_last(
                self.trainer
            )  # before Lightning counts the epoch as finished, so that the run can go on from here

    # Checkpoints

    def on_save_checkpoint(self) -> dict[str, object]:
        state = super().on_save_checkpoint()
        trainer = self.trainer
        if trainer.state.fn != "fit" or trainer.state.finished or not hasattr(trainer.strategy, "runner"):
            return state
        if self.loaded is not None:  # the resumed run has not yet taken it over
            state["lockstep"] = self.loaded
        else:
            state["lockstep"] = self._state()
        return state

    def on_load_checkpoint(self, state_dict: dict[str, EpochState]) -> None:
        super().on_load_checkpoint(state_dict)
        self.loaded = state_dict.get("lockstep")

    def _state(self) -> EpochState:
        runner = runner_of(self.trainer)
        assert runner.modes is not None
        phase = self.phase
        if self._is_in_batch:  # an end hook is saving
            phase = "trained"
        return {
            **runner.module_state.for_checkpoint(self._module_state_in(phase)),
            "phase": phase,
            "logs": self._results.state(),
            "values": dict(self.trainer._logger_connector._callback_metrics),
            "seed": runner.settings.seed,
            "switched": runner.modes.switched(),
            "feed": fit_loop_of(self.trainer).feed_state(),
        }

    def _module_state_in(self, phase: Phase) -> Captured:
        """Return what steps have gathered on the module, as a run that resumes in this phase must find it."""
        if phase == "trained" and self.before_validation is not None:
            return self.before_validation
        captured = runner_of(self.trainer).module_state.capture()
        if phase == "validated":  # Lightning resets the metrics that validation logged, after its last hook
            logged = tuple(f"{name}." for name in self.val_loop._results.logged_metric_names())
            metrics = captured["metrics"]
            captured["metrics"] = {name: state for name, state in metrics.items() if not f"{name}.".startswith(logged)}
        return captured
