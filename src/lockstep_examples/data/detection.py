"""What the detector's data modules share: transforms, batches, and folders of unlabelled pictures.

`BoxSource` keeps the classes and splits the pictures. This file turns them into what the model takes.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Protocol, Unpack

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional as F

import lockstep
from lockstep_data import DataOptions
from lockstep_data.boxes import BoxSource, Target

Transform = Callable[[Tensor, Target], tuple[Tensor, Target]]  # such as those of torchvision.transforms.v2
Batch = tuple[list[Tensor], list[Target]]


class DetectionOptions(DataOptions, total=False):
    """The arguments of `DetectionData`, as the type of a subclass's `**kwargs`."""

    images: str | None
    transforms: Sequence[Transform] | None


class LabelledPictures(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> tuple[Image.Image, Target]: ...


class DetectionData(BoxSource):
    """A subclass writes `load_labelled`. `images` is a folder of pictures without labels, to predict in their place."""

    gives = "pictures with boxes"
    preparation = "Upright RGB pictures of any size, channels first, divided by 255. The model scales and normalises."

    def __init__(
        self,
        images: str | None = None,
        transforms: Sequence[Transform] | None = None,
        **kwargs: Unpack[DataOptions],
    ) -> None:
        super().__init__(**kwargs)
        self.images = images
        self.transforms = list(transforms or [])
        self.draws_predictions = bool(images)

    def load_labelled(self) -> Mapping[str, LabelledPictures]:
        """Return the splits, and fill `categories` unless a checkpoint has done so."""
        raise NotImplementedError

    def load(self) -> dict[str, Dataset]:
        if self.images is not None:
            return {"predict": Samples(self.unlabelled(Path(str(self.images)).expanduser()))}
        # Only training has transforms, so predictions are in each picture's own pixels.
        splits = self.load_labelled()
        return {name: Samples(data, self.transforms if name == "train" else None) for name, data in splits.items()}

    def model_args(self) -> dict[str, object]:
        return {"classes": ["background", *self.categories], "category_ids": [-1, *self.categories.values()]}

    @lockstep.per_shard
    def collate(self, samples: list[tuple[Tensor, Target]]) -> Batch:
        return [image for image, _ in samples], [target for _, target in samples]

    def made_up_batch(self) -> Batch:
        """Return pictures of blotches, so that `lockstep export` does not need the data."""
        colours = torch.rand(3, 3, 12, 16, generator=torch.Generator().manual_seed(0))
        return self.collate([(image, {}) for image in F.resize(colours, [240, 320])])


class Samples(Dataset[tuple[Tensor, Target]]):
    """Samples as the model takes them. `transforms` is None for all splits but the training's."""

    def __init__(self, source: LabelledPictures, transforms: list[Transform] | None = None) -> None:
        self.source = source
        self.transforms = transforms

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> tuple[Tensor, Target]:
        picture, target = self.source[index]
        image = F.to_image(picture)
        if self.transforms is not None:
            image, target = _for_training(image, target, self.transforms)
        return F.to_dtype(image.as_subclass(Tensor), torch.float32, scale=True), target


def _for_training(image: Tensor, target: Target, transforms: list[Transform]) -> tuple[Tensor, Target]:
    """Transform a picture with its boxes, and leave out the objects that are not trained on."""
    is_wanted = ~(target["iscrowd"] | target["difficult"])
    boxes = tv_tensors.BoundingBoxes(target["boxes"][is_wanted], format="XYXY", canvas_size=F.get_size(image))
    target = {"boxes": boxes, "labels": target["labels"][is_wanted]}
    for transform in transforms:
        image, target = transform(image, target)
    boxes = F.clamp_bounding_boxes(target["boxes"]).as_subclass(Tensor)
    # A crop can leave a box without area, on which torchvision aborts. The margin survives the model's resizing.
    is_visible = (boxes[:, 2:] - boxes[:, :2] > 0.01).all(1)
    return image, {"boxes": boxes[is_visible], "labels": target["labels"][is_visible]}
