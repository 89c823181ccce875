"""What release 0.1.0 stored still opens, and what it offered is still there. data/released/write.py wrote the files."""

import inspect
import io
import json
import shutil
from copy import deepcopy
from pkgutil import resolve_name

import pandas as pd
import pytest
import torch
from harness import ROOT, assert_same, checkpoint, evaluate, metrics, train

import lockstep
from lockstep.config import settings
from lockstep.config.options import Request
from lockstep.run import resuming

RELEASED = ROOT / "tests" / "data" / "released"
CONFIGS = json.loads((RELEASED / "configs.json").read_text())
SIGNATURES = json.loads((RELEASED / "signatures.json").read_text())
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


@pytest.mark.parametrize(("run", "layout"), [*((run, ()) for run in RUNS), ("own", ("strategy=ddp",))])
def test_a_released_run_goes_on_as_it_did_in_the_release(run, layout, project):
    stored = checkpoint(project / run)
    if path := stored["lockstep"]["config"]["data"].get("path"):  # a run stores the full path, which write.py left out
        stored["lockstep"]["config"]["data"]["path"] = str(project / path)
        torch.save(stored, project / run / "checkpoints" / "last.ckpt")
    output = train(*expected(run)["resuming"], *layout, cwd=project).succeeds().output
    assert f"Resuming at step {stored['global_step']}" in output
    assert_same(checkpoint(project / run)["state_dict"], expected(run)["weights"])
    assert_has(metrics(project / run), expected(run)["resumed"])
    history = pd.read_csv(io.StringIO(expected(run)["history"]))
    pd.testing.assert_frame_equal(pd.read_csv(project / run / "metrics.csv")[history.columns], history, rtol=1e-6)
    assert len(json.loads((project / run / "run.json").read_text())) == 2


@pytest.mark.parametrize("command", CONFIGS)
def test_a_released_config_keeps_its_keys_and_its_runs_can_resume(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name, *overrides = command.split()
    released, today = CONFIGS[command], settings.resolve(Request(name, overrides).compose(check=False))
    assert settings.flatten(released).keys() - settings.flatten(today).keys() == set()
    if name == "train":
        released = deepcopy(released)
        settings.make_paths_absolute(released["data"])
        resuming.check_unchanged(released, today, released["data"]["shards"])


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_released_name_takes_the_calls_that_it_took(name):
    today = inspect.signature(resolve_name(name))
    kinds = {parameter.kind.name for parameter in today.parameters.values()}
    named = [(argument, kind, needed) for argument, kind, needed in SIGNATURES[name] if not kind.startswith("VAR")]
    in_order = [argument for argument, kind, _ in named if kind != "KEYWORD_ONLY"]
    assert {kind for _, kind, _ in SIGNATURES[name] if kind.startswith("VAR")} <= kinds
    assert list(today.bind(*in_order).arguments) == in_order
    assert {argument for argument, _, _ in named} <= today.parameters.keys()
    today.bind(**{argument: None for argument, _, _ in named})
    today.bind(**{argument: None for argument, _, needed in named if needed})


def test_the_released_attributes_are_there():
    module = lockstep.Module()
    assert (callable(module.make_optimizer), module.make_scheduler, module.plateau_monitor) == (True, None, "val/loss")
    assert lockstep.DataModule.collate is None
    assert issubclass(lockstep.UsageError, Exception)
    assert {name.split(".")[1] for name in SIGNATURES if name.count(".") == 1} <= set(lockstep.__all__)


@pytest.mark.parametrize(
    ("section", "key", "default", "other"),
    [
        ("model", "dropout", 0.2, 0.5),  # its class's
        ("data", "num_rows", None, 5),
        ("data", "split_seed", 0, 1),  # a base class's
        ("trainer", "sync_batchnorm", False, True),
        ("optimizer", "betas", [0.9, 0.999], [0.5, 0.999]),
    ],
)
def test_a_key_that_the_run_lacks_may_have_its_default_and_no_other_value(section, key, default, other, monkeypatch):
    monkeypatch.syspath_prepend(RELEASED)
    before = checkpoint(RELEASED / "own")["lockstep"]["config"]
    before[section].pop(key, None)
    resuming.check_unchanged(before, before | {section: before[section] | {key: default}}, 2)
    with pytest.raises(lockstep.UsageError, match=f"{section}.{key}"):
        resuming.check_unchanged(before, before | {section: before[section] | {key: other}}, 2)


@pytest.mark.parametrize("shards", [None, "auto", 4])
def test_a_run_with_pinned_shards_resumes_unpinned_and_with_other_checks(shards):
    before = CONFIGS["train experiment=faster_rcnn"]
    now = before | {"data": before["data"] | {"shards": shards}, "strict": True, "rehearse": False}
    resuming.check_unchanged(before, now, 4)
    with pytest.raises(lockstep.UsageError, match=r"data\.shards"):
        resuming.check_unchanged(before, before | {"data": before["data"] | {"shards": 2}}, 4)
