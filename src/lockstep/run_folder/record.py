"""What a training records about itself: in its folder when it begins, and in each checkpoint."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lockstep import UsageError
from lockstep.callbacks import TrainingData
from lockstep.checkpoints import Checkpoint, is_plain
from lockstep.evaluating import Data
from lockstep.files import writing
from lockstep.launch import WorkerSpec
from lockstep.lightning_api import datamodule_of, pl
from lockstep.loggers import History
from lockstep.run_folder import checkpoint_format, folder, paths, provenance, sources
from lockstep.run_folder.plain import Config
from lockstep.run_folder.secrets import redacted


class RunRecord:
    """What holds for the whole run, however many fits it has. `config` is in its stored form."""

    def __init__(self, path: Path, config: Config, spec: WorkerSpec, for_rerun: Config) -> None:
        self.path = path
        self.config = config
        self.data: Data = None  # the config's
        self.model_args: Config | None = {}
        self.remembered: dict[str, str] = {}
        self._spec = spec
        self._for_rerun = for_rerun
        self._has_begun = False

    def note_data(self, data: Data, model_args: Config) -> None:
        self.data = data
        self.model_args = model_args if is_plain(model_args) else None  # or `weights_only=True` would refuse the file

    def begin(self) -> None:
        """Write the folder's first files. Rank 0 calls this once nothing can refuse the run any more."""
        if self._has_begun:
            return
        with writing(self.path):
            (self.path / "metrics.json").unlink(missing_ok=True)
        folder.write_config(self.path, self.config)
        data_digests = sources.data_digests(paths.placed(self.config, self.path))
        provenance.record(self.path, self._spec, {"data": data_digests, **self._for_rerun})
        self._has_begun = True


class FitRecord(pl.Callback):
    """Adds the entry "lockstep" to each checkpoint of one fit, and checks a resumed fit's data against it."""

    def __init__(self, run: RunRecord, history: History) -> None:
        self._run = run
        self._history = history
        self._training_data = TrainingData()
        self._fit = 0
        self._is_fitting = False

    @contextmanager
    def fitting(self, fit: int) -> Iterator[None]:
        """Wraps the Trainer's `fit`. Its number counts from 1."""
        self._fit = fit
        self._is_fitting = True
        try:
            yield
        finally:
            self._is_fitting = False

    def on_save_checkpoint(self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: Checkpoint) -> None:
        data = self._run.data
        data_class = type(data).__qualname__  # Lightning files a data module's state under this name
        if data is not None and data is not datamodule_of(trainer):
            data_class = "the config's data"  # this fit has other data, and eval.py will still build the config's
            checkpoint[data_class] = data.state_dict()
        record = checkpoint_format.Record(
            format=checkpoint_format.FORMAT,
            config=self._run.config,
            fit=self._fit,
            remembered=dict(self._run.remembered),
            shards=trainer.strategy.shard_count,  # type: ignore[attr-defined]
            history_rows=self._history.sync(),
            data_class=data_class,
            model_args=self._run.model_args,
            split_record=getattr(data, "split_record", {}),
        )
        checkpoint["lockstep"] = {**record, **self._training_data.state_dict()}
        _clean_hyperparameters(checkpoint)

    def on_load_checkpoint(self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: Checkpoint) -> None:
        if self._is_fitting:  # and not a tuner's, which goes back to a checkpoint of its own
            self._training_data.load_state_dict(checkpoint["lockstep"])
            self._history.resume(checkpoint["lockstep"]["history_rows"])

    def on_sanity_check_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._refuse_plain_fit()

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._refuse_plain_fit()
        self._training_data.check(trainer)
        if trainer.is_global_zero:
            self._run.begin()

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.is_global_zero and not trainer.sanity_checking:
            self._training_data.note_held_out(datamodule_of(trainer))

    def on_fit_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._refuse_plain_fit()
        if trainer.is_global_zero:
            self._run.begin()  # a run that resumes after its last step has had no `on_train_start`
            provenance.record_later_imports(self._run.path)

    def _refuse_plain_fit(self) -> None:
        if not self._is_fitting:
            raise UsageError(
                "trainer.fit would overwrite the run's checkpoints with ones that it cannot resume from. "
                "Write run.fit(trainer, model, data), with a new Trainer from run.build_trainer for each fit."
            )


def _clean_hyperparameters(checkpoint: Checkpoint) -> None:
    """Leave out of Lightning's entries what is secret, and what `weights_only=True` would refuse. The config has it."""
    for key in [key for key in checkpoint if "hyper_parameters" in key]:
        if is_plain(checkpoint[key]):
            checkpoint[key] = _without_secrets(checkpoint[key])
        else:
            del checkpoint[key]


def _without_secrets(hyperparameters: object) -> object:
    """An argument with a secret is left out, since `load_from_checkpoint` would pass on whatever stood in its place."""
    if not isinstance(hyperparameters, dict):
        return redacted(hyperparameters)
    cleaned = redacted(hyperparameters)
    return {name: value for name, value in cleaned.items() if str(value) == str(hyperparameters[name])}
