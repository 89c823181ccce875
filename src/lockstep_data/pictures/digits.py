"""Handwritten digits: the 5,000 that come with Lockstep, and the files of the full MNIST."""

import io
import math
import struct
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from xopen import xopen

from lockstep import UsageError
from lockstep_data import SAMPLE_DATA

IDX_OF_BYTES = 0x800  # an IDX file's first number is this plus its dimensions


def bundled_digits() -> tuple[Tensor, Tensor]:
    """Return pictures (uint8, 5000×1×28×28) and their labels, sorted by label."""
    table = torch.from_numpy(np.loadtxt(SAMPLE_DATA / "digits.csv.gz", delimiter=",", dtype=np.uint8))
    return table[:, :-1].reshape(-1, 1, 28, 28), table[:, -1].long()


def read_idx(path: Path, dimensions: int) -> Tensor:
    """Return the bytes of a file in MNIST's IDX format, which may be compressed."""
    try:
        # Without the name, so that the content decides: browsers unpack a .gz file and keep its name.
        content = xopen(io.BytesIO(path.read_bytes()), "rb", threads=0).read()
        magic, *shape = struct.unpack_from(f">{1 + dimensions}I", content)
        values = bytearray(content[4 * (1 + dimensions) :])
        if magic != IDX_OF_BYTES + dimensions or len(values) != math.prod(shape) or not values:
            raise EOFError
    except Exception as error:  # each of xopen's back ends has errors of its own
        raise UsageError(f"{path} is cut short or damaged. Delete it and fetch it again.") from error
    return torch.frombuffer(values, dtype=torch.uint8).view(shape)


class Digit:
    """A bundled digit that stands in for a `Picture`."""

    size = (28, 28)

    def __init__(self, pixels: Tensor) -> None:
        self.pixels = pixels[0].numpy()

    def open(self) -> Image.Image:
        return Image.fromarray(self.pixels).convert("RGB")

    def content(self, whole: bool = False) -> bytes:
        return self.pixels.tobytes()
