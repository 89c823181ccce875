"""train.py and eval.py, as users run them."""

import csv
import json
import os
import shutil
import subprocess
import sys
import tomllib

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from harness import ROOT, assert_same, checkpoint, evaluate, metrics, train
from PIL import Image
from subjects import TOY, Points, Toy, layout

from lockstep.run import cli
from lockstep.run_folder import predictions


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Its best epoch is not its last: the error is to be as large as possible."""
    folder = tmp_path_factory.mktemp("run")
    train(*TOY, "monitor.mode=max", f"output_dir={folder}").succeeds()
    return folder


def predicted(weights, points):
    model = Toy().double().eval()
    model.load_state_dict(weights)
    return model.net(points.x.double()).detach()


def test_the_headline_command_leaves_the_whole_run_folder_and_fits_one_screen(tmp_path):
    job = train("strategy=dp", "trainer.gpus=2", "trainer.max_epochs=1", cwd=tmp_path).succeeds()
    assert "NO GPU FOUND: running 2 CPU replicas" in job.output
    assert "left" in job.output
    assert "Warning" not in job.output
    assert job.output.count("\n") < 24
    (folder,) = tmp_path.glob("outputs/denoiser/*")
    assert set(metrics(folder)) == {
        f"{stage}/{name}" for stage in ("val", "test") for name in ("loss", "psnr", "samples")
    }
    assert yaml.safe_load((folder / "config.yaml").read_text()) == checkpoint(folder, "best")["lockstep"]["config"]
    assert {"train/loss", "val/psnr"} <= set(pd.read_csv(folder / "metrics.csv"))
    assert all(key.startswith("net.") for key in checkpoint(folder)["state_dict"])
    for name in ("curves", "val_samples", "test_samples"):
        assert np.asarray(Image.open(folder / f"{name}.png")).std() > 10


def test_the_reported_metrics_are_those_of_the_best_checkpoint_and_not_the_last(run):
    best = checkpoint(run, "best")
    assert best["global_step"] < checkpoint(run)["global_step"]
    for stage, points in (("val", Points(16, 1)), ("test", Points(9, 2))):
        rmse = (predicted(best["state_dict"], points) - points.y).square().mean().sqrt().item()
        assert metrics(run)[f"{stage}/rmse"] == pytest.approx(rmse, abs=1e-12)
        assert metrics(run)[f"{stage}/samples"] == len(points)


@pytest.mark.parametrize("name", ["single1", "dp2", "ddp3"])
def test_eval_needs_only_the_checkpoint_and_predicts_each_sample_in_order(name, run, tmp_path):
    evaluate(
        f"ckpt_path={run}/checkpoints/best.ckpt", "trust=[subjects]", *layout(name), f"output_dir={tmp_path}"
    ).succeeds()
    assert metrics(tmp_path) == pytest.approx(metrics(run), abs=1e-12)
    table = pd.read_csv(tmp_path / "predictions.csv")
    assert table["index"].tolist() == list(range(9))
    expected = predicted(checkpoint(run, "best")["state_dict"], Points(9, 2))
    assert table["prediction"].tolist() == pytest.approx(expected.tolist(), abs=1e-12)


def test_pictures_go_to_an_array_and_text_stays_text(tmp_path):
    pictures, labels = torch.rand(3, 1, 8, 8), ["=1+1", "cat", "@x"]
    predictions.write(tmp_path, [{"prediction": pictures[a:b], "label": labels[a:b]} for a, b in ((0, 2), (2, 3))])
    assert np.array_equal(np.load(tmp_path / "predictions.npy"), pictures.numpy())
    rows = list(csv.reader((tmp_path / "predictions.csv").read_text().splitlines()))
    assert rows[:2] == [["index", "prediction", "label"], ["0", "predictions.npy[0]", "'=1+1"]]


def test_ckpt_path_starts_a_new_run_from_its_weights(run, tmp_path):
    options = ("optimizer=sgd", "optimizer.lr=1e-30", "trainer.max_epochs=1", "seed=5", *layout("ddp2"))
    train(*TOY, *options, f"ckpt_path={run}/checkpoints/best.ckpt", f"output_dir={tmp_path}").succeeds()
    assert checkpoint(tmp_path)["global_step"] == 4
    assert_same(
        checkpoint(tmp_path)["state_dict"]["net.0.weight"], checkpoint(run, "best")["state_dict"]["net.0.weight"], 0
    )


@pytest.mark.parametrize(
    "stop", ["trainer.max_steps=2", "trainer.check_val_every_n_epoch=5", "trainer.max_time=00:00:00:01"]
)
def test_however_training_stops_it_validates_and_writes_both_checkpoints(stop, tmp_path):
    train(*TOY, *layout("ddp2"), stop, f"output_dir={tmp_path}", FAULT="sleep1.1 train 1 0").succeeds()
    assert checkpoint(tmp_path, "best")["global_step"] == checkpoint(tmp_path)["global_step"] > 0
    assert metrics(tmp_path).keys() == {"val/rmse", "val/samples", "test/rmse", "test/samples"}


@pytest.mark.parametrize(("missing", "left"), [("test", "val"), ("val", "test")])
def test_data_without_a_split_has_no_metrics_for_it(missing, left, tmp_path):
    train(*TOY, f"+data.{missing}=0", f"output_dir={tmp_path}").succeeds()
    assert metrics(tmp_path).keys() == {f"{left}/rmse", f"{left}/samples"}


def test_seed_zero_is_a_seed_and_runs_started_together_get_their_own_folders(tmp_path):
    for job in [train(*TOY, f"seed={seed}", cwd=tmp_path) for seed in (0, 0, 1)]:
        job.succeeds()
    scores = [metrics(folder)["val/rmse"] for folder in tmp_path.glob("outputs/*/*")]
    assert (len(scores), len(set(scores))) == (3, 2)


@pytest.mark.parametrize(
    "options",
    [
        ("optimizer=sgd", "scheduler=cosine", "trainer.precision=bf16-mixed", "debug=fdr"),
        ("optimizer=adam", "scheduler=plateau", "trainer.precision=16-mixed", "callbacks=none", "debug=default"),
        ("trainer.precision=bf16-mixed", "trainer.gradient_clip_val=1", "debug=overfit", "trainer.max_epochs=2"),
        ("debug=profiler", "trainer.precision=16-mixed", "trainer.gradient_clip_val=1", "strategy=dp"),
    ],
)
@pytest.mark.slow
def test_the_config_groups_combine(options, tmp_path):
    train("experiment=classifier", "trainer.gpus=2", *options, f"output_dir={tmp_path}").succeeds()
    assert metrics(tmp_path)["test/loss"] < 2.6


@pytest.mark.parametrize(
    ("name", "profiler", "row", "traces"),
    [
        ("dp2", "debug=profiler", "training_step", 1),
        pytest.param("ddp2", "debug=profiler", "training_step", 2, marks=pytest.mark.slow),
        ("single1", "+trainer.profiler=simple", "run_training_batch", 0),
    ],
)
def test_a_profiler_prints_its_table_and_writes_a_trace_for_each_rank(name, profiler, row, traces, tmp_path):
    job = train(*TOY, "+data.train=70", *layout(name), profiler, f"output_dir={tmp_path}").succeeds()
    assert job.output.count("FIT Profiler Report") == 1
    assert row in job.output
    found = [json.loads(file.read_text()) for file in tmp_path.glob("profile/*training_step*.json")]
    assert [any(each["name"] == "aten::tanh" for each in trace["traceEvents"]) for trace in found] == [True] * traces


def test_the_version_is_the_projects(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["lockstep", "--version"])
    assert cli.main() == 0
    assert (
        capsys.readouterr().out
        == f"lockstep {tomllib.loads((ROOT / 'pyproject.toml').read_text())['project']['version']}\n"
    )


@pytest.mark.slow
def test_fsdp_trains_what_one_device_does_and_is_given_its_blocks(run, tmp_path):
    options = (*TOY, "monitor.mode=max", *layout("fsdp3"))
    train(*options, "fsdp.blocks=[Linear]", f"output_dir={tmp_path}").succeeds()
    assert_same(checkpoint(tmp_path)["state_dict"], checkpoint(run)["state_dict"])
    train(*options, "fsdp.blocks=[Absent]").refuses("Absent")


def test_a_plain_lightning_module_works_as_the_model(tmp_path):
    options = ("model._target_=faults.c_checkpoint_hang.Regressor", "data._target_=subjects.Lines", *layout("ddp2"))
    train(*options, "monitor.key=val_rmse", "monitor.mode=min", f"output_dir={tmp_path}").succeeds()
    assert metrics(tmp_path)["val_rmse"] == pytest.approx(pd.read_csv(tmp_path / "metrics.csv")["val_rmse"].min())


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_compile_changes_neither_the_keys_nor_the_result(tmp_path):
    options = ("experiment=classifier", "trainer.precision=64-true", "trainer.max_steps=5", *layout("dp2"))
    train(*options, f"output_dir={tmp_path}/eager").succeeds()
    job = train(*options, "compile=true", f"output_dir={tmp_path}/compiled", TORCHINDUCTOR_CACHE_DIR=f"{tmp_path}/code")
    job.wait(800).succeeds()
    assert list(tmp_path.glob("code/*/*.py"))
    assert_same(checkpoint(tmp_path / "compiled")["state_dict"], checkpoint(tmp_path / "eager")["state_dict"])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["strategy=deepspeed"], ["deepspeed", "ddp, dp"]),
        (["trainer.max_epoch=3"], ["Did you mean trainer.max_epochs"]),
        (["+model.depth=3"], ["model.depth", "channels"]),
        (["model.channels=many"], ["model.channels=many"]),
        (["+trainer.speed=3"], ["speed"]),
        (["+optimizer.nesterov=true"], ["nesterov"]),
        (["model._target_=no.Such"], ["no.Such"]),
        (["data.batch_size=0"], ["data.batch_size=0"]),
        (["optimizer.lr=1e-3,3e-3"], ["-m"]),
        (["trainer.precision=8"], ["bf16-mixed"]),
        (["trainer.max_time=soon"], ["soon"]),
        (["strategy=single", "trainer.gpus=2"], ["strategy=dp"]),
        (["trainer.accelerator=gpu"], ["no GPU"]),
        (["monitor.key=val/f1", "trainer.gpus=2"], ["val/f1", "val/psnr"]),
        (["+callbacks.checkpoints.dirpath=elsewhere"], ["output_dir"]),
        (["callbacks.checkpoints.every_seconds=often"], ["a number from 0"]),
        (["ckpt_path=absent.ckpt"], ["absent.ckpt"]),
        (["resume=true"], ["output_dir"]),
        (["data=table"], ["data.path"]),
        (["epochs"], ["KEY=VALUE"]),
    ],
)
def test_bad_input_gets_a_short_error_and_leaves_no_run(options, words, tmp_path):
    train(*options, cwd=tmp_path).refuses(*words)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.slow
def test_eval_draws_as_many_samples_as_the_training_unless_told_otherwise(tmp_path):
    train("experiment=classifier", "trainer.max_steps=1", "output_dir=run", cwd=tmp_path).succeeds()
    for name, options in {"same": (), "more": ("callbacks.pictures.rows=64",)}.items():
        evaluate("ckpt_path=run/checkpoints/best.ckpt", f"output_dir={name}", *options, cwd=tmp_path).succeeds()
    run, same, more = (Image.open(tmp_path / name / "test_samples.png").height for name in ("run", "same", "more"))
    assert (same, more) == (run, 2 * run)


@pytest.mark.parametrize("command", [train, evaluate])
def test_a_folder_that_holds_a_run_is_not_overwritten(command, run):
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    command(f"ckpt_path={run}/checkpoints/best.ckpt", f"output_dir={run}").refuses("already holds a run")
    assert before == {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


@pytest.mark.parametrize("command", [train, evaluate])
def test_a_truncated_checkpoint_is_named(command, run, tmp_path):
    (tmp_path / "cut.ckpt").write_bytes((run / "checkpoints" / "best.ckpt").read_bytes()[:3000])
    command(f"ckpt_path={tmp_path}/cut.ckpt").refuses("cut.ckpt", "cut short")


@pytest.mark.parametrize("arguments", [["--help"], ["--cfg", "job"], ["trainer.gpu=2"], ["data.batch_size=0"]])
def test_help_and_typos_are_answered_before_torch_is_imported(arguments):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", ROOT / "train.py", *arguments], capture_output=True, text=True
    )
    assert "hydra" in done.stderr
    assert "torch" not in done.stderr
    assert ("max_epochs" in done.stdout) == (done.returncode == 0) == arguments[0].startswith("--")


def test_values_that_hydra_cannot_parse_are_quoted_and_another_data_keeps_the_experiments_values():
    arguments = [
        "experiment=regression",
        "data=table",
        "data.path=Häuser=1.csv",
        "data.target=price (USD)",
        "-c",
        "job",
    ]
    data = yaml.safe_load(subprocess.check_output([sys.executable, ROOT / "train.py", *arguments]))["data"]
    assert (data["path"], data["target"], data["batch_size"]) == ("Häuser=1.csv", "price (USD)", 128)


@pytest.mark.slow
def test_a_run_records_its_origin_and_no_secret(tmp_path):
    secret, git = "hunter2-hunter2", ["git", "-c", "user.name=Test", "-c", "user.email=test@example.org"]
    (tmp_path / "configs").mkdir()
    (tmp_path / "notes.py").write_text("old = 1\n")
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Start"]):
        subprocess.run([*git, *command], cwd=tmp_path, check=True)
    (tmp_path / "notes.py").write_text(f"new = '{secret}'\n")
    (tmp_path / "train.py").write_text((ROOT / "train.py").read_text())
    (tmp_path / "mine.py").write_text(
        "from lockstep_examples.models.denoiser import Denoiser\n"
        "class Model(Denoiser):\n"
        "    def __init__(self, note, typed, url, api_key, password='pear-in-code'):\n"
        "        super().__init__()\n"
        "        self.save_hyperparameters()\n"
    )
    options = ["model._target_=mine.Model", "+model.note=${oc.env:MY_API_TOKEN}", f"+model.typed={secret}"]
    options += ["+model.url=redis://:pear-in-url@host?token=pear-in-query", "+model.api_key=pear-by-name"]
    options += ["logger=[tensorboard,wandb]", "debug=fdr"]
    environment = {**os.environ, "MY_API_TOKEN": secret}
    subprocess.run([sys.executable, "train.py", *options, "output_dir=run"], cwd=tmp_path, env=environment, check=True)
    (start,) = json.loads((tmp_path / "run" / "run.json").read_text())
    assert start["git_commit"] == subprocess.check_output([*git, "rev-parse", "HEAD"], cwd=tmp_path, text=True).strip()
    assert b"pear-in-code" in subprocess.check_output([*git, "show", f"{start['git_snapshot']}:mine.py"], cwd=tmp_path)
    assert start["command"].startswith("python train.py")
    assert start["packages"]["torch"] == torch.__version__.split("+")[0]
    assert start["hardware"]["cores"] > 0
    stored = {path: path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()}
    assert not [path for path, content in stored.items() if secret.encode() in content or b"pear-" in content]
