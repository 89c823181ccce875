"""The base class of a data set."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lockstep.lightning_api import pl
from lockstep.messages import UsageError, notice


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

    def split(self, size: int, *fractions: float) -> list[torch.Tensor]:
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
        if not self.splits:
            self.splits = {
                name: data
                for name, data in self.load().items()
                if isinstance(data, IterableDataset) or len(data)  # type: ignore[arg-type]
            }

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
