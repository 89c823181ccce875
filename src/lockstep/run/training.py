"""The stages that train.py is made of.

Note [Stages]
train.py hands a function to the command, which calls it with a `Training` in every worker, in every trial of a sweep,
and again from its first line when a run resumes. Three kinds of stage are not repeated then:

- Each `fit` has a number, which its checkpoints record. When the next one begins, its best.ckpt is kept as
  fit-NUMBER.ckpt. A resumed run loads that file in place of an earlier fit, and goes on with the fit it stopped in.
- `remember` keeps a value in the checkpoints, and a resumed run takes it from there.
- So do `validate` and `test` before the fit that resumes. The model does not have the weights then that it had.

The generators are seeded anew after the first two, so later code draws the same numbers whether or not they ran.
"""

import json
import shlex
from collections.abc import Callable, Sequence, Sized
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from lockstep import UsageError, checkpoints, evaluating, notice, ranks
from lockstep.callbacks import Checkpoints, CheckSchedules, KeepNotFinite, MonitorCheck, RebuildSchedules, state_in
from lockstep.config import build
from lockstep.evaluating import Data, Split
from lockstep.launch import WorkerSpec
from lockstep.lightning_api import is_overridden, pl, profiler_of
from lockstep.run import base, resuming
from lockstep.run.resuming import ResumePoint
from lockstep.run_folder import checkpoint_format, folder, provenance
from lockstep.run_folder.paths import OUTPUT_DIR
from lockstep.run_folder.plain import Config
from lockstep.run_folder.record import FitRecord, RunRecord
from lockstep.trainer import shard_count

__all__ = ["Training"]

Value = TypeVar("Value")
PROFILE_LINES = 32


