"""The regression experiment reaches its figures on real tables, and its checkpoint predicts a new file."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

pytestmark = pytest.mark.slow


def run(script, folder, *options):
    command = [sys.executable, Path(__file__).parents[2] / script, f"output_dir={folder}", *options]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads((folder / "metrics.json").read_text())


def shared(name):
    if "LOCKSTEP_TEST_DATA" not in os.environ:
        pytest.skip("LOCKSTEP_TEST_DATA does not name the folder of real data sets")
    return Path(os.environ["LOCKSTEP_TEST_DATA"]).resolve() / name


@pytest.mark.parametrize(
    ("file", "target", "r2"),
    [("auto_mpg/auto-mpg.csv", "mpg", 0.78), ("wine_quality/winequality-white.csv", "quality", 0.38)],
)
def test_the_defaults_fit_a_real_table(tmp_path, file, target, r2):
    options = "experiment=regression", "data=table", f"data.path={shared(file)}", f"data.target={target}"
    assert run("train.py", tmp_path / "run", *options)["test/r2"] >= r2


def test_a_model_of_the_bundled_cars_predicts_each_row_of_a_german_file(tmp_path):
    assert run("train.py", tmp_path / "run", "experiment=regression")["test/r2"] >= 0.78
    cars = pd.DataFrame(
        [
            [None, 1, 75, 12.5, 4200, 170, 350, 8],
            [35, 3, 81, 16.5, 2000, None, 90, 4],
            [14, 1, 71, 11, 4300, 180, 380, 8],
        ],
        columns=["MPG", "Origin", "Model Year", "Acceleration", "Weight", "Horsepower", "Displacement", "Cylinders"],
    )
    path = tmp_path / "neue Wägen.csv"
    cars.to_csv(path, sep=";", decimal=",", encoding="utf-16", index=False)
    metrics = run("eval.py", tmp_path / "eval", f"ckpt_path={tmp_path}/run/checkpoints/best.ckpt", f"data.path={path}")
    prediction = pd.read_csv(tmp_path / "eval/predictions.csv").prediction.to_numpy()
    np.testing.assert_allclose(prediction, [15, 35, 14], atol=5)
    assert metrics["test/samples"] == 2
    assert metrics["test/rmse"] == pytest.approx(np.sqrt(np.mean((prediction[1:] - [35, 14]) ** 2)), rel=1e-4)
