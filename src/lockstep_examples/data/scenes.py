"""Scenes composed from the bundled digits, so that a detector runs with no data of your own."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from lockstep import UsageError
from lockstep_examples.data.detection import DetectionData, Target
from lockstep_examples.data.digits import bundled_digits

GRID = (2, 3)  # a cell holds at most one digit, so none hides another
MIN_SIDE = 32


class Scenes(DetectionData):
    """Two to six coloured digits on a dark background, to be found and named."""

    def __init__(
        self,
        train_size: int = 200,
        val_size: int = 40,
        test_size: int = 40,
        height: int = 240,
        width: int = 320,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if min(height, width) < MIN_SIDE:
            raise UsageError(f"Scenes of {width}×{height} are too small. Use {MIN_SIDE} pixels a side or more.")
        self.sizes = {"train": train_size, "val": val_size, "test": test_size}
        self.shape = (height, width)

    def load_labelled(self) -> dict[str, Dataset]:
        categories = {str(digit): digit for digit in range(10)}
        if self.categories and self.categories != categories:
            raise UsageError("This model was not trained on the digit scenes. Choose data=voc, coco or yolo.")
        self.categories = categories
        digits, values = bundled_digits()
        pools = self.split(len(digits), 0.1, 0.1)  # no handwriting is in two splits
        return {
            name: _SceneSet(digits[rows, 0], values[rows], size, self.shape, seed=(self.split_seed, number))
            for number, ((name, size), rows) in enumerate(zip(self.sizes.items(), pools, strict=True))
        }


class _SceneSet(Dataset):
    """Composes each scene on demand, from its index and the split's seed."""

    def __init__(
        self, digits: Tensor, values: Tensor, size: int, shape: tuple[int, int], seed: tuple[int, int]
    ) -> None:
        self.digits = digits.numpy()
        self.values = values.tolist()
        self.size = size
        self.shape = shape
        self.seed = seed

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> tuple[Image.Image, Target]:
        random = np.random.default_rng([*self.seed, range(self.size)[index]])
        height, width = self.shape
        rows, columns = GRID
        cell = np.array([width // columns, height // rows])
        scene = Image.fromarray(random.integers(0, 100, (3, 4, 3), np.uint8)).resize((width, height))
        boxes, labels = [], []
        for place in random.permutation(rows * columns)[: random.integers(2, rows * columns + 1)]:
            choice = random.integers(len(self.digits))
            side = round(cell.min() * random.uniform(0.5, 1))
            ink = Image.fromarray(self.digits[choice]).resize((side, side), Image.Resampling.BILINEAR)
            x, y = (cell * (place % columns, place // columns) + random.integers(cell - side + 1)).tolist()
            scene.paste(tuple(random.integers(160, 256, 3).tolist()), (x, y), ink)
            boxes.append(np.add(ink.getbbox() or (0, 0, side, side), (x, y, x, y)).tolist())
            labels.append(self.values[choice] + 1)
        unmarked = torch.zeros(len(boxes), dtype=torch.bool)
        return scene, {
            "image_id": index,
            "file_name": f"scene {index}",
            "boxes": torch.tensor(boxes, dtype=torch.float32),
            "labels": torch.tensor(labels),
            "iscrowd": unmarked,
            "difficult": unmarked,
        }
