"""Handwritten digits: 5,000 of MNIST's, which come with Lockstep and need no download."""

import torch
from torch import Tensor

import lockstep
from lockstep_data.pictures import bundled_digits

PREPARATION = "Grey pictures of 1×28×28, white on black, divided by 255."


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
        pictures = pictures[order]
        labels = labels[order]
        train, val, test = self.split(len(labels), 0.1, 0.1)
        return {
            "train": digit_rows(pictures[train], labels[train]),
            "val": digit_rows(pictures[val], labels[val]),
            "test": digit_rows(pictures[test], labels[test]),
        }
