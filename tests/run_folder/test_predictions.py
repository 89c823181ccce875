"""The columns of predictions.csv."""

import csv

import pytest
import torch

from lockstep import UsageError
from lockstep.run_folder import predictions


@pytest.fixture
def written(tmp_path):
    def written(*arguments):
        predictions.write(tmp_path, *arguments)
        return list(csv.reader((tmp_path / "predictions.csv").read_text().splitlines()))

    return written


def test_a_dict_keeps_its_names(written):
    batch = {"file": ["a.png"], "label": torch.tensor([3]), "confidence": torch.tensor([0.5])}
    assert written([batch]) == [["index", "file", "label", "confidence"], ["0", "a.png", "3", "0.5"]]


@pytest.mark.parametrize(
    ("batch", "header"), [([7], []), (([7], [1]), ["1"]), ({"spread": [1], "prediction": [7]}, ["spread"])]
)
def test_the_prediction_follows_the_index(written, batch, header):
    first, second = written([batch])
    assert (first, second[:2]) == (["index", "prediction", *header], ["0", "7"])


def test_identifiers_come_last_stay_text_and_replace_no_column(written):
    identifiers = {"file": ["=a.png", "b.png", "not predicted"], "index": ["007", "008", "009"]}
    assert written([torch.tensor([5]), torch.tensor([6])], identifiers) == [
        ["index", "prediction", "file", "input index"],
        ["0", "5", "'=a.png", "007"],
        ["1", "6", "b.png", "008"],
    ]


def test_fields_that_do_not_line_up_are_named(written):
    with pytest.raises(UsageError, match="'label' has 2, 'loss' has 1"):
        written([{"label": [1, 2], "loss": torch.tensor(0.5)}])


def test_a_class_comes_back_as_it_is_spelt_and_a_formula_stays_text(written):
    classes, formulas = ["-1", "007", "+", "-", "-1.5e3", "+/-"], ["-1+A1", "+SUM(1)", "=1", "@x", "-A1", "\t=1"]
    assert [row[1] for row in written([classes + formulas])[1:]] == classes + [f"'{text}" for text in formulas]


def test_the_true_value_stands_beside_a_single_prediction(written):
    batch = {"prediction": ["a"], "confidence": [1]}
    assert written([batch], {}, ["b"]) == [["index", "prediction", "target", "confidence"], ["0", "a", "b", "1"]]
    assert written([torch.zeros(1, 3)], {}, [7])[0] == ["index", "prediction"]
