"""The base class of a data set."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from lockstep import sample_keys, splits
from lockstep.batches import sketches
from lockstep.batches.randomness import host_generators, set_host_generators
from lockstep.lightning_api import pl
from lockstep.messages import UsageError, notice
from lockstep.sample_keys import KeyedSplits
from lockstep.seen import SPLITS, Seen


class DataModule(pl.LightningDataModule):
    """Turns the data sets that `load` returns into loaders. `batch_size` is the global batch under every strategy."""

    # What a subclass may set, as a class attribute, in `__init__` or as a property.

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

    # Methods that a subclass may define.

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
        self.scored_rows: dict[str, list[int]] = {}  # of "val" and "test", where only some of what `load` gave are
        self._with_copies: dict[str, Dataset] = {}  # those splits as `load` gave them
        self._rows_were_split = False
        self.split_record: dict[str, Any] = {}  # how `split` divided the training data. A checkpoint keeps it.
        self._draws: list[list[Any]] = []  # the arguments of each call of `split`
        self._is_other_data = False
        self.use_fold(folds, fold)

    def use_fold(self, folds: int | None, fold: int | None = None) -> None:
        """Make `split` validate on part `fold` of `folds`, counted from 0. Call before `load`."""
        if folds is None and fold:
            raise UsageError(f"data.fold={fold} needs the number of folds. Add one, such as data.folds=5.")
        if folds is not None and not (folds >= 2 and 0 <= (fold or 0) < folds):
            raise UsageError(
                f"There is no data.fold={fold or 0} of data.folds={folds}. Use 2 folds or more, and count them from 0."
            )
        # Private, so that a subclass with a cross-validation of its own may use the plain names.
        self._folds, self._fold = folds, fold or 0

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

    def identifiers(self, split: str) -> Mapping[str, Sequence[Any]]:
        """Columns for predictions.csv that tell the samples of `split` apart, such as {"file": names}, in its order."""
        return {}

    def training_names(self) -> Mapping[str, Sequence[Any]]:
        """The same for the training samples, as an error names them."""
        return self.identifiers("train")

    def true_values(self, split: str) -> Sequence[Any] | None:
        """The true classes or values of `split`, for predictions.csv. By default, y of a TensorDataset(x, y)."""
        data = self._with_copies.get(split, self.splits.get(split))
        is_labelled = split != "predict" or self._is_other_data
        if is_labelled and isinstance(data, TensorDataset) and [each.dim() for each in data.tensors[1:]] == [1]:
            return data.tensors[1].tolist()
        return None

    def sample_keys(self, data: Any) -> np.ndarray | None:
        """A key for each sample of one of the data sets, or None. Tensors and lists of text are known by default."""
        if isinstance(data, Subset):
            whole = self.sample_keys(data.dataset)
            return None if whole is None else whole[np.asarray(data.indices, dtype=np.int64)]
        return sample_keys.of_inputs(data)

    def split(self, size: int, *fractions: float) -> list[torch.Tensor]:
        """As `draw_split`. If that puts copies of a sample into several parts, `setup` calls `load` once more.

        Of other data than the run's, each part is all rows, and `setup` picks those to score.
        """
        draw = [int(size), *map(float, fractions), self.split_seed, self._folds, self._fold]
        self._draws.append(draw)
        self._is_other_data |= draw not in self.split_record.get("draws", [draw])
        if self._is_other_data:
            return [torch.arange(size)] * (1 + len(fractions))
        if "parts" in self.split_record:
            self._rows_were_split = True
            return list(map(torch.from_numpy, splits.from_text(self.split_record["parts"], 1 + len(fractions))))
        return self.draw_split(size, *fractions)

    def draw_split(self, size: int, *fractions: float, groups: np.ndarray | None = None) -> list[torch.Tensor]:
        """Draw sorted row numbers by `split_seed`: first the rest, then one set for each fraction.

        The first fraction is for validation. With `folds`, one fold takes its place, and the later sets stay the same.
        Rows with the same number in `groups`, as from `lockstep.splits.copy_groups`, stay together.
        """
        groups = np.arange(size) if groups is None else groups
        self._rows_were_split = True
        return list(map(torch.from_numpy, splits.draw(groups, fractions, self.split_seed, self._folds, self._fold)))

    def setup(self, stage: str) -> None:
        if self.splits:
            return
        if self.knows_its_samples:
            self.splits = self._load_filled_splits()
            return
        self.split_record.setdefault("separates_copies", True)
        if "draws" in self.split_record:
            self._load_as_recorded()
        else:
            self._load_and_record()
        if self.split_record["separates_copies"] and not self._is_other_data:
            self._leave_out_copies()

    def splits_by_itself(self) -> bool:
        """Whether `load` makes its splits without `split`, of samples that have no keys."""
        return not (self.knows_its_samples or self._draws or "trained" in self.split_record)

    def loaders_to_sketch(self) -> dict[str, DataLoader]:
        loaders = {name: self._loader(name) for name in ("val", "test")}
        return {name: loader for name, loader in loaders.items() if sketches.can_sketch(loader)}

    def _load_filled_splits(self) -> dict[str, Any]:
        loaded: Mapping[str, Any] = self.load()
        return {name: data for name, data in loaded.items() if isinstance(data, IterableDataset) or len(data)}

    def _keyed(self, *names: str) -> KeyedSplits:
        return KeyedSplits({name: self.splits[name] for name in names if name in self.splits}, self.sample_keys)

    def _load_and_record(self) -> None:
        """For a new run. Samples have keys only once they are loaded, so data with copies is loaded twice."""
        before = {
            name: copy(value) if type(value) in (list, dict, set) else value for name, value in vars(self).items()
        }
        generators = host_generators()
        self.splits = self._load_filled_splits()
        if not self._draws:
            return
        keyed = self._keyed(*SPLITS)
        if self.split_record["separates_copies"] and (parts := self._parts_with_copies_together(keyed)):
            # What `load` has fitted or drawn is forgotten, or it would know rows that are now held out.
            vars(self).clear()
            vars(self).update(before)
            set_host_generators(generators)
            self.split_record["parts"] = splits.as_text(parts, sum(map(len, parts)))
            self.splits = self._load_filled_splits()
            keyed = self._keyed(*SPLITS)
        self.split_record |= {
            "draws": list(self._draws),
            "seen": keyed.seen().state_dict(),
            "sketches": {name: sketches.of(loader) for name, loader in self.loaders_to_sketch().items()},
        }

    def _parts_with_copies_together(self, keyed: KeyedSplits) -> list[np.ndarray] | None:
        """None if there are no copies, or if the data sets are not simply the parts of one call of `split`."""
        if len(self._draws) > 1:
            return None
        size, *fractions = self._draws[0][:-3]
        groups = keyed.copy_groups_of_rows([part.numpy() for part in self.draw_split(size, *fractions)])
        if groups is None or groups.max() + 1 == size:
            return None
        return [part.numpy() for part in self.draw_split(size, *fractions, groups=groups)]

    def _load_as_recorded(self) -> None:
        """For a stored run. Of other data than its own, all is predicted, and what the run has not used is scored."""
        trained = Seen(self.split_record["seen"])
        self.splits = self._load_filled_splits()
        if not self._is_other_data:
            keyed = self._keyed(*SPLITS)
            if self._is_as_in_training(keyed, trained):
                return
            drawn = self.splits
            self._is_other_data = True
            self.splits = self._load_filled_splits()
            # With as many samples and none in common, these may be the same ones, prepared in another way.
            if len(keyed.keys) and not np.isin(keyed.keys, trained.keys(*SPLITS)).any():
                notice("No sample is as it was in training. The same places as then are scored, and all are predicted.")
                self.splits = drawn | {"predict": self.splits[self.predicted_split()]}
                return
        predicted = {"predict": self.splits[self.predicted_split()]} if self.predicted_split() in self.splits else {}
        self.scored_rows = self._keyed("val", "test").unused_rows(trained, type(self).__name__)
        self.splits = predicted | {name: Subset(self.splits[name], rows) for name, rows in self.scored_rows.items()}

    def _is_as_in_training(self, keyed: KeyedSplits, trained: Seen) -> bool:
        """Keys tell exactly. Sketches tell for data that has none, and whether keys differ by rounding alone."""
        seen, sketched = keyed.seen(), self.split_record.get("sketches", {})
        if seen == trained and (keyed.is_complete or not sketched):
            return True
        if seen != trained and (not sketched or not keyed.may_be_rounded(trained)):
            return False
        loaders = self.loaders_to_sketch()
        return all(name in loaders and sketches.matches(loaders[name], sketched[name]) for name in sketched)

    def _leave_out_copies(self) -> None:
        """From splits that are the user's own. They are still predicted, so that `identifiers` lines up."""
        keyed = self._keyed(*SPLITS)
        if not self._draws and "train" in keyed.rows:  # other data may come to hold these samples
            self.split_record.setdefault("trained", keyed.trained_samples().state_dict())
        self.scored_rows = keyed.rows_without_copies(Seen(self.split_record.get("trained")))
        for name, rows in self.scored_rows.items():
            self._with_copies[name] = self.splits.pop(name)
            if rows:
                self.splits[name] = Subset(self._with_copies[name], rows)

    def train_dataloader(self) -> Any:
        name, data = type(self).__name__, self.splits.get("train")
        if data is None:
            raise UsageError(
                f"{name} found no samples to train on. Check the data options. "
                "To resume a run, restore the data that it had."
            )
        if self._folds and not (self._rows_were_split and "val" in self.splits):
            raise UsageError(
                f"{name} does not draw its validation samples with `split`, so all folds would be the same. "
                "Leave data.folds out, or give it data without a validation split of its own."
            )
        if self._folds:
            notice(f"Validating on data.fold={self._fold} of folds 0 to {self._folds - 1}.", once=True)
        if self.drop_last and not isinstance(data, IterableDataset) and len(data) < self.batch_size:  # type: ignore[arg-type]
            raise UsageError(
                f"data.drop_last=true leaves no batch: there are fewer than {self.batch_size} training samples. "
                "Lower data.batch_size."
            )
        loader: Any = self._loader("train")
        if isinstance(data, IterableDataset) and hasattr(data, "set_epoch"):
            loader.sampler.set_epoch = data.set_epoch  # Lightning tells the epoch to samplers only
        return loader

    def val_dataloader(self) -> Any:
        return self._loader("val")

    def test_dataloader(self) -> Any:
        return self._loader("test")

    def predict_dataloader(self) -> Any:
        name = self.predicted_split()
        return self._loader(name, self._with_copies.get(name))

    def predicted_split(self) -> str:
        return next((name for name in ("predict", "test") if name in self.splits | self._with_copies), "val")

    def _loader(self, name: str, data: Dataset | None = None) -> Any:
        data = self.splits.get(name) if data is None else data
        if data is None:
            return []
        is_stream = isinstance(data, IterableDataset)
        return DataLoader(
            data,
            batch_size=self.batch_size,
            shuffle=name == "train" and not is_stream,
            drop_last=name == "train" and self.drop_last,
            collate_fn=self.collate,
            num_workers=self.num_workers,
            # A worker that stays would keep its first copy of a stream, and so the first epoch's order.
            persistent_workers=self.num_workers > 0 and not is_stream,
            pin_memory=self.trainer is not None and self.trainer.strategy.root_device.type == "cuda",
        )
