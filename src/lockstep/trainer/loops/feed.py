"""Gives Lightning's loops our batches, and leaves the user's loaders where Lightning shows them."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice
from typing import Any, TypedDict

from torch.utils._pytree import tree_unflatten
from torch.utils.data import IterableDataset

from lockstep.batches.loaders import combining
from lockstep.batches.loaders.bookmarks import is_stateful
from lockstep.batches.loaders.indexed import IndexedLoader
from lockstep.batches.loaders.interface import Batch, Loader, Position, Setting, reading
from lockstep.batches.loaders.iterables import BatchLoader
from lockstep.batches.loaders.streams import StreamLoader
from lockstep.batches.randomness import derive, host_generators_kept
from lockstep.lightning_api import pl
from lockstep.trainer import internals, user_loaders
from lockstep.trainer.checkpointing.resume_state import is_plain
from lockstep.trainer.installed import strategy_of
from lockstep.trainer.internals import DataSource, Fetcher
from lockstep.trainer.loops.stopping import stoppable

CombinedLoader = pl.utilities.CombinedLoader


class FeedState(TypedDict, total=False):
    """Where the loaders stand, in a checkpoint. It is empty if that is not known."""

    done: int  # batches of the epoch
    loaders: list[dict[str, Any]]  # the fields of each one's `Position`


# What Lightning's fetchers give: a batch, its index, and the index of its loader.
_Fetched = tuple[Batch, int, int]


class Feed:
    """Takes the place of a loop's `CombinedLoader` in its data fetcher, and knows how far each loader has got."""

    def __init__(self, trainer: pl.Trainer, combined: CombinedLoader, source: DataSource, trains: bool) -> None:
        self.trainer = trainer
        self.combined = combined
        self.loaders: list[Loader] = []
        self._batches: Iterator[tuple[object, int, int]] = iter(())
        self._positions: dict[int, list[Position]] = {}  # by the number of batches done, for the last few

        strategy = strategy_of(trainer)
        may_be_split = strategy.origins.may_be_split(is_from_hook=source.is_module()) or strategy.size_was_read
        seed = derive(strategy.seed, trains)
        for index, original in enumerate(combined.flattened):
            label = f"{source.name} {index}"
            setting = Setting(label, strategy.group, strategy.mesh, strategy.root_device, (trainer,), may_be_split)
            # Loaders that are read side by side must not be shuffled alike.
            own_seed = seed if index == 0 or self._is_sequential else derive(seed, index)
            self.loaders.append(_wrap(original, own_seed, setting))

    def start(self, fetcher: Fetcher, epoch: int = 0, done: int = 0, state: FeedState | None = None) -> None:
        """Have the fetcher give an epoch's batches, after the first `done`. `state` is from a checkpoint."""
        stored: list[Position] = []
        if state:
            done = state["done"]
            stored = [Position(**fields) for fields in state["loaders"]]
        batches = _each_read_alone(self._batches_after(epoch, done, stored))
        if internals.takes_iterator(fetcher):  # the step fetches by itself, and expects the user's own batches
            self._batches = _each_opened(batches)
        elif self._may_abandon_loaders():
            self._batches = stoppable(batches, self.trainer, weakref.proxy(fetcher))  # no cycle: see `close`
        else:
            self._batches = batches
        self._positions = {done: stored}
        if done and not self._can_seek():  # finding its place may read a loader for long, so do that now
            first = list(islice(self._batches, 1))
            self._batches = chain(first, self._batches)
        fetcher.setup(self)  # type: ignore[arg-type]
        iter(fetcher)
        fetcher.fetched += done

    def state(self, fetcher: Fetcher) -> FeedState:
        """Return the positions after the last batch that left the fetcher, as plain values."""
        fetched_ahead = len(getattr(fetcher, "batches", ()))
        done = fetcher.fetched - fetched_ahead
        positions = self._positions.get(done)
        if not positions:
            return {}
        return {"done": done, "loaders": [_storable(position)._asdict() for position in positions]}

    def load_again(self, epoch: int, index: int) -> Batch | None:
        """Return an earlier batch of this epoch, or None if a loader would have to be read again from its start."""
        if not self._can_seek():
            return None
        with reading():
            batch, _, _ = next(self._side_by_side_after(epoch, index))
        return batch

    def catch_up(self, epoch: int, state: FeedState) -> None:
        """Leave the loaders as this epoch left them, for a run that resumes after it."""
        for loader, end in zip(self.loaders, state.get("loaders", ()), strict=False):
            with reading():
                loader.catch_up(epoch, Position(**end), exhausted=internals.sized_len(self) is None)

    def close(self) -> None:
        """End the workers now. If they are left to the garbage collector, torch waits 5 s for each."""
        self._batches = iter(())
        for loader in self.loaders:
            loader.close()

    @property
    def _is_sequential(self) -> bool:
        return self.combined._mode == "sequential"

    def _can_seek(self) -> bool:
        """Whether every loader can go straight to any batch."""
        return all(isinstance(loader, IndexedLoader) for loader in self.loaders)

    def _may_abandon_loaders(self) -> bool:
        """Whether a loader may hang, and the run could be saved while it does."""
        if not any(loader.can_hang for loader in self.loaders):
            return False
        # A loader that is saved as it is would have the state of half a batch.
        return not any(isinstance(loader, BatchLoader) and is_stateful(loader.original) for loader in self.loaders)

    def _batches_after(self, epoch: int, done: int, stored: list[Position]) -> Iterator[_Fetched]:
        """Return an epoch's batches after the first `done`. `stored` says where each loader stood then, if known."""
        if self._is_sequential:
            return self._in_turn()
        if len(stored) == len(self.loaders):
            return self._side_by_side(epoch, done, stored)
        return self._side_by_side_after(epoch, done)

    def _in_turn(self) -> Iterator[_Fetched]:
        limits = self.combined.limits
        assert limits is not None
        for loader_index, (loader, limit) in enumerate(zip(self.loaders, limits, strict=True)):
            batches = loader.batches(0, Position())
            if isinstance(limit, int):  # and not infinity
                batches = islice(batches, limit)
            for index, (batch, _) in enumerate(batches):
                yield batch, index, loader_index

    def _side_by_side_after(self, epoch: int, done: int) -> Iterator[_Fetched]:
        """Without positions. Of several loaders some may have started over, so those are read from the start."""
        if len(self.loaders) == 1:
            return self._side_by_side(epoch, done, [Position(done=done)])
        from_the_start = self._side_by_side(epoch, 0, [Position()] * len(self.loaders))
        return islice(from_the_start, done, None)

    def _side_by_side(self, epoch: int, done: int, start: list[Position]) -> Iterator[_Fetched]:
        """Join a batch of each loader into one, in the user's dict or list. A single loader's stay as they are."""
        spec = self.combined._spec
        is_single = spec.is_leaf()
        steps = combining.side_by_side(self.loaders, self.combined._mode, epoch, start)
        for index, (batches, positions) in enumerate(steps, done):
            self._positions[index + 1] = positions
            self._positions.pop(index - 2, None)  # the fetcher holds at most two batches
            if is_single:
                batch = batches[0]
                assert batch is not None
            else:
                batch = combining.join(batches, lambda items: tree_unflatten(items, spec))
            yield batch, index, 0

    # What a fetcher asks of a CombinedLoader

    def __iter__(self) -> Iterator[tuple[object, int, int]]:
        return self._batches

    def __len__(self) -> int:
        return len(self.combined)

    def reset(self) -> None:
        self.close()
        self.combined.reset()


