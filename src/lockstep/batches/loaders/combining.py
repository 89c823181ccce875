"""Several loaders that are read side by side, in the modes of Lightning's `CombinedLoader`."""

from collections.abc import Callable, Generator

from lockstep.batches.loaders.interface import Batch, Loader, Position


def side_by_side(
    loaders: list[Loader], mode: str, epoch: int, positions: list[Position]
) -> Generator[tuple[list[Batch | None], list[Position]], None, None]:
    """Yield a batch of each loader, with each one's position after it. `positions` are where they start.

    "min_size" ends with the shortest loader, and the other modes with the longest. Until then "max_size" gives None
    for a loader that has ended, and "max_size_cycle" starts its next lap.
    """
    laps = [loader.batches(epoch, start) for loader, start in zip(loaders, positions, strict=True)]
    while True:
        items = [next(lap, None) for lap in laps]
        ended = [_has_ended(item) for item in items]
        if all(ended) or (mode == "min_size" and any(ended)):
            return

        batches: list[Batch | None] = [None] * len(loaders)
        positions = list(positions)  # the caller keeps the earlier list
        for number, item in enumerate(items):
            if item is None and mode == "max_size_cycle":
                laps[number] = loaders[number].batches(epoch, Position(lap=positions[number].lap + 1))
                item = next(laps[number], None)
                if item is None:  # the loader is empty
                    return
            if item is not None:
                batches[number], positions[number] = item
        yield batches, positions


def _has_ended(item: tuple[Batch, Position] | None) -> bool:
    """Whether a loader's first lap is over."""
    if item is None:
        return True
    _, position = item
    return position.lap > 0


def join(batches: list[Batch | None], assemble: Callable[[list[object]], object]) -> Batch:
    """Return the loaders' batches as one. `assemble` puts their data into the user's dict or list.

    Its indices are those of the first loader that has a batch.
    """

    def open_all() -> object:
        return assemble([None if batch is None else batch.open() for batch in batches])

    first = next(batch for batch in batches if batch is not None)
    return first._replace(open=open_all)
