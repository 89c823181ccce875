"""The base of a detector's data module: one list of classes, the splits, and folders of unlabelled pictures."""

from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, TypedDict, Unpack

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

import lockstep
from lockstep import UsageError, notice
from lockstep.seen import Seen
from lockstep_data.boxes.annotations import AREA, CROWD, DIFFICULT, LABEL, Annotations, within_memory
from lockstep_data.options import DataOptions
from lockstep_data.pictures import Picture, settle_bits, split_pictures, unlabelled_pictures
from lockstep_data.wording import counted


class Target(TypedDict, total=False):
    """The objects in a picture. Each tensor has a row for each object."""

    image_id: int | str
    file_name: str
    boxes: Tensor  # x1, y1, x2, y2 in pixels
    labels: Tensor  # counted from 1
    area: Tensor
    iscrowd: Tensor
    difficult: Tensor


class _Item(NamedTuple):
    picture: Picture
    boxes: np.ndarray  # a table, with the columns that annotations.py names


class PictureSet(Dataset[tuple[Image.Image, Target]]):
    """Pictures, opened on demand, each with its objects."""

    def __init__(self, items: list[_Item]) -> None:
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


class BoxSource(lockstep.DataModule):
    """A subclass's `load` gets its pictures from `split_annotations`, or from `unlabelled`."""

    def __init__(self, **kwargs: Unpack[DataOptions]) -> None:
        super().__init__(**kwargs)
        # Stored in the checkpoint.
        self.categories: dict[str, int] = {}  # each class's own id, in the order of the labels from 1
        self.bits: int | None = None  # that pictures of more than 8 bits use
        self.seen = Seen()

    def state_dict(self) -> dict[str, Any]:
        return {
            "classes": list(self.categories),
            "category_ids": list(self.categories.values()),
            "bits": self.bits,
            "seen": self.seen.state_dict(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.categories = dict(zip(state_dict["classes"], state_dict["category_ids"], strict=True))
        self.bits = state_dict.get("bits", 16)
        self.seen = Seen(state_dict.get("seen"))

    def split_annotations(self, files: dict[str, Annotations], val_fraction: float) -> dict[str, PictureSet]:
        """Return the pictures of each split. If `files` has no "val", `val_fraction` of "train" is held out.

        This keeps copies of a picture in one split, and of changed data it leaves out what the run has used. So a
        subclass that calls it sets `knows_its_samples`.
        """
        is_new_run = not self.categories
        self._settle_categories(list(files.values()))
        labels = {name: label for label, name in enumerate(self.categories, 1)}
        items = {}
        pictures = []
        for split, file in files.items():
            with within_memory(file.source):
                items[split] = list(map(_Item, file.pictures, file.usable_boxes(labels)))
            pictures += file.pictures
        self.bits = settle_bits(pictures, self.bits)

        def draw(groups: np.ndarray) -> dict[str, Tensor]:
            train, val = self.draw_split(len(groups), val_fraction, groups=groups)
            return {"train": train, "val": val}

        items, self.seen = split_pictures(items, lambda item: item.picture, draw, self.seen, is_new_run)
        if "val" not in files and "train" in items and "val" in items:
            notice(f"No validation split: holding out {counted(len(items['val']), 'picture')} (data.val_fraction).")
        return {split: PictureSet(part) for split, part in items.items()}

    def unlabelled(self, folder: Path) -> PictureSet:
        """Return the pictures in a folder, without boxes, for a trained model to predict."""
        if not self.categories:
            raise UsageError("data.images has no labels to train on. Use it with eval.py, or set data.root.")
        pictures = unlabelled_pictures(folder)
        settle_bits(pictures, self.bits)
        no_boxes = np.zeros((0, LABEL + 1), np.float32)
        return PictureSet([_Item(picture, no_boxes) for picture in pictures])

    def _settle_categories(self, files: list[Annotations]) -> None:
        """Fill `categories`. A checkpoint fixes the classes and their order, and the ids are this data's own."""
        own_ids: dict[str, int] = {}
        for file in files:
            own_ids |= file.category_ids
        if not self.categories:
            self.categories = _classes_with_boxes(files, own_ids)
        taken = set(own_ids.values())
        spare_ids = count(max([*taken, *self.categories.values()]) + 1)
        for name, id in self.categories.items():
            if name in own_ids:
                self.categories[name] = own_ids[name]
            elif id in taken:  # by another class of this data
                self.categories[name] = next(spare_ids)


def _classes_with_boxes(files: list[Annotations], own_ids: dict[str, int]) -> dict[str, int]:
    """Return the label of each class, counted from 1 in the order of the data's ids, or else of the names."""
    used = set().union(*(file.names for file in files))
    if not used:
        raise UsageError(f"{files[0].source} has no boxes. Check that the labels were exported.")
    unused = sorted(own_ids.keys() - used)
    if unused:
        notice(f"{counted(len(unused), 'class')} without boxes left out (first: {unused[0]}).")
    ordered = sorted(used, key=lambda name: (own_ids.get(name, 0), name))
    return {name: label for label, name in enumerate(ordered, 1)}
