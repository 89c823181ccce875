"""Several loaders that are read side by side. Each one's batch is cut, and a shard holds a part of each."""

from collections.abc import Callable, Generator, Sequence
from functools import partial
from itertools import accumulate

import numpy as np

from lockstep.batches.collation import Cutting, Loader, Position
from lockstep.batches.shards import Batch, Shard, cut

Assemble = Callable[[list], object]  # from one item for each loader to the user's dict or list


def side_by_side(
    loaders: list[Loader], mode: str, epoch: int, positions: list[Position], cutting: Cutting
) -> Generator[tuple[list[Batch | None], list[Position]], None, None]:
    """A batch of each loader, in a mode of Lightning's `CombinedLoader`. None stands for a loader that has ended."""
    laps = [loader.batches(epoch, start, cutting) for loader, start in zip(loaders, positions, strict=True)]
    while True:
        got = [next(lap, None) for lap in laps]
        ended = [item is None or item[1].lap > 0 for item in got]
        if any(ended) if mode == "min_size" else all(ended):
            return
        for at, loader in enumerate(loaders):
            if got[at] is None and mode == "max_size_cycle":
                laps[at] = loader.batches(epoch, Position(positions[at].lap + 1), cutting)
                got[at] = next(laps[at], None)
                if got[at] is None:
                    return
        positions = [item[1] if item else old for item, old in zip(got, positions, strict=True)]
        yield [item[0] if item else None for item in got], positions


def join(batches: list[Batch | None], assemble: Assemble, cutting: Cutting) -> Batch:
    """One batch whose shards hold the user's structure. The first loader's rows give each shard its weight."""
    present = [batch for batch in batches if batch is not None]
    sizes = {batch.rows for batch in present}
    if len(sizes) > 1 and min(sizes) < cutting.shard_count:  # every shard needs rows of every loader
        present = [_recut(batch, min(sizes), cutting) for batch in present]

    def structure(items: list) -> object:
        remaining = iter(items)
        return assemble([None if batch is None else next(remaining) for batch in batches])

    shards = _joined_shards([batch.shards for batch in present], structure)
    whole = structure([batch.whole for batch in present]) if cutting.whole and shards else None
    load = partial(_load, present, structure) if all(batch.load for batch in present) else None
    return Batch(present[0].indices, shards, whole, load, several=len(present) > 1)


def _joined_shards(by_loader: list[list[Shard]], structure: Callable) -> list[Shard]:
    return [same[0]._replace(data=structure([shard.data for shard in same])) for same in zip(*by_loader, strict=True)]


def _recut(batch: Batch, count: int, cutting: Cutting) -> Batch:
    assert batch.load is not None
    ranges = cut(range(batch.rows), count) + [range(0)] * (cutting.shard_count - count)
    everyone, mine = [index for indices in batch.indices for index in indices], cutting.mine(ranges)
    wanted = [*mine, range(mine[0].start, mine[-1].stop)] if mine and cutting.whole else mine
    data = [shard.data for shard in batch.load(wanted)] if wanted else []
    return cutting.batch([everyone[rows.start : rows.stop] for rows in ranges], data, batch.load)


def _load(batches: list, structure: Callable, ranges: Sequence[range]) -> list[Shard]:
    """The positions are the first loader's. The shards' edges map to each other, and the rest in proportion."""
    edges = [[0, *accumulate(len(indices) for indices in batch.indices if indices)] for batch in batches]
    by_loader = []
    for batch, own_edges in zip(batches, edges, strict=True):
        ends = np.interp([(rows.start, rows.stop) for rows in ranges], edges[0], own_edges).round().astype(int)
        # Never empty, though a small loader then gives a row to two ranges.
        by_loader.append(batch.load([range(min(a, batch.rows - 1), min(max(b, a + 1), batch.rows)) for a, b in ends]))
    return _joined_shards(by_loader, structure)
