"""The ranks take turns at making batches, and each receives only its rows."""

import os
import random
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from fitting import EveryBoundary, fitted, plain_loop
from harness import assert_same, on, start_ranks, stock_trainer
from programs import assert_alike, predicted
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from lockstep.batches.loaders import indexed as indexed
from lockstep.distributed import group

ROWS, BATCH, WIDTH = 83, 8, 1024


def note(folder, name, count=1):
    with Path(folder, f"{name} {group.current.rank}").open("a") as file:
        file.write("." * count)


def counts(folder, name):
    files = [Path(folder, f"{name} {rank}") for rank in range(3)]
    return [len(file.read_text()) if file.exists() else 0 for file in files]


class Wide(Dataset):
    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return torch.arange(WIDTH, dtype=torch.float64).sin() + index, np.full(2, index)


class Stream(IterableDataset):
    """It splits itself by rank and by worker, as WebDataset does."""

    def __init__(self, folder=None):
        self.folder = folder

    def __iter__(self):
        size = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
        own = range(int(os.environ.get("RANK", 0)), ROWS, size)
        if worker := get_worker_info():
            own = own[: 30 + 20 * worker.id][worker.id :: worker.num_workers]  # so they end at different times
        for number in own:
            if self.folder:
                note(self.folder, "read")
            yield number


@dataclass
class Batch:
    rows: torch.Tensor
    turned: torch.Tensor
    pictures: list
    overlapping: tuple
    table: torch.Tensor
    labels: np.ndarray


def collate(samples):
    rows = torch.stack([row for row, _ in samples])
    mixed = rows + rows.roll(1, 0)
    pictures = [{"picture": row.repeat(1, 3 + at, 1), "boxes": torch.zeros(0, 4)} for at, row in enumerate(rows)]
    turned = mixed.view(len(rows), 4, 16, 16).contiguous(memory_format=torch.channels_last)
    labels = np.stack([label for _, label in samples])
    return Batch(mixed * 1, turned, pictures, (rows[:, :-1], rows[:, 1:]), rows.flatten().repeat(3), labels)


def look(self, batch):
    batch.overlapping[0].mul_(2)
    sums = [float(each["picture"].sum()) for each in batch.pictures]
    return batch.rows, batch.turned, batch.turned.stride(), sums, batch.overlapping[1], batch.table, batch.labels


class Growing:
    """As the collate functions of multi-scale training, which count their calls."""

    def __init__(self):
        self.calls = 0

    def __call__(self, samples):
        self.calls += 1
        return torch.tensor(samples) * self.calls


def memory_bank(make):
    bank = []

    def with_earlier_samples(samples):
        bank.extend(samples)
        return torch.tensor(samples) + sum(bank)

    return predicted(make, echo, DataLoader(range(20), 4, collate_fn=with_earlier_samples))


def curriculum(make):
    level = 1

    def rise(self, *_):
        nonlocal level
        level += 1

    data = DataLoader(range(20), 4, collate_fn=lambda samples: torch.tensor(samples) * level)
    hooks = {"predict_step": lambda self, batch: batch, "on_predict_batch_end": rise}
    return make().predict(type("Model", (pl.LightningModule,), hooks)(), data)


def in_pieces(make):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(indexed, "LARGE_BYTES", 0)
        return predicted(make, look, DataLoader(Wide(), BATCH, collate_fn=collate, num_workers=2))


def tokenised(make):
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "bb": 1}, "a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    data = DataLoader(["a bb" + " a" * at for at in range(7)], 3, collate_fn=lambda texts: words.encode_batch(texts))
    return predicted(make, lambda self, batch: ([each.offsets for each in batch], batch[-2:][0].ids), data)


def echo(self, batch):
    return batch


PROGRAMS = {
    "any container": lambda make: predicted(make, look, DataLoader(Wide(), BATCH, collate_fn=collate)),
    "from workers": lambda make: predicted(make, look, DataLoader(Wide(), BATCH, collate_fn=collate, num_workers=1)),
    "from workers that load pieces": in_pieces,
    "a last batch of one": lambda make: predicted(make, look, DataLoader(Wide(), 41, collate_fn=collate)),
    "a tokenizer's encodings": tokenised,
    "a function in a batch": lambda make: predicted(
        make, lambda self, batch: batch(), DataLoader(range(5), 2, collate_fn=lambda samples: lambda: sum(samples))
    ),
    "a collate function that counts": lambda make: predicted(
        make, echo, DataLoader(range(20), 4, collate_fn=Growing())
    ),
    "one that keeps earlier samples": memory_bank,
    "one that a hook changes": curriculum,
    "a stream": lambda make: predicted(make, echo, DataLoader(Stream(), BATCH)),
    "a stream with two workers": lambda make: predicted(make, echo, DataLoader(Stream(), BATCH, num_workers=2)),
    "a stream with four": lambda make: predicted(make, echo, DataLoader(Stream(), 5, num_workers=4)),
}


