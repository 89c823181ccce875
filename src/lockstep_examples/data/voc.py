"""Boxes in Pascal VOC's XML format."""

import os
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError, fromstring

from lockstep import UsageError, extras, notice
from lockstep_examples.data.annotated_files import SPLIT_NAMES, AnnotatedFiles, child, split_folders
from lockstep_examples.data.annotations import (
    Annotations,
    class_name,
    counted,
    flag,
    number,
    read_text,
    refuse_missing,
)
from lockstep_examples.data.picture_files import SUFFIXES, Folder, list_files, read_header

MAX_BYTES = 32 * 2**20
CORNERS = ("xmin", "ymin", "xmax", "ymax")


class VOC(AnnotatedFiles):
    """A split's annotations are a folder of XML files, or a list such as ImageSets/Main/train.txt."""

    layouts = "Annotations/ and JPEGImages/, or XML files beside their pictures"

    def find(self, root: Path) -> dict[str, Path]:
        years = [path.parent for pattern in ("VOC*", "VOCdevkit/VOC*") for path in root.glob(f"{pattern}/Annotations")]
        if len(years) > 1:
            raise UsageError(f"{root} holds several data sets. Set data.root to one: {', '.join(map(str, years))}.")
        root = years[0] if years else root
        lists = child(child(root, "ImageSets") or root, "Main") or root / "ImageSets"
        found = {split: child(lists, *(f"{name}.txt" for name in names)) for split, names in SPLIT_NAMES.items()}
        if not found["train"] and (both := child(lists, "trainval.txt")):
            found |= {"train": both, "val": None}  # val.txt is a part of it
        if any(found.values()):
            return {split: path for split, path in found.items() if path}
        home = child(root, "Annotations") or root
        folders = split_folders(home) or {"train": home}
        return {split: folder for split, folder in folders.items() if list_files(folder, (".xml",))}

    def images_for(self, annotations: Path) -> Path:
        folder = _xml_folder(annotations).absolute()
        for home in (folder, folder.parent):
            if home.name.lower() == "annotations" and (images := child(home.parent, "JPEGImages", "images")):
                return images if home == folder else child(images, folder.name) or images
        return child(folder, "JPEGImages", "images") or folder

    def read(self, annotations: Path, images: Path) -> Annotations:
        extras.require("detection", "defusedxml", purpose="Reading VOC files")
        split = Annotations(annotations, [], [], [], {})
        folder, missing = Folder(images), []
        for id, path in _xml_files(annotations).items():
            file_name, size, objects = _parse(path)
            # Files get renamed in pairs, which leaves <filename> stale, so it comes last.
            if file := folder.find(id) or folder.find(os.path.basename(id)) or folder.find(file_name):
                split.boxes += [(*box, len(split.pictures)) for _, box in objects]
                split.names += [name for name, _ in objects]
                split.pictures.append(read_header(id, os.path.basename(file), file, size))
            else:
                missing.append(id)
        refuse_missing(missing, "picture", annotations, images)
        if annotations.is_dir() and (extra := len(folder.names) - len(split.pictures)) > 0:
            notice(f"{images}: {counted(extra, 'picture')} left out, with no XML file in {annotations}.")
        return split


def _xml_folder(annotations: Path) -> Path:
    if annotations.is_dir():
        return annotations
    if annotations.suffix.lower() != ".txt":
        raise UsageError(f"{annotations} is not a split. Give a folder of XML files, or a .txt list of their names.")
    folders = (child(parent, "Annotations") for parent in annotations.absolute().parents[:3])
    return next((folder for folder in folders if folder), annotations.parent)


def _xml_files(annotations: Path) -> dict[str, str]:
    """Each picture's id and its XML file."""
    folder = Folder(_xml_folder(annotations), (".xml",))
    if annotations.is_dir():
        return {name[: -len(".xml")]: os.path.join(folder.path, name) for name in folder.names}
    lines = [line.strip() for line in read_text(annotations, MAX_BYTES).splitlines() if line.strip()]
    ids = [os.path.splitext(line)[0] if line.lower().endswith((*SUFFIXES, ".xml")) else line for line in lines]
    files = {id: folder.find(f"{id}.xml") for id in ids}
    refuse_missing([f"{id}.xml" for id, file in files.items() if not file], "XML file", annotations, folder.path)
    if repeats := len(ids) - len(files):
        notice(f"{annotations}: {counted(repeats, 'repeated line')} left out.")
    return {id: str(file) for id, file in files.items()}


def _parse(path: str) -> tuple[str, tuple[float, float], list[tuple[str, tuple[float, ...]]]]:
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
        size = root.find("size")
        width, height = (0 if size is None else number(_text(size, tag) or 0, tag) for tag in ("width", "height"))
        return _text(root, "filename"), (width, height), [_object(element) for element in root.iter("object")]
    except DefusedXmlException as error:
        raise UsageError(f"{path} declares XML entities, which are refused. Remove its DOCTYPE.") from error
    except (ParseError, ValueError) as error:
        raise UsageError(f"{path} is broken: {error}. Correct it or export it again.") from error


def _object(element: Element) -> tuple[str, tuple[float, ...]]:
    name = class_name(element.findtext("name"))
    if (box := element.find("bndbox")) is None:  # only a direct child: a <part> has boxes of its own
        raise ValueError(f"the object {name} has no <bndbox>")
    corners = [number(box.findtext(tag), f"<{tag}> of {name}") for tag in CORNERS]
    return name, (*corners, 0, False, flag(element.findtext("difficult"), f"<difficult> of {name}"))


def _text(element: Element, tag: str) -> str:
    return element.findtext(tag, "").strip()
