"""Ranks that hold different data take the first rank's, or are refused where that may be only a part."""

import io
import random
import re
import subprocess
import sys
from contextlib import redirect_stderr

import pytest
import pytorch_lightning as pl
import torch
from fitting import Recorder, plain_loop
from harness import assert_same, on
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, get_worker_info

import lockstep
from lockstep.distributed import group


def rank():
    return group.current.rank


class Numbers(Dataset):
    def __init__(self, values):
        self.values = list(values)

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return self.values[index]


class Stream(IterableDataset):
    def __init__(self, values):
        self.values = list(values)

    def __iter__(self):
        worker = get_worker_info()
        return iter(self.values[worker.id :: worker.num_workers] if worker else self.values)


class Batches:
    def __init__(self, values):
        self.batches = torch.tensor(values).split(4)

    def __iter__(self):
        return iter(self.batches)


def one_row_differs():
    rows = torch.arange(200)
    rows[101] += rank()
    return DataLoader(TensorDataset(rows), 100, collate_fn=lambda samples: torch.stack([row for (row,) in samples]))


def numbered_by_the_collate_function():
    shift = rank()
    return DataLoader(Numbers(range(10)), 4, collate_fn=lambda samples: (torch.tensor(samples) + shift) % 10)


DIFFERENT = {
    "values": lambda: DataLoader(Numbers(range(rank(), 10 + rank())), 4),
    "values in workers": lambda: DataLoader(Numbers(range(rank(), 10 + rank())), 4, num_workers=1),
    "sizes": lambda: DataLoader(Numbers(range(10 - 5 * rank())), 4),
    "one row of a tensor": one_row_differs,
    "a collate function's table": numbered_by_the_collate_function,
    "a stream with workers": lambda: DataLoader(Stream(range(rank(), 20)), 4, num_workers=2),
}
# Rank 0 alone reads these, or draws their order, so a difference matters only where it may be a split.
READ_BY_ONE = {
    "a stream": lambda: DataLoader(Stream(range(rank(), 20, 2)), 4),
    "an iterable": lambda: Batches(range(rank(), 20, 2)),
    "a sampler": lambda: DataLoader(Numbers(range(20)), 4, sampler=range(rank(), 20, 2)),
}


class Stamped(Numbers):
    def __getitem__(self, index):
        return {"stamp": random.SystemRandom().random(), "value": self.values[index]}


class Coins(Numbers):
    def __getitem__(self, index):
        return self.values[index], [random.SystemRandom().choice([0, 1]) for _ in range(300)]


def coins_in_lists():
    return DataLoader(Coins(range(10)), 4, collate_fn=lambda pairs: torch.tensor([value for value, _ in pairs]))


def in_any_order():
    return DataLoader(Numbers(range(10)), 4, sampler=random.Random(rank()).sample(range(10), 10))


HARMLESS = {
    "a field that differs at every load": lambda: DataLoader(Stamped(range(10)), 4),
    "noise with two values": coins_in_lists,
    "an unseeded order of all samples": in_any_order,
}


def outcome(make, module, *data, **options):
    """The samples that were trained on, or the refusal, and the notices."""
    with redirect_stderr(io.StringIO()) as said:
        lockstep.messages._said.clear()
        try:
            make(limit_val_batches=0).fit(module, *data, **options)
        except lockstep.UsageError as error:
            return str(error), ""
    return module.result(), said.getvalue()


def from_hook(make_loader):
    return type("Loading", (Recorder,), {"train_dataloader": lambda self: make_loader()})()


