"""The base class of a data module: what to override, and the loaders that it makes."""

from collections.abc import Callable, Mapping, Sequence, Sized
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from lockstep import sample_keys, split_records, splits
from lockstep.batches import sketches
from lockstep.lightning_api import pl
from lockstep.messages import UsageError, notice
from lockstep.split_records import Draw, SplitState


class DataModule(pl.LightningDataModule):
    """Turns the data sets that `load` returns into loaders. A subclass needs only that method:

        def load(self):
            x, y = read_my_file()
            train, val = self.split(len(x), 0.1)
            return {"train": TensorDataset(x[train], y[train]), "val": TensorDataset(x[val], y[val])}

    `batch_size` is the global batch under every strategy. `setup` keeps copies of a sample in one split, and notices
    when a stored run is given other data: see split_records.py.
    """

    # What a subclass may set, as a class attribute, in `__init__` or as a property

    # Whether `load` itself keeps copies of a sample in one split and notices changed data, so that `setup` need not.
    knows_its_samples: bool = False
    # Whether eval.py has the model's `draw_predictions` draw on each predicted sample.
    draws_predictions: bool = False

    if TYPE_CHECKING:  # mypy lets a subclass's property replace only a property

        @property
        def gives(self) -> str | None:
            """The kind of samples, such as "labelled pictures". A model whose `takes` does not list it is refused."""

        @property
        def preparation(self) -> str | None:
            """How raw samples become the model's inputs, in words. `lockstep export` writes it beside its file."""
    else:
        gives = None
        preparation = None

    # Methods that a subclass may define

    # Makes a batch of a list of samples. Without it, torch's `default_collate` does.
    collate: Callable[[list[Any]], Any] | None = None
    # Returns a batch like a real one, on which `lockstep export` checks its file if the data cannot be read.
    made_up_batch: Callable[[], object]

    def __init__(
        self,
        batch_size: int = 128,
        shards: int | Literal["auto"] | None = None,
        num_workers: int = 0,
        split_seed: int = 0,
        drop_last: bool = False,
        folds: int | None = None,
        fold: int | None = None,
    ) -> None:
        super().__init__()
        self.batch_size = batch_size
        self.shards = shards
        self.num_workers = num_workers
        self.split_seed = split_seed
        self.drop_last = drop_last
        self.splits: dict[str, Dataset] = {}  # the data sets by name, once `setup` has run
        # For "val" and "test": the rows of `load`'s data set that are scored. No entry if all of them are.
        self.scored_rows: dict[str, list[int]] = {}
        self.split_record: dict[str, Any] = {}  # a `SplitRecord`, which a checkpoint keeps
        self._split_state = SplitState()
        self.rows_were_split = False  # whether the splits were drawn, and so depend on the fold
        self.use_fold(folds, fold)

    # Methods to override

    def load(self) -> Mapping[str, Dataset]:
        """Return any of "train", "val", "test" and "predict". Downloads belong in `prepare_data`.

        Each is a data set with a length and an index, or an `IterableDataset`. That shuffles itself, and a training
        stream with a `set_epoch` method is told each epoch.
        `eval.py` and a resumed run call `load_state_dict` first, so that what was fitted need not be fitted again.
        """
        raise NotImplementedError

    def model_args(self) -> dict[str, Any]:
        """Arguments of the model that depend on the data, such as its number of classes. Called after `load`."""
        return {}

    def identifiers(self, split: str) -> Mapping[str, Sequence[object]]:
        """Columns for predictions.csv that tell the samples of `split` apart, such as {"file": names}, in its order."""
        return {}

    def training_names(self) -> Mapping[str, Sequence[object]]:
        """The columns by which the error about a loss that is not finite names the training samples."""
        return self.identifiers("train")

    def true_values(self, split: str) -> Sequence[object] | None:
        """The true classes or values of `split`, for predictions.csv. By default, y of a TensorDataset(x, y)."""
        # The "predict" split of other data is made from a labelled one. The user's own has no labels.
        if split == "predict" and not self._split_state.is_other_data:
            return None
        data = self._split_with_copies(split)
        if isinstance(data, TensorDataset) and len(data.tensors) == 2 and data.tensors[1].dim() == 1:
            return data.tensors[1].tolist()
        return None

    def sample_keys(self, data: Dataset) -> np.ndarray | None:
        """Return a hash of each sample in one of `load`'s data sets, or None if there is no way to tell them apart.

        Tensors and lists of text are known by default. `lockstep.seen.fingerprints` makes keys of other content.
        """
        if not isinstance(data, Subset):
            return sample_keys.of_inputs(data)
        all_keys = self.sample_keys(data.dataset)
        if all_keys is None:
            return None
        return all_keys[np.asarray(data.indices, dtype=np.int64)]

    # Methods for `load` to call

    def split(self, size: int, *fractions: float) -> list[torch.Tensor]:
        """Divide `size` rows as `draw_split` does, and record that for the checkpoint.

        If copies of a sample land in several parts, `setup` calls `load` once more, and this then keeps them together.
        For other data than a stored run's, each part is all rows, and `setup` picks those to score.
        """
        draw = Draw(int(size), tuple(map(float, fractions)), self.split_seed, self._folds, self._fold)
        self._split_state.note(draw, self.split_record)
        count = 1 + len(fractions)
        if self._split_state.is_other_data:
            return [torch.arange(size)] * count
        if "parts" in self.split_record:
            self.rows_were_split = True
            return [torch.from_numpy(rows) for rows in splits.from_text(self.split_record["parts"], count)]
        return self.draw_split(size, *fractions)

    def draw_split(self, size: int, *fractions: float, groups: np.ndarray | None = None) -> list[torch.Tensor]:
        """Draw sorted row numbers by `split_seed`: first the rest, then one set for each fraction.

        The first fraction is for validation. With `folds`, one fold takes its place, and the later sets stay the same.
        Rows with the same number in `groups`, as from `lockstep.splits.copy_groups`, stay together.
        """
        if groups is None:
            groups = np.arange(size)
        self.rows_were_split = True
        parts = splits.draw(groups, fractions, self.split_seed, self._folds, self._fold)
        return [torch.from_numpy(rows) for rows in parts]

    # Methods that Lockstep calls

    def use_fold(self, folds: int | None, fold: int | None = None) -> None:
        """Make `split` validate on part `fold` of `folds`, counted from 0. Call before `load`."""
        fold = fold or 0
        if folds is None and fold:
            raise UsageError(f"data.fold={fold} needs the number of folds. Add one, such as data.folds=5.")
        if folds is not None and not (folds >= 2 and 0 <= fold < folds):
            raise UsageError(
                f"There is no data.fold={fold} of data.folds={folds}. Use 2 folds or more, and count them from 0."
            )
        # Private, so that a subclass with a cross-validation of its own may use the plain names.
        self._folds = folds
        self._fold = fold

    def predicted_split(self) -> str:
        """Return the name of the split that gets predictions: the first of "predict", "test" and "val" there is."""
        for name in ("predict", "test"):
            if self._split_with_copies(name) is not None:
                return name
        return "val"

    def splits_by_itself(self) -> bool:
        """Whether `load` makes its splits without `split`, of samples that have no keys. Only sketches know those."""
        return not (self.knows_its_samples or self._split_state.draws or "trained" in self.split_record)

    def loaders_to_sketch(self) -> dict[str, DataLoader]:
        """Return the loaders of the held-out splits, except those of streams. See batches/sketches.py."""
        loaders = {name: self._loader(self.splits[name]) for name in ("val", "test") if name in self.splits}
        return {name: loader for name, loader in loaders.items() if sketches.can_sketch(loader)}

    # Lightning's hooks

    def setup(self, stage: str) -> None:
        if not self.splits:
            split_records.set_up(self, self._split_state)

    def train_dataloader(self) -> DataLoader:
        data = self.splits.get("train")
        if data is None:
            raise UsageError(
                f"{type(self).__name__} found no samples to train on. Check the data options. "
                "To resume a run, restore the data that it had."
            )
        if self._folds:
            self._check_folds()
        is_stream = isinstance(data, IterableDataset)
        if self.drop_last and not is_stream and isinstance(data, Sized) and len(data) < self.batch_size:
            raise UsageError(
                f"data.drop_last=true leaves no batch: there are fewer than {self.batch_size} training samples. "
                "Lower data.batch_size."
            )
        loader = self._loader(data, trains=True)
        if is_stream and hasattr(data, "set_epoch"):
            # Lightning tells the epoch to samplers only.
            loader.sampler.set_epoch = data.set_epoch  # type: ignore[attr-defined]
        return loader

    def val_dataloader(self) -> DataLoader | list[DataLoader]:
        return self._loader_if_any(self.splits.get("val"))

    def test_dataloader(self) -> DataLoader | list[DataLoader]:
        return self._loader_if_any(self.splits.get("test"))

    def predict_dataloader(self) -> DataLoader | list[DataLoader]:
        return self._loader_if_any(self._split_with_copies(self.predicted_split()))

    def _check_folds(self) -> None:
        assert self._folds is not None
        if not (self.rows_were_split and "val" in self.splits):
            raise UsageError(
                f"{type(self).__name__} does not draw its validation samples with `split`, so all folds would be the "
                "same. Leave data.folds out, or give it data without a validation split of its own."
            )
        notice(f"Validating on data.fold={self._fold} of folds 0 to {self._folds - 1}.", once=True)

    def _split_with_copies(self, split: str) -> Dataset | None:
        """Return a split with its copies of training samples, which are predicted but not scored."""
        return self._split_state.with_copies.get(split, self.splits.get(split))

    def _loader_if_any(self, data: Dataset | None) -> DataLoader | list[DataLoader]:
        if data is None:
            return []  # Lightning then skips the stage
        return self._loader(data)

    def _loader(self, data: Dataset, trains: bool = False) -> DataLoader:
        is_stream = isinstance(data, IterableDataset)
        return DataLoader(
            data,
            batch_size=self.batch_size,
            shuffle=trains and not is_stream,
            drop_last=trains and self.drop_last,
            collate_fn=self.collate,
            num_workers=self.num_workers,
            # A persistent worker would keep its first copy of a stream, and so the first epoch's order.
            persistent_workers=self.num_workers > 0 and not is_stream,
            pin_memory=self.trainer is not None and self.trainer.strategy.root_device.type == "cuda",
        )
