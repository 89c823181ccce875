"""The base class of a data set."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from lockstep.lightning_api import pl
from lockstep.messages import UsageError, notice
from lockstep.seen import Seen, fingerprints, row_fingerprints


class DataModule(pl.LightningDataModule):
    """Turns the data sets that `load` returns into loaders. `batch_size` is the global batch under every strategy."""

    collate: Callable[[list[Any]], Any] | None = None  # torch's default, unless a subclass defines the method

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
        self.splits: dict[str, Dataset] = {}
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
        data = self.splits.get(split)
        is_labelled = split != "predict" or self._is_other_data
        if is_labelled and isinstance(data, TensorDataset) and [each.dim() for each in data.tensors[1:]] == [1]:
            return data.tensors[1].tolist()
        return None

    def sample_keys(self, data: Any) -> np.ndarray | None:
        """A key for each sample of one of the data sets, or None. Tensors and lists of text are known by default."""
        if isinstance(data, Subset):
            whole = self.sample_keys(data.dataset)
            return None if whole is None else whole[np.asarray(data.indices, dtype=np.int64)]
        if isinstance(data, TensorDataset):
            # Whole numbers after the first tensor are labels, which may be corrected later.
            inputs = [data.tensors[0], *(each for each in data.tensors[1:] if each.is_floating_point())]
            rows = (each.detach().cpu().contiguous().view(-1).view(torch.uint8) for each in inputs)
            return row_fingerprints(*(each.numpy().reshape(len(data), -1) for each in rows))
        return fingerprints(data) if isinstance(data, list) and all(isinstance(each, str) for each in data) else None

    def split(self, size: int, *fractions: float) -> list[torch.Tensor]:
        """As `draw_split`. Of other data than the run's, each part is all rows, and `setup` picks those to score."""
        self._draws.append([int(size), *map(float, fractions), self.split_seed, self._folds, self._fold])
        self._is_other_data |= bool(self.split_record) and self._draws[-1] not in self.split_record["draws"]
        return [torch.arange(size)] * (1 + len(fractions)) if self._is_other_data else self.draw_split(size, *fractions)

    def draw_split(self, size: int, *fractions: float) -> list[torch.Tensor]:
        """Draw sorted row numbers by `split_seed`: first the rest, then one set for each fraction.

        The first fraction is for validation. With `folds`, one fold takes its place, and the later sets stay the same.
        """
        counts = [max(1, round(size * fraction)) if fraction else 0 for fraction in fractions]
        if min(fractions) < 0 or sum(counts) >= size:
            raise UsageError(
                f"Holding out {' and '.join(map(str, fractions))} of {size} samples leaves none to train on. "
                "Use more data, or smaller fractions between 0 and 1."
            )
        order = torch.randperm(size, generator=torch.Generator().manual_seed(self.split_seed))
        parts = list(order.split([size - sum(counts), *counts]))
        if self._folds:
            parts[:2] = self._train_and_val(torch.cat(parts[:2]), self._folds)
        self._rows_were_split = True
        return [rows.sort().values for rows in parts]

    def _train_and_val(self, rows: torch.Tensor, folds: int) -> list[torch.Tensor]:
        if len(rows) < folds:
            raise UsageError(f"{len(rows)} samples are too few for data.folds={folds}. Use fewer folds.")
        parts = list(rows.tensor_split(folds))
        val = parts.pop(self._fold)
        return [torch.cat(parts), val]

    def setup(self, stage: str) -> None:
        if self.splits:
            return
        self.splits = self._load_filled_splits()
        if not self._draws:
            return
        if not self._is_other_data:
            keys, rows = self._keys_end_to_end("train", "val", "test")
            seen = Seen.of(keys, rows)
            self.split_record = self.split_record or {"draws": self._draws, "seen": seen.state_dict()}
            trained = Seen(self.split_record["seen"])
            if seen == trained:
                return
            drawn, self._is_other_data = self.splits, True
            self.splits = self._load_filled_splits()
            # With as many samples and none in common, these may be the same ones, prepared in another way.
            if not np.isin(keys, trained.keys("train", "val", "test")).any():
                notice("No sample is as it was in training. The same places as then are scored, and all are predicted.")
                self.splits = drawn | {"predict": self.splits[self.predicted_split()]}
                return
        self.splits = self._unused_samples()

    def _load_filled_splits(self) -> dict[str, Any]:
        loaded: Mapping[str, Any] = self.load()
        return {name: data for name, data in loaded.items() if isinstance(data, IterableDataset) or len(data)}

    def _keys_end_to_end(self, *splits: str) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The keys of the splits that have them, end to end, and the rows that each split has among them."""
        keys, rows = fingerprints([]), {}
        for name in splits:
            if name in self.splits and (own := self.sample_keys(self.splits[name])) is not None:
                keys, rows[name] = np.concatenate([keys, own]), np.arange(len(own)) + len(keys)
        return keys, rows

    def _unused_samples(self) -> dict[str, Any]:
        """Of other data than the training's, all is predicted, and what the run has not used is scored."""
        whole: dict[str, Any] = {name: self.splits[name] for name in ("val", "test") if name in self.splits}
        splits = {"predict": self.splits[self.predicted_split()]} if whole or "predict" in self.splits else {}
        trained, (keys, rows) = Seen(self.split_record["seen"]), self._keys_end_to_end(*whole)
        if rows.keys() != whole.keys() or not len(trained.keys("train")):
            notice(
                "The data is not as it was in training, and any of its samples may have been trained on, so none is "
                f"scored. To have them told apart, give {type(self).__name__} a `sample_keys` method before training."
            )
            return splits
        if "test" in rows:  # new samples test, and the old validation samples still validate
            is_same = "val" in rows and np.array_equal(keys[rows["val"]], keys[rows["test"]])
            rows["val"] = rows["test"] if is_same else rows.get("val", rows["test"][:0])
            chosen = trained.held_out(keys, rows["val"], test=rows["test"])
        else:
            chosen = trained.held_out(keys, val=rows.get("val"))
        for name, part in chosen.items():
            if len(part):
                splits[name] = Subset(whole[name], (part - rows[name][0]).tolist())
        return splits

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
        return self._loader(self.predicted_split())

    def predicted_split(self) -> str:
        return next((name for name in ("predict", "test") if name in self.splits), "val")

    def _loader(self, name: str) -> DataLoader | list[DataLoader]:
        if name not in self.splits:
            return []
        is_stream = isinstance(self.splits[name], IterableDataset)
        return DataLoader(
            self.splits[name],
            batch_size=self.batch_size,
            shuffle=name == "train" and not is_stream,
            drop_last=name == "train" and self.drop_last,
            collate_fn=self.collate,
            num_workers=self.num_workers,
            # A worker that stays would keep its first copy of a stream, and so the first epoch's order.
            persistent_workers=self.num_workers > 0 and not is_stream,
            pin_memory=self.trainer is not None and self.trainer.strategy.root_device.type == "cuda",
        )