def costs(make, folder):
    def counted(samples):
        note(folder, "collated")
        return torch.stack([row for row, _ in samples])

    def sent(collate_fn):
        before = group.current.traffic["bytes"]
        data = DataLoader(Wide(), 81, collate_fn=collate_fn, drop_last=True)
        predicted(make, lambda self, batch: None, data)
        return group.current.traffic["bytes"] - before

    predicted(make, lambda self, batch: None, DataLoader(Wide(), 7, collate_fn=counted))
    predicted(make, lambda self, batch: None, DataLoader(Stream(folder), BATCH, num_workers=3))
    rows = lambda samples: torch.stack([row for row, _ in samples]).repeat(1, 10)  # noqa: E731
    return sent(rows), sent(lambda samples: [each[None] for each in rows(samples)])


@pytest.fixture(scope="module")
def on_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("counts")

    def run(make):
        os.environ.update(RANK=str(group.current.rank), WORLD_SIZE="3")
        return {name: program(make) for name, program in PROGRAMS.items()} | {"costs": costs(make, folder)}

    return on("ddp3", run), folder


@pytest.mark.parametrize("name", PROGRAMS)
def test_every_rank_sees_the_batches_of_a_plain_loader(name, on_ranks):
    wanted = PROGRAMS[name](stock_trainer)
    for results in on_ranks[0]:
        assert_alike(results[name], wanted)


def test_each_batch_is_made_once_and_each_rank_makes_its_share(on_ranks):
    assert counts(on_ranks[1], "collated") == [12 // 3 + 1] * 3  # and one call to compare the ranks
    of_workers = [len(range(30 + 20 * worker)[worker::3]) for worker in range(3)]
    assert counts(on_ranks[1], "read") == [count + 8 for count in of_workers]  # and eight samples


def test_the_maker_sends_each_rank_only_its_rows(on_ranks):
    whole = 81 * WIDTH * 10 * 8
    for sent in on_ranks[0][0]["costs"]:
        assert sent == pytest.approx(whole * 2 / 3, rel=0.05)


class Seeded(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        own = random.Random(worker.seed).sample(range(worker.id, 20 - worker.id, worker.num_workers), 5)
        return (number + self.shift + random.random() for number in own)


def draw_a_shift(_):
    get_worker_info().dataset.shift = random.random() + np.random.rand() + torch.rand(()).item()


@pytest.mark.slow
def test_a_streams_workers_have_one_devices_seeds_and_resume_on_other_ranks(tmp_path):
    def loader():
        return DataLoader(Seeded(), 2, num_workers=3, worker_init_fn=draw_a_shift)

    def saving(make):
        saver = EveryBoundary(tmp_path)
        return fitted(make, loader(), callbacks=[saver], enable_checkpointing=True, max_epochs=1), saver.paths

    [alone] = on("dp1", lambda make: fitted(make, loader(), max_epochs=1))
    unbroken, paths = on("ddp2", saving)[0]
    assert_same(unbroken, alone)
    for layout in ("dp1", "ddp3"):
        resumed = on(layout, lambda make: [fitted(make, loader(), path, max_epochs=1) for path in paths[:4]])
        assert_same(resumed[-1], [alone] * 4)


def test_bit_for_bit_holds_for_batches_that_are_sent():
    def run(make):
        def deterministic(**options):
            return make(3, deterministic=True, **options | {"precision": "32-true"})

        return fitted(deterministic, DataLoader(Wide(), BATCH, collate_fn=lambda samples: collate(samples).rows / 9))

    [alone] = on("dp1", run)
    assert alone[0] == pytest.approx(
        plain_loop(lambda: (each.rows / 9 for each in DataLoader(Wide(), BATCH, collate_fn=collate)))[0]
    )
    assert on("ddp2", run) == [alone] * 2


def test_a_batch_that_cannot_be_sent_is_refused_with_the_cause(tmp_path):
    def run(make):
        predicted(make, echo, DataLoader(range(4), 2, collate_fn=iter_of))

    def iter_of(samples):
        return (each for each in samples)

    start_ranks(2, run, tmp_path).refuses("cannot be pickled", "generator")
