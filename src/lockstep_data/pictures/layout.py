"""Tells the folders of splits from the folders of classes."""

import filecmp
import re
from collections import defaultdict
from pathlib import Path

from lockstep import UsageError

SPLIT_WORDS = {"train": {"train", "training"}, "val": {"val", "valid", "validation"}, "test": {"test", "testing"}}

Parts = list[str]  # a picture's path under the root, such as ["train", "cats", "1.jpg"]


def split_folders(root: Path, paths: list[Parts]) -> dict[str, str]:
    """Return the split that each top folder stands for, or nothing if the top folders are classes.

    A folder that holds only pictures is a class, as train/ is beside bus/.
    """
    nested = sorted({(parts[0], parts[1]) for parts in paths if len(parts) > 2})  # folders, with one inside each
    folders = {}
    for top, _ in nested:
        split = _split_named(top)
        if split:
            folders[top] = split
    others = sorted({parts[0] for parts in paths if len(parts) > 1 and not _split_named(parts[0])})

    names_a_split_twice = len(set(folders.values())) < len(folders)
    if names_a_split_twice or (len(folders) == 1 and others):
        raise UsageError(
            f"In {root}, it is unclear which of {', '.join([*folders, *others][:6])} are splits and which are classes. "
            "Keep only train/, val/ and test/ there, or only a folder of pictures for each class."
        )
    inner_splits = {_split_named(inner) for _, inner in nested} - {None}
    if not folders and "train" in inner_splits and len(inner_splits) > 1:
        example = next(f"{top}/{inner}" for top, inner in nested if _split_named(inner))
        raise UsageError(
            f"{root} has its splits one level down, as in {example}. "
            "Set data.root to the folder that holds train/, and put the classes inside that."
        )
    return folders


def refuse_copy_of_itself(root: Path, paths: list[Parts], depth: int) -> None:
    """Raise an error if most pictures of a class are copies of other classes' pictures.

    Unpacking an archive twice leaves data/data/cats beside data/cats, and the inner data/ would count as one more
    class. `depth` is that of the classes' folders.
    """
    originals = {tuple(parts[depth:]): parts for parts in paths if len(parts) == depth + 2}  # by class and file name
    by_folder = defaultdict(list)
    for parts in paths:
        if len(parts) > depth + 1:
            by_folder["/".join(parts[: depth + 1])].append(parts)

    for folder, files in by_folder.items():
        namesakes = []
        for parts in files:
            original = originals.get(tuple(parts[-2:]))
            if original and parts[-2] != parts[depth]:
                namesakes.append((Path(*parts), Path(*original)))
        if 2 * len(namesakes) <= len(files):  # so that most folders need no file read
            continue
        equal = sum(filecmp.cmp(root / one, root / other, shallow=False) for one, other in namesakes)
        if 2 * equal > len(files):
            copy, its_original = namesakes[0]
            raise UsageError(
                f"{root} holds a copy of itself in {folder}/, which would count as a class: {copy} is also "
                f"{its_original}. Delete the copy, or set data.root to it."
            )


def _split_named(folder: str) -> str | None:
    """Return the split that a name such as val, Training_Set or train2017 stands for."""
    words = set(re.findall("[a-z]+", folder.lower()))
    return next((split for split, names in SPLIT_WORDS.items() if words & names), None)
