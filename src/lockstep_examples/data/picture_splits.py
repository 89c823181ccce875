"""Splits of pictures, which hold when pictures are later added, moved or renamed."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from lockstep.seen import Seen, fingerprints

Item = TypeVar("Item")


def split_pictures(
    given: Mapping[str, Sequence[Item]],
    content: Callable[[Item], bytes],
    draw: Callable[[int], Mapping[str, Any]],
    seen: Seen,
) -> tuple[dict[str, list[Item]], Seen]:
    """The splits to use, and what a checkpoint must know of them. `seen` is that, or empty for a new run.

    If there is no "val" among the `given` splits, `draw` divides the rows of "train".
    """
    items = [item for part in given.values() for item in part]
    ends = np.cumsum([len(part) for part in given.values()])
    rows = {name: np.arange(end - len(given[name]), end) for name, end in zip(given, ends, strict=True) if given[name]}
    keys, pool = fingerprints(map(content, items)), rows.get("train", ()) if "val" not in rows else ()
    chosen = None
    if not seen or len(keys) == len(seen.keys("train", "val", "test")):
        drawn = {name: np.asarray(pool)[part.numpy()] for name, part in draw(len(pool)).items()} if len(pool) else {}
        chosen = drawn | {name: part for name, part in rows.items() if name not in drawn}
        seen = seen or Seen.of(keys, chosen)
    if chosen is None or Seen.of(keys, chosen) != seen:
        chosen = seen.held_out(keys, pool, rows.get("val"), rows.get("test"))
        chosen["predict"] = rows.get("test", rows.get("val", np.asarray(pool)))
    return {name: [items[row] for row in part] for name, part in chosen.items() if len(part)}, seen
