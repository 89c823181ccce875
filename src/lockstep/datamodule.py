"""The base class of a data set."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from lockstep.lightning_api import pl
from lockstep.messages import UsageError


class DataModule(pl.LightningDataModule):
    """Turns the data sets that `load` returns into loaders. `batch_size` is the global batch under every strategy."""

    collate: Callable[[list[Any]], Any] | None = None  # torch's default, unless a subclass defines the method

    def __init__(
        self, batch_size: int = 128, shards: int | None = None, num_workers: int = 0, split_seed: int = 0
    ) -> None:
        super().__init__()
        self.batch_size = batch_size
        self.shards = shards
        self.num_workers = num_workers
        self.split_seed = split_seed
        self.splits: dict[str, Dataset] = {}

    def load(self) -> Mapping[str, Dataset]:
        """Return any of "train", "val", "test" and "predict". Downloads belong in `prepare_data`.

        `eval.py` and a resumed run call `load_state_dict` first, so that what was fitted need not be fitted again.
        """
        raise NotImplementedError

    def model_args(self) -> dict[str, Any]:
        """Arguments of the model that depend on the data, such as its number of classes. Called after `load`."""
        return {}

    def split(self, size: int, *fractions: float) -> list[torch.Tensor]:
        """Draw sorted row numbers by `split_seed`: first the rest, then one set for each fraction."""
        counts = [max(1, round(size * fraction)) if fraction else 0 for fraction in fractions]
        if min(fractions) < 0 or sum(counts) >= size:
            raise UsageError(
                f"Holding out {' and '.join(map(str, fractions))} of {size} samples leaves none to train on. "
                "Use more data, or smaller fractions between 0 and 1."
            )
        order = torch.randperm(size, generator=torch.Generator().manual_seed(self.split_seed))
        return [rows.sort().values for rows in order.split([size - sum(counts), *counts])]

    def setup(self, stage: str) -> None:
        if not self.splits:
            self.splits = {name: data for name, data in self.load().items() if len(data)}  # type: ignore[arg-type]

    def train_dataloader(self) -> Any:
        if "train" not in self.splits:
            raise UsageError(
                f"{type(self).__name__} found no samples to train on. Check the data options. "
                "To resume a run, restore the data that it had."
            )
        return self._loader("train")

    def val_dataloader(self) -> Any:
        return self._loader("val")

    def test_dataloader(self) -> Any:
        return self._loader("test")

    def predict_dataloader(self) -> Any:
        return self._loader(next((name for name in ("predict", "test") if name in self.splits), "val"))

    def _loader(self, name: str) -> DataLoader | list[DataLoader]:
        if name not in self.splits:
            return []
        return DataLoader(
            self.splits[name],
            batch_size=self.batch_size,
            shuffle=name == "train",
            collate_fn=self.collate,
            num_workers=self.num_workers,
            persistent_workers=self.num_workers > 0,
            pin_memory=self.trainer is not None and self.trainer.strategy.root_device.type == "cuda",
        )
