"""Splits of pictures, which hold when pictures are later added, moved or renamed."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, TypeVar

import numpy as np
from torch import Tensor

from lockstep import notice
from lockstep.seen import SPLITS, Seen, fingerprints
from lockstep.splits import FEWEST, copy_groups, warn_of_too_few, without_copies

Item = TypeVar("Item")
Rows = dict[str, np.ndarray]
Draw = Callable[[np.ndarray], Mapping[str, Tensor]]  # from each row's group to the rows of each split


class Readable(Protocol):
    def content(self, whole: bool = False) -> bytes: ...


def split_pictures(
    given: Mapping[str, Sequence[Item]],
    picture_of: Callable[[Item], Readable],
    draw: Draw,
    seen: Seen,
    is_new_run: bool,
) -> tuple[dict[str, list[Item]], Seen]:
    """The splits to use, and what a checkpoint must know of them. `seen` is that, if there is a checkpoint.

    If there is no "val" among the `given` splits, `draw` divides the rows of "train".
    """
    items = [item for part in given.values() for item in part]
    ends = np.cumsum([len(part) for part in given.values()])
    rows = {name: np.arange(end - len(given[name]), end) for name, end in zip(given, ends, strict=True) if given[name]}
    pictures = list(map(picture_of, items))
    keys = fingerprints(each.content() for each in pictures)

    chosen = None
    if is_new_run:
        chosen = _apart(rows, _copy_groups(pictures, keys), draw)
        seen = Seen.of(keys, chosen)
    elif not seen:  # a run from before checkpoints had keys
        chosen = _drawn(rows, np.arange(len(keys)), draw)
        seen = Seen.of(keys, chosen)
    elif np.array_equal(np.unique(keys), np.unique(seen.keys(*SPLITS))):
        chosen = _as_in_the_run(rows, pictures, keys, draw, seen)
    if chosen is None:
        pool = rows["train"] if "train" in rows and "val" not in rows else np.arange(0)
        chosen = seen.held_out(keys, pool, rows.get("val"), rows.get("test"))
        chosen["predict"] = rows.get("test", rows.get("val", pool))
    elif (predicted := "test" if "test" in rows else "val") in rows and len(chosen[predicted]) < len(rows[predicted]):
        chosen["predict"] = rows[predicted]  # a copy is not scored, and still gets its prediction
    return {name: [items[row] for row in part] for name, part in chosen.items() if len(part)}, seen


def _as_in_the_run(rows: Rows, pictures: Sequence[Readable], keys: np.ndarray, draw: Draw, seen: Seen) -> Rows | None:
    """The run's own splits. It may have drawn them without regard to copies."""
    if len(keys) == len(seen.keys(*SPLITS)):
        by_row = _drawn(rows, np.arange(len(keys)), draw)
        if Seen.of(keys, by_row) == seen:
            return by_row
    apart = _apart(rows, _copy_groups(pictures, keys), draw)
    return apart if Seen.of(keys, apart) == seen else None


def _apart(given: Rows, groups: np.ndarray, draw: Draw) -> Rows:
    """See Note [Copies]."""
    if "train" not in given:
        return dict(given)
    if "val" in given and np.isin(groups[given["val"]], groups[given["train"]]).all():
        if len(np.unique(groups[given["train"]])) < FEWEST:
            warn_of_too_few()
            return dict(given)
        notice("Every validation picture is also a training picture, so the validation is drawn from those instead.")
        given = {name: part for name, part in given.items() if name != "val"}
    held_out = {name: part for name, part in given.items() if name != "train"}
    return _drawn(given, groups, draw) | without_copies(held_out, np.isin(groups, groups[given["train"]]))


def _drawn(given: Rows, groups: np.ndarray, draw: Draw) -> Rows:
    if "val" in given or "train" not in given:
        return dict(given)
    pool = given["train"]
    drawn = {name: pool[part.numpy()] for name, part in draw(copy_groups(groups[pool])).items()}
    return given | drawn


def _copy_groups(pictures: Sequence[Readable], keys: np.ndarray) -> np.ndarray:
    """A key is made from pieces of a file. Files with the same key are read whole, since they may differ elsewhere."""
    groups = copy_groups(keys)
    suspects = np.flatnonzero(np.bincount(groups)[groups] > 1)
    exact = keys.copy()
    exact[suspects] = fingerprints(pictures[row].content(whole=True) for row in suspects.tolist())
    return copy_groups(exact)
