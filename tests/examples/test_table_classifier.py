"""The table classifier's metrics and predictions, against NumPy."""

import numpy as np
import pandas as pd
import pytest
from harness import evaluate, metrics, train


def auroc(scores, is_positive):
    """The chance that a positive row outranks a negative one."""
    lead = scores[is_positive][:, None] - scores[~is_positive]
    return np.mean((lead > 0) + (lead == 0) / 2)


def patients(rows, seed):
    random = np.random.default_rng(seed)
    pulse = random.normal(size=rows).round(3)
    finding = np.array(["None", "Mild", "Severe"])[np.digitize(pulse + random.normal(0, 0.5, rows), [-0.5, 0.5])]
    return pd.DataFrame({"PatientID": [f"P{row:04}" for row in range(rows)], "pulse": pulse, "finding": finding})


@pytest.mark.slow
def test_a_new_file_gets_ids_names_and_probabilities_that_give_the_reported_metrics(tmp_path):
    patients(300, 0).to_csv(tmp_path / "old.csv", index=False)
    new = patients(90, 1).query("finding != 'Mild'")  # a class that is absent must not count as an AUROC of 0
    new.to_csv(tmp_path / "new.csv", index=False)
    options = "data=table", "data.path=old.csv", "data.target=finding", "trainer.max_epochs=8", "output_dir=run"
    train("experiment=table_classifier", *options, cwd=tmp_path).succeeds()
    options = "ckpt_path=run/checkpoints/best.ckpt", "data.path=new.csv", "strategy=dp", "trainer.gpus=2"
    assert "Warning" not in evaluate(*options, "output_dir=eval", cwd=tmp_path).succeeds().output

    found = pd.read_csv(tmp_path / "eval/predictions.csv", keep_default_na=False)
    classes, true = ["Mild", "None", "Severe"], new.finding.to_numpy()
    chances = found[[f"p({name})" for name in classes]].to_numpy()
    assert found.PatientID.tolist() == new.PatientID.tolist()
    assert found.prediction.tolist() == [classes[at] for at in chances.argmax(1)]
    np.testing.assert_allclose(chances.sum(1), 1)
    expected = sum(np.mean(true == classes[at]) * auroc(chances[:, at], true == classes[at]) for at in (1, 2))
    values = metrics(tmp_path / "eval")
    assert 0.9 < values["test/auroc"] == pytest.approx(expected, abs=1e-6)
    assert values["test/accuracy"] == pytest.approx(np.mean(found.prediction.to_numpy() == true))
