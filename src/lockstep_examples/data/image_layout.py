"""Tells the folders of splits from the folders of classes."""

import filecmp
import re
from collections import defaultdict
from pathlib import Path

from lockstep import UsageError

SPLIT_WORDS = {"train": {"train", "training"}, "val": {"val", "valid", "validation"}, "test": {"test", "testing"}}


def split_folders(root: Path, paths: list[list[str]]) -> dict[str, str]:
    """The split that each top folder stands for. One that holds only pictures is a class, as train/ beside bus/."""
    nested = sorted({(parts[0], parts[1]) for parts in paths if len(parts) > 2})
    folders = {top: split for top, _ in nested if (split := _split_named(top))}
    others = sorted({parts[0] for parts in paths if len(parts) > 1 and not _split_named(parts[0])})
    if len(set(folders.values())) < len(folders) or (len(folders) == 1 and others):
        raise UsageError(
            f"In {root}, it is unclear which of {', '.join([*folders, *others][:6])} are splits and which are classes. "
            "Keep only train/, val/ and test/ there, or only a folder of pictures for each class."
        )
    if not folders and {"train"} < {_split_named(second) for _, second in nested} - {None}:
        example = next(f"{top}/{second}" for top, second in nested if _split_named(second))
        raise UsageError(
            f"{root} has its splits one level down, as in {example}. "
            "Set data.root to the folder that holds train/, and put the classes inside that."
        )
    return folders


def refuse_copy_of_itself(root: Path, paths: list[list[str]], depth: int) -> None:
    """Unpacking an archive twice leaves data/data/cats beside data/cats, which would count as one more class.

    `depth` is that of the classes' folders.
    """
    originals = {tuple(parts[depth:]): parts for parts in paths if len(parts) == depth + 2}
    by_folder = defaultdict(list)
    for parts in paths:
        if len(parts) > depth + 1:
            by_folder["/".join(parts[: depth + 1])].append(parts)
    for folder, files in by_folder.items():
        twins = [(parts, originals.get(tuple(parts[-2:]))) for parts in files if parts[-2] != parts[depth]]
        pairs = [(root.joinpath(*parts), root.joinpath(*twin)) for parts, twin in twins if twin]
        if 2 * len(pairs) > len(files) and 2 * sum(filecmp.cmp(*pair, shallow=False) for pair in pairs) > len(files):
            copy, original = (each.relative_to(root) for each in pairs[0])
            raise UsageError(
                f"{root} holds a copy of itself in {folder}/, which would count as a class: {copy} is also "
                f"{original}. Delete the copy, or set data.root to it."
            )


def _split_named(folder: str) -> str | None:
    """Also for names such as Training_Set or train2017."""
    words = set(re.findall("[a-z]+", folder.lower()))
    return next((split for split, names in SPLIT_WORDS.items() if words & names), None)
