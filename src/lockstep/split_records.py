"""What `DataModule.setup` does around the user's `load`, so that no sample that was trained on is ever scored.

A new run loads its splits, keeps copies of a sample in one of them (see Note [Copies]), and writes a `SplitRecord`.
Its checkpoints hold that record. A stored run compares its data with the record. If the data is as it was, the run gets
the same splits again. If not, all samples are predicted, and only those that the run has not used are scored.
"""

from __future__ import annotations

from collections.abc import Mapping
from copy import copy
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict, cast

import numpy as np
from torch.utils.data import Dataset, IterableDataset, Subset

from lockstep import splits
from lockstep.batches import sketches
from lockstep.batches.randomness import get_host_states, set_host_states
from lockstep.batches.sketches import Sketch
from lockstep.messages import notice
from lockstep.sample_keys import KeyedSplits
from lockstep.seen import SPLITS, Seen

if TYPE_CHECKING:
    from lockstep.datamodule import DataModule


class SplitRecord(TypedDict, total=False):
    """How a run divided its data. These are plain values, since checkpoints hold them."""

    separates_copies: bool  # false for a run from before Lockstep kept copies together

    # If `load` calls `split`:
    draws: list[list[float | None]]  # each call's `Draw.as_list()`
    parts: str  # each row's part, from `splits.as_text`. Only if copies made the split differ from the plain draw.
    seen: dict[str, str]  # the `Seen` state with the keys of each split
    sketches: dict[str, Sketch]  # of "val" and "test"

    # If `load` makes its splits by itself:
    trained: dict[str, str]  # the `Seen` state with the keys of the training samples


class Draw(NamedTuple):
    """One call of `DataModule.split`, with all that decides its result."""

    size: int
    fractions: tuple[float, ...]
    seed: int
    folds: int | None
    fold: int

    def as_list(self) -> list[float | None]:
        return [self.size, *self.fractions, self.seed, self.folds, self.fold]


class SplitState:
    """What a data module has found out while it loaded. No checkpoint holds this."""

    def __init__(self) -> None:
        self.draws: list[Draw] = []
        self.is_other_data = False  # than the stored run was trained on
        self.with_copies: dict[str, Dataset] = {}  # splits that lost copies of training samples, as `load` gave them

    def note(self, draw: Draw, record: Mapping[str, Any]) -> None:
        """Note a call of `split`. One that the stored run did not make shows that the data is not that run's."""
        self.draws.append(draw)
        if "draws" in record and draw.as_list() not in record["draws"]:
            self.is_other_data = True


def set_up(data: DataModule, state: SplitState) -> None:
    """Call `data.load`, more than once if need be, and fill in `data.splits`, `scored_rows` and `split_record`."""
    if data.knows_its_samples:
        _load(data)
        return
    _record(data).setdefault("separates_copies", True)
    if "draws" in _record(data):
        _load_as_recorded(data, state)
    else:
        _load_and_record(data, state)
    if _record(data)["separates_copies"] and not state.is_other_data:
        _leave_out_copies(data, state)


def _record(data: DataModule) -> SplitRecord:
    return cast(SplitRecord, data.split_record)


def _load(data: DataModule) -> None:
    """Set `data.splits` to those of `load`'s data sets that are not empty."""
    loaded: Mapping[str, Any] = data.load()  # torch's Dataset does not declare its length
    data.splits = {name: each for name, each in loaded.items() if isinstance(each, IterableDataset) or len(each)}


def _keys_of(data: DataModule, names: tuple[str, ...] = SPLITS) -> KeyedSplits:
    data_sets = {name: data.splits[name] for name in names if name in data.splits}
    return KeyedSplits(data_sets, data.sample_keys)


# A new run


def _load_and_record(data: DataModule, state: SplitState) -> None:
    """Samples have keys only once they are loaded, so data with copies is loaded twice."""
    before = _Snapshot(data, state)
    _load(data)
    if not state.draws:
        return
    keyed = _keys_of(data)
    if _record(data)["separates_copies"]:
        parts = _parts_with_copies_together(data, state.draws, keyed)
        if parts is not None:
            before.restore()  # or what `load` has fitted would know rows that are now held out
            _record(data)["parts"] = splits.as_text(parts, sum(map(len, parts)))
            _load(data)
            keyed = _keys_of(data)
    record = _record(data)
    record["draws"] = [draw.as_list() for draw in state.draws]
    record["seen"] = keyed.seen().state_dict()
    record["sketches"] = {name: sketches.of(loader) for name, loader in data.loaders_to_sketch().items()}


