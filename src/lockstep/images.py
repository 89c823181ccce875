"""Pictures and figures as files."""

from __future__ import annotations

import io
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image

from lockstep.files import write_atomically

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["as_image", "save_image"]

_WRITABLE_FORMATS = ("JPEG", "BMP", "TIFF", "WEBP", "GIF", "AVIF", "PPM")  # Pillow reads more than it can write in RGB


def as_image(picture: Image.Image | Figure) -> Image.Image:
    """Return a PIL image or a matplotlib figure as an RGB image."""
    if not isinstance(picture, Image.Image):
        content = io.BytesIO()
        picture.savefig(content, format="png", dpi=110)
        picture = Image.open(content)
    return picture.convert("RGB")


def save_image(picture: Image.Image | Figure, path: Path) -> None:
    """Write a picture atomically, in the format that the path's suffix stands for, and else as PNG."""
    file_format = Image.registered_extensions().get(path.suffix.lower())
    if file_format not in _WRITABLE_FORMATS:
        file_format = "PNG"
    content = io.BytesIO()
    as_image(picture).save(content, file_format, compress_level=1)
    write_atomically(path, content.getvalue())
