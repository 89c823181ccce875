"""A data set of one's own is known by its content, on resuming and in eval.py."""

import os
import shutil

import numpy as np
import pytest
import torch
from harness import evaluate, metrics, train
from subjects import TOY
from torch.utils.data import DataLoader, Dataset

from lockstep.batches import sketches

MINE = """
from pathlib import Path
import numpy as np, pytorch_lightning as pl, torch
from torch.utils.data import DataLoader, Dataset
import lockstep, subjects

class Files(Dataset):
    def __init__(self, files, noise=lambda: 0):
        self.files, self.noise = files, noise
    def __len__(self):
        return len(self.files)
    def __getitem__(self, at):
        x = torch.from_numpy(np.load(self.files[at]))
        return x + self.noise() * torch.randn(4), x.sum()

class Data(lockstep.DataModule):
    def load(self):
        files = sorted(Path("files").iterdir())
        train, val, test = ([files[row] for row in rows] for rows in self.split(len(files), 0.15, 0.15))
        return {"train": Files(train, lambda: 0.1), "val": Files(val), "test": Files(test)}

class Own(lockstep.DataModule):
    def load(self):
        parts = torch.utils.data.random_split(Files(sorted(Path("files").iterdir())), [42, 9, 9])
        return dict(zip(("train", "val", "test"), parts))

class Plain(pl.LightningDataModule):
    def train_dataloader(self):  # its noise grows with the epoch
        return DataLoader(Files(sorted(Path("files").iterdir())[:42], lambda: self.trainer.current_epoch / 9), 7, True)
    def val_dataloader(self):
        return DataLoader(Files(sorted(Path("files").iterdir())[42:]), 7)

class Model(subjects.Toy): ...
"""


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Data", "Own", "Plain"])
def test_after_one_file_is_renamed_a_resume_is_refused_and_nothing_trained_on_is_scored(tmp_path, kind):
    (tmp_path / "mine.py").write_text(MINE)
    (tmp_path / "files").mkdir()
    for at, row in enumerate(np.random.default_rng(0).random((60, 4))):
        np.save(tmp_path / "files" / f"{at:02}.npy", row)
    options = *TOY, "model._target_=mine.Model", f"data._target_=mine.{kind}", "output_dir=run", "resume=true"
    best = "ckpt_path=run/checkpoints/best.ckpt"
    train(*options, "trainer.max_epochs=1", cwd=tmp_path).succeeds()
    train(*options, "trainer.max_epochs=2", cwd=tmp_path).succeeds()
    evaluate(best, "output_dir=same", cwd=tmp_path).succeeds()
    assert metrics(tmp_path / "same") == pytest.approx(metrics(tmp_path / "run"))

    (tmp_path / "files" / "20.npy").rename(tmp_path / "files" / "last.npy")
    before = (tmp_path / "run/checkpoints/last.ckpt").read_bytes()
    train(*options, cwd=tmp_path).refuses("estore the data")
    assert (tmp_path / "run/checkpoints/last.ckpt").read_bytes() == before
    if kind != "Plain":
        assert "none is scored" in evaluate(best, "output_dir=other", cwd=tmp_path).succeeds().output.lower()
        assert metrics(tmp_path / "other") == {}
        assert len((tmp_path / "other/predictions.csv").read_text().splitlines()) == 1 + (60 if kind == "Data" else 9)


class Made(Dataset):
    def __init__(self, make, size=200):
        self.make, self.size = make, size

    def __len__(self):
        return self.size

    def __getitem__(self, at):
        return self.make(at)


def row(at):
    return torch.randn(30, generator=torch.Generator().manual_seed(at))


def unseeded_flip(at):
    return row(at).flip(0) if np.random.default_rng().random() < 0.5 else row(at)


def is_known_again(before, after, **options):
    return sketches.matches(DataLoader(after, **options), sketches.of(DataLoader(before)))


@pytest.mark.parametrize(
    ("before", "after", "is_same"),
    [
        (lambda at: row(at) + torch.rand(30) + np.random.rand(), None, True),
        (lambda at: {"x": unseeded_flip(at), "y": at}, None, True),
        (lambda at: row(at) / 3, lambda at: row(at) * (1 / 3), True),
        (lambda at: 1 // (at % 2), None, True),
        (row, lambda at: row(at + (at > 150)), False),
        (row, lambda at: row(at) * 1.01, False),
        (lambda at: (row(at), at % 3), lambda at: (row(at), 2 - at % 3), False),
        (lambda at: (unseeded_flip(at), at), lambda at: (unseeded_flip(at), at + 1), False),
        (lambda at: f"text {at}", lambda at: f"text {199 - at}", False),
    ],
    ids=["augmented", "noise", "rounding", "errors", "shifted", "scaled", "labels", "beside noise", "texts"],
)
def test_a_sketch_tells_other_samples_from_noise_and_rounding(before, after, is_same):
    assert is_known_again(Made(before), Made(after or before)) == is_same


def test_a_generator_of_the_data_sets_own_is_seeded_and_no_generator_is_used_up():
    def noisy(seed, shift=0):
        own = np.random.default_rng(seed)
        return Made(lambda at: at + shift + own.random() + torch.rand(()))

    data, state = noisy(1), torch.get_rng_state()
    assert is_known_again(data, noisy(2))
    assert not is_known_again(data, noisy(1, shift=1))
    assert torch.equal(torch.get_rng_state(), state)
    assert data[0] == np.random.default_rng(1).random() + torch.rand((), generator=torch.Generator().set_state(state))


def test_a_path_in_a_sample_stands_for_its_file(tmp_path):
    (tmp_path / "here").mkdir()
    for at in range(5):
        (tmp_path / "here" / str(at)).write_text(f"content {at}")
    shutil.copytree(tmp_path / "here", tmp_path / "moved")
    here, moved = (Made(lambda at, name=name: str(tmp_path / name / str(at)), 5) for name in ("here", "moved"))
    assert is_known_again(here, moved)
    (tmp_path / "moved" / "3").write_text("other")
    assert not is_known_again(here, moved)


def test_a_loader_with_workers_has_its_samples_loaded_in_one():
    opened_in = []
    data = Made(lambda at: opened_in.append(os.getpid()) or at, 5)
    assert is_known_again(Made(int, 5), data, num_workers=2)
    assert not opened_in
