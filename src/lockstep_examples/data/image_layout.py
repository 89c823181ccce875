"""Tells the folders of splits from the folders of classes."""

import re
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


def _split_named(folder: str) -> str | None:
    """Also for names such as Training_Set or train2017."""
    words = set(re.findall("[a-z]+", folder.lower()))
    return next((split for split, names in SPLIT_WORDS.items() if words & names), None)
