"""Boxes in Pascal VOC's XML format.

A split's annotations are a folder of XML files, or a list of their names such as ImageSets/Main/train.txt.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element, ParseError, fromstring

from lockstep import UsageError, extras, notice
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
from lockstep_data.boxes.values import class_name, flag, number, read_lines, read_text
from lockstep_data.pictures import Folder, list_files, read_header
from lockstep_data.pictures.picture import SUFFIXES
from lockstep_data.wording import counted

MAX_BYTES = 32 * 2**20
CORNERS = ("xmin", "ymin", "xmax", "ymax")
LAYOUTS = "Annotations/ and JPEGImages/, or XML files beside their pictures"


class _XmlFile(NamedTuple):
    file_name: str  # of the picture
    size: tuple[float, float]  # 0 where the file does not state it
    objects: list[tuple[str, Box]]  # each with its class


def read_voc(root: str | None, given: Mapping[str, SplitPaths | None]) -> dict[str, Annotations]:
    """Read the splits under `root`, or at the paths `given` for "train", "val" and "test"."""
    return read_splits(Format(LAYOUTS, _find, _images_for, _read), root, given)


# Finding the files


def _find(root: Path) -> dict[str, Path]:
    years = [path.parent for path in (*root.glob("VOC*/Annotations"), *root.glob("VOCdevkit/VOC*/Annotations"))]
    if len(years) > 1:
        raise UsageError(f"{root} holds several data sets. Set data.root to one: {', '.join(map(str, years))}.")
    if years:
        root = years[0]
    lists = _lists(root)
    if lists:
        return lists
    home = child(root, "Annotations") or root
    folders = split_folders(home) or {"train": home}
    return {split: folder for split, folder in folders.items() if list_files(folder, (".xml",))}


def _lists(root: Path) -> dict[str, Path]:
    """Return each split's list in ImageSets/Main/."""
    image_sets = child(root, "ImageSets") or root
    folder = child(image_sets, "Main") or root / "ImageSets"
    found = {}
    for split, names in SPLIT_NAMES.items():
        found[split] = child(folder, *(f"{name}.txt" for name in names))
    both = child(folder, "trainval.txt")
    if both and not found["train"]:
        found["train"] = both
        found["val"] = None  # val.txt is a part of it
    return {split: path for split, path in found.items() if path}


def _images_for(annotations: Path) -> Path:
    folder = _xml_folder(annotations).absolute()
    if folder.name.lower() == "annotations":
        images = child(folder.parent, "JPEGImages", "images")
        if images:
            return images
    if folder.parent.name.lower() == "annotations":  # as with Annotations/train/ and images/train/
        images = child(folder.parent.parent, "JPEGImages", "images")
        if images:
            return child(images, folder.name) or images
    return child(folder, "JPEGImages", "images") or folder


def _xml_folder(annotations: Path) -> Path:
    if annotations.is_dir():
        return annotations
    if annotations.suffix.lower() != ".txt":
        raise UsageError(f"{annotations} is not a split. Give a folder of XML files, or a .txt list of their names.")
    for parent in annotations.absolute().parents[:3]:
        folder = child(parent, "Annotations")
        if folder:
            return folder
    return annotations.parent


def _xml_files(annotations: Path) -> dict[str, str]:
    """Return the XML file of each picture, by its id."""
    folder = Folder(_xml_folder(annotations), (".xml",))
    if annotations.is_dir():
        return {name[: -len(".xml")]: os.path.join(folder.path, name) for name in folder.names}
    ids = list(map(_without_extension, read_lines(annotations, MAX_BYTES)))
    files = {id: folder.find(f"{id}.xml") for id in ids}
    refuse_missing([f"{id}.xml" for id, file in files.items() if not file], "XML file", annotations, folder.path)
    repeats = len(ids) - len(files)
    if repeats:
        notice(f"{annotations}: {counted(repeats, 'repeated line')} left out.")
    return {id: str(file) for id, file in files.items()}


def _without_extension(line: str) -> str:
    """Only a known one is cut, since an id may have a dot in it."""
    if line.lower().endswith((*SUFFIXES, ".xml")):
        return os.path.splitext(line)[0]
    return line


# Reading them


def _read(annotations: Path, images: Path) -> Annotations:
    extras.require("detection", "defusedxml", purpose="Reading VOC files")
    split = Annotations(annotations)
    folder = Folder(images)
    missing = []
    for id, path in _xml_files(annotations).items():
        xml = _parse(path)
        # Files get renamed in pairs, which leaves <filename> stale, so it comes last.
        file = folder.find(id) or folder.find(os.path.basename(id)) or folder.find(xml.file_name)
        if not file:
            missing.append(id)
            continue
        for name, box in xml.objects:
            split.add_box(box, name, len(split.pictures))
        split.pictures.append(read_header(id, os.path.basename(file), file, xml.size))
    refuse_missing(missing, "picture", annotations, images)
    if annotations.is_dir():
        unlabelled = len(folder.names) - len(split.pictures)
        if unlabelled > 0:
            notice(f"{images}: {counted(unlabelled, 'picture')} left out, with no XML file in {annotations}.")
    return split


def _parse(path: str) -> _XmlFile:
    from defusedxml import DefusedXmlException
    from defusedxml import ElementTree as defused

    try:
        text = read_text(path, MAX_BYTES)
        # Entities can be declared in a DOCTYPE only, and the standard parser is several times faster.
        root = defused.fromstring(text) if "<!DOCTYPE" in text else fromstring(text)
        for element in root.iter():
            element.tag = element.tag.rpartition("}")[2].lower()  # without a namespace
        if root.tag != "annotation":
            raise ValueError(f"it starts with <{root.tag}>, where VOC has <annotation>")
        size = _size(root.find("size"))
        return _XmlFile(_text(root, "filename"), size, [_object(element) for element in root.iter("object")])
    except DefusedXmlException as error:
        raise UsageError(f"{path} declares XML entities, which are refused. Remove its DOCTYPE.") from error
    except (ParseError, ValueError) as error:
        raise UsageError(f"{path} is broken: {error}. Correct it or export it again.") from error


def _size(element: Element | None) -> tuple[float, float]:
    if element is None:
        return 0, 0
    return number(_text(element, "width") or 0, "width"), number(_text(element, "height") or 0, "height")


def _object(element: Element) -> tuple[str, Box]:
    name = class_name(element.findtext("name"))
    box = element.find("bndbox")  # only a direct child: a <part> has boxes of its own
    if box is None:
        raise ValueError(f"the object {name} has no <bndbox>")
    x1, y1, x2, y2 = [number(box.findtext(tag), f"<{tag}> of {name}") for tag in CORNERS]
    is_difficult = flag(element.findtext("difficult"), f"<difficult> of {name}")
    return name, Box(x1, y1, x2, y2, is_difficult=is_difficult)


def _text(element: Element, tag: str) -> str:
    return element.findtext(tag, "").strip()
