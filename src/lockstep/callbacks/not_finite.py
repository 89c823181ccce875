"""What a run leaves behind when its loss or gradient is not finite."""

from pathlib import Path
from typing import Any

from lockstep.lightning_api import pl
from lockstep.trainer.step.finite import NotFiniteError

NAME = "not_finite.pt"
MOST_NAMED = 16


class KeepNotFinite(pl.Callback):
    """Saves the weights and the batch, and adds the samples' own names to the error. All ranks raise it together."""

    def __init__(self, folder: Path, command: str) -> None:
        self.path, self.command = folder / NAME, command

    def on_exception(self, trainer: Any, pl_module: pl.LightningModule, exception: BaseException) -> None:
        if not isinstance(exception, NotFiniteError):
            return
        batch = trainer.strategy.runner.data_at(exception.place)
        names: dict = getattr(trainer.datamodule, "training_names", dict)()
        # With several loaders, or a data set of the loader's own, an index is not a place in these columns.
        data = getattr(trainer.train_dataloader, "dataset", None)
        is_split = data is not None and data is getattr(trainer.datamodule, "splits", {}).get("train")
        samples = {key: [column[at] for at in exception.samples] for key, column in names.items() if is_split}
        kept = {
            "state_dict": pl_module.state_dict(),
            "batch": batch,
            "samples": {"index": exception.samples, **samples},
        }
        lines = [
            f"  {key}: {', '.join(str(value)[:80] for value in values[:MOST_NAMED])}"
            + (" and more" if len(values) > MOST_NAMED else "")
            for key, values in samples.items()
        ]
        trainer.strategy.save_checkpoint(kept, self.path)
        trainer.strategy.barrier("the keeping of the batch")
        lines.append(f"{self.path} has the weights{'' if batch is None else ', the batch'} and the list of samples.")
        if not exception.is_traced:
            lines.append(f"To find the line that makes the value:\n  {self.command} ++trainer.detect_anomaly=true")
        exception.args = ("\n".join([str(exception), *lines]),)