class _Snapshot:
    """A data module's attributes and the global generators, as they were before `load`."""

    def __init__(self, data: DataModule, state: SplitState) -> None:
        self._data = data
        self._state = state
        self._draws = list(state.draws)
        self._generators = get_host_states()
        self._attributes = dict(vars(data))
        for name, value in vars(data).items():
            if type(value) in (list, dict, set):  # `load` may fill these in place
                self._attributes[name] = copy(value)

    def restore(self) -> None:
        vars(self._data).clear()
        vars(self._data).update(self._attributes)
        self._state.draws = self._draws
        set_host_states(self._generators)


def _parts_with_copies_together(data: DataModule, draws: list[Draw], keyed: KeyedSplits) -> list[np.ndarray] | None:
    """Return the rows of each part, drawn again so that copies share a part.

    Return None if there are no copies, or if the data sets are not simply the parts of one call of `split`.
    """
    if len(draws) > 1:
        return None
    [draw] = draws
    by_row = [part.numpy() for part in data.draw_split(draw.size, *draw.fractions)]
    groups = keyed.copy_groups_of_rows(by_row)
    if groups is None or groups.max() + 1 == draw.size:
        return None
    return [part.numpy() for part in data.draw_split(draw.size, *draw.fractions, groups=groups)]


# A stored run


def _load_as_recorded(data: DataModule, state: SplitState) -> None:
    trained = Seen(_record(data)["seen"])
    _load(data)
    if not state.is_other_data:  # it has the run's size, so its content must tell
        keyed = _keys_of(data)
        if _is_as_in_training(data, keyed, trained):
            return
        drawn = data.splits
        state.is_other_data = True
        _load(data)  # `split` now gives all rows for each part
        # With as many samples and none in common, these may be the same ones, prepared in another way.
        if len(keyed.keys) and not np.isin(keyed.keys, trained.keys(*SPLITS)).any():
            notice("No sample is as it was in training. The same places as then are scored, and all are predicted.")
            data.splits = drawn | {"predict": data.splits[data.predicted_split()]}
            return
    _score_only_unused(data, trained)


def _is_as_in_training(data: DataModule, keyed: KeyedSplits, trained: Seen) -> bool:
    """Keys tell exactly. Sketches tell for data that has none, and whether keys differ by rounding alone."""
    recorded = _record(data).get("sketches", {})
    if keyed.seen() == trained:
        if keyed.is_complete or not recorded:
            return True
    elif not recorded or not keyed.may_be_rounded(trained):
        return False
    loaders = data.loaders_to_sketch()
    return all(name in loaders and sketches.matches(loaders[name], sketch) for name, sketch in recorded.items())


def _score_only_unused(data: DataModule, trained: Seen) -> None:
    """For other data than the run's: predict all of it, score what the run has not used, and train on nothing."""
    chosen: dict[str, Dataset] = {}
    if data.predicted_split() in data.splits:
        chosen["predict"] = data.splits[data.predicted_split()]
    data.scored_rows = _keys_of(data, ("val", "test")).unused_rows(trained, type(data).__name__)
    for name, rows in data.scored_rows.items():
        chosen[name] = Subset(data.splits[name], rows)
    data.splits = chosen


# Either kind of run


def _leave_out_copies(data: DataModule, state: SplitState) -> None:
    """Take the copies of training samples out of "val" and "test", for splits that `split` could not draw again.

    They are still predicted, so that the predictions line up with `identifiers`.
    """
    record = _record(data)
    keyed = _keys_of(data)
    if not state.draws and "train" in keyed.rows:
        # Recorded, since other data may later hold these samples in another split.
        record.setdefault("trained", keyed.trained_samples().state_dict())
    data.scored_rows = keyed.rows_without_copies(Seen(record.get("trained")))
    for name, rows in data.scored_rows.items():
        state.with_copies[name] = data.splits.pop(name)
        if rows:
            data.splits[name] = Subset(state.with_copies[name], rows)
