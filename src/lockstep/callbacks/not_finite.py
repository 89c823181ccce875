"""What a run leaves behind when its loss or gradient is not finite."""

from pathlib import Path

from lockstep.lightning_api import datamodule_of, pl
from lockstep.trainer.installed import runner_of
from lockstep.trainer.step.finite import NotFiniteError

FILE_NAME = "not_finite.pt"
MOST_NAMED = 16  # samples in the error. The file has all.
LONGEST_NAME = 80  # characters


class KeepNotFinite(pl.Callback):
    """Saves the weights and the batch in `folder`, and adds the samples' own names to the error.

    `command` is the command line that repeats the run.
    """

    def __init__(self, folder: Path, command: str) -> None:
        self.path = folder / FILE_NAME
        self.command = command

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        # All ranks raise this error together, so they may communicate here. After any other error they must not.
        if not isinstance(exception, NotFiniteError):
            return
        batch = runner_of(trainer).data_at(exception.place)
        names = _names_of(trainer, exception.samples)
        content = {
            "state_dict": pl_module.state_dict(),
            "batch": batch,
            "samples": {"index": exception.samples, **names},
        }
        trainer.strategy.save_checkpoint(content, self.path)
        trainer.strategy.barrier("the keeping of the batch")

        lines = [str(exception)]
        lines += [f"  {column}: {_listed(values)}" for column, values in names.items()]
        saved = "the weights" if batch is None else "the weights, the batch"
        lines.append(f"{self.path} has {saved} and the list of samples.")
        if not exception.is_traced:
            lines.append(f"To find the line that makes the value:\n  {self.command} ++trainer.detect_anomaly=true")
        exception.args = ("\n".join(lines),)


def _names_of(trainer: pl.Trainer, indices: list[int]) -> dict[str, list[object]]:
    """Return the data module's `training_names` of these samples, by column."""
    data = datamodule_of(trainer)
    if data is None or not hasattr(data, "training_names"):
        return {}
    # With several loaders, or a data set of the loader's own, an index is not a place in these columns.
    dataset = getattr(trainer.train_dataloader, "dataset", None)
    if dataset is None or dataset is not getattr(data, "splits", {}).get("train"):
        return {}
    names = {}
    for column, values in data.training_names().items():
        names[column] = [values[index] for index in indices]
    return names


def _listed(names: list[object]) -> str:
    text = ", ".join(str(name)[:LONGEST_NAME] for name in names[:MOST_NAMED])
    if len(names) > MOST_NAMED:
        text += " and more"
    return text
