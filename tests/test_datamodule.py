"""The base class's splits, folds and loaders."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, IterableDataset, TensorDataset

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


class Values(lockstep.DataModule):
    """Written as the guide has it: nothing in it knows of checkpoints."""

    def __init__(self, values, make=None, **options):
        super().__init__(**options)
        self.values, self.make = torch.tensor(values), make or (lambda x: TensorDataset(x.double(), x % 2))

    def load(self):
        splits = zip(("train", "val", "test"), self.split(len(self.values), 0.1, 0.2), strict=True)
        return {name: self.make(self.values[rows]) for name, rows in splits}


def after(trained, data):
    data.split_record = trained.split_record
    return {name: [int(sample[0]) for sample in part] for name, part in ready(data).splits.items()}


@pytest.mark.parametrize(
    ("values", "options"),
    [(range(51), {}), (range(49, -1, -1), {}), (range(50), {"split_seed": 1}), (range(100, 110), {}), ([100], {})],
    ids=["one more", "sorted anew", "another seed", "ten new", "one new"],
)
def test_other_data_is_predicted_whole_and_scored_on_what_the_run_has_not_used(values, options):
    trained = ready(Values(range(50)))
    old, new = after(trained, Values(range(50))), after(trained, Values(values, **options))
    assert [len(old[name]) for name in old] == [35, 5, 10]
    assert new.pop("predict") == list(values)
    assert new.pop("test") == [value for value in values if value not in old["train"] + old["val"]]
    assert (new.pop("val", []), new) == ([value for value in values if value in old["val"]], {})


def test_the_same_samples_prepared_in_another_way_keep_their_splits():
    trained = ready(Values(range(50)))
    shifted = after(trained, Values(range(50), lambda x: TensorDataset(x + 0.5)))
    assert (shifted["test"], len(shifted["predict"])) == (after(trained, Values(range(50)))["test"], 50)


def test_other_data_whose_samples_cannot_be_known_is_not_scored():
    def lazy(x):
        return ConcatDataset([TensorDataset(x)])

    trained = ready(Values(range(50), lazy))
    assert list(after(trained, Values(range(50), lazy))) == ["train", "val", "test"]
    assert after(trained, Values(range(51), lazy)) == {"predict": list(range(51))}
