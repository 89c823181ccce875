"""Notices other training data than a run had, whatever its data module is."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from unittest import mock

from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

from lockstep.batches import sketches
from lockstep.batches.loaders.bookmarks import fingerprint
from lockstep.batches.sketches import Sketch
from lockstep.datamodule import DataModule
from lockstep.distributed import group
from lockstep.lightning_api import pl
from lockstep.messages import UsageError


class TrainingData:
    """What a checkpoint knows of the data that its run began with."""

    def __init__(self) -> None:
        self._samples: int | None = None
        self._sketches: list[Sketch] | None = None
        self._held_out: dict[str, Sketch] = {}
        self._state = ""  # a fingerprint of the data module's state when the sketches were made

    def state_dict(self) -> dict[str, Any]:
        return {
            "samples": self._samples,
            "sketches": self._sketches,
            "held_out": self._held_out,
            "sketched_state": self._state,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._samples = state.get("samples")
        self._sketches = state.get("sketches")
        self._held_out = state.get("held_out", {})
        self._state = state.get("sketched_state", "")

    def check(self, trainer: pl.Trainer) -> None:
        """All ranks call this when training starts. The first rank's data is the run's."""
        problem = (self._other_length(trainer) or self._other_content(trainer)) if trainer.is_global_zero else None
        if problem := group.current.broadcast("the check of the training data", problem):
            raise UsageError(f"{problem} Restore the data, or start a new run from this one's weights with ckpt_path.")

    def note_held_out(self, data: object) -> None:
        """Call on the first rank, after a validation."""
        if isinstance(data, DataModule) and data.splits_by_itself() and not self._held_out:
            self._held_out = {name: sketches.of(loader) for name, loader in data.loaders_to_sketch().items()}

    def may_be_dealt_anew(self, data: object) -> bool:
        """Whether the training and the held-out data both differ, as when one more file shifts a random split."""
        if not (isinstance(data, DataModule) and self._held_out and self._sketches and "train" in data.splits):
            return False
        now = data.loaders_to_sketch()
        if all(sketches.matches(now[name], earlier) for name, earlier in self._held_out.items() if name in now):
            return False
        training = DataLoader(data.splits["train"], num_workers=data.num_workers)
        return sketches.can_sketch(training) and not sketches.matches(training, self._sketches[0])

    def _other_length(self, trainer: pl.Trainer) -> str | None:
        samples = None
        with suppress(AttributeError, TypeError):  # a stream has no length, and several loaders no one data set
            samples = len(trainer.train_dataloader.dataset)  # type: ignore[union-attr]
        if self._samples not in (None, samples):
            return f"The run had {self._samples} training samples, and now there are {samples}."
        self._samples = samples
        return None

    def _other_content(self, trainer: Any) -> str | None:
        data = trainer.datamodule
        if getattr(data, "knows_its_samples", False) or trainer.reload_dataloaders_every_n_epochs:
            return None
        loaders = list(filter(_stays_the_same, tree_leaves(trainer.train_dataloader)))
        state = fingerprint(data.state_dict() if data else None)
        # A data set may ask how far the run has got, as for a curriculum. It is sketched as at the start.
        with mock.patch.multiple(type(trainer), current_epoch=0, global_step=0):
            if self._sketches is None:
                self._sketches, self._state = list(map(sketches.of, loaders)), state
                return None
            if state != self._state:  # the run itself has changed what its data module gives
                return None
            for loader, earlier in zip(loaders, self._sketches, strict=False):
                if not sketches.matches(loader, earlier):
                    return (
                        f"{type(loader.dataset).__name__} gives other training samples than when the run began: "
                        "they have been changed, renamed or sorted anew, or are prepared in another way."
                    )
        return None


def _stays_the_same(loader: DataLoader) -> bool:
    """A data set that is told the epoch gives other samples in each."""
    return sketches.can_sketch(loader) and not hasattr(loader.dataset, "set_epoch")
