import os
import shlex
import sys

import numpy as np
import pandas as pd
import pytest
from harness import assert_same, checkpoint, metrics, train
from PIL import Image
from subjects import TOY, layout

from lockstep import UsageError
from lockstep.config import command_line, settings
from lockstep.config.request import Request
from lockstep.launch import topology
from lockstep.run.sweeps import summary
from lockstep.run.sweeps.conducting import print_closing
from lockstep.run.sweeps.slots import share_machine
from lockstep.run.sweeps.space import Space


@pytest.mark.slow
def test_a_sweep_under_ddp_gives_each_trial_its_own_settings_and_goes_on_after_a_failure(tmp_path):
    sweep = (
        "-m",
        *TOY,
        *layout("ddp2"),
        "optimizer=sgd",
        "optimizer.lr=1e200,0.01,0.1",
        "seed=1,2",
        "output_dir=sweep",
    )
    job = train(*sweep, cwd=tmp_path).wait()
    assert job.status == 1, job.output
    assert [path.name for path in tmp_path.iterdir()] == ["sweep"]
    trials = pd.read_csv(tmp_path / "sweep" / "trials.csv")
    assert trials["status"].tolist() == ["diverged"] * 2 + ["finished"] * 4

    train(*TOY, "optimizer=sgd", "optimizer.lr=0.1", "seed=2", f"output_dir={tmp_path}/alone").succeeds()
    last = tmp_path / "sweep" / "optimizer.lr-0.1_seed-2"
    assert_same(checkpoint(last)["state_dict"], checkpoint(tmp_path / "alone")["state_dict"])

    table = pd.read_csv(tmp_path / "sweep" / "summary.csv").set_index("optimizer.lr")
    scores = [metrics(tmp_path / "sweep" / f"optimizer.lr-0.1_seed-{seed}")["val/rmse"] for seed in (1, 2)]
    assert table.loc[0.1, ["val/rmse_mean", "val/rmse_std"]].tolist() == pytest.approx(
        [np.mean(scores), np.std(scores, ddof=1)]
    )
    assert table.loc[1e200, ["rank", "finished"]].tolist() == [3, 0]
    assert "±" in job.output
    assert np.asarray(Image.open(tmp_path / "sweep" / "summary.png")).std() > 10

    train(*sweep, cwd=tmp_path).refuses("resume=true")
    written = (last / "checkpoints" / "last.ckpt").stat().st_mtime_ns
    assert train(*sweep, "resume=true", cwd=tmp_path).wait().output.count("This run is finished") == 4
    assert (last / "checkpoints" / "last.ckpt").stat().st_mtime_ns == written


def test_a_signal_stops_the_whole_sweep(tmp_path):
    job = train("-m", *TOY, "seed=1,2", f"output_dir={tmp_path}", FAULT="SIGTERM train 2 0").wait()
    assert job.status == 143
    assert job.output.count("resume=true") == 1
    assert not (tmp_path / "seed-2").exists()


def test_a_mistake_in_the_last_trial_shows_before_the_first_runs(tmp_path):
    train("-m", *TOY, "data.batch_size=7,0", f"output_dir={tmp_path}").refuses("data.batch_size=0")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("values", [["seed=range(1000000000)"], ["seed=range(200)", "data.split_seed=range(200)"]])
def test_a_grid_too_large_to_finish_is_refused(values):
    train("-m", *values).refuses("10,000")


def test_settings_are_ranked_by_validation_and_never_by_test_and_stay_text(tmp_path):
    trials = [
        summary.Trial(
            name, {"note": name}, "finished", {"val/accuracy": val, "test/accuracy": test}, "val/accuracy", "max"
        )
        for name, val, test in (("lucky", 0.8, 0.99), ("=best()", 0.9, 0.5))
    ]
    summary.write(tmp_path, trials)
    assert pd.read_csv(tmp_path / "summary.csv")["note"].tolist() == ["'=best()", "lucky"]


def test_folds_and_split_seeds_are_averaged_like_seeds_and_never_ranked(tmp_path):
    scores = {("a", "0", "0"): 1.0, ("a", "1", "0"): 9.0, ("b", "0", "0"): 3.0, ("b", "0", "1"): 5.0}
    trials = [
        summary.Trial(
            "",
            dict(zip(("model", "data.fold", "data.split_seed"), key, strict=True)),
            "finished",
            {"val/loss": score},
            "val/loss",
            "min",
        )
        for key, score in scores.items()
    ]
    summary.write(tmp_path, trials)
    table = pd.read_csv(tmp_path / "summary.csv")
    assert table[["model", "trials", "val/loss_mean"]].values.tolist() == [["b", 2, 4.0], ["a", 2, 5.0]]


@pytest.mark.slow
def test_trials_side_by_side_overlap_and_the_printed_command_repeats_the_best(tmp_path):
    (tmp_path / "configs" / "hparams_search").mkdir(parents=True)
    (tmp_path / "configs" / "hparams_search" / "grid.yaml").write_text(
        "# @package _global_\nseed: 3\nhydra:\n  sweeper:\n    params:\n      optimizer.lr: 0.1,0.001\n"
    )
    sweep = ("-m", *TOY, "hparams_search=grid", "parallel_trials=2", "output_dir=sweep")
    job = train(*sweep, cwd=tmp_path, FAULT="sleep0.3 train 1 0").succeeds()
    assert job.output.index("Trial 2 of 2") < job.output.index("has ended")
    folders = sorted((tmp_path / "sweep").glob("optimizer.lr-*"))
    assert ["Training Toy" in (folder / "output.log").read_text() for folder in folders] == [True, True]

    command = shlex.split(job.output.partition("best setting:\n")[2].splitlines()[0])
    train(*command[2:], "output_dir=again", cwd=tmp_path).succeeds()
    assert metrics(tmp_path / "again")["val/rmse"] == min(metrics(folder)["val/rmse"] for folder in folders)


@pytest.mark.parametrize("program", [["/bin/lockstep", "train"], ["train.py"]])
def test_the_best_settings_command_names_its_program_and_no_fold(program, tmp_path, monkeypatch, capsys):
    given = ["-m", "experiment=regression", "data.folds=2", "data.fold=0,1", "optimizer.lr=0.1,0.2"]
    monkeypatch.setattr(sys, "argv", [*program, *given])
    request = command_line.parse("train", given)
    best = summary.Trial("", {"optimizer.lr": "0.2", "data.fold": "0"}, "finished", {"val/rmse": 1}, "val/rmse", "min")
    print_closing(tmp_path, Space(request, request.compose()), [best])
    start = "python train.py" if program == ["train.py"] else "lockstep train"
    assert f"\n  {start} experiment=regression optimizer.lr=0.2\n" in capsys.readouterr().out


def test_trials_side_by_side_share_only_the_cores_that_the_sweep_may_use(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))
    config = settings.resolve(Request("train", ["trainer.gpus=0"]).compose())
    assert [slot.threads for slot in share_machine([config], 2)] == [4, 4]


@pytest.mark.parametrize(("gpus", "count", "shares"), [(2, None, [[0, 1], [2, 3]]), (1, 3, [[0], [1], [2]])])
def test_trials_side_by_side_get_separate_gpus(gpus, count, shares, monkeypatch):
    monkeypatch.setattr(topology, "_count_gpus", lambda: 5)
    config = settings.resolve(Request("train", [f"trainer.gpus={gpus}"]).compose())
    assert [slot.gpus for slot in share_machine([config], count)] == shares
    with pytest.raises(UsageError, match="5 are visible"):
        share_machine([config], 6)