class Training(base.Run):
    """What the `stages` function of train.py is given. See Note [Stages]."""

    def __init__(self, config: Config, spec: WorkerSpec, record: RunRecord, resume: ResumePoint | None) -> None:
        super().__init__(config, spec)
        self._record = record
        self._resume = resume  # until its fit has begun
        self._shards = self._shards_to_use()
        self._fits = 0  # how many have begun
        self._unused: dict[pl.Trainer, tuple[FitRecord, Checkpoints]] = {}  # the Trainers that `fit` may take
        self._used_callbacks: list[pl.Callback] = []
        self._pruning = self._build_pruning()
        if resume:
            record.remembered = resume.record["remembered"]
            # Now, or a stage that logs before the fit would start metrics.csv afresh.
            self._history.resume(resume.record["history_rows"])

    @property
    def is_resuming(self) -> bool:
        """Whether the next `fit` gets its weights from a checkpoint of this run."""
        return self._resume is not None

    def load_data(self) -> Data:
        """Return the config's data module, with its data loaded. It is None if the model has its own loaders."""
        state = split_record = None
        if self._resume:
            state = checkpoint_format.data_state(self._resume.checkpoint)
            split_record = self._resume.record["split_record"]
        mark = self.folder / folder.DATA_FAILED
        mark.unlink(missing_ok=True)
        try:
            data, self._model_args = base.load_data(self.config, self._spec, state, split_record)
        except Exception:
            if self.config.get("sweep"):  # the trials with the same data need not start
                with suppress(OSError):
                    mark.touch()
            raise
        self._record.note_data(data, self._model_args)
        return data

    def build_model(self) -> pl.LightningModule:
        """Return a new model from the config, with the arguments that it takes from the data. Load that first."""
        model = build.model(self.config, self._model_args, self._spec)
        if self._resume and self.is_global_zero:
            checkpoints.load_base(model, self._resume.checkpoint, self._resume.path)
        return model

    def load_starting_weights(self, model: pl.LightningModule) -> None:
        """Load the weights of `ckpt_path`, if it is given, and else call the model's `load_pretrained`."""
        if self.is_global_zero:
            build.load_starting_weights(model, self.config, self._model_args)

    def build_trainer(
        self, callbacks: Sequence[pl.Callback] = (), loggers: Sequence[pl.loggers.Logger] = (), **options: object
    ) -> pl.Trainer:
        """Return a Trainer for one `fit`. `options`, such as `max_epochs=2`, replace those under `trainer`.

        It also gets the callbacks that every run has, such as the checkpoints', and the logger of metrics.csv.
        """
        self._check_unused(callbacks)
        monitor = self.config["monitor"]
        checkpoint_options = (self.config.get("callbacks") or {}).get("checkpoints") or {}
        saver = Checkpoints(self.folder / "checkpoints", monitor["key"], monitor["mode"], **checkpoint_options)
        record = FitRecord(self._record, self._history)
        first = [MonitorCheck(), record, RebuildSchedules(), saver, KeepNotFinite(self.folder, self._command_again())]
        last = [*self._pruning, CheckSchedules()]
        # A tensor that a test makes in inference mode, such as a metric's state, would be of no use to a later fit.
        options.setdefault("inference_mode", self.config["trainer"].get("inference_mode", False))
        trainer = self._trainer([*first, *callbacks, *last], loggers, self._shards, options)
        self._unused[trainer] = (record, saver)
        return trainer

    def fit(self, trainer: pl.Trainer, model: pl.LightningModule, data: Data) -> None:
        """Train, or go on from where the run stopped. Afterwards the model has the weights of the best checkpoint."""
        if trainer not in self._unused:
            raise UsageError(
                "Each run.fit needs a new Trainer, or it could not resume. Get one from run.build_trainer."
            )
        record, saver = self._unused.pop(trainer)
        self._fits += 1
        if not evaluating.can_measure("val", model, data):
            trainer.limit_val_batches = 0
        limits_key = f"the limits of fit {self._fits}"
        limits = f"max_epochs={trainer.max_epochs} max_steps={trainer.max_steps}"
        if self._resume and self._resume.record["fit"] > self._fits:
            _check_same_limits(self._fits, self._record.remembered[limits_key], limits)
            self._load_earlier_fit(trainer, model)
        else:
            self._record.remembered[limits_key] = limits
            with record.fitting(self._fits):
                self._train(trainer, model, data, saver)
            self._load_best(model)
        pl.seed_everything(self.config["seed"], verbose=False)

    def remember(self, name: str, compute: Callable[[], Value]) -> Value:
        """Return `compute()`, such as a learning rate. A resumed run gets the same value without the call.

        The value must be one that JSON can hold. All ranks call `compute`, and take the result of the first.
        """
        key = f"the value of {name}"
        if key not in self._record.remembered:
            value = compute()
            try:
                text = json.dumps(value)
            except (TypeError, ValueError) as error:
                raise UsageError(f"Cannot remember {name!r}: {error}. Give numbers, text, lists or dicts.") from error
            self._record.remembered[key] = ranks.broadcast(key, text)
        pl.seed_everything(self.config["seed"], verbose=False)
        return json.loads(self._record.remembered[key])

    def _measure(self, split: Split, trainer: pl.Trainer, model: pl.LightningModule, data: Data) -> dict[str, float]:
        key = f"measurement {len(self._measured) + 1} ({split})"
        if not self._resume:
            self._record.remembered[key] = json.dumps(super()._measure(split, trainer, model, data))
        elif key not in self._record.remembered:
            raise UsageError("train.py measures the model before a fit, and this run has not. Start a new run.")
        return json.loads(self._record.remembered[key])

    def _shards_to_use(self) -> shard_count.Shards:
        asked = self.config["data"]["shards"]
        if self._resume is None:
            return asked
        return shard_count.for_resumed_run(
            asked,
            self._device_count,
            earlier=self._resume.record["shards"],
            deterministic=bool(self.config["trainer"].get("deterministic")),
            sync_batchnorm=self.config["trainer"].get("sync_batchnorm", True),
        )

    def _build_pruning(self) -> list[pl.Callback]:
        """A search's trial has one pruner for all its fits, so that their validations make one curve."""
        if not self.config.get("search"):
            return []
        from lockstep.run.sweeps.pruning import Pruning  # Optuna is an extra

        return [Pruning(self.config["monitor"]["key"], **self.config["search"])]

    def _check_unused(self, callbacks: Sequence[pl.Callback]) -> None:
        """What a callback carries from one fit to the next would be lost in a resumed run, which skips the first."""
        for callback in callbacks:
            if callback in self._used_callbacks and is_overridden("state_dict", callback, pl.Callback):
                raise UsageError(
                    f"{type(callback).__name__} has a state, and another Trainer has it already. "
                    "Give each Trainer new callbacks, from run.build_callbacks()."
                )
        self._used_callbacks += callbacks

    def _command_again(self) -> str:
        if self.config.get("sweep"):  # the command that was typed would run all trials
            return shlex.join(["lockstep", "rerun", str(self.folder)])
        return provenance.resume_command(self.folder)

    def _train(self, trainer: pl.Trainer, model: pl.LightningModule, data: Data, saver: Checkpoints) -> None:
        _announce(model, data, self._spec)
        resume_from = None
        if self._resume:
            resuming.check_limits(self._resume, trainer)
            notice(f"Resuming at step {self._resume.checkpoint['global_step']}.")
            resume_from = self._resume.path
            self._resume = None  # Lightning reads the checkpoint again, and it may be large
            saver.state_in_best = self._mend_checkpoints(resume_from)
        elif self._fits > 1 and self.is_global_zero:
            resuming.keep_best_of_fit(self.folder, self._fits - 1)
        trainer.fit(model, datamodule=data, ckpt_path=resume_from, weights_only=True)
        evaluating.wait_for_last_hooks()
        _show_profile(trainer)
        if trainer.should_stop:
            notice(f"Stopped early, after {trainer.global_step} steps.")

    def _mend_checkpoints(self, resume_from: Path) -> Config:
        """Replace the damaged ones, and return the checkpoint callback's state in best.ckpt."""
        state = None
        if self.is_global_zero:
            resuming.mend(resume_from, self._fits)
            state = state_in(resuming.read_best(self.folder, self.config["monitor"]["key"]))
        return ranks.broadcast("the best score", state)

    def _load_best(self, model: pl.LightningModule) -> None:
        """Only rank 0 reads the weights, since the nodes of a run that is never resumed need not share its folder."""
        path = self.folder / "checkpoints" / "best.ckpt"
        values = None
        if self.is_global_zero:
            best = resuming.read_best(self.folder, self.config["monitor"]["key"])
            checkpoints.load_weights(model, best, path)
            values = state_in(best)["best"]
        self.results.update(ranks.broadcast("the best checkpoint", values))
        if not self.is_global_zero and is_overridden("on_load_checkpoint", model):  # it may set more than weights
            model.on_load_checkpoint(checkpoint_format.read(path, output_dir=OUTPUT_DIR))
        if self._spec.strategy == "ddp":  # under fsdp, the other ranks fetch a weight when they touch it
            ranks.broadcast_weights(model)

    def _load_earlier_fit(self, trainer: pl.Trainer, model: pl.LightningModule) -> None:
        path = resuming.best_of_fit(self.folder, self._fits)
        notice(f"Fit {self._fits} has ended before. Its weights are in {path}.")
        best = checkpoint_format.read(path, output_dir=OUTPUT_DIR)
        checkpoints.make_missing_layers(model, best)
        trainer.precision_plugin.convert_module(model)  # first, or float64 weights are rounded
        checkpoints.load_weights(model, best, path, self.is_global_zero)
        self.results.update(state_in(best)["best"])

    def carry_out(self, stages: Callable[["Training"], None]) -> None:
        """For the command: call the stages, and write the results."""
        pl.seed_everything(self.config["seed"], verbose=False)
        with self._closing_loggers():
            stages(self)
            if self._resume:
                raise UsageError(
                    f"The run stopped in its fit {self._resume.record['fit']}, and {self._fits} were called now. "
                    "Resume it with the train.py that it had."
                )
            if self.is_global_zero:
                self._record.begin()  # if there was no fit
                folder.write_metrics(self.folder, self.results)


