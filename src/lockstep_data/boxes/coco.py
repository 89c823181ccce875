"""Boxes in COCO's JSON format. A split's annotations are one file, which lists its pictures."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from lockstep import UsageError, notice
from lockstep_data.boxes.annotations import Annotations, Box
from lockstep_data.boxes.formats import (
    SPLIT_NAMES,
    Format,
    SplitPaths,
    child,
    read_splits,
    refuse_missing,
    split_folders,
)
from lockstep_data.boxes.values import class_name, flag, number, read_text
from lockstep_data.pictures import Folder, Picture, read_header

MAX_BYTES = 8 * 2**30
SECTIONS = ("images", "categories", "annotations")
LAYOUTS = "annotations/instances_train2017.json and train2017/, or train/_annotations.coco.json, or one JSON file"

Entry = dict[str, object]  # of a section
Sections = dict[str, list[object]]


class _Image(NamedTuple):
    id: int | str
    file_name: str
    size: tuple[float, float]  # 0 where the file does not state it


class _Category(NamedTuple):
    id: int
    name: str


def read_coco(root: str | None, given: Mapping[str, SplitPaths | None]) -> dict[str, Annotations]:
    """Read the splits under `root`, or at the paths `given` for "train", "val" and "test"."""
    return read_splits(Format(LAYOUTS, _find, _images_for, _read), root, given)


# Finding the files


def _find(root: Path) -> dict[str, Path]:
    files = _json_files(child(root, "annotations") or root)
    named_by_split = {}
    for split, names in SPLIT_NAMES.items():
        pattern = rf"(instances_)?({'|'.join(names)})_?\d*"
        matches = [file for file in files if re.fullmatch(pattern, file.stem.lower())]
        if matches:
            named_by_split[split] = matches[-1]  # the latest year
    if named_by_split:
        return named_by_split

    candidates = {split: _json_files(folder) for split, folder in split_folders(root).items()}
    if not any(candidates.values()):
        candidates = {"train": files}
    return {split: _only(own, split) for split, own in candidates.items() if own}


def _json_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("[!.]*") if path.suffix.lower() == ".json")


def _only(files: list[Path], split: str) -> Path:
    roboflows = [file for file in files if file.name.lower() == "_annotations.coco.json"]
    if roboflows:
        files = roboflows
    if len(files) > 1:
        raise UsageError(
            f"{files[0].parent} holds several JSON files, such as {files[0].name} and {files[1].name}. "
            f"Choose with data.root=null data.{split}.annotations=FILE."
        )
    return files[0]


def _images_for(annotations: Path) -> Path:
    """For annotations/instances_val2017.json, return val2017/ or images/val2017/, or else the whole data set."""
    home = annotations.absolute().parent
    root = home.parent if home.name.lower() == "annotations" else home
    name = annotations.stem.lower().removeprefix("instances_")
    for place in (child(root, name), child(root / "images", name)):
        if place and place != home and place.is_dir():
            return place
    return root


# Reading one


def _read(path: Path, folder: Path) -> Annotations:
    sections = _parse(path)
    with _entries(path, sections, "categories") as entries:
        categories = [_category(entry) for entry in entries]
    with _entries(path, sections, "images") as entries:
        images = [_image(entry) for entry in entries]
    # pycocotools breaks ties between scores in the order of the ids.
    images.sort(key=lambda image: (isinstance(image.id, str), image.id))
    _check_unique(path, "images", [image.id for image in images])
    _check_unique(path, "categories", [category.id for category in categories])
    # Keyed by text, because some tools write 7 in one section and "7" in another.
    place_of = {str(image.id): place for place, image in enumerate(images)}
    name_of = {str(category.id): category.name for category in categories}

    split = Annotations(path)
    used_ids = set()
    with _entries(path, sections, "annotations") as entries:
        for entry in entries:
            box = _box(entry)
            image_id = _reference(entry, "image_id", place_of)
            category_id = _reference(entry, "category_id", name_of)
            split.add_box(box, name_of[category_id], place_of[image_id])
            used_ids.add(category_id)
    split.category_ids = _category_ids(path, categories, used_ids)
    split.pictures = _pictures(path, folder, images)
    return split


def _parse(path: Path) -> Sections:
    try:
        content = json.loads(read_text(path, MAX_BYTES), object_hook=_without_outline)
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply to be COCO annotations. Check the file.") from None
    except ValueError as error:
        raise UsageError(f"{path} is not valid JSON ({error}). Correct it or export it again.") from error
    for section in SECTIONS:
        if not isinstance(content, dict) or not isinstance(content.get(section), list):
            raise UsageError(
                f'{path} has no list "{section}", so it is not COCO annotations. Export it in COCO\'s format; '
                "for pictures without labels, give eval.py data.images=DIR."
            )
    return content


def _without_outline(entry: Entry) -> Entry:
    entry.pop("segmentation", None)  # most of the file, and so of the memory
    return entry


@contextmanager
def _entries(path: Path, sections: Sections, name: str) -> Iterator[Iterator[Entry]]:
    """Iterate over a section, and name the entry at which the block fails. The section is popped, to free it."""
    place = 0

    def entries() -> Iterator[Entry]:
        nonlocal place
        for entry in sections.pop(name):
            if not isinstance(entry, dict):
                raise ValueError("it is not an object")
            yield entry
            place += 1

    try:
        yield entries()
    except (KeyError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise UsageError(f"{path}, {name}[{place}]: {cause}. Correct or remove this entry.") from error


def _id(value: object) -> int | str:
    if isinstance(value, int | str):
        return value
    if isinstance(value, float) and value.is_integer():
        return int(value)
    raise ValueError(f"the id {repr(value)[:40]} is neither a whole number nor text")


def _category(entry: Entry) -> _Category:
    id = _id(number(entry["id"], "id"))
    return _Category(int(id), class_name(entry["name"]))


def _image(entry: Entry) -> _Image:
    id = _id(entry["id"])
    file_name = str(entry["file_name"])
    width = number(entry.get("width") or 0, "width")
    height = number(entry.get("height") or 0, "height")
    return _Image(id, file_name, (width, height))


def _box(entry: Entry) -> Box:
    bbox = entry["bbox"]
    if not isinstance(bbox, list) or len(bbox) != 4:
        raise ValueError(f"bbox is {repr(bbox)[:40]}, where [x, y, width, height] is needed")
    x, y, width, height = [number(value, "a value of bbox") for value in bbox]
    area = number(entry.get("area") or 0, "area")
    return Box(x, y, x + width, y + height, area, flag(entry.get("iscrowd"), "iscrowd"))


def _check_unique(path: Path, section: str, ids: Iterable[int | str]) -> None:
    for id, uses in Counter(map(str, ids)).most_common(1):
        if uses > 1:
            raise UsageError(f"{path} gives the id {id} to {uses} {section}. Give each its own.")


def _reference(entry: Entry, field: str, known: Mapping[str, object]) -> str:
    key = str(_id(entry[field]))
    if key not in known:
        raise ValueError(f"{field} is {key}, which the file does not list")
    return key


def _category_ids(path: Path, categories: list[_Category], used_ids: set[str]) -> dict[str, int]:
    """Return each class's id.

    Roboflow lists an unused parent category, often under the name of a real one. The real one's id wins.
    """
    used = [category for category in categories if str(category.id) in used_ids]
    for name, uses in Counter(category.name for category in used).items():
        if uses > 1:
            notice(f"{path}: {uses} categories are named {name}, and are read as one class.")
    return {category.name: category.id for category in categories + used}


def _pictures(path: Path, folder: Path, images: list[_Image]) -> list[Picture]:
    finder = Folder(folder)
    files = {image.file_name: finder.find(image.file_name) for image in images}
    refuse_missing([name for name, file in files.items() if file is None], "picture", path, folder)
    return [read_header(image.id, image.file_name, str(files[image.file_name]), image.size) for image in images]
