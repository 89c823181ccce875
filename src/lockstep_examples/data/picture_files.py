"""Finding, checking and opening pictures."""

import math
import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from lockstep import UsageError, notice

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".avif", ".ppm", ".pgm")
UNREADABLE_SUFFIXES = (".heic", ".heif", ".dng", ".cr2", ".nef", ".arw")
MAX_PICTURES = 2_000_000  # in an image folder or a YOLO split
# Pillow picks a decoder by content, and some of the others run external programs.
FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "AVIF", "PPM")


@dataclass(slots=True)
class Picture:
    """A file whose header has been read. `size` is the width and height that `open` gives."""

    id: int | str
    name: str
    path: str
    size: tuple[int, int]
    turn: bool  # by its EXIF orientation

    def open(self) -> Image.Image:
        with _opened(self.path) as file:
            image = ImageOps.exif_transpose(file) if self.turn else file
            if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
                image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return image.convert("RGB")


def read_header(id: int | str, name: str, path: str, labelled_size: tuple[float, float] = (0, 0)) -> Picture:
    """`labelled_size` is the size that the annotations state, if they do."""
    with _opened(path) as file:
        if file.mode == "F":
            raise UsageError(f"{path} has floating-point pixels, whose range is unknown. Save it with 8 or 16 bits.")
        stored = file.size
        # Pillow turns a TIFF by itself, and PNG's own `getexif` would decode the whole picture.
        orientation = 1 if file.format == "TIFF" else Image.Image.getexif(file).get(ExifTags.Base.Orientation)
    upright = (stored[1], stored[0]) if orientation in (5, 6, 7, 8) else stored
    if labelled_size == upright or not all(labelled_size):
        return Picture(id, name, path, upright, turn=orientation in range(2, 9))
    if labelled_size == stored:  # labelled in a tool that ignores EXIF
        return Picture(id, name, path, stored, turn=False)
    raise UsageError(
        f"{path} is {upright[0]}×{upright[1]}, but its annotations say {labelled_size[0]:g}×{labelled_size[1]:g}. "
        "Use the picture that was labelled, or correct the annotations."
    )


@contextmanager
def _opened(path: str) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=FORMATS) as file:
            yield file
    except Image.DecompressionBombError as error:
        raise UsageError(f"{path} is too large: {error} Scale it down or cut it into tiles.") from error
    except (OSError, SyntaxError, ValueError) as error:
        raise UsageError(f"{path} cannot be read as a picture ({error}). Replace or remove it.") from error


def list_files(folder: Path, suffixes: tuple[str, ...], limit: float = math.inf) -> list[str]:
    """Sorted paths relative to `folder`, without hidden files such as the `._*` twins that macOS adds."""
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder. Check the path.")
    names = []
    for parent, files in _walk(folder):
        prefix = "".join(f"{part}/" for part in parent.relative_to(folder).parts)
        names += [prefix + name for name in files if name.lower().endswith(suffixes) and not name.startswith(".")]
        if len(names) > limit:
            raise UsageError(f"{folder} holds more than {limit:,} files, which is the limit. Name a part of it.")
    return sorted(names)


def _walk(folder: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each folder under `folder` once, with its files. Links come last, so a folder goes by its real name if it can."""
    root, tops, seen = folder.resolve(), [folder], set()
    for top in tops:
        for path, folders, files in os.walk(top, onerror=lambda error: notice(f"Left out: {error}", once=True)):
            parent, real = Path(path), Path(path).resolve()
            if real in seen:
                folders.clear()
                continue
            seen.add(real)
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            links = [parent / name for name in folders if os.path.islink(parent / name)]
            # A link that leads up would bring in all that lies beside the data.
            tops += [link for link in links if link.resolve() not in (*real.parents, *root.parents)]
            yield parent, files


def list_pictures(folder: Path, limit: float = math.inf) -> list[str]:
    """As `list_files`, with a notice for pictures in formats that Pillow cannot read."""
    names = list_files(folder, SUFFIXES + UNREADABLE_SUFFIXES, limit)
    if others := [name for name in names if name.lower().endswith(UNREADABLE_SUFFIXES)]:
        notice(f"{folder}: HEIC and raw files left out: {len(others)} (first: {others[0]}). Use JPEG.")
    return [name for name in names if name.lower().endswith(SUFFIXES)]


def unlabelled_pictures(folder: Path) -> list[Picture]:
    """For `data.images`. A picture's id and name are its path inside the folder."""
    if not (names := list_pictures(folder)):
        raise UsageError(f"{folder} holds no pictures ({' '.join(SUFFIXES)}). Check data.images.")
    return [read_header(name, name, str(folder / name)) for name in names]


class Folder:
    """Finds files by names that were written on another machine: in any letter case, or with another path in front."""

    def __init__(self, path: Path, suffixes: tuple[str, ...] = SUFFIXES) -> None:
        self.path = path
        self.suffixes = suffixes

    def find(self, name: str) -> str | None:
        """The path of the one file that `name` can mean. The extension may be left out."""
        if os.path.isfile(exact := os.path.join(self.path, name)):
            return exact
        wanted = _folded(name)
        matches = [
            file
            for known, file in self._by_last_part.get(wanted.rpartition("/")[2], [])
            if wanted.endswith(known) or known.endswith(wanted)
        ]
        if len(matches) > 1:
            matches = [file for file in matches if name in (file, os.path.splitext(file)[0])] or matches
        if len(matches) > 1:
            raise UsageError(f"In {self.path}, {name} could be {matches[0]} or {matches[1]}. Rename or remove one.")
        return os.path.join(self.path, matches[0]) if matches else None

    @cached_property
    def names(self) -> list[str]:
        return list_files(self.path, self.suffixes)

    @cached_property
    def _by_last_part(self) -> dict[str, list[tuple[str, str]]]:
        index = defaultdict(list)
        for file in self.names:
            whole = _folded(file)
            for known in (whole, whole.rpartition(".")[0]):
                index[known.rpartition("/")[2]].append((known, file))
        return index


def _folded(name: str) -> str:
    return "/" + unicodedata.normalize("NFC", name.strip().replace("\\", "/")).casefold()
