"""Several loaders that are read side by side."""

from collections.abc import Callable, Generator

from lockstep.batches.loaders.collation import Batch, Loader, Position


def side_by_side(
    loaders: list[Loader], mode: str, epoch: int, positions: list[Position]
) -> Generator[tuple[list[Batch | None], list[Position]], None, None]:
    """A batch of each loader, in a mode of Lightning's `CombinedLoader`. None stands for a loader that has ended."""
    laps = [loader.batches(epoch, start) for loader, start in zip(loaders, positions, strict=True)]
    while True:
        got = [next(lap, None) for lap in laps]
        ended = [item is None or item[1].lap > 0 for item in got]
        if any(ended) if mode == "min_size" else all(ended):
            return
        for at, loader in enumerate(loaders):
            if got[at] is None and mode == "max_size_cycle":
                laps[at] = loader.batches(epoch, Position(positions[at].lap + 1))
                got[at] = next(laps[at], None)
                if got[at] is None:
                    return
        positions = [item[1] if item else old for item, old in zip(got, positions, strict=True)]
        yield [item[0] if item else None for item in got], positions


def join(batches: list[Batch | None], assemble: Callable[[list], object]) -> Batch:
    """One batch in the user's dict or list. Its samples are the first loader's."""
    first = next(batch for batch in batches if batch is not None)
    return first._replace(open=lambda: assemble([batch and batch.open() for batch in batches]))
