"""What a checkpoint records about its run."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from lockstep.files import writing
from lockstep.lightning_api import pl
from lockstep.loggers.history import History
from lockstep.messages import UsageError
from lockstep.run_folder import folder, paths, provenance, sources, stored
from lockstep.run_folder.secrets import redacted
from lockstep.trainer.resume_state import is_plain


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
        self._samples: int | None = None
        self._begun = False

    def on_save_checkpoint(self, trainer: Any, pl_module: pl.LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint["lockstep"] = {
            "format": stored.FORMAT,
            "config": self.config,
            "shards": trainer.strategy.shard_count,
            "samples": self._samples,
            "history_rows": self.history.sync(),
            "data_class": type(trainer.datamodule).__qualname__,
            "model_args": self.model_args,
            "split_record": getattr(trainer.datamodule, "split_record", {}),
        }
        for key in [key for key in checkpoint if "hyper_parameters" in key]:
            if is_plain(checkpoint[key]):
                checkpoint[key] = redacted(checkpoint[key])
            else:  # `weights_only=True` would refuse the file, and the config has them too
                del checkpoint[key]

    def on_load_checkpoint(self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict) -> None:
        self._samples = checkpoint["lockstep"]["samples"]
        self.history.resume(checkpoint["lockstep"]["history_rows"])

    def on_train_start(self, trainer: Any, pl_module: pl.LightningModule) -> None:
        samples = None
        with suppress(AttributeError, TypeError):  # a stream has no length, and several loaders no one data set
            samples = len(trainer.train_dataloader.dataset)
        if self._samples not in (None, samples):
            raise UsageError(
                f"The run had {self._samples} training samples, and now there are {samples}. Restore the data."
            )
        self._samples = samples
        self._begin(trainer)

    def on_fit_end(self, trainer: Any, pl_module: pl.LightningModule) -> None:
        """A run that resumes after its last step trains nothing, and Lightning then skips `on_train_start`."""
        self._begin(trainer)

    def _begin(self, trainer: pl.Trainer) -> None:
        if trainer.is_global_zero and not self._begun:
            with writing(self.path):
                (self.path / "metrics.json").unlink(missing_ok=True)
            folder.write_config(self.path, self.config)
            data = sources.data_digests(paths.placed(self.config, self.path))
            provenance.record(self.path, self.spec, for_rerun={"data": data, "interpolations": self.interpolations})
            self._begun = True
