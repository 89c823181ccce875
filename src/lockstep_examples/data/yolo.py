"""Boxes in YOLO's format: a data.yaml, and for each picture a text file with a line for each object."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from lockstep import UsageError, notice
from lockstep_examples.data.annotated_files import SPLIT_NAMES, YOLO_FILES, AnnotatedFiles, child, split_folders
from lockstep_examples.data.annotations import (
    Annotations,
    class_name,
    counted,
    number,
    read_text,
    within_memory,
)
from lockstep_examples.data.picture_files import MAX_PICTURES, list_pictures, read_header

MAX_SETTINGS_BYTES = 2**20
MAX_LABEL_BYTES = 8 * 2**20
MAX_LIST_BYTES = 256 * 2**20
OVERHANG = 0.5  # how far past the edge a coordinate may lie and still be a fraction of the picture


class YOLO(AnnotatedFiles):
    """`root` is a YAML file, or a folder with one or with a list of class names."""

    def __init__(self, root: str | None = None, val_fraction: float = 0.15, **kwargs: Any) -> None:
        super().__init__(root, None, None, None, val_fraction, **kwargs)

    def read_splits(self) -> dict[str, Annotations]:
        path = _settings_file(self.root)
        settings = _read_settings(path)
        names, sources = _class_names(path, settings), _sources(path, settings)
        if sources.get("train") and sources["train"] == sources.get("val"):
            notice(f"{path} names the same pictures for train and val, so validation scores what was trained on.")
        splits = {}
        for split, places in sources.items():
            with within_memory(places[0]):
                splits[split] = _read_split(places, path.parent, names, has_keypoints="kpt_shape" in settings)
            if splits[split].boxes:
                continue
            if split != "test":
                raise UsageError(
                    f"{places[0]} has no labelled pictures. The boxes of images/train/a.jpg belong in "
                    "labels/train/a.txt, or in a.txt beside it."
                )
            notice(f"{splits.pop(split).source} has no labels, and is left out. Predict with eval.py data.images=DIR.")
        if not splits:
            raise UsageError(f"{path} leads to no labelled pictures. Give it a line such as `train: images/train`.")
        return splits


def _settings_file(root: str | None) -> Path:
    if root is None or not (path := Path(str(root)).expanduser()).exists():
        raise UsageError(f"data.root={root} does not exist. Set it to a folder with data.yaml, or to that file.")
    if not path.is_dir():
        return path
    files = sorted(file for file in path.glob("[!.]*") if file.suffix.lower() in (".yaml", ".yml"))
    if len(files) > 1 and not child(path, "data.yaml"):
        raise UsageError(f"{path} holds {files[0].name} and {files[1].name}. Set data.root to the right one.")
    homes = (path, child(path, "labels") or path)
    for found in (child(path, "data.yaml"), *files, *(child(home, *YOLO_FILES) for home in homes)):
        if found:
            return found
    raise UsageError(f"{path} has no data.yaml or classes.txt. Add one, or for XML or JSON files use data=voc or coco.")


def _read_settings(path: Path) -> dict[str, Any]:
    text = read_text(path, MAX_SETTINGS_BYTES)
    if path.suffix.lower() in (".txt", ".names"):
        return {"names": text.splitlines()}
    try:
        settings = yaml.load(text, yaml.BaseLoader)  # all values as text, or a class named "no" would be False
    except (yaml.YAMLError, RecursionError) as error:
        raise UsageError(f"{path} is not valid YAML ({' '.join(str(error).split())[:200]}). Correct it.") from None
    entries = settings.items() if isinstance(settings, dict) else ()
    return {key.lower(): value for key, value in entries if value not in ("", "~", "null", "None")}


def _class_names(path: Path, settings: dict[str, Any]) -> dict[int, str]:
    given = settings.get("names")
    entries = dict(enumerate(given)) if isinstance(given, list) else given
    if not entries or not isinstance(entries, dict) or not all(isinstance(name, str) for name in entries.values()):
        raise UsageError(f"{path} has no list of classes. Add one, such as `names: [cat, dog]`.")
    try:
        names = {int(index): class_name(name) for index, name in entries.items()}
    except ValueError as error:
        raise UsageError(f"{path}: in the names, {error}. Give each number from 0 one name.") from error
    if isinstance(count := settings.get("nc"), str) and count != str(len(names)):
        raise UsageError(f"{path} says nc: {count}, and lists {counted(len(names), 'name')}. Correct one of them.")
    return names


def _sources(path: Path, settings: dict[str, Any]) -> dict[str, list[Path]]:
    """Each split's folders of pictures, or lists of them."""
    home, base = path.parent, settings.get("path", "")
    given = {split: settings[key] for split, keys in SPLIT_NAMES.items() for key in keys if key in settings}
    if not given:
        home = home.parent if home.name.lower() == "labels" else home
        images = child(home, "images") or home
        folders = {split: [folder] for split, folder in split_folders(images).items()}
        return folders or _darknet_lists(home) or {"train": [images]}
    sources = {}
    for split, value in given.items():
        entries = value if isinstance(value, list) else [value]
        if not all(isinstance(text, str) for text in (base, *entries)):
            raise UsageError(f"In {path}, path and {split} must be paths, as in `{split}: images/{split}`.")
        places = {entry: _locate(entry, home / _portable(base), home) for entry in entries}
        if missing := [entry for entry, place in places.items() if place is None]:
            if split != "test":  # exports name a test split whether they have one or not
                raise UsageError(f"{path} says {split}: {missing[0]}, which is not in {home}. Correct the line.")
            notice(f"{path}: there is no {missing[0]}, so there is no test split.")
        elif places:
            sources[split] = [place for place in places.values() if place]
    return sources


