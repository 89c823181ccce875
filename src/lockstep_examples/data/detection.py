"""What every detection data module does: classes, transforms, batches, and folders of unlabelled pictures."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional as F

import lockstep
from lockstep.seen import Seen
from lockstep_examples.data.annotations import AREA, CROWD, DIFFICULT, LABEL
from lockstep_examples.data.picture_files import Picture, settle_bits, unlabelled_pictures

Target = dict[str, Any]


class DetectionData(lockstep.DataModule):
    """A subclass writes `load_labelled`, which also fills `categories` unless a checkpoint has done so."""

    gives = "pictures with boxes"
    preparation = "Upright RGB pictures of any size, channels first, divided by 255. The model scales and normalises."

    def __init__(self, images: str | None = None, transforms: Sequence[Callable] | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.images = images
        self.transforms = list(transforms or [])
        self.categories: dict[str, int] = {}  # each class's own id, in the order of the labels from 1
        self.bits: int | None = None  # that pictures of more than 8 bits use
        self.seen = Seen()

    def load_labelled(self) -> Mapping[str, Dataset]:
        """Return splits whose samples are a PIL image and a target: see `PictureSet`."""
        raise NotImplementedError

    def load(self) -> dict[str, Dataset]:
        if self.images is not None:
            return {"predict": _Samples(self._unlabelled(Path(str(self.images)).expanduser()), None)}
        splits = self.load_labelled()
        return {name: _Samples(data, self.transforms if name == "train" else None) for name, data in splits.items()}

    def model_args(self) -> dict[str, Any]:
        return {"classes": ["background", *self.categories], "category_ids": [-1, *self.categories.values()]}

    def state_dict(self) -> dict[str, Any]:
        classes = {"classes": list(self.categories), "category_ids": list(self.categories.values())}
        return classes | {"bits": self.bits, "seen": self.seen.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.categories = dict(zip(state_dict["classes"], state_dict["category_ids"], strict=True))
        self.bits, self.seen = state_dict.get("bits", 16), Seen(state_dict.get("seen"))

    @lockstep.per_shard
    def collate(self, samples: list[tuple[Tensor, Target]]) -> tuple[list[Tensor], list[Target]]:
        return [image for image, _ in samples], [target for _, target in samples]

    def made_up_batch(self) -> tuple[list[Tensor], list[Target]]:
        """Blotches, for an export without the data."""
        colours = torch.rand(3, 3, 12, 16, generator=torch.Generator().manual_seed(0))
        return self.collate([(image, {}) for image in F.resize(colours, [240, 320])])

    def _unlabelled(self, folder: Path) -> Dataset:
        if not self.categories:
            raise lockstep.UsageError("data.images has no labels to train on. Use it with eval.py, or set data.root.")
        no_boxes = np.zeros((0, LABEL + 1), np.float32)
        pictures = unlabelled_pictures(folder)
        settle_bits(pictures, self.bits)
        return PictureSet([(picture, no_boxes) for picture in pictures])


class PictureSet(Dataset):
    """Pictures, opened on demand, each with its table of boxes."""

    def __init__(self, items: list[tuple[Picture, np.ndarray]]) -> None:
        self.items = items

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> tuple[Image.Image, Target]:
        picture, table = self.items[index]
        return picture.open(), {
            "image_id": picture.id,
            "file_name": picture.name,
            "boxes": torch.tensor(table[:, :4]),
            "labels": torch.tensor(table[:, LABEL]).long(),
            "area": torch.tensor(table[:, AREA]),
            "iscrowd": torch.tensor(table[:, CROWD] > 0),
            "difficult": torch.tensor(table[:, DIFFICULT] > 0),
        }


class _Samples(Dataset):
    """Samples as the model takes them. Only training has transforms, so predictions are in each picture's pixels."""

    def __init__(self, source: Any, transforms: list[Callable] | None) -> None:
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


def _for_training(image: Tensor, target: Target, transforms: list[Callable]) -> tuple[Tensor, Target]:
    single = ~(target["iscrowd"] | target["difficult"])
    boxes = tv_tensors.BoundingBoxes(target["boxes"][single], format="XYXY", canvas_size=F.get_size(image))
    target = {"boxes": boxes, "labels": target["labels"][single]}
    for transform in transforms:
        image, target = transform(image, target)
    boxes = F.clamp_bounding_boxes(target["boxes"]).as_subclass(Tensor)
    # A crop can leave a box without area, on which torchvision aborts. The margin survives the model's resizing.
    visible = (boxes[:, 2:] - boxes[:, :2] > 0.01).all(1)
    return image, {"boxes": boxes[visible], "labels": target["labels"][visible]}
