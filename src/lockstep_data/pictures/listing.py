"""Lists the files under a folder, and finds them by names that were written on another machine."""

import math
import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from lockstep import UsageError, notice
from lockstep_data.pictures.picture import SUFFIXES, Picture, open_picture, read_header

RAW_SUFFIXES = (".dng", ".cr2", ".nef", ".arw")  # Pillow would open the thumbnail inside
OTHER_SUFFIXES = (".txt", ".xml", ".json", ".yaml", ".yml", ".csv", ".md", ".names", ".data", ".db", ".ini")
MAX_PICTURES = 2_000_000  # in an image folder or a YOLO split


def list_files(folder: Path, suffixes: tuple[str, ...], limit: float = math.inf) -> list[str]:
    """Return sorted paths relative to `folder`, without hidden files such as the `._*` twins that macOS adds."""
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder. Check the path.")
    names = []
    for parent, files in _walk(folder):
        prefix = "".join(f"{part}/" for part in parent.relative_to(folder).parts)
        names += [prefix + name for name in files if name.lower().endswith(suffixes) and not name.startswith(".")]
        _check_count(folder, len(names), limit)
    return sorted(names)


def list_pictures(folder: Path, limit: float = math.inf) -> list[str]:
    """Return the files with a picture's suffix, and all others that Pillow opens. A notice counts the rest."""
    files = list_files(folder, ("",), 2 * limit)  # each picture may have a file of labels beside it
    names = [name for name in files if not name.lower().endswith(OTHER_SUFFIXES)]
    others = {name for name in names if not name.lower().endswith(SUFFIXES) and not _is_picture(folder / name)}
    if others:
        notice(
            f"{folder}: files left out that cannot be opened as pictures: {len(others):,} (first: {min(others)}). "
            "Convert HEIC, DICOM and raw files to JPEG or PNG.",
            once=True,
        )
    _check_count(folder, len(names) - len(others), limit)
    return [name for name in names if name not in others]


def unlabelled_pictures(folder: Path) -> list[Picture]:
    """Return the pictures of data.images. A picture's id and name are its path inside the folder."""
    names = list_pictures(folder)
    if not names:
        raise UsageError(f"{folder} holds no pictures. Check data.images.")
    return [read_header(name, name, str(folder / name)) for name in names]


def _check_count(folder: Path, count: int, limit: float) -> None:
    if count > limit:
        raise UsageError(f"{folder} holds more than {limit:,} files, which is the limit. Name a part of it.")


def _walk(folder: Path) -> Iterator[tuple[Path, list[str]]]:
    """Yield each folder under `folder` once, with its files.

    Links are followed last, so that a folder goes by its real name if it can.
    """
    root = folder.resolve()
    tops = [folder]  # grows by the links that are found
    visited = set()
    for top in tops:
        for path, folders, files in os.walk(top, onerror=lambda error: notice(f"Left out: {error}", once=True)):
            parent = Path(path)
            real = parent.resolve()
            if real in visited:
                folders.clear()
                continue
            visited.add(real)
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            links = [parent / name for name in folders if os.path.islink(parent / name)]
            # A link that leads up would bring in all that lies beside the data.
            tops += [link for link in links if link.resolve() not in (*real.parents, *root.parents)]
            yield parent, files


def _is_picture(path: Path) -> bool:
    if not path.is_file() or path.suffix.lower() in RAW_SUFFIXES:
        return False
    with suppress(UsageError), open_picture(str(path)):
        return True
    return False


class _Entry(NamedTuple):
    folded: str  # the file's path, with or without its extension
    file: str


class Folder:
    """Finds files by names that were written on another machine: in any letter case, or with another path in front.

    Without `suffixes`, it finds pictures.
    """

    def __init__(self, path: Path, suffixes: tuple[str, ...] | None = None) -> None:
        self.path = path
        self.suffixes = suffixes

    def find(self, name: str) -> str | None:
        """Return the path of the one file that `name` can mean. The extension may be left out."""
        exact = os.path.join(self.path, name)
        if os.path.isfile(exact):
            return exact
        wanted = _folded(name)
        entries = self._by_last_part.get(_last_part(wanted), [])
        matches = [entry.file for entry in entries if wanted.endswith(entry.folded) or entry.folded.endswith(wanted)]
        spelt_alike = [file for file in matches if name in (file, os.path.splitext(file)[0])]
        if spelt_alike:
            matches = spelt_alike
        if not matches:
            return None
        if len(matches) > 1:
            raise UsageError(f"In {self.path}, {name} could be {matches[0]} or {matches[1]}. Rename or remove one.")
        return os.path.join(self.path, matches[0])

    @cached_property
    def names(self) -> list[str]:
        if self.suffixes:
            return list_files(self.path, self.suffixes)
        return list_pictures(self.path)

    @cached_property
    def _by_last_part(self) -> dict[str, list[_Entry]]:
        index = defaultdict(list)
        for file in self.names:
            whole = _folded(file)
            without_extension = whole.rpartition(".")[0]
            for folded in (whole, without_extension):
                index[_last_part(folded)].append(_Entry(folded, file))
        return index


def _folded(name: str) -> str:
    """The slash in front makes `endswith` compare whole parts of two paths."""
    return "/" + unicodedata.normalize("NFC", name.strip().replace("\\", "/")).casefold()


def _last_part(path: str) -> str:
    return path.rpartition("/")[2]