def _darknet_lists(home: Path) -> dict[str, list[Path]]:
    """The lists of pictures that obj.data names, or else those named after a split, such as train.txt."""
    text = "\n".join(read_text(file, MAX_SETTINGS_BYTES) for file in sorted(home.glob("[!.]*.data")))
    named = {key: _portable(value).name for key, value in re.findall(r"^\s*(\w+) *= *(.+)", text, re.MULTILINE)}
    found = {split: child(home, *(named.get(key, f"{key}.txt") for key in keys)) for split, keys in SPLIT_NAMES.items()}
    if found["test"] == found["val"]:  # Darknet's guides validate on test.txt
        found["test"] = None
    return {split: [path] for split, path in found.items() if path} if found["train"] else {}


def _portable(text: str) -> PurePosixPath:
    return PurePosixPath(text.strip().replace("\\", "/"))


def _locate(text: str, base: Path, home: Path) -> Path | None:
    """A path as written, or its end under `home`: exports keep another machine's folders, or `../`, in front.

    Two parts of it must match, since `images` alone could be any split's.
    """
    parts = _portable(text).parts
    ends = [home.joinpath(*parts[start:]) for start in range(max(len(parts) - 1, 1))]
    return next((place for place in (base.joinpath(*parts), *ends) if os.path.exists(place)), None)


def _picture_paths(place: Path, home: Path) -> dict[str, Path]:
    """By the name that predictions will have."""
    if place.is_dir():
        return {name: place / name for name in list_pictures(place, MAX_PICTURES)}
    lines = [line.strip() for line in read_text(place, MAX_LIST_BYTES).splitlines() if line.strip()]
    if len(lines) > MAX_PICTURES:
        raise UsageError(f"{place} has {len(lines):,} lines, and the limit is {MAX_PICTURES:,}. List fewer pictures.")
    paths = {}
    for line in lines:
        if (path := _locate(line, place.parent, home)) is None:
            raise UsageError(f"{place} lists {line[:200]}, which is not in {home}. Add it, or remove its line.")
        paths[os.path.relpath(path, home)] = path
    return paths