def _check_same_limits(fit: int, before: str, now: str) -> None:
    """The run's config.yaml would otherwise tell of a training that it has not had."""
    if before != now:
        raise UsageError(
            f"Fit {fit} has ended with {before}, and a later one has begun from its weights. So it cannot have {now}. "
            "Repeat the run's options, or start a new run from its weights with ckpt_path."
        )


def _announce(model: pl.LightningModule, data: Data, spec: WorkerSpec) -> None:
    weights = sum(parameter.numel() for parameter in model.parameters())
    message = f"Training {type(model).__name__} ({weights:,} parameters)"
    if data is not None:
        message += f" on {type(data).__name__}"
    splits = getattr(data, "splits", {})
    sizes = [f"{len(rows):,} {name}" for name, rows in splits.items() if name != "predict" and isinstance(rows, Sized)]
    if sizes:
        message += f" ({', '.join(sizes)})"
    notice(f"{message}: {spec}.")


def _show_profile(trainer: pl.Trainer) -> None:
    """Print the top of the training's table. Each rank has written its own."""
    reports = profiler_of(trainer).dirpath
    if not (reports and trainer.is_global_zero):
        return
    files = sorted(Path(reports).glob("fit-*.txt"))
    if files:
        top = "\n".join(files[0].read_text().strip().splitlines()[:PROFILE_LINES])
        notice(f"\n{top}\n\nEach rank's whole report, and any traces, are in {reports}.")