class SplitWhenMade(pl.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.own = list(range(rank(), 20, 2))

    def train_dataloader(self):
        return DataLoader(Numbers(self.own), 4)


def split_by_saved_numbers():
    own, size = rank(), group.current.size
    return from_hook(lambda: DataLoader(Numbers(range(own, 20, size)), 4))


class SplitByTheTrueSize(Recorder):
    def train_dataloader(self):
        strategy = self.trainer.strategy
        return DataLoader(Numbers(range(strategy.global_rank, 20, strategy.world_size)), 4)


class Resampling(Recorder):
    def train_dataloader(self):
        return DataLoader(Numbers(range(10)), 4)

    def on_train_epoch_start(self):
        if self.current_epoch:
            self.trainer.train_dataloader.dataset.values = list(range(20 + rank(), 30 + rank()))


@pytest.fixture(scope="module")
def on_ranks():
    def run(make):  # these ranks start as under torchrun
        loaders = DIFFERENT | READ_BY_ONE | HARMLESS
        return {
            "passed": {name: outcome(make, Recorder(), loader()) for name, loader in loaders.items()},
            "from a hook": {name: outcome(make, from_hook(loader)) for name, loader in loaders.items()},
            "a data module": outcome(make, Recorder(), datamodule=SplitWhenMade()),
            "saved numbers": outcome(make, split_by_saved_numbers()),
            "the true size": outcome(make, SplitByTheTrueSize()),
            "later": outcome(make, Resampling()),
        }

    return on("ddp2", run)


@pytest.mark.parametrize("name", DIFFERENT | READ_BY_ONE)
def test_data_from_a_hook_is_the_first_ranks(name, on_ranks):
    wanted = plain_loop((DIFFERENT | READ_BY_ONE)[name])
    assert_same([each["from a hook"][name][0] for each in on_ranks], [wanted] * 2, 1e-9 * abs(wanted[0]))
    assert ("rank 0 loads it for all" in on_ranks[0]["from a hook"][name][1]) == (name in DIFFERENT)


@pytest.mark.parametrize("name", DIFFERENT | READ_BY_ONE)
def test_data_from_before_the_run_may_be_a_part_and_is_refused(name, on_ranks):
    assert re.search("different data.*Do not split the data by rank", on_ranks[0]["passed"][name][0])


@pytest.mark.parametrize("name", ["a data module", "saved numbers", "the true size"])
def test_so_is_a_hooks_data_if_the_hook_could_know_of_the_ranks(name, on_ranks):
    assert "rank 0 may hold only its part" in on_ranks[0][name][0]


@pytest.mark.parametrize("name", HARMLESS)
def test_a_difference_that_loses_no_sample_is_passed_over(name, on_ranks):
    for each in on_ranks:
        (_, seen), said = each["passed"][name]
        assert sorted(seen) == sorted([*range(10)] * 2)
        assert "different data" not in said


def test_data_that_comes_to_differ_in_a_later_epoch_is_found(on_ranks):
    assert [each["later"][0][1] for each in on_ranks] == [[*range(10), *range(20, 30)]] * 2


SCRIPT = """
import sys
import numpy as np, pytorch_lightning as pl, torch, torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset
import lockstep

torch.manual_seed(0)
kinds = torch.arange(200) % 10
x = torch.eye(10)[kinds] + 0.1 * torch.randn(200, 10)
names = [f"class {kind}" for kind in kinds.tolist()]
numbers = {name: at for at, name in enumerate(set(names) if sys.argv[1] == "set" else sorted(set(names)))}
y = torch.tensor([numbers[name] for name in names])
order = np.random.permutation(200) if sys.argv[1] == "split" else np.arange(200)

def loader(rows):
    return DataLoader(TensorDataset(x[rows], y[rows], torch.as_tensor(rows)), 40)

class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.trained_on = torch.nn.Linear(10, 10), set()
    def training_step(self, batch):
        self.trained_on |= set(batch[2].tolist())
        return torch.nn.functional.cross_entropy(self.layer(batch[0]), batch[1])
    def test_step(self, batch):
        self.log("right", (self.layer(batch[0]).argmax(1) == batch[1]).float().mean())
        self.log("leaked", float(len(self.trained_on & set(batch[2].tolist()))))
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 3.0)

trainer = pl.Trainer(strategy=lockstep.DDPStrategy(), accelerator="cpu", devices=2, max_epochs=3, logger=False)
trainer.fit(model := Model(), loader(order[:160]))
[scores] = trainer.test(model, loader(order[160:]), verbose=False)
print(f"\\nscores {scores['right']} {scores['leaked']} {len(model.trained_on)}", flush=True)
trainer.test(model, loader(order[160:][dist.get_rank() :: dist.get_world_size()]))
"""


def launched(cause, folder, *starter):
    (folder / "script.py").write_text(SCRIPT)
    command = [sys.executable, *starter, "script.py", cause]
    done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=240)
    assert done.returncode != 0, done.stdout
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["set", "split"])
def test_a_script_that_starts_its_ranks_gets_one_devices_answer_until_it_splits_by_rank(cause, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    output = launched(cause, tmp_path)
    assert output.count("scores 1.0 0.0 160") == 2, output
    assert "rank 0 loads it for all" in output.partition("scores")[0]
    assert "may hold only its part" in output.partition("scores")[2]


@pytest.mark.slow
@pytest.mark.parametrize(("cause", "words"), [("set", "a set's order"), ("split", "a split without a seed")])
def test_under_torchrun_it_is_refused_with_the_cause(cause, words, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    torchrun = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--local-addr=127.0.0.1")
    output = launched(cause, tmp_path, *torchrun, "--rdzv-endpoint=127.0.0.1:0")
    assert re.search(f"UsageError: The ranks hold different data.*{words}", output), output
    assert "scores" not in output
