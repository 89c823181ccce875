"""Reads a YOLO data set's data.yaml, or what stands in for it: the classes, and where each split's pictures are."""

import os
import re
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import yaml

from lockstep import UsageError, notice
from lockstep_data.boxes.formats import SPLIT_NAMES, YOLO_FILES, child, split_folders
from lockstep_data.boxes.values import class_name, read_text
from lockstep_data.wording import counted

MAX_BYTES = 2**20


class Settings(NamedTuple):
    path: Path
    names: dict[int, str]  # of the classes, by the number that a label file gives
    sources: dict[str, list[Path]]  # each split's folders of pictures, or lists of them
    has_keypoints: bool


def read_settings(root: str | None) -> Settings:
    """`root` is a YAML file, or a folder with one or with a list of class names."""
    path = _settings_file(root)
    entries = _entries(path)
    return Settings(path, _class_names(path, entries), _sources(path, entries), has_keypoints="kpt_shape" in entries)


def locate(text: str, base: Path, home: Path) -> Path | None:
    """Return a path as written, from `base`, or else its end under `home`.

    Exports keep another machine's folders, or `../`, in front. Two parts must match, since `images` alone could be
    any split's.
    """
    parts = _portable(text).parts
    ends = [home.joinpath(*parts[start:]) for start in range(max(len(parts) - 1, 1))]
    return next(filter(os.path.exists, (base.joinpath(*parts), *ends)), None)


def _settings_file(root: str | None) -> Path:
    path = Path(str(root)).expanduser()
    if root is None or not path.exists():
        raise UsageError(f"data.root={root} does not exist. Set it to a folder with data.yaml, or to that file.")
    if not path.is_dir():
        return path
    usual = child(path, "data.yaml")
    if usual:
        return usual
    files = sorted(file for file in path.glob("[!.]*") if file.suffix.lower() in (".yaml", ".yml"))
    if len(files) > 1:
        raise UsageError(f"{path} holds {files[0].name} and {files[1].name}. Set data.root to the right one.")
    if files:
        return files[0]
    for home in (path, child(path, "labels") or path):
        found = child(home, *YOLO_FILES)
        if found:
            return found
    raise UsageError(f"{path} has no data.yaml or classes.txt. Add one, or for XML or JSON files use data=voc or coco.")


def _entries(path: Path) -> dict[str, object]:
    """Return the file's keys that have a value."""
    text = read_text(path, MAX_BYTES)
    if path.suffix.lower() in (".txt", ".names"):
        return {"names": text.splitlines()}
    try:
        content = yaml.load(text, yaml.BaseLoader)  # all values as text, or a class named "no" would be False
    except (yaml.YAMLError, RecursionError) as error:
        raise UsageError(f"{path} is not valid YAML ({' '.join(str(error).split())[:200]}). Correct it.") from None
    if not isinstance(content, dict):
        return {}
    return {key.lower(): value for key, value in content.items() if value not in ("", "~", "null", "None")}


def _class_names(path: Path, entries: dict[str, object]) -> dict[int, str]:
    given = entries.get("names")
    if isinstance(given, list):
        given = dict(enumerate(given))
    if not given or not isinstance(given, dict) or not all(isinstance(name, str) for name in given.values()):
        raise UsageError(f"{path} has no list of classes. Add one, such as `names: [cat, dog]`.")
    try:
        names = {int(index): class_name(name) for index, name in given.items()}
    except ValueError as error:
        raise UsageError(f"{path}: in the names, {error}. Give each number from 0 one name.") from error
    count = entries.get("nc")
    if isinstance(count, str) and count != str(len(names)):
        raise UsageError(f"{path} says nc: {count}, and lists {counted(len(names), 'name')}. Correct one of them.")
    return names


def _sources(path: Path, entries: dict[str, object]) -> dict[str, list[Path]]:
    home = path.parent
    given = {}
    for split, keys in SPLIT_NAMES.items():
        for key in keys:
            if key in entries:
                given[split] = entries[key]
    if not given:
        return _usual_sources(home)

    base = entries.get("path", "")
    sources = {}
    for split, value in given.items():
        texts = value if isinstance(value, list) else [value]
        if not isinstance(base, str) or not all(isinstance(text, str) for text in texts):
            raise UsageError(f"In {path}, path and {split} must be paths, as in `{split}: images/{split}`.")
        places = {text: locate(str(text), home / _portable(base), home) for text in texts}
        missing = [text for text, place in places.items() if place is None]
        if missing and split != "test":
            raise UsageError(f"{path} says {split}: {missing[0]}, which is not in {home}. Correct the line.")
        if missing:  # exports name a test split whether they have one or not
            notice(f"{path}: there is no {missing[0]}, so there is no test split.")
        elif places:
            sources[split] = [place for place in places.values() if place]
    return sources


def _usual_sources(home: Path) -> dict[str, list[Path]]:
    """For settings that name no split: images/train/ and the like, or Darknet's lists, or else all pictures."""
    if home.name.lower() == "labels":
        home = home.parent
    images = child(home, "images") or home
    folders = split_folders(images)
    if folders:
        return {split: [folder] for split, folder in folders.items()}
    return _darknet_lists(home) or {"train": [images]}


def _darknet_lists(home: Path) -> dict[str, list[Path]]:
    """Return the lists of pictures that obj.data names, or else those named after a split, such as train.txt."""
    text = "\n".join(read_text(file, MAX_BYTES) for file in sorted(home.glob("[!.]*.data")))
    named = {key: _portable(value).name for key, value in re.findall(r"^\s*(\w+) *= *(.+)", text, re.MULTILINE)}
    found = {}
    for split, keys in SPLIT_NAMES.items():
        found[split] = child(home, *(named.get(key, f"{key}.txt") for key in keys))
    if not found["train"]:
        return {}
    if found["test"] == found["val"]:  # Darknet's guides validate on test.txt
        found["test"] = None
    return {split: [path] for split, path in found.items() if path}


def _portable(text: str) -> PurePosixPath:
    return PurePosixPath(text.strip().replace("\\", "/"))
