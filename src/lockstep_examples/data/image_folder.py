"""Pictures to classify: a folder for each class, with or without train/, val/ and test/ above them.

`ClassFolders` finds the pictures and splits them. This file scales and transforms them for the model.
"""

import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Unpack

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms.v2 import functional as F

from lockstep import UsageError, notice
from lockstep_data import DataOptions
from lockstep_data.pictures import ClassFolders, Sample

# The limits of a size that is taken from the pictures.
SMALLEST = 64
LARGEST = 224

Pixels = Image.Image | Tensor
Transform = Callable[[Pixels], Pixels]


class ImageFolder(ClassFolders):
    """A batch is RGB pictures of `size`×`size` from 0 to 1, and their labels. Without `root`, it has 1,000 digits."""

    gives = "labelled pictures"

    def __init__(
        self,
        root: str | None = None,
        images: str | None = None,
        size: int | None = None,
        val_fraction: float = 0.15,
        test_fraction: float = 0.15,
        transforms: Sequence[Transform] | None = None,
        crop: float | None = None,
        **kwargs: Unpack[DataOptions],
    ) -> None:
        super().__init__(root, images, val_fraction, test_fraction, **kwargs)
        if size is not None and (type(size) is not int or not 1 <= size <= 4096):
            raise UsageError(f"data.size={size} is not valid. Give one side in pixels, up to 4096, such as 224.")
        if crop is not None and (type(crop) not in (int, float) or not 0 < crop <= 1):
            raise UsageError(f"data.crop={crop} is not valid. Give a share of the short side, up to 1, or null.")
        self.size = size
        self.crop = crop
        self.transforms = list(transforms or [])
        self.scales_first = False  # true for a checkpoint whose run scaled the pictures before it transformed them

    @property
    def preparation(self) -> str:
        part = "whole" if self.crop is None else f"cut to a central square of {self.crop:g} of the short side, and"
        return (
            f"Upright RGB pictures, {part} scaled to the input's size with Pillow's bilinear filter, channels first, "
            "divided by 255. The model normalises."
        )

    def load(self) -> dict[str, Dataset]:
        splits = self.find_samples()
        if self.size is None:
            self.size = _usual_size(splits)
            notice(f"Pictures are scaled to {self.size}×{self.size} (data.size).")

        scale = partial(_scaled, size=self.size, crop=self.crop)
        augmentations = [each(size=self.size) if isinstance(each, partial) else each for each in self.transforms]
        if self.scales_first:
            for_training = [scale, *augmentations]
        else:  # the transforms get all the pixels, so that a crop is as sharp as it can be
            for_training = [*augmentations, partial(scale, unless_sized=True)]

        datasets: dict[str, Dataset] = {}
        for name, samples in splits.items():
            transforms = for_training if name == "train" else [scale]
            datasets[name] = Pictures(samples, self.labels_of(samples), transforms)
        return datasets

    def model_args(self) -> dict[str, object]:
        return {"classes": self.classes, "size": self.size, "class_counts": self.class_counts}

    def state_dict(self) -> dict[str, Any]:
        # `crop` is stored for the description that `lockstep export` writes.
        return super().state_dict() | {"size": self.size, "crop": self.crop, "scales_first": self.scales_first}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if self.size is None:
            self.size = state_dict["size"]
        self.scales_first = state_dict.get("scales_first", True)


class Pictures(Dataset[tuple[Tensor, int]]):
    """Opens and transforms each picture on demand."""

    def __init__(self, samples: list[Sample], labels: list[int], transforms: Sequence[Transform]) -> None:
        self.samples = samples
        self.labels = labels
        self.transforms = transforms

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image: Pixels = self.samples[index].picture.open()
        for transform in self.transforms:
            image = transform(image)
        pixels = F.to_image(image).as_subclass(Tensor)
        return F.to_dtype(pixels, torch.float32, scale=True), self.labels[index]


def _usual_size(splits: dict[str, list[Sample]]) -> int:
    """Return the median short side, rounded down to a multiple of 32."""
    short_sides = []
    for samples in splits.values():
        short_sides += [min(sample.picture.size) for sample in samples]
    size = statistics.median_low(short_sides) // 32 * 32
    return min(max(size, SMALLEST), LARGEST)


def _scaled(image: Pixels, size: int, crop: float | None, unless_sized: bool = False) -> Pixels:
    """With `unless_sized`, a picture that has the size already, as after a random crop, stays as it is."""
    if unless_sized and F.get_size(image) == [size, size]:
        return image
    if crop is not None:
        side = max(1, round(min(F.get_size(image)) * crop))
        image = F.center_crop(image, [side])
    return F.resize(image, [size, size])
