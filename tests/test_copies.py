"""Equal samples share a split and a fold, and no copy of a training sample is scored."""

import hashlib
import shutil
from collections import Counter
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import Subset, TensorDataset

import lockstep
from lockstep.seen import fingerprints
from lockstep_examples.data.image_folder import ImageFolder
from lockstep_examples.data.table import Table
from lockstep_examples.data.text_table import TextTable
from lockstep_examples.data.yolo import YOLO

SPLITS = ("train", "val", "test")
NOISE = torch.rand(40, 3, generator=torch.Generator().manual_seed(0))


def assert_apart(parts):
    assert all(parts)
    assert not [both for one, other in combinations(parts, 2) if (both := set(one) & set(other))]


def by_row(size, *counts):
    """What a run draws that knows nothing of copies."""
    order = torch.randperm(size, generator=torch.Generator().manual_seed(0))
    return [sorted(part.tolist()) for part in order.split([size - sum(counts), *counts])]


def ready(data, record=None, state=None):
    data.split_record = dict(record or {})
    if state:
        data.load_state_dict(state)
    data.setup("fit")
    return data


def samples(data, split):
    return [repr(sample) for sample in data.splits[split]]


# A data module of one's own


class Drawn(lockstep.DataModule):
    def __init__(self, whole, **options):
        super().__init__(**options)
        self.whole, self.fitted_on = whole, []

    def load(self):
        whole = self.whole() if callable(self.whole) else self.whole
        self.rows = [part.tolist() for part in self.split(len(whole), 0.15, 0.15)]
        self.fitted_on = self.fitted_on or self.rows[0]
        return {name: Subset(whole, rows) for name, rows in zip(SPLITS, self.rows, strict=True)}


@given(st.lists(st.integers(1, 5), min_size=20, max_size=40), st.integers(0, 9))
def test_copies_share_a_split_and_over_the_folds_each_other_row_validates_once(counts, seed):
    texts = [f"text {at}" for round in range(5) for at, count in enumerate(counts) if round < count]
    validated, tests = [], set()
    for fold in range(3):
        data = ready(Drawn(texts, split_seed=seed, folds=3, fold=fold))
        assert_apart([samples(data, name) for name in SPLITS])
        assert sorted(row for rows in data.rows for row in rows) == list(range(len(texts)))
        assert 0 <= len(data.rows[2]) - round(0.15 * len(texts)) < 5
        validated += data.rows[1]
        tests.add(tuple(data.rows[2]))
    assert sorted([*validated, *tests.pop()]) == list(range(len(texts)))
    assert not tests


def test_what_load_fits_or_draws_is_that_of_the_final_split_and_a_stored_run_gets_it_again():
    def make():
        return TensorDataset(torch.rand(40, 3).repeat(3, 1))

    torch.manual_seed(0)
    data = ready(Drawn(make))
    assert_apart([samples(data, name) for name in SPLITS])
    assert data.fitted_on == data.rows[0]
    assert torch.equal(data.splits["train"].dataset.tensors[0][:40], NOISE)
    torch.manual_seed(0)
    assert ready(Drawn(make), data.split_record).rows == data.rows


def test_a_run_that_drew_by_row_keeps_its_split():
    whole = TensorDataset(NOISE.repeat(3, 1))
    earlier = ready(Drawn(whole), {"separates_copies": False})
    again = ready(Drawn(whole), {key: earlier.split_record[key] for key in ("separates_copies", "draws", "seen")})
    assert [again.splits[name].indices for name in SPLITS] == by_row(120, 18, 18)


def test_keys_of_ones_own_tell_what_a_copy_is():
    class ByPatient(Drawn):
        def sample_keys(self, data):
            return fingerprints(patient for patient, _ in data)

    data = ready(ByPatient([(f"patient {at % 20}", at) for at in range(60)]))
    assert_apart([[patient for patient, _ in data.splits[name]] for name in SPLITS])


def test_a_text_that_fills_half_the_data_is_trained_on():
    data = ready(Drawn(["ok"] * 50 + [f"text {at}" for at in range(50)]))
    assert ([len(rows) for rows in data.rows], samples(data, "train").count("'ok'")) == ([70, 15, 15], 50)


