"""The full MNIST of LeCun, Cortes and Burges: 55,000 training, 5,000 validation and 10,000 test digits."""

import io
import math
import socket
import struct
from pathlib import Path
from typing import Any

import torch
import torchvision
from torch import Tensor
from xopen import xopen

import lockstep
from lockstep_examples.data.digits import PREPARATION, digit_rows

FILES = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")


class MNIST(lockstep.DataModule):
    """Reads the four files under `root`, and downloads them if there are none."""

    gives = "28×28 digits"
    preparation = PREPARATION

    def __init__(self, root: str = "data", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.root = Path(root)

    def find(self, name: str) -> Path | None:
        folders = (self.root, self.root / "MNIST" / "raw", self.root / "raw")  # by hand, or as torchvision has it
        names = (name, f"{name}.gz", name.replace("-idx", ".idx"))
        return next((folder / each for folder in folders for each in names if (folder / each).is_file()), None)

    def prepare_data(self) -> None:
        missing = [f"{name}.gz" for name in FILES if self.find(name) is None]
        advice = f"Put {', '.join(missing)} into {self.root}, or set data.root to the folder that has them."
        if missing and any(self.root.glob("*ubyte*")):
            raise lockstep.UsageError(f"MNIST is incomplete. {advice}")
        if missing:
            lockstep.notice(f"Downloading MNIST into {self.root}.")
            socket.setdefaulttimeout(60)  # torchvision would wait for a silent server for ever
            try:
                torchvision.datasets.MNIST(self.root, download=True)
            except (RuntimeError, OSError) as error:
                raise lockstep.UsageError(f"MNIST could not be downloaded. {advice}") from error
            finally:
                socket.setdefaulttimeout(None)

    def load(self) -> dict[str, lockstep.TensorRows]:
        pictures, labels = self._pair(*FILES[:2])
        train, val = self.split(len(labels), 1 / 12)
        return {
            "train": digit_rows(pictures[train], labels[train]),
            "val": digit_rows(pictures[val], labels[val]),
            "test": digit_rows(*self._pair(*FILES[2:])),
        }

    def _pair(self, pictures_name: str, labels_name: str) -> tuple[Tensor, Tensor]:
        pictures, labels = read_idx(self.find(pictures_name), 3), read_idx(self.find(labels_name), 1)
        if pictures.shape != (len(labels), 28, 28):
            raise lockstep.UsageError(f"{pictures_name} and {labels_name} in {self.root} do not match. Replace both.")
        return pictures.unsqueeze(1), labels.long()


def read_idx(path: Any, dimensions: int) -> Tensor:
    try:
        # Without the name, so that the content decides: browsers unpack a .gz file and keep its name.
        content = xopen(io.BytesIO(path.read_bytes()), "rb", threads=0).read()
        magic, *shape = struct.unpack_from(f">{1 + dimensions}I", content)
        values = bytearray(content[4 * (1 + dimensions) :])
        if magic != 0x800 + dimensions or len(values) != math.prod(shape) or not values:
            raise EOFError
    except Exception as error:  # each of xopen's back ends has errors of its own
        raise lockstep.UsageError(f"{path} is cut short or damaged. Delete it and fetch it again.") from error
    return torch.frombuffer(values, dtype=torch.uint8).view(shape)
