"""Gives Lightning's loops our batches, and leaves the user's loaders where Lightning shows them."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice
from typing import Any

from torch.utils._pytree import tree_unflatten
from torch.utils.data import IterableDataset

from lockstep.batches.loaders import combining
from lockstep.batches.loaders.bookmarks import is_stateful
from lockstep.batches.loaders.collation import (
    Batch,
    Loader,
    Position,
    Setting,
    host_generators_kept,
    reading,
    unless_stuck,
)
from lockstep.batches.loaders.indexed import IndexedLoader
from lockstep.batches.loaders.iterables import BatchLoader
from lockstep.batches.loaders.streams import StreamLoader
from lockstep.batches.randomness import derive
from lockstep.lightning_api import pl
from lockstep.trainer import checks, internals
from lockstep.trainer.checkpointing.resume_state import is_plain


class Feed:
    """Takes the place of a loop's `CombinedLoader` in its data fetcher, and knows how far each loader has got."""

    def __init__(self, loop: Any, trains: bool) -> None:
        self.trainer = loop.trainer
        self.combined = loop._combined_loader
        strategy = self.trainer.strategy
        may_be_split = strategy.origins.may_be_split(is_from_hook=loop._data_source.is_module())
        may_be_split |= strategy.size_was_read
        seed = derive(strategy.seed, trains)
        side_by_side = self.combined._mode != "sequential"
        self.loaders: list[Loader] = []
        for at, original in enumerate(self.combined.flattened):
            label = f"{loop._data_source.name} {at}"
            setting = Setting(label, strategy.group, strategy.mesh, strategy.root_device, (self.trainer,), may_be_split)
            self.loaders.append(_loader(original, derive(seed, at) if at and side_by_side else seed, setting))
        self._batches: Iterator = iter(())
        self._positions: dict[int, list[Position]] = {}  # after each of the last few batches

    def start(self, fetcher: Any, epoch: int = 0, done: int = 0, state: dict | None = None) -> None:
        """Have the fetcher give an epoch's batches, after the first `done`. `state` is from a checkpoint."""
        count = len(self.loaders)
        done, stored = (state["done"], state["loaders"]) if state else (done, [])
        if self.combined._mode == "sequential":
            self._batches = self._in_turn()
        elif len(stored) == count:
            self._batches = self._together(epoch, done, [Position(**each) for each in stored])
        elif count == 1:
            self._batches = self._together(epoch, done, [Position(done=done)])
        else:
            self._batches = islice(self._together(epoch, 0, [Position()] * count), done, None)
        self._batches = _read_alone(self._batches)
        if internals.takes_iterator(fetcher):  # the step fetches by itself, and expects its own batches
            self._batches = _opened(self._batches)
        elif any(loader.can_hang for loader in self.loaders):
            self._batches = self._stoppable(self._batches, weakref.proxy(fetcher))  # see `close`
        self._positions = {done: [Position(**each) for each in stored]}
        if done and not all(isinstance(loader, IndexedLoader) for loader in self.loaders):
            self._batches = chain(list(islice(self._batches, 1)), self._batches)
        fetcher.setup(self)
        iter(fetcher)
        fetcher.fetched += done

    def _stoppable(self, batches: Iterator, fetcher: Any) -> Iterator:
        """With a checkpoint to write, a stop signal does not wait for a loader that hangs."""
        trainer, loop, first_step = self.trainer, self.trainer.fit_loop.epoch_loop, self.trainer.global_step
        keepers = [
            each for each in trainer.callbacks if isinstance(each, pl.callbacks.Checkpoint) and hasattr(each, "keep")
        ]
        saved_as_it_is = any(isinstance(each, BatchLoader) and is_stateful(each.original) for each in self.loaders)
        if not keepers or trainer.state.fn != "fit" or saved_as_it_is:  # its state would be of half a batch
            return batches

        def save() -> None:
            if trainer.validating:
                loop.phase = "trained"  # so that the validation is done again
            elif trainer.global_step == first_step:
                return  # nothing is new
            elif fetcher.length is None:
                fetcher.fetched -= 1  # it was fetching ahead, and is about to drop the batch in its hand
            trainer.strategy.watchdog.take_time()
            for keeper in keepers:
                keeper.keep(trainer)

        def may_stop() -> bool:
            return not loop.batch_progress.current.ready or not loop._should_accumulate()

        return unless_stuck(batches, trainer.strategy.group, may_stop, save)

    def state(self, fetcher: Any) -> dict:
        """The positions after the last batch that left the fetcher, as plain values."""
        done = fetcher.fetched - len(getattr(fetcher, "batches", ()))
        # Without its state a stream is read again from its start, which takes longer and gives the same.
        kept = [each if is_plain(each.states) else each._replace(states=()) for each in self._positions.get(done, [])]
        return {"done": done, "loaders": [each._asdict() for each in kept]} if kept else {}

    def load_again(self, epoch: int, number: int) -> Batch | None:
        """An earlier batch of this epoch. A stream cannot go back without being read again from its start."""
        if not all(isinstance(loader, IndexedLoader) for loader in self.loaders):
            return None
        with reading():
            if len(self.loaders) == 1:
                return next(self._together(epoch, number, [Position(done=number)]))[0]
            return next(islice(self._together(epoch, 0, [Position()] * len(self.loaders)), number, None))[0]

    def catch_up(self, epoch: int, state: dict) -> None:
        """For a run that resumes after this epoch."""
        for loader, end in zip(self.loaders, state.get("loaders", ()), strict=False):
            with reading():
                loader.catch_up(epoch, Position(**end), exhausted=internals.sized_len(self) is None)

    def close(self) -> None:
        """End the workers now. If they are left to the garbage collector, torch waits 5 s for each."""
        self._batches = iter(())
        for loader in self.loaders:
            loader.close()

    def _in_turn(self) -> Iterator[tuple]:
        for number, (loader, limit) in enumerate(zip(self.loaders, self.combined.limits, strict=True)):
            batches = islice(loader.batches(0, Position()), limit if isinstance(limit, int) else None)
            for index, (batch, _) in enumerate(batches):
                yield batch, index, number

    def _together(self, epoch: int, done: int, start: list[Position]) -> Iterator[tuple]:
        spec = self.combined._spec
        alone = spec.is_leaf()
        steps = combining.side_by_side(self.loaders, self.combined._mode, epoch, start)
        for index, (batches, positions) in enumerate(steps, done):
            self._positions[index + 1] = positions
            self._positions.pop(index - 2, None)  # the fetcher holds at most two batches
            batch = batches[0] if alone else combining.join(batches, lambda items: tree_unflatten(items, spec))
            yield batch, index, 0

    # What a fetcher asks of a CombinedLoader

    def __iter__(self) -> Iterator[tuple]:
        return self._batches

    def __len__(self) -> int:
        return len(self.combined)

    def reset(self) -> None:
        self.close()
        self.combined.reset()


def _loader(original: Any, seed: int, setting: Setting) -> Loader:
    original = checks.own_loader(original)
    if not checks.has_samples(original):
        return BatchLoader(original, seed, setting, _count_rows, prefetched=internals.sized_len(original) is None)
    kind = StreamLoader if isinstance(original.dataset, IterableDataset) else IndexedLoader
    return kind(original, seed, setting)


def _read_alone(batches: Iterator[tuple]) -> Iterator[tuple]:
    while True:
        with reading():
            item = next(batches, None)
        if item is None:
            return
        yield item


def _opened(batches: Iterator[tuple]) -> Iterator[tuple]:
    """Loading leaves each rank's generators elsewhere, and here that happens in the middle of a step."""
    while True:
        with host_generators_kept():
            if (item := next(batches, None)) is None:
                return
            data = item[0].open()
        yield data, *item[1:]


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
