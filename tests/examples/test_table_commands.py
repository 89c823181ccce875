"""The table experiments reach their figures on real tables, and their checkpoints predict new files."""

import numpy as np
import pandas as pd
import pytest
from harness import evaluate, metrics, train

from lockstep.run.loading import load_data

pytestmark = pytest.mark.slow


def fitted(folder, path, target):
    options = "data=table", f"data.path={path}", f"data.target={target}", f"output_dir={folder}"
    train("experiment=regression", *options).succeeds()
    return metrics(folder)["test/r2"]


def test_the_defaults_fit_a_real_table(tmp_path, real_data):
    assert fitted(tmp_path, real_data / "auto_mpg/auto-mpg.csv", "mpg") >= 0.78


def test_on_a_real_table_with_copies_the_defaults_beat_least_squares_on_wines_that_are_new(tmp_path, real_data):
    path = real_data / "wine_quality/winequality-white.csv"
    r2 = fitted(tmp_path, path, "quality")
    data = load_data(tmp_path / "checkpoints" / "best.ckpt")
    data.setup("fit")
    wines = pd.read_csv(path, sep=";").assign(one=1.0)
    trained, tested = (wines.iloc[data.rows[name]] for name in ("train", "test"))
    assert (wines.duplicated().sum(), len(trained.merge(tested))) == (937, 0)
    weights = np.linalg.lstsq(trained.drop(columns="quality"), trained.quality)[0]
    errors = tested.drop(columns="quality") @ weights - tested.quality
    assert r2 >= 1 - (errors**2).mean() / tested.quality.var(ddof=0) + 0.04


def test_a_model_of_the_bundled_cars_predicts_each_row_of_a_german_file(tmp_path):
    train("experiment=regression", "output_dir=run", cwd=tmp_path).succeeds()
    assert metrics(tmp_path / "run")["test/r2"] >= 0.78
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
    evaluate("ckpt_path=run/checkpoints/best.ckpt", f"data.path={path}", "output_dir=eval", cwd=tmp_path).succeeds()
    prediction = pd.read_csv(tmp_path / "eval/predictions.csv").prediction.to_numpy()
    np.testing.assert_allclose(prediction, [15, 35, 14], atol=5)
    values = metrics(tmp_path / "eval")
    assert values["test/samples"] == 2
    assert values["test/rmse"] == pytest.approx(np.sqrt(np.mean((prediction[1:] - [35, 14]) ** 2)), rel=1e-4)
