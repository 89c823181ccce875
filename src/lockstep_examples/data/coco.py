"""Boxes in COCO's JSON format."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lockstep import UsageError, notice
from lockstep_examples.data.annotated_files import SPLIT_NAMES, AnnotatedFiles, child, split_folders
from lockstep_examples.data.annotations import Annotations, class_name, flag, number, read_text, refuse_missing
from lockstep_examples.data.picture_files import Folder, Picture, read_header

MAX_BYTES = 8 * 2**30
SECTIONS = ("images", "categories", "annotations")


class COCO(AnnotatedFiles):
    """A split's annotations are one JSON file, which lists its pictures."""

    layouts = "annotations/instances_train2017.json and train2017/, or train/_annotations.coco.json, or one JSON file"

    def find(self, root: Path) -> dict[str, Path]:
        files = _json_files(child(root, "annotations") or root)
        found = {}
        for split, names in SPLIT_NAMES.items():
            pattern = rf"(instances_)?({'|'.join(names)})_?\d*"
            if matches := [file for file in files if re.fullmatch(pattern, file.stem.lower())]:
                found[split] = matches[-1]  # the latest year
        exported = {split: _json_files(folder) for split, folder in split_folders(root).items()}
        choices = {split: options for split, options in exported.items() if options} or {"train": files}
        return found or {split: _only(options, split) for split, options in choices.items() if options}

    def images_for(self, annotations: Path) -> Path:
        home = annotations.absolute().parent
        root = home.parent if home.name.lower() == "annotations" else home
        name = annotations.stem.lower().removeprefix("instances_")
        places = (child(root, name), child(root / "images", name))
        return next((place for place in places if place and place != home and place.is_dir()), root)

    def read(self, annotations: Path, images: Path) -> Annotations:
        content = _parse(annotations)
        with _entries(annotations, content, "categories") as entries:
            categories = [(_category_id(entry["id"]), class_name(entry["name"])) for entry in entries]
        with _entries(annotations, content, "images") as entries:
            listed = [(_id(entry["id"]), str(entry["file_name"]), _size(entry)) for entry in entries]
        # pycocotools breaks ties between scores in the order of the ids.
        listed.sort(key=lambda image: (isinstance(image[0], str), image[0]))
        places = _by_id(annotations, "images", [(image[0], place) for place, image in enumerate(listed)])
        classes = _by_id(annotations, "categories", categories)
        boxes, used = [], []
        with _entries(annotations, content, "annotations") as entries:
            for entry in entries:
                boxes.append((*_box(entry), places[_reference(entry, "image_id", places)]))
                used.append(_reference(entry, "category_id", classes))
        names = [classes[key] for key in used]
        ids = _category_ids(annotations, categories, set(used))
        return Annotations(annotations, _pictures(annotations, images, listed), boxes, names, ids)


def _json_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("[!.]*") if path.suffix.lower() == ".json")


def _only(files: list[Path], split: str) -> Path:
    files = [file for file in files if file.name.lower() == "_annotations.coco.json"] or files
    if len(files) > 1:
        raise UsageError(
            f"{files[0].parent} holds several JSON files, such as {files[0].name} and {files[1].name}. "
            f"Choose with data.root=null data.{split}.annotations=FILE."
        )
    return files[0]


def _parse(path: Path) -> dict[str, Any]:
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


def _without_outline(entry: dict[str, Any]) -> dict[str, Any]:
    entry.pop("segmentation", None)  # most of the file, and so of the memory
    return entry


@contextmanager
def _entries(path: Path, content: dict[str, Any], section: str) -> Iterator[Iterator[dict[str, Any]]]:
    """Iterate over a section, and name the entry at which reading fails."""
    place = 0

    def entries() -> Iterator[dict[str, Any]]:
        nonlocal place
        for entry in content.pop(section):
            if not isinstance(entry, dict):
                raise ValueError("it is not an object")
            yield entry
            place += 1

    try:
        yield entries()
    except (KeyError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise UsageError(f"{path}, {section}[{place}]: {cause}. Correct or remove this entry.") from error


def _id(value: Any) -> int | str:
    if isinstance(value, int | str):
        return value
    if isinstance(value, float) and value.is_integer():
        return int(value)
    raise ValueError(f"the id {repr(value)[:40]} is neither a whole number nor text")


def _category_id(value: Any) -> int:
    return int(_id(number(value, "id")))


def _by_id(path: Path, section: str, pairs: list[tuple[Any, Any]]) -> dict[str, Any]:
    """Keyed by text, because some tools write 7 in one section and "7" in another."""
    for id, uses in Counter(str(id) for id, _ in pairs).most_common(1):
        if uses > 1:
            raise UsageError(f"{path} gives the id {id} to {uses} {section}. Give each its own.")
    return {str(id): value for id, value in pairs}


def _reference(entry: dict[str, Any], field: str, known: dict[str, Any]) -> str:
    if (key := str(_id(entry[field]))) not in known:
        raise ValueError(f"{field} is {key}, which the file does not list")
    return key


def _size(entry: dict[str, Any]) -> tuple[float, float]:
    return number(entry.get("width") or 0, "width"), number(entry.get("height") or 0, "height")


def _box(entry: dict[str, Any]) -> tuple[float, ...]:
    if not isinstance(entry["bbox"], list) or len(entry["bbox"]) != 4:
        raise ValueError(f"bbox is {repr(entry['bbox'])[:40]}, where [x, y, width, height] is needed")
    x, y, width, height = [number(value, "a value of bbox") for value in entry["bbox"]]
    area = number(entry.get("area") or 0, "area")
    return x, y, x + width, y + height, area, flag(entry.get("iscrowd"), "iscrowd"), False


def _category_ids(path: Path, categories: list[tuple[int, str]], used: set[str]) -> dict[str, int]:
    """Roboflow lists an unused parent category, often under the name of a real one. The real one's id wins."""
    for name, uses in Counter(name for id, name in categories if str(id) in used).items():
        if uses > 1:
            notice(f"{path}: {uses} categories are named {name}, and are read as one class.")
    return {name: id for id, name in sorted(categories, key=lambda category: str(category[0]) in used)}


def _pictures(path: Path, images: Path, listed: list[tuple[int | str, str, tuple[float, float]]]) -> list[Picture]:
    folder = Folder(images)
    files = {name: folder.find(name) for _, name, _ in listed}
    refuse_missing([name for name, file in files.items() if file is None], "picture", path, images)
    return [read_header(id, name, str(files[name]), size) for id, name, size in listed]
