"""The base class's splits, folds and loaders."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import IterableDataset

import lockstep


class Numbers(lockstep.DataModule):
    def load(self):
        splits = zip(("train", "val", "test"), self.split(50, 0.1, 0.2), strict=True)
        return {name: lockstep.TensorRows(rows) for name, rows in splits}


def ready(data):
    data.setup("fit")
    return data


def test_without_folds_the_splits_are_slices_of_one_seeded_permutation():
    order = torch.randperm(50, generator=torch.Generator().manual_seed(3)).tolist()
    parts = lockstep.DataModule(split_seed=3).split(50, 0.1, 0.2)
    assert [part.tolist() for part in parts] == [sorted(order[:35]), sorted(order[35:40]), sorted(order[40:])]


@given(size=st.integers(12, 200), folds=st.integers(2, 7), seed=st.integers(0, 9), val=st.sampled_from([0, 0.1]))
def test_over_the_folds_the_test_rows_stay_out_and_each_other_row_validates_once(size, folds, seed, val):
    test = lockstep.DataModule(split_seed=seed).split(size, val, 0.2)[2].tolist()
    others, validated = sorted(set(range(size)) - set(test)), []
    for fold in range(folds):
        parts = lockstep.DataModule(split_seed=seed, folds=folds, fold=fold).split(size, val, 0.2)
        train, held_out, own_test = (part.tolist() for part in parts)
        assert (sorted(train + held_out), own_test) == (others, test)
        assert abs(len(held_out) - len(others) / folds) < 1
        validated += held_out
    assert sorted(validated) == others


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"fold": 2}, "needs the number of folds"),
        ({"folds": 5, "fold": 5}, "count them from 0"),
        ({"folds": 1}, "2 folds or more"),
        ({"folds": 41}, "40 samples are too few"),
        ({"drop_last": True, "batch_size": 36}, "leaves no batch"),
    ],
)
def test_impossible_options_are_refused(options, cause):
    with pytest.raises(lockstep.UsageError, match=cause):
        ready(Numbers(**options)).train_dataloader()


def test_folds_are_refused_where_they_would_change_nothing():
    class Given(lockstep.DataModule):
        def load(self):
            return dict.fromkeys(("train", "val"), lockstep.TensorRows(torch.arange(9)))

    with pytest.raises(lockstep.UsageError, match="all folds would be the same"):
        ready(Given(folds=3)).train_dataloader()


def test_a_subclass_may_have_folds_of_its_own():
    class Own(Numbers):
        def __init__(self):
            self.folds, self.fold = 5, 2
            super().__init__()

    data = ready(Own())
    assert (data.folds, data.fold, len(data.splits["val"])) == (5, 2, 5)


def test_drop_last_drops_the_short_training_batch_alone():
    data = ready(Numbers(batch_size=8, drop_last=True))
    assert [len(rows) for (rows,) in data.train_dataloader()] == [8] * 4
    assert [len(rows) for (rows,) in data.test_dataloader()] == [8, 2]


def test_a_stream_without_a_length_is_loaded_in_its_own_order():
    class Count(IterableDataset):
        def __iter__(self):
            return iter(range(5))

    class Streamed(lockstep.DataModule):
        def load(self):
            return {"train": Count()}

    assert [rows.tolist() for rows in ready(Streamed(batch_size=3)).train_dataloader()] == [[0, 1, 2], [3, 4]]
