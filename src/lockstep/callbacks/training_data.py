"""Notices other training data than a run had, whatever its data module is. See batches/sketches.py."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.utils.data import DataLoader

from lockstep import trees
from lockstep.batches import sketches
from lockstep.batches.fingerprints import fingerprint
from lockstep.batches.sketches import Sketch
from lockstep.datamodule import DataModule
from lockstep.distributed import group
from lockstep.lightning_api import datamodule_of, pl
from lockstep.messages import UsageError
from lockstep.patches import patch


class TrainingData:
    """What a checkpoint knows of the data that its run began with. The callback `RunRecord` holds one."""

    def __init__(self) -> None:
        self._samples: int | None = None  # the size of the training set, if it has one
        self._sketches: list[Sketch] | None = None  # one for each training loader
        self._held_out: dict[str, Sketch] = {}  # of "val" and "test"
        self._sketched_state = ""  # a fingerprint of the data module's state when the sketches were made

    def state_dict(self) -> dict[str, object]:
        return {
            "samples": self._samples,
            "sketches": self._sketches,
            "held_out": self._held_out,
            "sketched_state": self._sketched_state,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._samples = state.get("samples")
        self._sketches = state.get("sketches")
        self._held_out = state.get("held_out", {})
        self._sketched_state = state.get("sketched_state", "")

    def check(self, trainer: pl.Trainer) -> None:
        """Record a new run's training data, or refuse to resume on other data.

        All ranks call this when training starts. The first rank's data is the run's.
        """
        problem = None
        if trainer.is_global_zero:
            problem = self._compare_length(trainer)
            if problem is None:
                problem = self._compare_content(trainer)
        problem = group.current.broadcast("the check of the training data", problem)
        if problem:
            raise UsageError(f"{problem} Restore the data, or start a new run from this one's weights with ckpt_path.")

    def note_held_out(self, data: object) -> None:
        """Sketch the held-out splits, unless the data module records them. Call on rank 0, after a validation."""
        if isinstance(data, DataModule) and data.splits_by_itself() and not self._held_out:
            self._held_out = {name: sketches.of(loader) for name, loader in data.loaders_to_sketch().items()}

    def may_be_split_anew(self, data: object) -> bool:
        """Whether the training and the held-out data both differ, as when one more file shifts a random split."""
        if not (isinstance(data, DataModule) and self._held_out and self._sketches and "train" in data.splits):
            return False
        loaders = data.loaders_to_sketch()
        if all(sketches.matches(loaders[name], sketch) for name, sketch in self._held_out.items() if name in loaders):
            return False
        training = DataLoader(data.splits["train"], num_workers=data.num_workers)
        return sketches.can_sketch(training) and not sketches.matches(training, self._sketches[0])

    # These two record what they find in a new run. In a resumed run they return how it differs, or None.

    def _compare_length(self, trainer: pl.Trainer) -> str | None:
        try:
            samples = len(trainer.train_dataloader.dataset)  # type: ignore[union-attr]
        except (AttributeError, TypeError):  # a stream has no length, and several loaders have no one data set
            samples = None
        if self._samples not in (None, samples):
            return f"The run had {self._samples} training samples, and now there are {samples}."
        self._samples = samples
        return None

    def _compare_content(self, trainer: pl.Trainer) -> str | None:
        data = datamodule_of(trainer)
        reloads = trainer.reload_dataloaders_every_n_epochs  # type: ignore[attr-defined]
        if getattr(data, "knows_its_samples", False) or reloads:
            return None
        loaders = list(filter(_stays_the_same, trees.leaves(DataLoader, trainer.train_dataloader)))
        state = fingerprint(data.state_dict() if data else None)
        with _as_at_the_start(trainer):
            if self._sketches is None:
                self._sketches = [sketches.of(loader) for loader in loaders]
                self._sketched_state = state
                return None
            if state != self._sketched_state:  # the run itself has changed what its data module gives
                return None
            for loader, sketch in zip(loaders, self._sketches, strict=False):
                if not sketches.matches(loader, sketch):
                    return (
                        f"{type(loader.dataset).__name__} gives other training samples than when the run began: "
                        "they have been changed, renamed or sorted anew, or are prepared in another way."
                    )
        return None


@contextmanager
def _as_at_the_start(trainer: pl.Trainer) -> Iterator[None]:
    """Make the trainer report epoch 0 and step 0. A data set may ask how far the run has got, as for a curriculum."""
    with ExitStack() as undo:
        # On the class, since these are properties without a setter.
        patch(type(trainer), "current_epoch", 0, undo)
        patch(type(trainer), "global_step", 0, undo)
        yield


def _stays_the_same(loader: DataLoader) -> bool:
    """A data set that is told the epoch gives other samples in each."""
    return sketches.can_sketch(loader) and not hasattr(loader.dataset, "set_epoch")
