"""An IterableDataset gives the batches of a plain DataLoader, under every layout and after a resume."""

import random

import pytest
import torch
from fitting import Recorder, fitted, plain_loop, unbroken_and_resumed
from harness import assert_same, on
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import lockstep


class Numbers(IterableDataset):
    """Worker 0 gets far fewer than the others, so it ends early."""

    def __init__(self, size=17):
        self.size = size

    def own(self):
        info = get_worker_info()
        if info is None:
            return range(self.size)
        assert info.dataset is self
        return range(3) if info.id == 0 else range(2 + info.id, self.size, info.num_workers - 1)

    def __iter__(self):
        return iter(self.own())


class Augmented(Numbers):
    def __iter__(self):
        return (number + random.random() for number in random.sample(self.own(), len(self.own())))


class Stateful(Numbers):
    """Its order depends on how often it has been read."""

    position = lap = 0

    def __iter__(self):
        order = random.Random(self.lap).sample(self.own(), len(self.own()))
        while self.position < len(order):
            self.position += 1
            yield order[self.position - 1]
        self.position, self.lap = 0, self.lap + 1

    def state_dict(self):
        return {"position": self.position, "lap": self.lap}

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize(("layout", "workers", "drop_last"), [("dp1", 0, False), ("dp3", 3, True), ("ddp2", 2, False)])
def test_training_evaluation_and_prediction_see_what_a_plain_loop_sees(layout, workers, drop_last):
    def loader():
        return DataLoader(Numbers(), 4, num_workers=workers, drop_last=drop_last)

    def run(make_trainer):
        total = make_trainer().validate(Recorder(), loader(), verbose=False)[0]["total"]
        return fitted(make_trainer, loader()), total, make_trainer().predict(Recorder(), loader())

    batches = list(loader())
    for result in on(layout, run):
        assert_same(result, (plain_loop(loader), float(torch.cat(batches).sum()), batches))


def test_samples_are_numbered_in_order_so_their_noise_does_not_depend_on_the_cut():
    class Noisy(Recorder):
        def predict_step(self, batch):
            return lockstep.randn_like(batch.double())

    def run(make_trainer):
        return torch.cat(make_trainer().predict(Noisy(), DataLoader(Numbers(), 5)))

    assert len(on("dp1", run)[0].unique()) == 17
    assert_same(on("dp3", run), on("dp1", run), 0)


def test_a_stream_that_draws_random_numbers_is_the_same_on_all_layouts_and_new_in_each_epoch():
    def run(make_trainer):
        return fitted(make_trainer, DataLoader(Augmented(), 4, num_workers=2, persistent_workers=True))

    [alone] = on("dp1", run)
    assert len(set(alone[1])) == 34
    assert_same(on("ddp2", run), [alone] * 2)


@pytest.mark.parametrize(
    ("kind", "workers"),
    [
        (Augmented, 0),
        (Stateful, 0),
        pytest.param(Augmented, 2, marks=pytest.mark.slow),
        pytest.param(Stateful, 3, marks=pytest.mark.slow),
    ],
)
def test_a_run_resumes_exactly_from_every_boundary(kind, workers, tmp_path, capfd):
    def run(make_trainer):
        return unbroken_and_resumed(make_trainer, lambda: DataLoader(kind(9), 2, num_workers=workers), tmp_path)

    [(unbroken, resumed)] = on("dp1", run)
    assert len(resumed) > 8
    assert resumed == [unbroken] * len(resumed)
    assert "Warning: " not in capfd.readouterr().err.replace("UserWarning: ", "")


@pytest.mark.slow
@pytest.mark.parametrize(("shuffled", "workers"), [(False, 0), (True, 0), (True, 2)])
def test_a_hugging_face_stream_resumes_exactly_though_its_state_omits_the_shuffle_buffer(shuffled, workers, tmp_path):
    datasets = pytest.importorskip("datasets")

    def loader():
        stream = datasets.Dataset.from_dict({"number": range(14)}).to_iterable_dataset(num_shards=2)
        return DataLoader(stream.shuffle(seed=1, buffer_size=4) if shuffled else stream, 4, num_workers=workers)

    [(unbroken, resumed)] = on("dp2", lambda make: unbroken_and_resumed(make, loader, tmp_path))
    assert_same(unbroken, plain_loop(loader))
    assert resumed == [unbroken] * len(resumed)


def test_a_stream_with_a_state_is_not_read_again_from_its_start(tmp_path):
    class Counting(Stateful):
        read = 0

        def __iter__(self):
            for number in super().__iter__():
                self.read += 1
                yield number

    streams = []

    def loader():
        streams.append(Counting(10))
        return DataLoader(streams[-1], 2)

    on("dp1", lambda make: unbroken_and_resumed(make, loader, tmp_path, max_epochs=1))
    assert [stream.read for stream in streams[:5]] == [10, 10, 8, 6, 4]  # one batch is read twice, as evidence


class Unseeded(Numbers):
    def __iter__(self):
        return iter(random.SystemRandom().sample(range(10**6), self.size))


def test_a_resume_that_cannot_be_exact_says_so(tmp_path, capsys):
    on("dp1", lambda make: unbroken_and_resumed(make, lambda: DataLoader(Unseeded(4), 2), tmp_path, max_epochs=1))
    assert "Unseeded gives other samples than before" in capsys.readouterr().err


def test_workers_that_all_read_the_whole_stream_get_a_warning(capsys):
    class Unsplit(IterableDataset):
        def __iter__(self):
            return iter(range(6))

    on("dp1", lambda make: fitted(make, DataLoader(Unsplit(), 2, num_workers=2), max_epochs=1))
    assert "same samples from Unsplit" in capsys.readouterr().err
