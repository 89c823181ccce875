"""Finding, checking and opening pictures."""

import math
import os
import struct
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from lockstep import UsageError, notice

Image.init()
# Pillow picks a decoder by content. It hands EPS to an external program, and only identifies these others.
FORMATS = tuple(name for name in Image.ID if name not in ("EPS", "BUFR", "GRIB", "HDF5", "IPTC", "MPEG", "WMF"))
SUFFIXES = tuple(suffix for suffix, name in Image.registered_extensions().items() if name in (*FORMATS, "MPO"))
RAW_SUFFIXES = (".dng", ".cr2", ".nef", ".arw")  # Pillow would open the thumbnail inside
OTHER_SUFFIXES = (".txt", ".xml", ".json", ".yaml", ".yml", ".csv", ".md", ".names", ".data", ".db", ".ini")
MAX_PICTURES = 2_000_000  # in an image folder or a YOLO split
TURNS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
PIECES, PIECE_BYTES = 4, 4096


@dataclass(slots=True)
class Picture:
    """A file whose header has been read. `size` is the width and height that `open` gives."""

    id: int | str
    name: str
    path: str
    size: tuple[int, int]
    turn: int  # its EXIF orientation, or 0 if it is used as it is stored
    bits: int = 8  # that the pixels use. More than 8 is grey, as from a microscope: see `settle_bits`.

    def open(self) -> Image.Image:
        with _opened(self.path) as file:
            # Not `exif_transpose`, which writes all other tags again, and fails at one of the wrong type.
            image = file.transpose(TURNS[self.turn]) if self.turn else file
            if image.mode.startswith("I"):  # `convert` would clip it to white
                image = Image.fromarray((np.asarray(image) >> (self.bits - 8)).clip(0, 255).astype(np.uint8))
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return image.convert("RGB")

    def content(self, whole: bool = False) -> bytes:
        """Enough of the file to tell it from others: its length, and pieces from all over it."""
        with open(self.path, "rb") as file:
            if whole:
                return file.read()
            length = os.fstat(file.fileno()).st_size
            step = max(length // PIECES, PIECE_BYTES)
            ends = range(length, 0, -step)[:PIECES]
            return b"%d" % length + b"".join(
                os.pread(file.fileno(), PIECE_BYTES, max(end - PIECE_BYTES, 0)) for end in ends
            )


def settle_bits(pictures: Iterable[Picture], trained: int | None) -> int | None:
    """Scale all deep pictures alike, by the bits that the brightest needs: a 16-bit file often holds only 12."""
    deep, bits = [picture for picture in pictures if picture.bits > 8], trained
    if deep and not bits:
        brightest = 0
        for picture in deep:
            with _opened(picture.path) as file:
                brightest = max(brightest, int(np.asarray(file).max()))
        bits = max(8, 2 * math.ceil(brightest.bit_length() / 2))
        notice(f"The deep grey pictures go up to {brightest:,}, so they are read as {bits}-bit ones.")
    for picture in deep:
        picture.bits = bits or 16
    return bits


def read_header(id: int | str, name: str, path: str, labelled_size: tuple[float, float] = (0, 0)) -> Picture:
    """`labelled_size` is the size that the annotations state, if they do."""
    with _opened(path) as file:
        if file.mode == "F":
            raise UsageError(f"{path} has floating-point pixels, whose range is unknown. Save it with 8 or 16 bits.")
        stored, bits, orientation = file.size, 16 if file.mode.startswith("I") else 8, None
        # Pillow turns a TIFF by itself, and PNG's own `getexif` would decode the whole picture.
        with suppress(SyntaxError, TypeError, ValueError, struct.error):  # a viewer ignores broken EXIF data too
            orientation = 1 if file.format == "TIFF" else Image.Image.getexif(file).get(ExifTags.Base.Orientation)
    upright = (stored[1], stored[0]) if orientation in (5, 6, 7, 8) else stored
    if labelled_size == upright or not all(labelled_size):
        return Picture(id, name, path, upright, int(orientation) if orientation in TURNS else 0, bits)
    if labelled_size == stored:  # labelled in a tool that ignores EXIF
        return Picture(id, name, path, stored, 0, bits)
    raise UsageError(
        f"{path} is {upright[0]}×{upright[1]}, but its annotations say {labelled_size[0]:g}×{labelled_size[1]:g}. "
        "Use the picture that was labelled, or correct the annotations."
    )


@contextmanager
def _opened(path: str) -> Iterator[Image.Image]:
    try:
        # Given a path, Pillow maps an uncompressed file into memory, and then gets a rotated TIFF's rows wrong.
        with open(path, "rb") as content, Image.open(content, formats=FORMATS) as file:
            yield file
    except Image.DecompressionBombError as error:
        raise UsageError(f"{path} is too large: {error} Scale it down or cut it into tiles.") from error
    except (UsageError, MemoryError):
        raise
    except Exception as error:  # each decoder has errors of its own
        cause = "its format is unknown, or it is damaged" if isinstance(error, UnidentifiedImageError) else error
        raise UsageError(f"{path} cannot be read as a picture ({cause}). Replace or remove it.") from error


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
    """The files with a picture's suffix, and all others that Pillow opens. A notice counts what it cannot open."""
    names = [name for name in list_files(folder, ("",), 2 * limit) if not name.lower().endswith(OTHER_SUFFIXES)]
    others = {name for name in names if not name.lower().endswith(SUFFIXES) and not _is_picture(folder / name)}
    if others:
        notice(
            f"{folder}: files left out that cannot be opened as pictures: {len(others):,} (first: {min(others)}). "
            "Convert HEIC, DICOM and raw files to JPEG or PNG.",
            once=True,
        )
    if len(names) - len(others) > limit:
        raise UsageError(f"{folder} holds more than {limit:,} files, which is the limit. Name a part of it.")
    return [name for name in names if name not in others]


def _is_picture(path: Path) -> bool:
    if not path.is_file() or path.suffix.lower() in RAW_SUFFIXES:
        return False
    with suppress(UsageError), _opened(str(path)):
        return True
    return False


def unlabelled_pictures(folder: Path) -> list[Picture]:
    """For `data.images`. A picture's id and name are its path inside the folder."""
    if not (names := list_pictures(folder)):
        raise UsageError(f"{folder} holds no pictures. Check data.images.")
    return [read_header(name, name, str(folder / name)) for name in names]


class Folder:
    """Finds files by names that were written on another machine: in any letter case, or with another path in front."""

    def __init__(self, path: Path, suffixes: tuple[str, ...] | None = None) -> None:
        """Without `suffixes`, it finds pictures."""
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
        return list_files(self.path, self.suffixes) if self.suffixes else list_pictures(self.path)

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
