"""Scenes composed from the bundled digits, so that a detector runs with no data of your own."""

from typing import Unpack

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from lockstep import UsageError
from lockstep_data.boxes import Target
from lockstep_data.pictures import bundled_digits
from lockstep_examples.data.detection import DetectionData, DetectionOptions

# A scene is a grid. A cell holds at most one digit, so none hides another.
ROWS = 2
COLUMNS = 3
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
        **kwargs: Unpack[DetectionOptions],
    ) -> None:
        super().__init__(**kwargs)
        if min(height, width) < MIN_SIDE:
            raise UsageError(f"Scenes of {width}×{height} are too small. Use {MIN_SIDE} pixels a side or more.")
        self.sizes = {"train": train_size, "val": val_size, "test": test_size}
        self.shape = (height, width)

    def load_labelled(self) -> dict[str, "SceneSet"]:
        categories = {str(digit): digit for digit in range(10)}
        if self.categories and self.categories != categories:
            raise UsageError("This model was not trained on the digit scenes. Choose data=voc, coco or yolo.")
        self.categories = categories
        digits, values = bundled_digits()
        pools = self.split(len(digits), 0.1, 0.1)  # so that no handwriting is in two splits
        splits = {}
        for number, (name, size) in enumerate(self.sizes.items()):
            rows = pools[number]
            splits[name] = SceneSet(digits[rows, 0], values[rows], size, self.shape, seed=(self.split_seed, number))
        return splits


class SceneSet(Dataset[tuple[Image.Image, Target]]):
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
        number = range(self.size)[index]  # raises IndexError past the end
        random = np.random.default_rng([*self.seed, number])
        height, width = self.shape
        cell = np.array([width // COLUMNS, height // ROWS])
        scene = Image.fromarray(random.integers(0, 100, (3, 4, 3), np.uint8)).resize((width, height))
        places = random.permutation(ROWS * COLUMNS)
        count = random.integers(2, ROWS * COLUMNS + 1)

        boxes = []
        labels = []
        for place in places[:count]:
            choice = random.integers(len(self.digits))
            side = round(cell.min() * random.uniform(0.5, 1))
            ink = Image.fromarray(self.digits[choice]).resize((side, side), Image.Resampling.BILINEAR)
            corner = cell * (place % COLUMNS, place // COLUMNS)
            x, y = (corner + random.integers(cell - side + 1)).tolist()
            colour = tuple(random.integers(160, 256, 3).tolist())
            scene.paste(colour, (x, y), ink)
            left, top, right, bottom = ink.getbbox() or (0, 0, side, side)
            boxes.append([x + left, y + top, x + right, y + bottom])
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
