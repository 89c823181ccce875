"""Boxes in YOLO's format: a data.yaml, and for each picture a text file with a line for each object."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

from lockstep import UsageError, notice
from lockstep_data.boxes.annotations import Annotations, Box, within_memory
from lockstep_data.boxes.formats import YOLO_FILES, child
from lockstep_data.boxes.values import number, read_lines, read_text
from lockstep_data.boxes.yolo_settings import Settings, locate, read_settings
from lockstep_data.pictures import list_pictures, read_header
from lockstep_data.pictures.listing import MAX_PICTURES
from lockstep_data.wording import counted

MAX_LABEL_BYTES = 8 * 2**20
MAX_LIST_BYTES = 256 * 2**20
OVERHANG = 0.5  # how far past the edge a coordinate may lie and still be a fraction of the picture


def read_yolo(root: str | None) -> dict[str, Annotations]:
    """Read the splits. `root` is a YAML file, or a folder with one or with a list of class names."""
    settings = read_settings(root)
    sources = settings.sources
    if sources.get("train") and sources["train"] == sources.get("val"):
        notice(f"{settings.path} names the same pictures for train and val, so validation scores what was trained on.")
    splits = {}
    for name, places in sources.items():
        with within_memory(places[0]):
            split = _read_split(places, settings)
        if split.rows:
            splits[name] = split
        elif name == "test":
            notice(f"{split.source} has no labels, and is left out. Predict with eval.py data.images=DIR.")
        else:
            raise UsageError(
                f"{split.source} has no labelled pictures. The boxes of images/train/a.jpg belong in "
                "labels/train/a.txt, or in a.txt beside it."
            )
    if not splits:
        raise UsageError(
            f"{settings.path} leads to no labelled pictures. Give it a line such as `train: images/train`."
        )
    return splits


def _read_split(places: list[Path], settings: Settings) -> Annotations:
    home = settings.path.parent
    name_of = {}  # each picture's name in the predictions
    for place in places:
        for name, path in _picture_paths(place, home).items():
            name_of[path] = name if len(places) == 1 else os.path.relpath(path, home)

    split = Annotations(places[0], category_ids={name: index for index, name in settings.names.items()})
    label_files = _LabelFiles(name_of)
    for path, name in name_of.items():
        picture = read_header(name, name, str(path))
        file = label_files.take(path)
        if file:
            width, height = picture.size
            for label, box in _parse(file, settings):
                in_pixels = Box(box.x1 * width, box.y1 * height, box.x2 * width, box.y2 * height)
                split.add_box(in_pixels, label, len(split.pictures))
        split.pictures.append(picture)
    if all(place.is_dir() for place in places):  # a list picks from folders that other splits share
        label_files.report_unused()
    return split


def _picture_paths(place: Path, home: Path) -> dict[str, Path]:
    """Return the pictures of a folder or a list, by name."""
    if place.is_dir():
        return {name: place / name for name in list_pictures(place, MAX_PICTURES)}
    lines = read_lines(place, MAX_LIST_BYTES)
    if len(lines) > MAX_PICTURES:
        raise UsageError(f"{place} has {len(lines):,} lines, and the limit is {MAX_PICTURES:,}. List fewer pictures.")
    paths = {}
    for line in lines:
        path = locate(line, place.parent, home)
        if path is None:
            raise UsageError(f"{place} lists {line[:200]}, which is not in {home}. Add it, or remove its line.")
        paths[os.path.relpath(path, home)] = path
    return paths


class _LabelFiles:
    """Pairs the pictures of a split with their label files."""

    def __init__(self, pictures: Collection[Path]) -> None:
        self.stems = {(picture.parent, picture.stem) for picture in pictures}
        folders = {picture.parent for picture in pictures}
        self.by_folder = {folder: _by_folded_stem(_text_files(_labels_folder(folder))) for folder in folders}
        self.taken: set[Path] = set()

    def take(self, picture: Path) -> Path | None:
        """Return the file with the picture's own name. Another letter case will do, unless it is another picture's."""
        alike = self.by_folder[picture.parent].get(_folded(picture.stem), [])
        files = [file for file in alike if file.stem == picture.stem]
        if not files:
            files = [file for file in alike if (picture.parent, file.stem) not in self.stems]
        if not files:
            return None
        if len(files) > 1:
            raise UsageError(
                f"The labels of {picture} could be {files[0].name} or {files[1].name}. Rename or remove one."
            )
        self.taken.add(files[0])
        return files[0]

    def report_unused(self) -> None:
        files: set[Path] = set()
        for by_stem in self.by_folder.values():
            files.update(*by_stem.values())
        unused = {file for file in files - self.taken if file.name.lower() not in YOLO_FILES}
        if unused:
            notice(f"{counted(len(unused), 'label file')} without a picture left out (first: {min(unused)}).")


def _labels_folder(pictures: Path) -> Path:
    """Return the same folder with labels/ in place of images/, or else the pictures' own."""
    pictures = pictures.absolute()
    images = next((up for up in (pictures, *pictures.parents) if up.name.lower() in ("images", "jpegimages")), None)
    if images is None:
        return pictures
    folder = images.parent
    for part in ("labels", *pictures.relative_to(images).parts):
        inner = child(folder, part)
        if inner is None:
            return pictures
        folder = inner
    return folder


def _text_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("[!.]*.[tT][xX][tT]"))


def _by_folded_stem(files: Iterable[Path]) -> dict[str, list[Path]]:
    index = defaultdict(list)
    for file in files:
        index[_folded(file.stem)].append(file)
    return index


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _parse(path: Path, settings: Settings) -> list[tuple[str, Box]]:
    """Return the class and the box of each line, in fractions of the picture's size."""
    objects = []
    for line_number, line in enumerate(read_text(path, MAX_LABEL_BYTES).splitlines(), 1):
        line = line.partition("#")[0].strip(" \t,;")
        if not line:
            continue
        # Commas separate the values only if nothing else does. Otherwise they are decimal commas.
        separator = r"[\s;]+|,\s+" if re.search(r"[\s;]", line) else ","
        fields = re.split(separator, line)
        if settings.has_keypoints:
            fields = fields[:5]
        try:
            objects.append(_object(fields, settings.names))
        except ValueError as error:
            raise UsageError(f"{path}, line {line_number}: {error}. Correct it or export it again.") from error
    return objects


def _object(fields: list[str], names: dict[int, str]) -> tuple[str, Box]:
    index, *values = (number(field.replace(",", "."), "a value") for field in fields)
    if len(values) < 4 or len(values) % 2:
        raise ValueError(
            f"it has {counted(len(fields), 'value')}, where a box has 5: class, centre x, y, width, height"
        )
    if index not in names:
        raise ValueError(f"the class is {index:g}, and the names go from {min(names)} to {max(names)}")
    if not all(-OVERHANG <= value <= 1 + OVERHANG for value in values):
        raise ValueError(f"{max(values, key=abs):g} is no fraction of the picture's size, from 0 to 1")
    name = names[int(index)]
    if len(values) > 4:  # the points of an outline, which gives the box around it
        xs = values[::2]
        ys = values[1::2]
        return name, Box(min(xs), min(ys), max(xs), max(ys))
    x, y, width, height = values
    return name, Box(x - width / 2, y - height / 2, x + width / 2, y + height / 2)
