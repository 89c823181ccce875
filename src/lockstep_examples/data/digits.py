"""Handwritten digits: 5,000 of MNIST's, which come with Lockstep and need no download."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import lockstep

PREPARATION = "Grey pictures of 1×28×28, white on black, divided by 255."


def bundled_digits() -> tuple[Tensor, Tensor]:
    """Pictures (uint8, 5000×1×28×28) and their labels, sorted by label."""
    rows = np.loadtxt(Path(lockstep.__file__).with_name("sample_data") / "digits.csv.gz", delimiter=",", dtype=np.uint8)
    table = torch.from_numpy(rows)
    return table[:, :-1].reshape(-1, 1, 28, 28), table[:, -1].long()


def digit_rows(pictures: Tensor, labels: Tensor) -> lockstep.TensorRows:
    return lockstep.TensorRows(pictures / 255, labels)


class Digits(lockstep.DataModule):
    """4,000 training, 500 validation and 500 test digits."""

    gives = "28×28 digits"
    preparation = PREPARATION

    def load(self) -> dict[str, lockstep.TensorRows]:
        pictures, labels = bundled_digits()
        # Mixed, or the sample pictures and a limited validation would hold nothing but zeros.
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(5000))
        splits = zip(("train", "val", "test"), self.split(len(labels), 0.1, 0.1), strict=True)
        return {name: digit_rows(pictures[order[rows]], labels[order[rows]]) for name, rows in splits}
