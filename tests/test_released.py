"""What release 0.1.0 stored still opens. data/released/write.py wrote the files."""

import copy
import io
import json
import shutil

import pandas as pd
import pytest
import torch
from harness import ROOT, assert_same, checkpoint, evaluate, metrics, train

import lockstep
from lockstep.run import same_settings
from lockstep.run_folder import migration

RELEASED = ROOT / "tests" / "data" / "released"
RUNS = ["classifier", "cars", "table", "own"]  # the first two are finished, the others stopped in mid-epoch


@pytest.fixture
def project(tmp_path):
    return shutil.copytree(RELEASED, tmp_path / "project").resolve()


def expected(run):
    return torch.load(RELEASED / f"{run}.expected.pt", weights_only=True)


def assert_has(actual, released):
    assert {key: actual.get(key) for key in released} == pytest.approx(released, rel=1e-6)


@pytest.mark.parametrize("run", RUNS)
def test_a_released_checkpoint_gives_the_released_metrics_and_predictions(run, project):
    evaluate(*expected(run)["evaluating"], "output_dir=eval", cwd=project).succeeds()
    assert_has(metrics(project / "eval"), expected(run)["evaluated"])
    predictions = pd.read_csv(project / "eval" / "predictions.csv")
    assert predictions["prediction"].tolist() == pytest.approx(expected(run)["predictions"], rel=1e-9)
    assert predictions["index"].tolist() == list(range(len(predictions)))


def resumed(run, project, *options):
    stored = checkpoint(project / run)
    if path := stored["lockstep"]["config"]["data"].get("path"):  # a run stores the full path, which write.py left out
        stored["lockstep"]["config"]["data"]["path"] = str(project / path)
        torch.save(stored, project / run / "checkpoints" / "last.ckpt")
    output = train(*expected(run)["resuming"], *options, cwd=project).succeeds().output
    assert f"Resuming at step {stored['global_step']}" in output
    assert len(json.loads((project / run / "run.json").read_text())) == 2
    return stored


@pytest.mark.parametrize("run", RUNS[1:])
@pytest.mark.slow
def test_a_released_run_with_pinned_shards_and_dropout_goes_on_alike_on_any_layout(run, project, tmp_path):
    """Its masks were drawn by shard, so from here on they are others than in the release."""
    other = shutil.copytree(project, tmp_path / "other")
    before = pd.read_csv(project / run / "metrics.csv")
    stored = resumed(run, project)
    resumed(run, other, "strategy=ddp", "trainer.gpus=2")
    assert_same(checkpoint(project / run)["state_dict"], checkpoint(other / run)["state_dict"])
    after, kept = checkpoint(project / run)["lockstep"], stored["lockstep"]["history_rows"]
    assert (after["shards"], after["config"]["trainer"]["sync_batchnorm"]) == (stored["lockstep"]["shards"], False)
    history = pd.read_csv(project / run / "metrics.csv")
    pd.testing.assert_frame_equal(history[before.columns][:kept], before[:kept], check_dtype=False)
    assert history["step"].max() == pd.read_csv(io.StringIO(expected(run)["history"]))["step"].max()


def test_a_released_run_on_one_shard_goes_on_as_it_did_in_the_release(project):
    resumed(run := "classifier", project)
    assert checkpoint(project / run)["lockstep"]["config"]["trainer"]["sync_batchnorm"]
    assert_same(checkpoint(project / run)["state_dict"], expected(run)["weights"])
    assert_has(metrics(project / run), expected(run)["resumed"])
    history = pd.read_csv(io.StringIO(expected(run)["history"]))
    written = pd.read_csv(project / run / "metrics.csv")
    written = written[written["train/lr"].isna()].reset_index()  # the release had no rows with the rate and the speed
    pd.testing.assert_frame_equal(written[history.columns], history, rtol=1e-6)


@pytest.mark.parametrize(
    ("section", "key", "default", "other"),
    [
        ("model", "dropout", 0.2, 0.5),  # its class's
        ("data", "num_rows", None, 5),
        ("data", "split_seed", 0, 1),  # a base class's
        ("trainer", "gradient_clip_algorithm", None, "value"),
        ("optimizer", "betas", [0.9, 0.999], [0.5, 0.999]),
    ],
)
def test_a_key_that_the_run_lacks_may_have_its_default_and_no_other_value(section, key, default, other, monkeypatch):
    monkeypatch.syspath_prepend(RELEASED)
    before = checkpoint(RELEASED / "own")["lockstep"]["config"]
    before[section].pop(key, None)
    same_settings.check("run", before, before | {section: before[section] | {key: default}}, 2)
    with pytest.raises(lockstep.UsageError, match=f"{section}.{key}"):
        same_settings.check("run", before, before | {section: before[section] | {key: other}}, 2)


@pytest.mark.parametrize("shards", [None, "auto", 4])
def test_a_run_with_pinned_shards_resumes_unpinned_and_with_other_checks(shards):
    before = checkpoint(RELEASED / "cars")["lockstep"]["config"]
    now = before | {"data": before["data"] | {"shards": shards}, "strict": True, "rehearse": False}
    same_settings.check("run", before, now, 4)
    with pytest.raises(lockstep.UsageError, match=r"data\.shards"):
        same_settings.check("run", before, before | {"data": before["data"] | {"shards": 2}}, 4)


@pytest.mark.slow
def test_a_picture_run_from_before_the_crop_resumes_with_its_own_recipe(tmp_path):
    command = ("experiment=image_classifier", "trainer.limit_train_batches=2", "scheduler=none", "resume=true")
    earlier = ("~data.crop", "~model.label_smoothing", "data.transforms=[]")
    train(*command, *earlier, "trainer.max_epochs=1", f"output_dir={tmp_path}").succeeds()
    train(*command, "trainer.max_epochs=2", f"output_dir={tmp_path}").succeeds()
    config = checkpoint(tmp_path)["lockstep"]["config"]
    assert ("crop" in config["data"], "label_smoothing" in config["model"], config["data"]["transforms"]) == (
        False,
        False,
        [],
    )


@pytest.mark.parametrize(("target", "is_migrated"), [("image_folder.ImageFolder", True), ("digits.Digits", False)])
def test_only_the_picture_folders_crop_is_migrated(target, is_migrated):
    before = {"model": {}, "data": {"_target_": f"lockstep_examples.data.{target}"}}
    now = {"model": {"label_smoothing": 0.1}, "data": before["data"] | {"crop": 3}}
    expected = {"model": {}, "data": before["data"] | {"transforms": None}} if is_migrated else copy.deepcopy(now)
    migration.keep_earlier_defaults(before, now)
    assert now == expected
