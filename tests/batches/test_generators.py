"""Generators that a data set or a collate function keeps for itself are seeded like the global ones."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from fitting import Recorder, fitted, unbroken_and_resumed
from harness import assert_same, on
from torch.utils.data import DataLoader, Dataset

from lockstep.batches import holdings

AT_THE_TOP = np.random.default_rng()


class Shared:
    """As MONAI's transforms, whose class has the generator."""

    state = np.random.RandomState()

    def __call__(self):
        return self.state.rand()


class Slotted:
    __slots__ = ("generator",)

    def __init__(self):
        self.generator = torch.Generator()
        self.generator.seed()

    def __call__(self):
        return torch.rand((), generator=self.generator).item()


class Late:
    def __call__(self):
        if not hasattr(self, "rng"):
            self.rng = random.Random()
        return self.rng.random()


def in_a_closure():
    rng = np.random.Generator(np.random.Philox())
    return lambda: rng.random()


class Augmented(Dataset):
    """No generator here has a seed."""

    def __init__(self):
        by_argument = partial(lambda rng: rng.random(), random.Random())
        self.steps = {"all": [Shared(), Slotted(), Late(), in_a_closure(), by_argument, lambda: AT_THE_TOP.random()]}

    def __len__(self):
        return 7

    def __getitem__(self, index):
        return index + sum(step() for step in self.steps["all"]) / 6


class Mixing:
    def __init__(self):
        self.rng = np.random.default_rng()

    def __call__(self, samples):
        return torch.tensor(samples)[self.rng.permutation(len(samples))]


def test_augmentation_is_the_same_on_all_layouts_and_workers_and_new_in_each_epoch():
    def run(make):
        options = ({}, {"collate_fn": Mixing()}, {"collate_fn": Mixing(), "num_workers": 2})
        return [fitted(make, DataLoader(Augmented(), 4, **each)) for each in options]

    [alone] = on("dp1", run)
    assert len(set(alone[0][1])) == 14
    assert alone[1] == alone[2] != alone[0]
    assert_same(on("ddp2", run), [alone] * 2)


def test_it_resumes_exactly(tmp_path):
    def loader():
        return DataLoader(Augmented(), 3, collate_fn=Mixing())

    [(unbroken, resumed)] = on("dp1", lambda make: unbroken_and_resumed(make, loader, tmp_path))
    assert resumed == [unbroken] * len(resumed) != []


def test_a_validation_and_a_test_set_that_generators_make_stay_different():
    def run(make):
        module = type("Both", (Recorder,), {"test_step": Recorder.validation_step})()
        stages = (make().validate, make().validate, make().test)
        return [stage(module, DataLoader(Augmented(), 4), verbose=False) for stage in stages]

    [(validated, again, tested)] = on("dp1", run)
    assert validated == again != tested


def test_a_sampler_that_shares_the_generator_keeps_its_order():
    class Noisy(Dataset):
        generator = torch.Generator()

        def __len__(self):
            return 7

        def __getitem__(self, index):
            return index + torch.rand((), generator=self.generator) / 2

    def loader(data):
        return DataLoader(data, 4, shuffle=True, generator=Noisy.generator.manual_seed(1))

    [(_, noisy)] = on("dp1", partial(fitted, loader=loader(Noisy())))
    [(_, plain)] = on("dp1", partial(fitted, loader=loader(range(7))))
    assert list(map(int, noisy)) == plain != noisy


@pytest.mark.parametrize(
    "held", [np.random.mtrand._rand, torch.default_generator, random.shuffle, random.SystemRandom()]
)
def test_global_generators_and_those_without_a_state_are_not_a_data_sets_own(held):
    own = random.Random()
    assert list(holdings.generators([held, own]).values()) == [own]
