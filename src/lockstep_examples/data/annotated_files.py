"""Detection data on disk: from paths to splits with one list of classes."""

import os
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from lockstep import UsageError, notice
from lockstep_examples.data.annotations import Annotations, counted, within_memory
from lockstep_examples.data.detection import DetectionData, PictureSet
from lockstep_examples.data.picture_files import settle_bits
from lockstep_examples.data.picture_splits import split_pictures

SPLIT_NAMES = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test",)}
YOLO_FILES = ("data.yaml", "data.yml", "dataset.yaml", "classes.txt", "obj.names")

Paths = dict[str, str | None]


class AnnotatedFiles(DetectionData):
    """Pictures and their annotation files. Each split's `annotations` and `images` override `root`.

    A format writes `find`, `images_for` and `read`, or `read_splits` alone if its files say where the splits are.
    """

    knows_its_samples = True
    layouts: str  # for the message when `find` finds nothing

    def __init__(
        self,
        root: str | None = None,
        train: Paths | None = None,
        val: Paths | None = None,
        test: Paths | None = None,
        val_fraction: float = 0.15,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.root = root
        self.given = {"train": train or {}, "val": val or {}, "test": test or {}}
        self.val_fraction = val_fraction

    def find(self, root: Path) -> dict[str, Path]:
        """The annotations of each split under `root`."""
        raise NotImplementedError

    def images_for(self, annotations: Path) -> Path:
        raise NotImplementedError

    def read(self, annotations: Path, images: Path) -> Annotations:
        raise NotImplementedError

    def read_splits(self) -> dict[str, Annotations]:
        files = {}
        try:
            for split, (annotations, images) in self._paths().items():
                with within_memory(annotations):
                    files[split] = self.read(annotations, images)
        except UsageError as error:
            if self.root is not None and _looks_like_yolo(Path(str(self.root)).expanduser()):
                raise UsageError(
                    f"{self.root} has YOLO labels. Read them with data=yolo. Otherwise: {error}"
                ) from error
            raise
        return files

    def load_labelled(self) -> dict[str, PictureSet]:
        is_new_run = not self.categories
        files = self.read_splits()
        self._settle_categories(list(files.values()))
        labels = {name: label for label, name in enumerate(self.categories, 1)}
        items = {}
        for split, file in files.items():
            with within_memory(file.source):
                items[split] = list(zip(file.pictures, file.usable_boxes(labels), strict=False))
        self.bits = settle_bits((picture for file in files.values() for picture in file.pictures), self.bits)
        items, self.seen = split_pictures(items, lambda item: item[0], self._hold_out, self.seen, is_new_run)
        if "val" not in files and "train" in items and "val" in items:
            notice(f"No validation split: holding out {counted(len(items['val']), 'picture')} (data.val_fraction).")
        return {split: PictureSet(part) for split, part in items.items()}

    def _hold_out(self, groups: np.ndarray) -> dict[str, Tensor]:
        train, val = self.draw_split(len(groups), self.val_fraction, groups=groups)
        return {"train": train, "val": val}

    def _paths(self) -> dict[str, tuple[Path, Path]]:
        found = {} if self.root is None else self.find(_existing(self.root, "data.root", folder=True))
        paths = {}
        for split, given in self.given.items():
            if not isinstance(given, dict):
                raise UsageError(f"data.{split} takes two paths. Set data.{split}.annotations and data.{split}.images.")
            own = {key: _existing(path, f"data.{split}.{key}", key == "images") for key, path in given.items() if path}
            if annotations := own.get("annotations", found.get(split)):
                paths[split] = (annotations, own.get("images") or self.images_for(annotations))
        if not paths:
            cause = "data.root is not set" if self.root is None else f"{self.root} holds no annotations"
            raise UsageError(
                f"{cause}. Set data.root to a folder with {self.layouts}, "
                "or set data.train.annotations and data.train.images."
            )
        return paths

    def _settle_categories(self, files: list[Annotations]) -> None:
        """A checkpoint fixes the classes and their order. Ids are this data's own, by name."""
        own_ids = {name: id for file in files for name, id in file.category_ids.items()}
        if not self.categories:
            used = set().union(*(file.names for file in files))
            if not used:
                raise UsageError(f"{files[0].source} has no boxes. Check that the labels were exported.")
            if unused := sorted(own_ids.keys() - used):
                notice(f"{counted(len(unused), 'class')} without boxes left out (first: {unused[0]}).")
            ordered = sorted(used, key=lambda name: (own_ids.get(name, 0), name))
            self.categories = {name: label for label, name in enumerate(ordered, 1)}
        taken = set(own_ids.values())
        spare = count(max([*taken, *self.categories.values()]) + 1)
        for name, id in self.categories.items():
            self.categories[name] = own_ids[name] if name in own_ids else next(spare) if id in taken else id


def split_folders(root: Path) -> dict[str, Path]:
    """The folders train/, valid/ and test/ that labelling tools export."""
    found = {split: child(root, *names) for split, names in SPLIT_NAMES.items()}
    return {split: path for split, path in found.items() if path and path.is_dir()}


def child(folder: Path, *names: str) -> Path | None:
    """The first of `names` that `folder` holds, in any letter case."""
    entries = {name.lower(): name for name in sorted(os.listdir(folder))} if folder.is_dir() else {}
    return next((folder / entries[name.lower()] for name in names if name.lower() in entries), None)


def _looks_like_yolo(root: Path) -> bool:
    homes = [root, *split_folders(root).values()]
    return root.suffix.lower() in (".yaml", ".yml") or any(child(home, "labels", *YOLO_FILES) for home in homes)


def _existing(value: str, key: str, folder: bool) -> Path:
    path = Path(str(value)).expanduser()
    if not (path.is_dir() if folder else path.exists()):
        raise UsageError(f"{key}={value} {'is not a folder' if folder else 'does not exist'}. Check the path.")
    return path