def _wrap(original: Iterable[object], seed: int, setting: Setting) -> Loader:
    """Return the kind of `Loader` that reads this loader of the user's."""
    original = user_loaders.own_loader(original)
    if not user_loaders.has_samples(original):
        return BatchLoader(original, seed, setting, _count_rows, prefetched=internals.sized_len(original) is None)
    if isinstance(original.dataset, IterableDataset):
        return StreamLoader(original, seed, setting)
    return IndexedLoader(original, seed, setting)


def _count_rows(batch: Any) -> int:
    """Count a batch's rows as Lightning does, to weigh logged values."""
    with suppress(RecursionError):
        return next(pl.utilities.data._extract_batch_size(batch), None) or 1
    return 1


def _storable(position: Position) -> Position:
    """Drop states that a checkpoint cannot hold. The stream is then read from its start, which gives the same."""
    if is_plain(position.states):
        return position
    return position._replace(states=())


def _each_read_alone(batches: Iterator[_Fetched]) -> Iterator[_Fetched]:
    """The user's loading code finds no other ranks. The code between two batches does."""
    while True:
        with reading():
            fetched = next(batches, None)
        if fetched is None:
            return
        yield fetched


def _each_opened(batches: Iterator[_Fetched]) -> Iterator[tuple[object, int, int]]:
    """For a step that takes `dataloader_iter`. See Note [The life of a batch]."""
    while True:
        # Loading leaves each rank's generators elsewhere, and here that happens in the middle of a step.
        with host_generators_kept():
            fetched = next(batches, None)
            if fetched is None:
                return
            batch, index, loader_index = fetched
            data = batch.open()
        yield data, index, loader_index


class _Unopened:
    """A loader's length and samplers, without its batches."""

    def __init__(self, loader: object) -> None:
        self.length = internals.sized_len(loader)
        self.sampler = getattr(loader, "sampler", None)  # Lightning tells these the epoch
        self.batch_sampler = getattr(loader, "batch_sampler", None)

    def __len__(self) -> int:
        if self.length is None:
            raise TypeError("The loader has no length.")
        return self.length

    def __iter__(self) -> Iterator[object]:
        return iter(())


@contextmanager
def unopened(combined: CombinedLoader) -> Iterator[None]:
    """Hide the loaders' batches while Lightning sets a loop up. It would start workers and use up random numbers."""
    originals = combined.flattened
    combined.flattened = [_Unopened(loader) for loader in originals]
    try:
        yield
    finally:
        combined.flattened = originals
