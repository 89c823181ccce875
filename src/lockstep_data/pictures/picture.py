"""One picture file: checking its header, and opening it as a viewer would show it."""

import math
import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from lockstep import UsageError, notice

Image.init()  # registers the decoders, which fills `Image.ID`
# Pillow picks a decoder by content. It hands EPS to an external program, and only identifies these others.
FORMATS = tuple(name for name in Image.ID if name not in ("EPS", "BUFR", "GRIB", "HDF5", "IPTC", "MPEG", "WMF"))
SUFFIXES = tuple(suffix for suffix, name in Image.registered_extensions().items() if name in (*FORMATS, "MPO"))
TURNS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
SIDEWAYS = (5, 6, 7, 8)  # the orientations that swap width and height

# How much of a file is read to recognise it.
PIECES = 4
PIECE_BYTES = 4096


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
        """Return the picture upright, in 8-bit RGB, and on white where it is transparent."""
        with open_picture(self.path) as image:
            if self.turn:
                # Not `exif_transpose`, which writes all other tags again, and fails at one of the wrong type.
                image = image.transpose(TURNS[self.turn])
            if image.mode.startswith("I"):  # `convert` would clip it to white
                pixels = np.asarray(image) >> (self.bits - 8)
                image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return image.convert("RGB")

    def content(self, whole: bool = False) -> bytes:
        """Return enough of the file to tell it from others: its length, and pieces from all over it."""
        with open(self.path, "rb") as file:
            if whole:
                return file.read()
            length = os.fstat(file.fileno()).st_size
            step = max(length // PIECES, PIECE_BYTES)
            ends = range(length, 0, -step)[:PIECES]
            pieces = [os.pread(file.fileno(), PIECE_BYTES, max(end - PIECE_BYTES, 0)) for end in ends]
        return b"%d" % length + b"".join(pieces)


def read_header(id: int | str, name: str, path: str, labelled_size: tuple[float, float] = (0, 0)) -> Picture:
    """Check a file without decoding it. `labelled_size` is the size that its annotations state, if they do."""
    with open_picture(path) as image:
        if image.mode == "F":
            raise UsageError(f"{path} has floating-point pixels, whose range is unknown. Save it with 8 or 16 bits.")
        stored = image.size
        bits = 16 if image.mode.startswith("I") else 8
        turn = _turn(image)
    upright = (stored[1], stored[0]) if turn in SIDEWAYS else stored
    if labelled_size == upright or not all(labelled_size):
        return Picture(id, name, path, upright, turn, bits)
    if labelled_size == stored:  # labelled in a tool that ignores EXIF
        return Picture(id, name, path, stored, 0, bits)
    raise UsageError(
        f"{path} is {upright[0]}×{upright[1]}, but its annotations say {labelled_size[0]:g}×{labelled_size[1]:g}. "
        "Use the picture that was labelled, or correct the annotations."
    )


def _turn(image: Image.Image) -> int:
    """Return the EXIF orientation, or 0 if the picture needs no turning."""
    if image.format == "TIFF":  # Pillow turns it by itself
        return 0
    with suppress(SyntaxError, TypeError, ValueError, struct.error):  # a viewer ignores broken EXIF data too
        # The base class's method, since PNG's own would decode the whole picture.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        if orientation in TURNS:
            return int(orientation)
    return 0


def settle_bits(pictures: Iterable[Picture], trained: int | None) -> int | None:
    """Give all pictures of more than 8 bits the same `bits`, so that they are scaled alike, and return that number.

    It is the `trained` model's, or else what the brightest pixel needs: a 16-bit file often holds only 12.
    """
    deep = [picture for picture in pictures if picture.bits > 8]
    if not deep:
        return trained
    bits = trained or _bits_needed(deep)
    for picture in deep:
        picture.bits = bits
    return bits


def _bits_needed(pictures: list[Picture]) -> int:
    brightest = 0
    for picture in pictures:
        with open_picture(picture.path) as image:
            brightest = max(brightest, int(np.asarray(image).max()))
    bits = max(8, 2 * math.ceil(brightest.bit_length() / 2))
    notice(f"The deep grey pictures go up to {brightest:,}, so they are read as {bits}-bit ones.")
    return bits


@contextmanager
def open_picture(path: str) -> Iterator[Image.Image]:
    """Open a file as it is stored. An error in decoding it inside the block becomes one that names the file."""
    try:
        # Given a path, Pillow maps an uncompressed file into memory, and then gets a rotated TIFF's rows wrong.
        with open(path, "rb") as file, Image.open(file, formats=FORMATS) as image:
            yield image
    except Image.DecompressionBombError as error:
        raise UsageError(f"{path} is too large: {error} Scale it down or cut it into tiles.") from error
    except (UsageError, MemoryError):
        raise
    except Exception as error:  # each decoder has errors of its own
        cause = "its format is unknown, or it is damaged" if isinstance(error, UnidentifiedImageError) else error
        raise UsageError(f"{path} cannot be read as a picture ({cause}). Replace or remove it.") from error
