"""The full MNIST of LeCun, Cortes and Burges: 55,000 training, 5,000 validation and 10,000 test digits."""

import socket
from itertools import product
from pathlib import Path
from typing import Unpack

import torchvision
from torch import Tensor

import lockstep
from lockstep import UsageError, notice
from lockstep_data import DataOptions
from lockstep_data.pictures import read_idx
from lockstep_examples.data.digits import PREPARATION, digit_rows

TRAIN_FILES = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte")
TEST_FILES = ("t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")
FILES = TRAIN_FILES + TEST_FILES


class MNIST(lockstep.DataModule):
    """Reads the four files under `root`, and downloads them if there are none."""

    gives = "28×28 digits"
    preparation = PREPARATION

    def __init__(self, root: str = "data", **kwargs: Unpack[DataOptions]) -> None:
        super().__init__(**kwargs)
        self.root = Path(root)

    def find(self, name: str) -> Path | None:
        folders = (self.root, self.root / "MNIST" / "raw", self.root / "raw")  # by hand, or as torchvision has it
        spellings = (name, f"{name}.gz", name.replace("-idx", ".idx"))
        for folder, spelling in product(folders, spellings):
            if (folder / spelling).is_file():
                return folder / spelling
        return None

    def prepare_data(self) -> None:
        missing = [f"{name}.gz" for name in FILES if self.find(name) is None]
        if not missing:
            return
        advice = f"Put {', '.join(missing)} into {self.root}, or set data.root to the folder that has them."
        if any(self.root.glob("*ubyte*")):
            raise UsageError(f"MNIST is incomplete. {advice}")
        notice(f"Downloading MNIST into {self.root}.")
        socket.setdefaulttimeout(60)  # torchvision would wait for a silent server for ever
        try:
            torchvision.datasets.MNIST(self.root, download=True)
        except (RuntimeError, OSError) as error:
            raise UsageError(f"MNIST could not be downloaded. {advice}") from error
        finally:
            socket.setdefaulttimeout(None)

    def load(self) -> dict[str, lockstep.TensorRows]:
        pictures, labels = self._read_pair(*TRAIN_FILES)
        train, val = self.split(len(labels), 1 / 12)
        return {
            "train": digit_rows(pictures[train], labels[train]),
            "val": digit_rows(pictures[val], labels[val]),
            "test": digit_rows(*self._read_pair(*TEST_FILES)),
        }

    def _read_pair(self, pictures_name: str, labels_name: str) -> tuple[Tensor, Tensor]:
        pictures = read_idx(self.find(pictures_name) or self.root / pictures_name, dimensions=3)
        labels = read_idx(self.find(labels_name) or self.root / labels_name, dimensions=1)
        if pictures.shape != (len(labels), 28, 28):
            raise UsageError(f"{pictures_name} and {labels_name} in {self.root} do not match. Replace both.")
        return pictures.unsqueeze(1), labels.long()
