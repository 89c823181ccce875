"""Pictures and figures as files."""

import io
from pathlib import Path
from typing import Any

from PIL import Image

from lockstep.files import write_atomically

_WRITTEN = ("JPEG", "BMP", "TIFF", "WEBP", "GIF", "AVIF", "PPM")  # Pillow reads more than it can write in RGB


def as_image(picture: Any) -> Image.Image:
    """Takes a PIL image or a matplotlib figure."""
    if not isinstance(picture, Image.Image):
        content = io.BytesIO()
        picture.savefig(content, format="png", dpi=110)
        picture = Image.open(content)
    return picture.convert("RGB")


def save_image(picture: Any, path: Path) -> None:
    """In the format that the name's suffix stands for, and else as PNG."""
    content, format = io.BytesIO(), Image.registered_extensions().get(path.suffix.lower(), "PNG")
    as_image(picture).save(content, format if format in _WRITTEN else "PNG", compress_level=1)
    write_atomically(path, content.getvalue())
