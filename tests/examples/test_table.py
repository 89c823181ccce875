"""Columns are fitted on the training rows, stored, and applied to new files."""

import io

import numpy as np
import pandas as pd
import pytest
import pytorch_lightning as pl
import torch

from lockstep import UsageError
from lockstep_examples.data.auto_mpg import AutoMPG
from lockstep_examples.data.table import Table
from lockstep_examples.models.regression import Regression

ROWS = 60


@pytest.fixture
def homes():
    random = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "area": random.uniform(30, 200, ROWS).round(2),
            "city": random.choice(["bern", "graz", "lyon"], ROWS),
            "price": random.permutation(ROWS) + 100.5,  # all different, so that it tells the rows apart
        }
    )


@pytest.fixture
def load(tmp_path):
    def load(table, trained=None, **options):
        table.to_csv(tmp_path / "homes.csv", index=False)
        data = Table(str(tmp_path / "homes.csv"), **{"target": "price"} | options)
        if trained:
            stored = io.BytesIO()
            torch.save(trained.state_dict(), stored)
            data.load_state_dict(torch.load(io.BytesIO(stored.getvalue()), weights_only=True))
        data.setup("fit")
        return data

    return load


def arrays(data, split):
    return [tensor.numpy() for tensor in data.splits[split].tensors]


def test_numbers_are_standardised_and_filled_from_the_training_rows_alone(homes, load):
    homes.loc[::7, "area"] = np.nan
    data = load(homes)
    train = homes[homes.price.isin(arrays(data, "train")[2])]
    expected = (homes.area.to_numpy() - np.nanmean(train.area)) / np.nanstd(train.area)
    np.testing.assert_allclose(arrays(data, "predict")[0][:, 0], np.nan_to_num(expected), atol=1e-6)
    assert data.model_args() == pytest.approx(
        {"numbers": 1, "categories": 3, "target_mean": np.mean(train.price), "target_std": np.std(train.price)}
    )


def test_a_category_outside_the_training_rows_is_unseen(homes, load):
    held_out = homes.price.isin(arrays(load(homes), "test")[2])
    homes.loc[held_out, "city"] = "oslo"
    assert not arrays(load(homes), "test")[1].any()


def test_each_row_with_a_target_is_in_one_split(homes, load, capsys):
    homes.loc[[3, 4], "price"] = np.nan
    data = load(homes)
    targets = np.concatenate([arrays(data, split)[2] for split in ("train", "val", "test")])
    assert sorted(targets) == sorted(homes.price.dropna())
    assert len(data.splits["predict"]) == ROWS
    assert "2 rows have no 'price'" in capsys.readouterr().err


def test_useless_columns_are_left_out_and_the_report_says_why(homes, load, capsys):
    rows = np.arange(ROWS)
    useless = {
        "row": (rows[::-1] + 1, "an id"),
        "owner_id": (rows * 7 + 1000, "an id"),
        "remark": ([f"nice place {row}" for row in rows], "free text or an id"),
        "ticket": ([f"A/{row}" if row % 5 < 2 else row for row in rows], "free text or an id"),
        "sold": ([f"{row % 3 + 1}.10.2024" for row in rows], "dates"),
        "floors": (2, "the same in every training row"),
        "blank": ("", "empty"),
    }
    data = load(homes.assign(year=rows + 1950, **{name: cells for name, (cells, _) in useless.items()}))
    assert list(data.columns) == ["area", "city", "year"]
    report = dict(line.split(maxsplit=1) for line in capsys.readouterr().err.splitlines())
    assert {name: report[name] for name in useless} == {name: f"left out: {why}" for name, (_, why) in useless.items()}
    assert report["city"] == "3 categories: bern, graz, lyon"


