"""One form for a split's boxes in any format, and the repairs that make them safe to use."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lockstep import UsageError, notice
from lockstep_data.pictures import Picture
from lockstep_data.wording import counted

# The columns of a table of boxes, after x1, y1, x2, y2.
AREA, CROWD, DIFFICULT, PICTURE, LABEL = range(4, 9)


class Box(NamedTuple):
    """An object as its file gives it, in pixels."""

    x1: float
    y1: float
    x2: float
    y2: float
    area: float = 0  # 0 if it is unknown
    is_crowd: bool = False
    is_difficult: bool = False


@dataclass
class Annotations:
    """One split, as its files give it."""

    source: Path
    category_ids: dict[str, int] = field(default_factory=dict)  # by class; empty if the format has none
    pictures: list[Picture] = field(default_factory=list)
    rows: list[tuple[float, ...]] = field(default_factory=list)  # for each box, the table's columns up to PICTURE
    names: list[str] = field(default_factory=list)  # each box's class

    def add_box(self, box: Box, name: str, picture: int) -> None:
        """Add an object of the class `name`. `picture` is the place that its picture has, or gets, in `pictures`."""
        self.rows.append((*box, picture))
        self.names.append(name)

    def usable_boxes(self, labels: Mapping[str, int]) -> list[np.ndarray]:
        """Return a table of boxes for each picture, and print what was repaired or dropped.

        `labels` numbers the model's classes from 1.
        """
        table = np.column_stack([np.reshape(self.rows, (-1, LABEL)), [labels.get(name, 0) for name in self.names]])
        if len(table) and 0 < table[:, :4].max() <= 1.01:
            raise UsageError(f"All boxes in {self.source} lie between 0 and 1. Export them in pixels.")
        is_known = table[:, LABEL] > 0
        unknown_names = ", ".join(sorted(set(self.names) - labels.keys())[:5])
        if len(table) and not is_known.any():
            raise UsageError(
                f"{self.source} has the classes {unknown_names}, and the model knows only {', '.join(labels)}. "
                "Use the same names, or train on this data."
            )

        picture_sizes = np.reshape([picture.size for picture in self.pictures], (-1, 1, 2))
        given = table[:, :4].reshape(-1, 2, 2)  # boxes × corners × (x, y)
        ordered = np.sort(given, axis=1)
        corners = ordered.clip(0, picture_sizes[table[:, PICTURE].astype(int)]).astype(np.float32)
        area = (corners[:, 1] - corners[:, 0]).prod(1)
        is_kept = is_known & (area > 0)
        affected = {
            f"dropped, of classes that the model does not know ({unknown_names})": ~is_known,
            "dropped, with no area inside the picture": is_known & ~is_kept,
            # Rounding in x + width is not worth a notice.
            "cut at the picture's edge": is_kept & (abs(corners - ordered) > 0.02).any((1, 2)),
            "with swapped corners, put in order": is_kept & (ordered != given).any((1, 2)),
            "marked as a crowd, not trained on or scored": is_kept & (table[:, CROWD] > 0),
            "marked as difficult, not trained on or scored": is_kept & (table[:, DIFFICULT] > 0),
        }

        table[:, :4] = corners.reshape(-1, 4)
        table[:, AREA] = np.where(table[:, AREA] > 0, table[:, AREA], area)
        kept = table[is_kept]
        counts = np.bincount(kept[:, PICTURE].astype(int), minlength=len(self.pictures))
        self._report(counts, {what: table[mask, PICTURE] for what, mask in affected.items()})
        by_picture = kept[kept[:, PICTURE].argsort(kind="stable")].astype(np.float32)
        return np.split(by_picture, counts.cumsum()[:-1])

    def _report(self, counts: np.ndarray, affected: dict[str, np.ndarray]) -> None:
        """`counts` has each picture's number of boxes. `affected` has, by repair, the picture of each such box."""
        lines = [f"{self.source}: {counted(len(counts), 'picture')}, {counted(counts.sum(), 'box')}"]

        def add(noun: str, what: str, pictures: np.ndarray) -> None:
            if len(pictures):
                first = self.pictures[int(pictures[0])]
                lines.append(f"  {counted(len(pictures), noun)} {what} (first: {first.name})")

        for what, pictures in affected.items():
            add("box", what, pictures)
        add("picture", "without objects, kept as background", np.flatnonzero(counts == 0))
        add("picture", "turned upright by EXIF", np.flatnonzero([picture.turn for picture in self.pictures]))
        notice("\n".join(lines))


@contextmanager
def within_memory(source: Path) -> Iterator[None]:
    """Turn a MemoryError into advice. A file below the size limit can still be too much for this machine."""
    try:
        yield
    except MemoryError as error:
        error.__traceback__ = None  # its frames hold what was read so far
        raise UsageError(
            f"Ran out of memory reading the annotations in {source}. Split them, or give the job more memory."
        ) from None
