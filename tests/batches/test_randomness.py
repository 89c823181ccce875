import numpy as np
import pytest
import torch
from harness import CPU, assert_same, on
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from subjects import Points
from torch.utils.data import DataLoader, TensorDataset

import lockstep
from lockstep.batches.randomness import keyed_normal
from lockstep.sharding.mesh import even


@given(st.integers(0, 200), st.integers(1, 16))
def test_a_batch_is_cut_as_numpy_would(size, count):
    assert list(even(size, count)) == [len(part) for part in np.array_split(np.arange(size), count)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_keyed_noise_is_standard_normal_and_independent(dtype):
    noise = keyed_normal(1, list(range(400)), 501, dtype, CPU).double()
    assert stats.kstest(noise.flatten(), "norm").pvalue > 0.01
    other_seed = keyed_normal(2, list(range(400)), 501, dtype, CPU).double()
    for one, other in ((noise[1:], noise[:-1]), (noise[:, 1:], noise[:, :-1]), (noise, other_seed)):
        assert abs(np.corrcoef(one.flatten(), other.flatten())[0, 1]) < 0.01


class Notes(lockstep.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.trained, self.validated = [], []

    def training_step(self, batch, batch_idx):
        x = batch[0]
        self.trained.append({"x": x, "keyed": lockstep.randn_like(x), "drawn": torch.rand(len(x))})
        return (self.weight * x).mean()

    def evaluation_step(self, batch, stage):
        self.validated.append(lockstep.randn_like(batch[0]))


def notes(loader, **options):
    def run(make_trainer):
        model = Notes()
        make_trainer(**options).fit(model, loader, loader)
        return {key: torch.cat([each[key] for each in model.trained]) for key in model.trained[0]}, model.validated

    return run


@pytest.mark.parametrize("layout", ["dp1", "dp3", "ddp3"])
@pytest.mark.parametrize("shuffle", [True, False])
def test_each_sample_trains_once_an_epoch_and_is_shuffled_only_on_request(layout, shuffle):
    loader = DataLoader(lockstep.TensorRows(torch.arange(23.0)), 7, shuffle)
    seen, _ = on(layout, notes(loader))[-1]
    first, second = seen["x"].view(2, 23).tolist()
    assert sorted(first) == sorted(second) == list(range(23))
    assert (first != second) == (first != sorted(first)) == shuffle


def test_no_two_shards_or_steps_draw_the_same_numbers_and_evaluation_noise_repeats():
    seen, validated = on("ddp3", notes(DataLoader(TensorDataset(torch.zeros(12)), 6)))[0]
    assert len(seen["drawn"].unique()) == len(seen["keyed"].unique()) == 24
    assert_same(validated[:2], validated[2:], 0)


def test_augmentation_differs_between_samples_and_epochs_but_not_between_layouts_or_workers():
    data = Points(12, 0, augment=True)
    data.x.zero_()
    alone, _ = on("dp1", notes(DataLoader(data, 5)))[0]
    replicate, _ = on("ddp2", notes(DataLoader(data, 5, num_workers=2, persistent_workers=True)))[0]
    assert len(alone["x"].unique()) == 2 * 12 * 4
    assert_same((replicate["x"], replicate["keyed"]), (alone["x"], alone["keyed"]), 0)


class LateDropout(Notes):
    def training_step(self, batch, batch_idx):
        x = torch.nn.functional.dropout(batch[0], 0.5, training=self.global_step > 1)
        return (self.weight * x * (np.random.rand() if self.global_step > 2 else 1)).square().mean()


def test_dp_stays_exact_when_a_step_only_later_begins_to_draw():
    def run(make_trainer):
        model = LateDropout()
        make_trainer().fit(model, DataLoader(Points(23, 0), 7))
        return model.state_dict()

    assert_same(on("dp3", run), on("dp1", run), 1e-14)
