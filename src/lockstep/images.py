"""Pictures and figures as PNG files."""

import io
from pathlib import Path
from typing import Any

from PIL import Image

from lockstep.files import write_atomically


def as_image(picture: Any) -> Image.Image:
    """Takes a PIL image or a matplotlib figure."""
    if not isinstance(picture, Image.Image):
        content = io.BytesIO()
        picture.savefig(content, format="png", dpi=110)
        picture = Image.open(content)
    return picture.convert("RGB")


def save_image(picture: Any, path: Path) -> None:
    content = io.BytesIO()
    as_image(picture).save(content, "png", compress_level=1)
    write_atomically(path, content.getvalue())
