"""From the options data.root, data.train, data.val and data.test to each split's annotations."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from lockstep import UsageError
from lockstep_data.boxes.annotations import Annotations, within_memory
from lockstep_data.wording import counted, first_few

SPLIT_NAMES = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test",)}
YOLO_FILES = ("data.yaml", "data.yml", "dataset.yaml", "classes.txt", "obj.names")

SplitPaths = dict[str, str | None]  # an option such as data.train: the paths of its "annotations" and "images"


@dataclass(frozen=True)
class Format:
    """A format in which each split has a file or folder of annotations, and a folder of pictures."""

    layouts: str  # the usual ones, for the message when `find` finds nothing
    find: Callable[[Path], dict[str, Path]]  # from the root to each split's annotations
    images_for: Callable[[Path], Path]  # from a split's annotations to its pictures
    read: Callable[[Path, Path], Annotations]  # takes both


class _Place(NamedTuple):
    annotations: Path
    images: Path


def read_splits(format: Format, root: str | None, given: Mapping[str, SplitPaths | None]) -> dict[str, Annotations]:
    """Read the splits under `root`. The paths `given` for a split take the place of those that are found there."""
    splits = {}
    try:
        for split, place in _places(format, root, given).items():
            with within_memory(place.annotations):
                splits[split] = format.read(place.annotations, place.images)
    except UsageError as error:
        if root is not None and _looks_like_yolo(Path(str(root)).expanduser()):
            raise UsageError(f"{root} has YOLO labels. Read them with data=yolo. Otherwise: {error}") from error
        raise
    return splits


def split_folders(root: Path) -> dict[str, Path]:
    """Return the folders train/, valid/ and test/ that labelling tools export."""
    found = {split: child(root, *names) for split, names in SPLIT_NAMES.items()}
    return {split: path for split, path in found.items() if path and path.is_dir()}


def child(folder: Path, *names: str) -> Path | None:
    """Return the first of `names` that `folder` holds, in any letter case."""
    if not folder.is_dir():
        return None
    entries = {entry.lower(): entry for entry in sorted(os.listdir(folder))}
    for name in names:
        if name.lower() in entries:
            return folder / entries[name.lower()]
    return None


def refuse_missing(names: list[str], noun: str, source: Path, folder: Path) -> None:
    """Raise an error if there are `names` of files that `source` lists and `folder` lacks."""
    if names:
        raise UsageError(
            f"{source} names {counted(len(names), noun)} that {folder} does not hold: {first_few(names, 5)}. "
            "Add the files, remove their entries, or give the folder as data.train.images (or val, or test)."
        )


def _places(format: Format, root: str | None, given: Mapping[str, SplitPaths | None]) -> dict[str, _Place]:
    found = {}
    if root is not None:
        found = format.find(_existing(root, "data.root", is_folder=True))
    places = {}
    for split in SPLIT_NAMES:
        own = _given_paths(split, given.get(split) or {})
        annotations = own.get("annotations", found.get(split))
        if annotations:
            places[split] = _Place(annotations, own.get("images") or format.images_for(annotations))
    if not places:
        cause = "data.root is not set" if root is None else f"{root} holds no annotations"
        raise UsageError(
            f"{cause}. Set data.root to a folder with {format.layouts}, "
            "or set data.train.annotations and data.train.images."
        )
    return places


def _given_paths(split: str, option: SplitPaths) -> dict[str, Path]:
    if not isinstance(option, dict):
        raise UsageError(f"data.{split} takes two paths. Set data.{split}.annotations and data.{split}.images.")
    paths = {}
    for key, value in option.items():
        if value:
            paths[key] = _existing(value, f"data.{split}.{key}", is_folder=key == "images")
    return paths


def _existing(value: str, option: str, is_folder: bool) -> Path:
    path = Path(str(value)).expanduser()
    if is_folder and not path.is_dir():
        raise UsageError(f"{option}={value} is not a folder. Check the path.")
    if not path.exists():
        raise UsageError(f"{option}={value} does not exist. Check the path.")
    return path


def _looks_like_yolo(root: Path) -> bool:
    if root.suffix.lower() in (".yaml", ".yml"):
        return True
    return any(child(home, "labels", *YOLO_FILES) for home in (root, *split_folders(root).values()))
