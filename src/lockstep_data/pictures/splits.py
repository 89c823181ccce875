"""Splits of pictures, which hold when pictures are later added, moved or renamed."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, TypeVar

import numpy as np
from torch import Tensor

from lockstep import notice
from lockstep.seen import SPLITS, Seen, fingerprints
from lockstep.splits import FEWEST, copy_groups, warn_of_too_few, without_copies

Item = TypeVar("Item")
Rows = dict[str, np.ndarray]  # the row numbers of each split
Draw = Callable[[np.ndarray], Mapping[str, Tensor]]  # from each row's group of copies to the rows of each split


class Readable(Protocol):
    def content(self, whole: bool = False) -> bytes: ...


def split_pictures(
    given: Mapping[str, Sequence[Item]],
    picture_of: Callable[[Item], Readable],
    draw: Draw,
    seen: Seen,
    is_new_run: bool,
) -> tuple[dict[str, list[Item]], Seen]:
    """Return the splits to use, and the record of them for a checkpoint.

    `given` are the splits as they lie on disk. If they have no "val", `draw` divides the rows of "train".
    `seen` is the checkpoint's record, unless it `is_new_run`.
    """
    items: list[Item] = []
    rows: Rows = {}
    for name, part in given.items():
        if part:
            rows[name] = np.arange(len(items), len(items) + len(part))
            items += part
    pictures = list(map(picture_of, items))
    keys = fingerprints(picture.content() for picture in pictures)

    chosen = None
    if is_new_run:
        chosen = _with_copies_together(rows, _copy_groups(pictures, keys), draw)
        seen = Seen.of(keys, chosen)
    elif not seen:  # a run from before checkpoints had keys
        chosen = _drawn(rows, np.arange(len(keys)), draw)
        seen = Seen.of(keys, chosen)
    elif np.array_equal(np.unique(keys), np.unique(seen.keys(*SPLITS))):
        chosen = _as_in_the_run(rows, pictures, keys, draw, seen)

    if chosen is None:
        chosen = _of_changed_data(rows, keys, seen)
    else:
        predicted = "test" if "test" in rows else "val"
        if predicted in rows and len(chosen[predicted]) < len(rows[predicted]):
            chosen["predict"] = rows[predicted]  # a copy is not scored, and still gets its prediction
    return {name: _take(items, part) for name, part in chosen.items() if len(part)}, seen


def _take(items: list[Item], rows: np.ndarray) -> list[Item]:
    return [items[row] for row in rows]


def _as_in_the_run(given: Rows, pictures: Sequence[Readable], keys: np.ndarray, draw: Draw, seen: Seen) -> Rows | None:
    """Draw the run's own splits again, or return None if they come out differently."""
    if len(keys) == len(seen.keys(*SPLITS)):  # the run may have drawn them without regard to copies
        by_row = _drawn(given, np.arange(len(keys)), draw)
        if Seen.of(keys, by_row) == seen:
            return by_row
    by_group = _with_copies_together(given, _copy_groups(pictures, keys), draw)
    if Seen.of(keys, by_group) == seen:
        return by_group
    return None


def _of_changed_data(given: Rows, keys: np.ndarray, seen: Seen) -> Rows:
    """Return the rows that may still be scored, and those to predict."""
    undivided = np.arange(0)
    if "train" in given and "val" not in given:
        undivided = given["train"]
    chosen = seen.held_out(keys, undivided, given.get("val"), given.get("test"))
    chosen["predict"] = given.get("test", given.get("val", undivided))
    return chosen


def _with_copies_together(given: Rows, groups: np.ndarray, draw: Draw) -> Rows:
    """Return splits in which no held-out picture is a copy of a training picture. See Note [Copies]."""
    if "train" not in given:
        return dict(given)
    is_trained_on = np.isin(groups, groups[given["train"]])
    if "val" in given and is_trained_on[given["val"]].all():
        if len(np.unique(groups[given["train"]])) < FEWEST:
            warn_of_too_few()
            return dict(given)
        notice("Every validation picture is also a training picture, so the validation is drawn from those instead.")
        given = {name: part for name, part in given.items() if name != "val"}
    held_out = {name: part for name, part in given.items() if name != "train"}
    return _drawn(given, groups, draw) | without_copies(held_out, is_trained_on)


def _drawn(given: Rows, groups: np.ndarray, draw: Draw) -> Rows:
    """Return the given splits, with "train" divided if there is no "val"."""
    if "val" in given or "train" not in given:
        return dict(given)
    undivided = given["train"]
    drawn = draw(copy_groups(groups[undivided]))
    return given | {name: undivided[part.numpy()] for name, part in drawn.items()}


def _copy_groups(pictures: Sequence[Readable], keys: np.ndarray) -> np.ndarray:
    """A key is made from pieces of a file. Files with the same key are read whole, since they may differ elsewhere."""
    groups = copy_groups(keys)
    suspects = np.flatnonzero(np.bincount(groups)[groups] > 1)
    exact = keys.copy()
    exact[suspects] = fingerprints(pictures[row].content(whole=True) for row in suspects.tolist())
    return copy_groups(exact)