@pytest.mark.parametrize(
    "whole",
    [
        TensorDataset(torch.tensor([[0.0, 0], [0, 1], [1, 0], [1, 1]]).repeat(25, 1)),
        TensorDataset(torch.arange(100) // 4, torch.arange(100) % 4, torch.ones(100)),
    ],
    ids=["few possible rows", "pairs of numbers"],
)
def test_rows_that_are_no_copies_are_drawn_one_by_one(whole):
    data = ready(Drawn(whole))
    assert [data.splits[name].indices for name in SPLITS] == by_row(100, 15, 15)


def test_values_that_differ_by_rounding_are_the_same_data():
    trained = ready(Drawn(TensorDataset(NOISE / 3)))
    assert 0 < (NOISE / 3 != NOISE * (1 / 3)).any(1).sum() < 40
    again = ready(Drawn(TensorDataset(NOISE * (1 / 3))), trained.split_record)
    assert [again.splits[name].indices for name in SPLITS] == trained.rows


class Given(lockstep.DataModule):
    def __init__(self, **rows):
        super().__init__()
        self.rows = rows

    def load(self):
        return {name: TensorDataset(NOISE[list(rows)], torch.tensor(rows)) for name, rows in self.rows.items()}


def numbers(loader):
    return [number for _, batch in loader for number in batch.tolist()]


def test_of_given_splits_copies_are_counted_and_predicted_and_not_scored(capsys):
    data = ready(Given(train=range(20), val=range(18, 24), test=range(15, 30)))
    assert (numbers(data.val_dataloader()), numbers(data.test_dataloader())) == ([*range(20, 24)], [*range(20, 30)])
    assert numbers(data.predict_dataloader()) == data.true_values(data.predicted_split()) == [*range(15, 30)]
    assert "Not scored: 5 of 15 test samples" in capsys.readouterr().err
    moved = ready(Given(train=range(10), test=range(10, 25)), data.split_record)
    assert numbers(moved.test_dataloader()) == [*range(20, 25)]
    earlier = ready(Given(train=range(20), test=range(15, 30)), {"separates_copies": False})
    assert numbers(earlier.test_dataloader()) == [*range(15, 30)]


# Tables and texts


@pytest.fixture
def thrice(tmp_path):
    frame = pd.DataFrame(np.tile(NOISE.numpy(), (3, 1)), columns=["rain", "sun", "sales"])
    frame.assign(id=range(120), day=range(120)).to_csv(tmp_path / "thrice.csv", index=False)
    return str(tmp_path / "thrice.csv")


@pytest.mark.parametrize("options", [{}, {"folds": 4, "fold": 2}])
def test_a_tables_copies_share_a_split_whatever_their_ids(thrice, options):
    data = ready(Table(thrice, "sales", **options))
    assert_apart([(data.rows[name] % 40).tolist() for name in SPLITS])
    assert sum(len(data.rows[name]) for name in SPLITS) == 120
    again = ready(Table(thrice, "sales", **options), state=data.state_dict())
    assert all(np.array_equal(again.rows[name], data.rows[name]) for name in SPLITS)


def test_a_table_that_was_drawn_by_row_keeps_its_split(thrice, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Table, "_copy_groups", lambda self, cells, kinds, rows: np.arange(len(rows)))
        state = ready(Table(thrice, "sales")).state_dict()
    del state["split"]
    state["reading"]["version"] = 2
    again = ready(Table(thrice, "sales"), state=state)
    assert [again.rows[name].tolist() for name in SPLITS] == by_row(120, 18, 18)


def test_a_later_copy_of_a_training_row_is_not_scored(tmp_path, capsys):
    frame = pd.DataFrame(NOISE.numpy()[[*range(37), 3, 4, 5]], columns=["rain", "sun", "sales"])
    frame.assign(day=range(100, 140)).to_csv(tmp_path / "days.csv", index=False)
    assert ready(Table(str(tmp_path / "days.csv"), "sales", time="day")).rows["test"].tolist() == [34, 35, 36]
    assert "Not scored: 3 of 6 test samples" in capsys.readouterr().err


def test_a_table_of_few_categories_has_all_of_them_in_each_split(tmp_path):
    draw = np.random.default_rng(0)
    columns = {"sex": draw.choice(["f", "m"], 600), "deck": draw.choice([*"abc"], 600), "lives": draw.choice(2, 600)}
    pd.DataFrame(columns).to_csv(tmp_path / "ship.csv", index=False)
    data = ready(Table(str(tmp_path / "ship.csv"), "lives", task="classification"))
    assert [data.rows[name].tolist() for name in SPLITS] == by_row(600, 90, 90)


def test_equal_texts_share_a_split_whatever_their_letter_case_and_class(tmp_path, monkeypatch):
    monkeypatch.setattr(TextTable, "_fetch_tokenizer", lambda self: None)
    texts = [f"call me at {at}" for at in range(30)] + [f"Call  me at {at}" for at in range(30)] + ["ok"] * 8
    pd.DataFrame({"text": texts, "label": np.arange(68) // 3 % 2}).to_csv(tmp_path / "sms.csv", index=False)
    data = ready(TextTable(str(tmp_path / "sms.csv"), "text", "label", "unused"))
    assert_apart([[text.split()[-1] for text, _ in data.splits[name]] for name in SPLITS])


# Pictures


def write(root, folder, numbers, suffix="png"):
    (root / folder).mkdir(parents=True, exist_ok=True)
    for at, number in enumerate(numbers):
        Image.new("RGB", (8, 8), (number, 0, 0)).save(root / folder / f"{at}.{suffix}")


def shades(data, split):
    return [sample.picture.open().getpixel((0, 0))[0] for sample in data.samples[split]]


def test_copies_of_a_picture_share_a_split_also_across_classes(tmp_path):
    write(tmp_path, "ash", [*range(15)] * 2)
    write(tmp_path, "elm", range(10, 30))
    data = ready(ImageFolder(str(tmp_path)))
    assert_apart([shades(data, name) for name in SPLITS])
    assert ready(ImageFolder(str(tmp_path)), state=data.state_dict()).samples == data.samples


def test_a_picture_run_that_was_drawn_by_row_keeps_its_split(tmp_path, monkeypatch):
    write(tmp_path, "ash", [*range(10)] * 2)
    write(tmp_path, "elm", [*range(10, 20)] * 2)
    with monkeypatch.context() as patch:
        patch.setattr("lockstep_data.pictures.splits._copy_groups", lambda _, keys: np.arange(len(keys)))
        earlier = ready(ImageFolder(str(tmp_path)))
    assert set(shades(earlier, "train")) & set(shades(earlier, "test"))
    assert ready(ImageFolder(str(tmp_path)), state=earlier.state_dict()).samples == earlier.samples
    names = sorted(sample.file for part in earlier.samples.values() for sample in part)
    without_keys = earlier.state_dict() | {
        "seen": None,
        "fingerprint": hashlib.sha256(repr(names).encode()).hexdigest(),
    }
    assert ready(ImageFolder(str(tmp_path)), state=without_keys).samples == earlier.samples


def test_given_folders_lose_their_copies_and_a_validation_of_nothing_else_is_drawn_anew(tmp_path, capsys):
    write(tmp_path, "train/ash", range(10))
    write(tmp_path, "train/elm", range(10, 20))
    shutil.copytree(tmp_path / "train", tmp_path / "val")
    write(tmp_path, "test/ash", [3, 4, 50, 51])
    data = ready(ImageFolder(str(tmp_path)))
    assert_apart([shades(data, name) for name in SPLITS])
    assert (shades(data, "test"), shades(data, "predict")) == ([50, 51], [3, 4, 50, 51])
    assert "Not scored: 2 of 4 test samples" in capsys.readouterr().err
    assert ready(ImageFolder(str(tmp_path)), state=data.state_dict()).samples == data.samples


def test_large_files_that_differ_in_one_pixel_are_no_copies(tmp_path):
    for at, folder in enumerate(["train/ash", "train/elm", "train/oak", "val/ash", "test/ash"]):
        (tmp_path / folder).mkdir(parents=True)
        picture = Image.new("L", (400, 400))
        picture.putpixel((at, 50), 255)
        picture.save(tmp_path / folder / "0.bmp")
    data = ready(ImageFolder(str(tmp_path)))
    assert {name: len(part) for name, part in data.splits.items()} == {"train": 3, "val": 1, "test": 1}


def test_copies_of_a_detectors_picture_share_a_split(tmp_path):
    write(tmp_path, "images", [*range(12)] * 3)
    (tmp_path / "labels").mkdir()
    (tmp_path / "classes.txt").write_text("ash")
    for at in range(36):
        (tmp_path / "labels" / f"{at}.txt").write_text("0 0.5 0.5 0.5 0.5")
    data = ready(YOLO(str(tmp_path)))
    found = [Counter(float(image[0, 0, 0]) for image, _ in data.splits[name]) for name in ("train", "val")]
    assert [list(each.values()) for each in found] == [[3] * 10, [3] * 2]