def _read_split(places: list[Path], home: Path, names: dict[int, str], has_keypoints: bool) -> Annotations:
    split = Annotations(places[0], [], [], [], {name: index for index, name in names.items()})
    paths = {
        path: name if len(places) == 1 else os.path.relpath(path, home)
        for place in places
        for name, path in _picture_paths(place, home).items()
    }
    label_files, used = cache(_label_files), set()
    stems = {(path.parent, path.stem) for path in paths}
    for path, name in paths.items():
        picture = read_header(name, name, str(path))
        if file := _own_label_file(path, label_files(path.parent).get(_folded(path.stem), []), stems):
            used.add(file)
            for label, (x1, y1, x2, y2) in _parse(file, names, has_keypoints):
                width, height = picture.size
                split.boxes.append((x1 * width, y1 * height, x2 * width, y2 * height, 0, 0, 0, len(split.pictures)))
                split.names.append(label)
        split.pictures.append(picture)
    if all(place.is_dir() for place in places):  # a list picks from folders that other splits share
        _report_unused(label_files, {path.parent for path in paths}, used)
    return split


def _label_files(pictures: Path) -> dict[str, list[Path]]:
    """A folder's text files by folded stem: under labels/ in place of images/, or beside the pictures."""
    pictures = pictures.absolute()
    images = next((up for up in (pictures, *pictures.parents) if up.name.lower() in ("images", "jpegimages")), None)
    labels = images and child(images.parent, "labels")
    for part in pictures.relative_to(images).parts if images else ():
        labels = labels and child(labels, part)
    files = defaultdict(list)
    for file in sorted((labels or pictures).glob("[!.]*.[tT][xX][tT]")):
        files[_folded(file.stem)].append(file)
    return files


def _own_label_file(picture: Path, files: list[Path], stems: set[tuple[Path, str]]) -> Path | None:
    """The one with the picture's own name. Another letter case will do, unless it is another picture's."""
    exact = [file for file in files if file.stem == picture.stem]
    files = exact or [file for file in files if (picture.parent, file.stem) not in stems]
    if len(files) > 1:
        raise UsageError(f"The labels of {picture} could be {files[0].name} or {files[1].name}. Rename or remove one.")
    return files[0] if files else None


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _report_unused(label_files: Callable[[Path], dict[str, list[Path]]], folders: set[Path], used: set[Path]) -> None:
    files = {file for folder in folders for alike in label_files(folder).values() for file in alike}
    if unused := {file for file in files - used if file.name.lower() not in YOLO_FILES}:
        notice(f"{counted(len(unused), 'label file')} without a picture left out (first: {min(unused)}).")


def _parse(path: Path, names: dict[int, str], has_keypoints: bool) -> list[tuple[str, tuple[float, ...]]]:
    objects = []
    for at, line in enumerate(read_text(path, MAX_LABEL_BYTES).splitlines(), 1):
        line = line.partition("#")[0].strip(" \t,;")
        # Commas separate the values only if nothing else does. Otherwise they are decimal commas.
        fields = re.split(r"[\s;]+|,\s+" if re.search(r"[\s;]", line) else ",", line)
        try:
            if line:
                objects.append(_object(fields[:5] if has_keypoints else fields, names))
        except ValueError as error:
            raise UsageError(f"{path}, line {at}: {error}. Correct it or export it again.") from error
    return objects


def _object(fields: list[str], names: dict[int, str]) -> tuple[str, tuple[float, ...]]:
    """A line's class and corners. An outline gives the box around it."""
    index, *values = (number(field.replace(",", "."), "a value") for field in fields)
    if len(values) < 4 or len(values) % 2:
        raise ValueError(
            f"it has {counted(len(fields), 'value')}, where a box has 5: class, centre x, y, width, height"
        )
    if index not in names:
        raise ValueError(f"the class is {index:g}, and the names go from {min(names)} to {max(names)}")
    if not all(-OVERHANG <= value <= 1 + OVERHANG for value in values):
        raise ValueError(f"{max(values, key=abs):g} is no fraction of the picture's size, from 0 to 1")
    if len(values) > 4:
        return names[int(index)], (min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2]))
    x, y, width, height = values
    return names[int(index)], (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
