"""Loaders that are cut by index."""

import os

import pytest
import pytorch_lightning as pl
import torch
from harness import on
from torch.utils.data import DataLoader, Dataset


class Noisy(Dataset):
    def __init__(self, workers):
        self.forbidden = os.getpid() if workers else None

    def __len__(self):
        return 7

    def __getitem__(self, index):
        assert os.getpid() != self.forbidden
        return (index + torch.rand(2) / 2,)


class Echo(pl.LightningModule):
    def predict_step(self, batch):
        return batch[0]


def mixed(samples):
    rows = torch.stack([row for (row,) in samples])
    return (rows + rows.roll(1, 0) * torch.rand(()),)


class Batched(Dataset):
    """It fetches a batch at once, and gives no list of samples."""

    def __len__(self):
        return 7

    def __getitems__(self, indices):
        return torch.tensor(indices).cumsum(0)


LOADERS = {
    "a collate function that looks across samples": lambda: DataLoader(Noisy(0), 3, collate_fn=mixed),
    "the same with workers": lambda: DataLoader(Noisy(2), 3, collate_fn=mixed, num_workers=2),
    "shards that torch would collate to different dtypes": lambda: DataLoader([(1,), (2,), (0.5,), (3,)], 4),
    "a data set that makes batches": lambda: DataLoader(Batched(), 3, collate_fn=lambda rows: (rows,)),
    "names": lambda: DataLoader([({"name": f"{at}.png", "size": (at, 2)},) for at in range(7)], 3),
}


@pytest.mark.parametrize("layout", ["dp2", "ddp2"])
def test_a_batch_is_one_devices_however_its_samples_are_collated(layout):
    def run(make_trainer):
        return {name: repr(make_trainer().predict(Echo(), make())) for name, make in LOADERS.items()}

    assert on(layout, run)[-1] == on("dp1", run)[0]
