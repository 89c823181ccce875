"""Gives Lightning's loops batches of shards, and leaves the user's loaders where Lightning shows them."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice
from typing import Any

from torch.utils._pytree import tree_unflatten
from torch.utils.data import IterableDataset

from lockstep.batches import combining
from lockstep.batches.collation import Cutting, Loader, Position
from lockstep.batches.loader import IndexedLoader
from lockstep.batches.randomness import derive
from lockstep.batches.shards import cut
from lockstep.batches.streams import StreamLoader, UncutLoader
from lockstep.lightning_api import pl
from lockstep.trainer import checks, hooks, internals
from lockstep.trainer.resume_state import is_plain


class Feed:
    """Takes the place of a loop's `CombinedLoader` in its data fetcher, and knows how far each loader has got."""

    def __init__(self, trainer: Any, combined: Any, stage: str) -> None:
        self.trainer, self.combined, self.stage = trainer, combined, stage
        seed = derive(trainer.strategy.seed, stage == "train")
        side_by_side = combined._mode != "sequential"
        self.loaders = [
            self._loader(original, derive(seed, at) if at and side_by_side else seed)
            for at, original in enumerate(combined.flattened)
        ]
        self._batches: Iterator = iter(())
        self._positions: dict[int, list[Position]] = {}  # after each of the last few batches

    def _loader(self, original: Any, seed: int) -> Loader:
        strategy = self.trainer.strategy
        absent = isinstance(original, list) and not original  # a split that the data does not have
        if absent or (strategy.shard_count == 1 and checks.why_not_cut(original)):
            return UncutLoader(original, seed, _count_rows, prefetched=internals.sized_len(original) is None)
        checks.check_loader(original, strategy.group)
        if isinstance(original.dataset, IterableDataset):
            return StreamLoader(original, seed, strategy.group, strategy.root_device, strategy.may_cut)
        return IndexedLoader(original, seed, strategy.group, strategy.root_device)

    def start(self, fetcher: Any, epoch: int = 0, done: int = 0, state: dict | None = None) -> None:
        """Have the fetcher give an epoch's batches, after the first `done`. `state` is from a checkpoint."""
        count, cutting = len(self.loaders), self._cutting()
        done, stored = (state["done"], state["loaders"]) if state else (done, [])
        if self.combined._mode == "sequential":
            self._batches = self._in_turn(cutting)
        elif len(stored) == count:
            self._batches = self._together(epoch, done, [Position(**each) for each in stored], cutting)
        elif count == 1:
            self._batches = self._together(epoch, done, [Position(done=done)], cutting)
        else:
            self._batches = islice(self._together(epoch, 0, [Position()] * count, cutting), done, None)
        if internals.takes_iterator(fetcher):  # the step fetches by itself, and expects its own batches
            self._batches = ((batch.shards[0].data, *numbers) for batch, *numbers in self._batches)
        self._positions = {done: [Position(**each) for each in stored]}
        if done and not all(isinstance(loader, IndexedLoader) for loader in self.loaders):
            self.trainer.strategy.watchdog.stop()  # to skip far into a stream can take longer than any step
            self._batches = chain(list(islice(self._batches, 1)), self._batches)
        fetcher.setup(self)
        iter(fetcher)
        fetcher.fetched += done

    def state(self, fetcher: Any) -> dict:
        """The positions after the last batch that left the fetcher, as plain values."""
        done = fetcher.fetched - len(getattr(fetcher, "batches", ()))
        # Without its state a stream is read again from its start, which takes longer and gives the same.
        kept = [each if is_plain(each.states) else each._replace(states=()) for each in self._positions.get(done, [])]
        return {"done": done, "loaders": [each._asdict() for each in kept]} if kept else {}

    def catch_up(self, epoch: int, state: dict) -> None:
        """For a run that resumes after this epoch."""
        for loader, end in zip(self.loaders, state.get("loaders", ()), strict=False):
            loader.catch_up(epoch, Position(**end), exhausted=internals.sized_len(self) is None)

    def _cutting(self) -> Cutting:
        count, group = self.trainer.strategy.shard_count, self.trainer.strategy.group
        readers = hooks.readers(self.trainer, self.stage)
        whole = self.trainer.strategy.may_cut and any(not vars(type(reader)).get("_outputs_only") for reader in readers)
        writes = self.stage == "predict" and any(each.interval.on_batch for each in hooks.writers(self.trainer))
        everything = writes and group.size > 1 and group.rank == 0
        return Cutting(count, cut(range(count), group.size)[group.rank], whole, everything)

    def _in_turn(self, cutting: Cutting) -> Iterator[tuple]:
        for number, (loader, limit) in enumerate(zip(self.loaders, self.combined.limits, strict=True)):
            batches = islice(loader.batches(0, Position(), cutting), limit if isinstance(limit, int) else None)
            for index, (batch, _) in enumerate(batches):
                yield batch, index, number

    def _together(self, epoch: int, done: int, start: list[Position], cutting: Cutting) -> Iterator[tuple]:
        spec = self.combined._spec
        alone = spec.is_leaf()
        steps = combining.side_by_side(self.loaders, self.combined._mode, epoch, start, cutting)
        for index, (batches, positions) in enumerate(steps, done):
            self._positions[index + 1] = positions
            self._positions.pop(index - 1, None)  # the fetcher is at most one batch ahead
            batch = batches[0] if alone else combining.join(batches, lambda items: tree_unflatten(items, spec), cutting)
            yield batch, index, 0
            # A stream stays as it is cut: its samples are at hand, so cutting them again costs little.
            grown = self.trainer.strategy.shard_count > cutting.shard_count
            if grown and all(isinstance(loader, IndexedLoader) for loader in self.loaders):
                steps.close()
                yield from self._together(epoch, index + 1, positions, self._cutting())
                return

    # What a fetcher asks of a CombinedLoader

    def __iter__(self) -> Iterator[tuple]:
        return self._batches

    def __len__(self) -> int:
        return len(self.combined)

    def reset(self) -> None:
        self._batches = iter(())
        self.combined.reset()
        for loader in self.loaders:
            loader.close()


class _Unopened:
    """A loader's length and samplers, without its batches."""

    def __init__(self, loader: Any) -> None:
        self.length = internals.sized_len(loader)
        self.sampler = getattr(loader, "sampler", None)  # Lightning tells these the epoch
        self.batch_sampler = getattr(loader, "batch_sampler", None)

    def __len__(self) -> int:
        return self.length  # type: ignore[return-value]  # None raises the TypeError that means "no length"

    def __iter__(self) -> Iterator:
        return iter(())


@contextmanager
def unopened(combined: Any) -> Iterator[None]:
    """Lightning opens the loaders as it sets a loop up. That would start workers and use up random numbers."""
    originals = combined.flattened
    combined.flattened = [_Unopened(loader) for loader in originals]
    try:
        yield
    finally:
        combined.flattened = originals


def _count_rows(batch: Any) -> int:
    """As Lightning counts them, to weigh logged values."""
    with suppress(RecursionError):
        return next(pl.utilities.data._extract_batch_size(batch), None) or 1
    return 1
