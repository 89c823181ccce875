"""What a checkpoint records about its run."""

from pathlib import Path
from typing import Any

from lockstep.callbacks.training_data import TrainingData
from lockstep.files import writing
from lockstep.lightning_api import pl
from lockstep.loggers.history import History
from lockstep.run_folder import checkpoint_format, folder, paths, provenance, sources
from lockstep.run_folder.secrets import redacted
from lockstep.trainer.checkpointing.resume_state import is_plain


class RunRecord(pl.Callback):
    """Writes the run's own entry in each checkpoint, and the folder's first files once the run is sure to begin."""

    def __init__(
        self,
        path: Path,
        config: dict[str, Any],
        interpolations: dict[str, Any],
        spec: provenance.Layout,
        history: History,
        model_args: dict[str, Any],
    ) -> None:
        self.path, self.config, self.interpolations = path, config, interpolations
        self.spec, self.history = spec, history
        self.model_args = model_args if is_plain(model_args) else None  # or `weights_only=True` would refuse the file
        self._training_data = TrainingData()
        self._begun = False

    def on_save_checkpoint(self, trainer: Any, pl_module: pl.LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint["lockstep"] = {
            "format": checkpoint_format.FORMAT,
            "config": self.config,
            "shards": trainer.strategy.shard_count,
            **self._training_data.state_dict(),
            "history_rows": self.history.sync(),
            "data_class": type(trainer.datamodule).__qualname__,
            "model_args": self.model_args,
            "split_record": getattr(trainer.datamodule, "split_record", {}),
        }
        for key in [key for key in checkpoint if "hyper_parameters" in key]:
            if is_plain(checkpoint[key]):
                checkpoint[key] = _without_secrets(checkpoint[key])
            else:  # `weights_only=True` would refuse the file, and the config has them too
                del checkpoint[key]

    def on_load_checkpoint(self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict) -> None:
        self._training_data.load_state_dict(checkpoint["lockstep"])
        self.history.resume(checkpoint["lockstep"]["history_rows"])

    def on_train_start(self, trainer: Any, pl_module: pl.LightningModule) -> None:
        self._training_data.check(trainer)
        self._begin(trainer)

    def on_validation_end(self, trainer: Any, pl_module: pl.LightningModule) -> None:
        if trainer.is_global_zero and not trainer.sanity_checking:
            self._training_data.note_held_out(trainer.datamodule)

    def on_fit_end(self, trainer: Any, pl_module: pl.LightningModule) -> None:
        """A run that resumes after its last step trains nothing, and Lightning then skips `on_train_start`."""
        self._begin(trainer)
        if trainer.is_global_zero:
            provenance.record_later_imports(self.path)

    def _begin(self, trainer: pl.Trainer) -> None:
        if trainer.is_global_zero and not self._begun:
            with writing(self.path):
                (self.path / "metrics.json").unlink(missing_ok=True)
            folder.write_config(self.path, self.config)
            data = sources.data_digests(paths.placed(self.config, self.path))
            provenance.record(self.path, self.spec, for_rerun={"data": data, "interpolations": self.interpolations})
            self._begun = True


def _without_secrets(hyperparameters: Any) -> Any:
    """An argument with a secret is left out, since `load_from_checkpoint` would pass on whatever stood in its place."""
    cleaned = redacted(hyperparameters)
    if not isinstance(cleaned, dict):
        return cleaned
    return {name: value for name, value in cleaned.items() if str(value) == str(hyperparameters[name])}