@pytest.mark.parametrize(
    ("options", "kinds"),
    [
        ({"ignore": "AREA"}, {"city": "category", "zip": "number"}),
        ({"features": ["id", "city"]}, {"city": "category", "id": "number"}),
        ({"features": ["area"], "categorical": ["zip"]}, {"area": "number", "zip": "category"}),
        ({"numeric": ["id"], "ignore": ["area", "city", "zip"]}, {"id": "number"}),
    ],
)
def test_options_choose_the_columns(homes, load, options, kinds):
    data = load(homes.assign(id=range(ROWS), zip=[1010, 8001] * (ROWS // 2)), **options)
    assert {name: column["kind"] for name, column in data.columns.items()} == kinds


@pytest.mark.parametrize(("size", "words"), [(ROWS, 1), (ROWS, 40), (30_000, 1)])
def test_a_stray_word_among_numbers_stops_the_run_until_an_option_settles_it(load, size, words):
    cells = [str(row % 5) for row in range(size - words)] + ["few"] * words
    table = pd.DataFrame({"rooms": cells, "price": range(size)})
    with pytest.raises(UsageError, match=rf"'rooms'.* line {size - words + 2} has 'few'.*data\.missing=\['few'\]"):
        load(table)
    assert load(table, missing=["Few"]).columns["rooms"]["kind"] == "number"
    assert load(table, categorical=["rooms"]).columns["rooms"]["kind"] == "category"


def test_a_number_can_stand_for_a_missing_value(homes, load):
    coded = load(homes.assign(area=homes.area.mask(homes.area < 60, -999)), missing=[-999])
    assert coded.state_dict() == load(homes.assign(area=homes.area.mask(homes.area < 60))).state_dict()


def test_a_new_file_is_encoded_as_in_training_whatever_its_order(homes, load):
    trained = load(homes)
    new = load(pd.DataFrame({"City": ["LYON", "oslo", "bern"], "extra": "x", "area": [50, None, 70]}), trained)
    numbers, codes, _ = arrays(new, "predict")
    train = homes.area[homes.price.isin(arrays(trained, "train")[2])]
    expected = (np.array([50, np.mean(train), 70]) - np.mean(train)) / np.std(train)
    np.testing.assert_allclose(numbers[:, 0], expected, atol=1e-6)
    assert codes.tolist() == [[3], [0], [1]]
    assert list(new.splits) == ["predict"]
    assert new.model_args() == trained.model_args()


def test_a_new_file_is_tested_on_its_rows_with_a_target(homes, load):
    new = load(homes.head(4).assign(price=[1, None, 3, 4]), load(homes))
    assert {name: len(rows) for name, rows in new.splits.items()} == {"test": 3, "predict": 4}
    assert arrays(new, "test")[2].tolist() == [1, 3, 4]


def test_the_training_table_keeps_its_splits_when_saved_again(homes, load):
    trained = load(homes)
    again = load(homes.iloc[:, ::-1], trained)
    for split in ("train", "val", "test"):
        np.testing.assert_equal(arrays(again, split), arrays(trained, split))


def prices(data, split):
    return set(arrays(data, split)[2]) if split in data.splits else set()


@pytest.mark.parametrize("order", [slice(None), slice(None, None, -1)], ids=["appended", "sorted anew"])
def test_an_edited_table_is_scored_on_its_old_test_rows_and_its_new_ones(homes, load, order):
    trained = load(homes)
    edited = pd.concat([homes, pd.DataFrame({"area": [55.5], "city": "bern", "price": 7})])[order]
    later = load(edited, trained)
    assert prices(later, "test") == prices(trained, "test") | {7}
    assert (prices(later, "val"), prices(later, "train")) == (prices(trained, "val"), set())
    assert arrays(later, "predict")[2].tolist() == edited.price.tolist()


def test_neither_another_seed_nor_an_excerpt_brings_training_rows_into_the_test(homes, load):
    trained = load(homes)
    assert prices(load(homes, trained, split_seed=1), "test") == prices(trained, "test")
    assert list(load(homes[homes.price.isin(prices(trained, "train"))], trained).splits) == ["predict"]


def test_an_id_tells_equal_rows_apart_and_a_row_number_does_not(homes, load):
    trained = load(homes.assign(id=[f"A{row}" for row in range(ROWS)]))
    others = load(homes[1:].assign(id=[f"B{row}" for row in range(1, ROWS)]), trained)
    assert len(others.splits["test"]) == ROWS - 1
    trained = load(homes.assign(id=range(ROWS)))
    assert prices(load(homes[::-1].assign(id=range(ROWS)), trained), "test") == prices(trained, "test")


def test_a_row_whose_class_was_corrected_still_counts_as_trained_on(homes, load):
    trained = load(homes.assign(price=["a", "b"] * (ROWS // 2)), task="classification")
    later = load(homes.assign(price=["b", "a"] * (ROWS // 2)), trained, task="classification")
    assert later.rows["test"].tolist() == trained.rows["test"].tolist()


def test_a_groups_rows_stay_in_one_split_and_each_group_validates_in_one_fold(homes, load):
    homes["owner"] = np.arange(ROWS) % 20
    validated = []
    for fold in range(3):
        data = load(homes, group="Owner", folds=3, fold=fold)
        train, val, test = (set(homes.owner[data.rows[split]]) for split in ("train", "val", "test"))
        assert sorted([*train, *val, *test]) == list(range(20))
        validated += val
    assert (sorted([*validated, *test]), "owner" in data.columns) == (list(range(20)), False)
    visits = pd.DataFrame({"area": 1, "city": "bern", "price": [1, 2], "owner": [min(train), 99]})
    assert prices(load(pd.concat([homes, visits]), data, group="owner"), "test") == prices(data, "test") | {2}


@pytest.mark.parametrize("style", ["%Y-%m-%d", "%d.%m.%Y", "%m/%d/%Y %H:%M", "%d %b %Y", "%Y%m%d"])
def test_the_latest_rows_test_and_those_before_them_validate(homes, load, style):
    days = np.random.default_rng(1).permutation(ROWS) // 2  # two rows a day, which must stay together
    data = load(
        homes.assign(sold=(pd.Timestamp("2023-12-20") + pd.to_timedelta(days, "D")).strftime(style)), time="sold"
    )
    found = [sorted(set(days[data.rows[split]])) for split in ("train", "val", "test")]
    assert (found, "sold" in data.columns) == ([[*range(21)], [*range(21, 25)], [*range(25, 30)]], False)


def test_a_code_matches_however_it_is_written(homes, load):
    trained = load(homes.assign(zip=["0150", "8001"] * (ROWS // 2)), features=["area"], categorical=["zip"])
    new = load(pd.DataFrame({"area": 1, "zip": [8001.0, 150.0, None]}), trained)
    assert arrays(new, "predict")[1].tolist() == [[2], [1], [0]]


def test_a_made_up_batch_has_the_types_and_widths_of_a_real_one(homes, load):
    data = load(homes)
    made_up, real = data.made_up_batch(), data.splits["train"].tensors[:2]
    assert [(part.dtype, part.shape[1]) for part in made_up] == [(part.dtype, part.shape[1]) for part in real]
    assert made_up[1].max() <= real[1].max()


def test_a_new_file_without_a_feature_is_refused(homes, load):
    with pytest.raises(UsageError, match="no column 'city', which the model was trained on"):
        load(homes.drop(columns="city"), load(homes))


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        ({}, {"target": "prize"}, "no column 'prize'.*Is it 'price'"),
        ({}, {"target": "city"}, "'city' holds text"),
        ({}, {"ignore": ["town"]}, "no column 'town', which data.ignore names"),
        ({}, {"features": ["price"]}, "is the target"),
        ({}, {"ignore": ["area", "city"]}, "No column is left"),
        ({}, {"val_fraction": 0.01}, "need two each"),
        ({}, {"decimal": "dot"}, "data.decimal=point"),
        ({}, {"encoding": "elvish"}, "unknown encoding"),
        ({}, {"task": "classification"}, "60 different values.*experiment=regression"),
        ({"price": "yes"}, {"task": "classification"}, "the same in every training row"),
        ({"sold": ["01/02/2024", "02/01/2024"] * 30}, {"time": "sold"}, "the day or the month"),
        ({"sold": "soon"}, {"time": "sold"}, "Line 2 has 'soon'"),
        ({"sold": 2024}, {"time": "sold"}, "gives 0, 0, 60 rows"),
        ({"owner": [1, None] * 30}, {"group": "owner"}, "Line 3 has no 'owner'"),
        ({}, {"time": "area", "folds": 3}, "later rows"),
        ({"price": 1}, {}, "the same in every training row"),
        ({"price": None}, {}, "0 rows have a value"),
    ],
)
def test_a_table_that_cannot_be_learnt_is_refused_with_its_cause(homes, load, change, options, cause):
    with pytest.raises(UsageError, match=cause):
        load(homes.assign(**change), **options)


@pytest.mark.parametrize(
    ("column", "cells", "options"),
    [
        ("PassengerId", [f"{row + 1}" for row in range(ROWS)], {}),
        ("customerID", [f"{row % 50:04}-X" for row in range(ROWS)], {}),
        ("SKU", [f"no {row}" for row in range(ROWS)], {}),
        ("Serial", [f"{row * 7:05}" for row in range(ROWS)], {"id": "serial"}),
    ],
)
def test_the_id_column_is_kept_as_written_and_is_no_feature(homes, load, column, cells, options):
    trained = load(homes.assign(**{column: cells}), **options)
    assert (list(trained.columns), trained.identifiers("predict")) == (["area", "city"], {column: cells})
    new = load(homes.assign(**{column: cells}).tail(2), trained, **options)
    assert new.identifiers("predict") == {column: cells[-2:]}
    assert load(homes, trained, **options).identifiers("predict") == {}


@pytest.mark.parametrize(
    ("cells", "classes", "numbers"),
    [
        (["Mild", "None", "Mild ", "?"], ["Mild", "None"], [0, 1, 0, -1]),
        (["10", "9", "9", "NA"], ["9", "10"], [1, 0, 0, -1]),
        (["NA", "EU", "NA", ""], ["EU", "NA"], [1, 0, 1, -1]),
        (["+", "-", "-", "?"], ["+", "-"], [0, 1, 1, -1]),
        (["Aa", "AA", "aa", ""], ["AA", "Aa", "aa"], [1, 0, 2, -1]),
        (["e\u0301", "\xe9", "x", ""], ["x", "\xe9"], [1, 1, 0, -1]),
        (["007", "7", "-1", ""], ["7", "007", "-1"], [1, 0, 2, -1]),
    ],
)
def test_a_target_of_words_or_codes_becomes_classes_as_written(homes, load, cells, classes, numbers):
    data = load(homes.assign(price=cells * (ROWS // 4)), task="classification")
    assert (data.model_args()["classes"], arrays(data, "predict")[2].tolist()) == (classes, numbers * (ROWS // 4))
    assert sum(len(data.splits[split]) for split in ("train", "val", "test")) == ROWS * 3 // 4
    with pytest.raises(UsageError, match="Line 2 has the class 'severe', which the model was not trained on"):
        load(homes.assign(price="severe"), data, task="classification")


def test_a_model_of_the_bundled_cars_reads_a_file(tmp_path):
    bundled = AutoMPG(None, "mpg")
    assert {name: len(rows) for name, rows in bundled.load().items()} == {"train": 274, "val": 59, "test": 59}
    (tmp_path / "car.csv").write_text(",".join(bundled.columns) + "\n" + ",".join("1234567"))
    new = AutoMPG(str(tmp_path / "car.csv"), "mpg")
    new.load_state_dict(bundled.state_dict())
    assert {name: len(rows) for name, rows in new.load().items()} == {"predict": 1}


@pytest.mark.filterwarnings("ignore")  # the stock Trainer's advice
@pytest.mark.parametrize(
    ("precision", "scale", "offset", "features"),
    [("32-true", 1, 1e9, None), ("bf16-mixed", 1, 1e9, ["area"]), ("64-true", 1e-6, 0, ["city"])],
)
def test_metrics_match_numpy_in_the_targets_units(homes, load, precision, scale, offset, features):
    data = load(homes.assign(price=homes.price * scale + offset), features=features, batch_size=4)
    model = Regression(**data.model_args(), hidden=8, dropout=0.1)
    trainer = pl.Trainer(accelerator="cpu", precision=precision, max_epochs=1, logger=False, enable_checkpointing=False)
    trainer.fit(model, data)
    metrics = trainer.test(model, data, verbose=False)[0]
    prediction = torch.cat(trainer.predict(model, data.test_dataloader())).numpy()
    target = arrays(data, "test")[2]
    error = prediction - target
    assert 0 < np.ptp(prediction) < np.ptp(target)  # not rounded to one value
    assert metrics["test/rmse"] == pytest.approx(np.sqrt(np.mean(error**2)), rel=1e-5)
    assert metrics["test/mae"] == pytest.approx(np.mean(np.abs(error)), rel=1e-5)
    assert metrics["test/r2"] == pytest.approx(1 - np.mean(error**2) / np.var(target), abs=1e-5)
