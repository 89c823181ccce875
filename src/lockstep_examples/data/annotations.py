"""What the annotation readers share: one form for a split's boxes, and the repairs that make them safe to use."""

import math
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lockstep import UsageError, notice
from lockstep_examples.data.picture_files import Picture
from lockstep_examples.data.text_encoding import find_encoding

# The columns of a table of boxes, after x1, y1, x2, y2. An unknown area is 0.
AREA, CROWD, DIFFICULT, PICTURE, LABEL = range(4, 9)
CONTROL_CODES = re.compile(r"\x1b\[[\d;]*m|[\x00-\x1f\x7f]")
XML_ENCODING = re.compile(rb"""\s*<\?xml[^>]*encoding=["'](?!utf)([\w.-]+)""", re.IGNORECASE)
FLAGS = {"": False, "0": False, "false": False, "no": False, "unspecified": False, "1": True, "true": True, "yes": True}


@dataclass
class Annotations:
    """One split, as its files give it."""

    source: Path
    pictures: list[Picture]
    boxes: list[tuple[float, ...]]  # the columns up to PICTURE
    names: list[str]  # each box's class
    category_ids: dict[str, int]  # empty if the format has none

    def usable_boxes(self, labels: Mapping[str, int]) -> list[np.ndarray]:
        """A table of boxes for each picture. Prints what was repaired or dropped."""
        table = np.column_stack([np.reshape(self.boxes, (-1, LABEL)), [labels.get(name, 0) for name in self.names]])
        if len(table) and 0 < table[:, :4].max() <= 1.01:
            raise UsageError(f"All boxes in {self.source} lie between 0 and 1. Export them in pixels.")
        sizes = np.reshape([picture.size for picture in self.pictures], (-1, 1, 2))[table[:, PICTURE].astype(int)]
        given = table[:, :4].reshape(-1, 2, 2)
        ordered = np.sort(given, axis=1)
        corners = ordered.clip(0, sizes).astype(np.float32)
        area = (corners[:, 1] - corners[:, 0]).prod(1)
        known = table[:, LABEL] > 0
        keep = known & (area > 0)
        unknown_names = ", ".join(sorted(set(self.names) - labels.keys())[:5])
        if len(table) and not known.any():
            raise UsageError(
                f"{self.source} has the classes {unknown_names}, and the model knows only {', '.join(labels)}. "
                "Use the same names, or train on this data."
            )
        affected = {
            f"dropped, of classes that the model does not know ({unknown_names})": ~known,
            "dropped, with no area inside the picture": known & ~keep,
            # Rounding in x + width is not worth a notice.
            "cut at the picture's edge": keep & (abs(corners - ordered) > 0.02).any((1, 2)),
            "with swapped corners, put in order": keep & (ordered != given).any((1, 2)),
            "marked as a crowd, not trained on or scored": keep & (table[:, CROWD] > 0),
            "marked as difficult, not trained on or scored": keep & (table[:, DIFFICULT] > 0),
        }
        table[:, :4] = corners.reshape(-1, 4)
        table[:, AREA] = np.where(table[:, AREA] > 0, table[:, AREA], area)
        kept = table[keep]
        counts = np.bincount(kept[:, PICTURE].astype(int), minlength=len(self.pictures))
        self._report(counts, {what: table[rows, PICTURE] for what, rows in affected.items()})
        return np.split(kept[kept[:, PICTURE].argsort(kind="stable")].astype(np.float32), counts.cumsum()[:-1])

    def _report(self, counts: np.ndarray, affected: dict[str, np.ndarray]) -> None:
        turned = np.flatnonzero([picture.turn for picture in self.pictures])
        findings = [("box", what, pictures) for what, pictures in affected.items()] + [
            ("picture", "without objects, kept as background", np.flatnonzero(counts == 0)),
            ("picture", "turned upright by EXIF", turned),
        ]
        lines = [
            f"  {counted(len(pictures), noun)} {what} (first: {self.pictures[int(pictures[0])].name})"
            for noun, what, pictures in findings
            if len(pictures)
        ]
        total = f"{self.source}: {counted(len(counts), 'picture')}, {counted(counts.sum(), 'box')}"
        notice("\n".join([total, *lines]))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith(('x', 's')) else 's'}"


def refuse_missing(names: list[str], noun: str, source: Path, folder: Path) -> None:
    if names:
        raise UsageError(
            f"{source} names {counted(len(names), noun)} that {folder} does not hold: "
            f"{', '.join(names[:5])}{', …' if names[5:] else ''}. "
            "Add the files, remove their entries, or give the folder as data.train.images (or val, or test)."
        )


def read_text(path: str | Path, max_bytes: int) -> str:
    """The file's text, in Unicode, Windows-1252, or the encoding that it declares, as XML may."""
    try:
        if (size := os.path.getsize(path)) > max_bytes:
            raise UsageError(f"{path} has {size:,} bytes, and the limit is {max_bytes:,}. Split it.")
        data = Path(path).read_bytes()
    except OSError as error:
        raise UsageError(f"{path} cannot be read ({error.strerror}). Check the path.") from error
    declared = XML_ENCODING.match(data)
    try:
        text = data.decode(declared[1].decode() if declared else find_encoding(data)).strip("\ufeff\x1a\0 \t\r\n")
    except (UnicodeError, LookupError):
        text = "\0"
    if "\0" in text:
        raise UsageError(f"{path} is not text in a known encoding. Save it as UTF-8.")
    return text


@contextmanager
def within_memory(source: Path) -> Iterator[None]:
    """A file below the size limit can still be too much for this machine."""
    try:
        yield
    except MemoryError as error:
        error.__traceback__ = None  # its frames hold what was read so far
        raise UsageError(
            f"Ran out of memory reading the annotations in {source}. Split them, or give the job more memory."
        ) from None


def number(value: Any, field: str) -> float:
    """A finite number. This, `flag` and `class_name` raise ValueError, to which a reader adds the file and place."""
    if isinstance(value, str) and "," in value and not re.search(r",\d{3}\b", value):  # 1,234 would be ambiguous
        value = value.replace(",", ".")
    try:
        if math.isfinite(result := float(value)):
            return result
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(f"{field} is {'missing' if value is None else repr(value)[:40]}, where a number is needed")


def flag(value: Any, field: str) -> bool:
    if value in (None, 0, 1):
        return bool(value)
    if (text := str(value).strip().lower()) not in FLAGS:
        raise ValueError(f"{field} is {repr(value)[:40]}, where 0 or 1 is needed")
    return FLAGS[text]


def class_name(value: Any) -> str:
    if value is None or not (name := " ".join(CONTROL_CODES.sub(" ", str(value)).split())):
        raise ValueError("the class name is missing")
    return unicodedata.normalize("NFC", name)
