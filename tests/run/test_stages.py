"""A fork's train.py with stages of its own keeps resuming, sweeps and `lockstep rerun`."""

import json
import runpy
import shutil
import sys

import pytest
import torch
from harness import ROOT, Job, assert_same, assert_same_run, checkpoint, evaluate, history, metrics, train
from subjects import TOY, layout

from lockstep.run import cli

SCRIPT = """
import os
from functools import partial

import torch
from pytorch_lightning.tuner import Tuner

from lockstep.run import cli


def stages(run):
{body}


if __name__ == "__main__":
    raise SystemExit(cli.{command}(stages=stages))
"""
# A rate finder, a short fit, a test, a new last layer, and a second fit.
TWO_FITS = """
    data = run.load_data()
    model = run.build_model()
    if not run.is_resuming:
        torch.nn.init.zeros_(model.net[-2].bias)  # in place of pretrained weights
    run.validate(run.build_trainer(), model, data, name="before")

    def find_rate():
        with open(run.folder / f"found-{os.getpid()}", "w"):
            pass
        finder = Tuner(run.build_trainer()).lr_find(model, datamodule=data, num_training=6, update_attr=False)
        return finder.results["lr"][3]

    rate = run.remember("rate", find_rate)
    model.make_optimizer = partial(model.make_optimizer, lr=rate)
    trainer = run.build_trainer(run.build_callbacks(), run.build_loggers(), max_epochs=4)
    run.fit(trainer, model, data)
    run.test(trainer, model, data, name="first")
    run.results["first/weight"] = model.net[0].weight.sum().item()
    torch.nn.init.normal_(model.net[-2].weight)
    trainer = run.build_trainer(run.build_callbacks(), run.build_loggers())
    run.fit(trainer, model, data)
    run.test(trainer, model, data)
    run.results["rate"] = rate
"""
OPTIONS = (*TOY, "trainer.max_epochs=2", "scheduler=cosine")


def _as_script(arguments):
    sys.argv = arguments
    try:
        runpy.run_path(arguments[0], run_name="__main__")
    except SystemExit as end:
        return end.code


def _as_lockstep(arguments):
    sys.argv = ["lockstep", *arguments]
    return cli.main()


def python(script, *arguments, **options):
    return Job(_as_script, str(script), *map(str, arguments), cwd=script.parent, **options)


def lockstep(*arguments, **options):
    return Job(_as_lockstep, *map(str, arguments), **options)


def write_script(folder, body, name="train.py"):
    command = "train" if name == "train.py" else "evaluate"
    (folder / name).write_text(SCRIPT.format(body=body.strip("\n"), command=command))
    return folder / name


@pytest.fixture(scope="module")
def fork(tmp_path_factory):
    """A project with an unbroken run, and copies of its folder as a kill at each checkpoint would have left it."""
    folder = tmp_path_factory.mktemp("fork")
    script = write_script(folder, TWO_FITS)
    snapshots = "+callbacks.progress._target_=subjects.Snapshots"  # under a name that a resume may change
    python(script, *OPTIONS, snapshots, "output_dir=whole", SNAPSHOTS=str(folder / "snapshots")).succeeds()
    return folder


def test_each_fit_trains_with_the_found_rate_from_the_best_weights_before_it(fork):
    first, last, results = checkpoint(fork / "whole", "fit-1"), checkpoint(fork / "whole"), metrics(fork / "whole")
    assert results["first/weight"] == first["state_dict"]["net.0.weight"].sum().item()
    assert results["rate"] == last["optimizer_states"][0]["param_groups"][0]["initial_lr"] != 1e-3
    assert last["global_step"] == 8
    assert list(history(fork / "whole").dropna(subset="val/rmse")["epoch"]) == [0, 0, 1, 2, 3, 0, 1]
    assert len(json.loads((fork / "whole" / "run.json").read_text())) == 1


def _resume(fork, snapshot, folder, *options):
    shutil.copytree(snapshot, folder)
    python(fork / "train.py", *OPTIONS, *options, f"output_dir={folder}", "resume=true").succeeds()
    assert_same_run(folder, fork / "whole")
    if (snapshot / "checkpoints" / "last.ckpt").exists():
        assert len(list(folder.glob("found-*"))) == 1


def test_a_run_that_stopped_in_its_second_fit_resumes_there(fork, tmp_path):
    snapshot = sorted((fork / "snapshots").iterdir())[-2]
    assert checkpoint(snapshot)["lockstep"]["fit"] == 2
    _resume(fork, snapshot, tmp_path / "run")


@pytest.mark.slow
def test_a_run_resumes_from_wherever_it_was_killed(fork, tmp_path):
    snapshots = sorted((fork / "snapshots").iterdir())
    with_last = [each for each in snapshots if (each / "checkpoints" / "last.ckpt").exists()]
    fits = {tuple(checkpoint(each, name)["lockstep"]["fit"] for name in ("last", "best")) for each in with_last}
    assert fits == {(1, 1), (1, 2), (2, 2)}  # also between the second fit's first best.ckpt and its first last.ckpt
    for snapshot in snapshots:
        _resume(fork, snapshot, tmp_path / snapshot.name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ddp2", "dp2", "fsdp2"])
def test_the_stages_compute_the_same_on_several_devices_and_after_a_signal(fork, name, tmp_path):
    command = (fork / "train.py", *OPTIONS, *layout(name), f"output_dir={tmp_path}", "resume=true")
    assert python(*command, FAULT="SIGTERM train 13 0").wait().status == 143
    assert python(*command, FAULT="SIGTERM train 2 0").wait().status == 143
    assert checkpoint(tmp_path)["lockstep"]["fit"] == 2
    python(*command).succeeds()
    assert_same_run(tmp_path, fork / "whole")


def test_a_rerun_has_the_projects_stages_and_is_refused_without_them(fork, tmp_path):
    lockstep("rerun", "whole", "trust=[subjects]", f"output_dir={tmp_path}/again", cwd=fork).succeeds()
    assert_same_run(tmp_path / "again", fork / "whole", tolerance=0)
    (tmp_path / "train.py").write_text("raise RuntimeError('some other script')")
    lockstep("rerun", fork / "whole", "trust=[subjects]", cwd=tmp_path).refuses("train.py", "its project's folder")


def test_a_rerun_never_takes_its_stages_from_outside_the_project(fork, tmp_path):
    shutil.copytree(fork / "whole", tmp_path / "theirs")
    script = write_script(tmp_path / "theirs", "    open('ran', 'w')")
    (tmp_path / "mine").mkdir()
    for file in ("train.py", "../theirs/train.py", str(script)):
        entry = {"stages": {"folder": str(script.parent), "file": file, "function": "stages"}}
        (tmp_path / "theirs" / "run.json").write_text(json.dumps([entry]))
        for cwd in ("mine", "theirs"):
            lockstep("rerun", script.parent, "trust=[subjects]", cwd=tmp_path / cwd).refuses("project's folder")
    assert not list(tmp_path.rglob("ran"))


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [(), ("hydra/launcher=submitit_local",)])
def test_each_trial_of_a_sweep_has_the_stages(fork, launcher, tmp_path):
    sweep = ("-m", *OPTIONS, "seed=0,1", *launcher)
    python(fork / "train.py", *sweep, f"output_dir={tmp_path}/script").succeeds()
    lockstep("train", *sweep, f"output_dir={tmp_path}/command", cwd=fork).succeeds()
    for folder in (tmp_path / "script", tmp_path / "command"):
        assert_same_run(folder / "seed-0", fork / "whole")
        assert "first/rmse_mean" in (folder / "summary.csv").read_text()
    lockstep(
        "rerun", tmp_path / "script" / "seed-1", "trust=[subjects]", f"output_dir={tmp_path}/1", cwd=fork
    ).succeeds()
    assert_same_run(tmp_path / "1", tmp_path / "script" / "seed-1")


START = """
    data, model = run.load_data(), run.build_model()
    callbacks = run.build_callbacks()
    trainer = run.build_trainer(callbacks)
    run.fit(trainer, model, data)
"""


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("run.fit(trainer, model, data)", "needs a new Trainer"),
        ("run.build_trainer().fit(model, datamodule=data)", "Write run.fit"),
        ("run.build_trainer(callbacks)", "EarlyStopping has a state"),
        ("run.test(trainer, model, data); run.test(trainer, model, data)", "results under 'test' already"),
        ("run.remember('x', lambda: torch.ones(1))", "Cannot remember 'x'"),
    ],
)
def test_a_stage_that_could_not_resume_is_refused_and_leaves_the_checkpoints(line, advice, tmp_path):
    script = write_script(tmp_path, f"{START}    {line}")
    python(script, *OPTIONS, "callbacks=[early_stopping]", "output_dir=run").refuses(advice)
    assert checkpoint(tmp_path / "run")["global_step"] == 8


def test_a_limit_that_an_ended_fit_had_cannot_be_raised(tmp_path):
    script = write_script(tmp_path, f"{START}    run.fit(run.build_trainer(max_epochs=1), model, data)")
    python(script, *OPTIONS, "output_dir=run").succeeds()
    longer = (*OPTIONS, "trainer.max_epochs=3", "output_dir=run", "resume=true")
    python(script, *longer).refuses("Fit 1 has ended with max_epochs=2")
    assert "max_epochs: 2" in (tmp_path / "run" / "config.yaml").read_text()


def test_a_run_does_not_end_with_fewer_fits_than_it_had(fork, tmp_path):
    shutil.copytree(sorted((fork / "snapshots").iterdir())[-2], tmp_path / "run")
    script = write_script(tmp_path, START.replace("build_trainer(callbacks)", "build_trainer(max_epochs=4)"))
    python(script, *OPTIONS, "output_dir=run", "resume=true").refuses("stopped in its fit 2")
    assert not (tmp_path / "run" / "metrics.json").exists()


def test_a_resume_refuses_another_value_of_an_option_that_only_the_stages_read(tmp_path):
    (tmp_path / "configs" / "debug").mkdir(parents=True)
    own = "# @package _global_\nsecond: {epochs: 1}\njob: ${oc.env:JOB,a}\nfolders: {logs: a}\nname: ${folders.logs}\n"
    (tmp_path / "configs" / "debug" / "own.yaml").write_text(own)
    command = (*OPTIONS, "debug=own", "output_dir=run", "resume=true")
    train(*command, cwd=tmp_path).succeeds()
    train(*command, "second.epochs=2", cwd=tmp_path).refuses("second.epochs (1 against 2)")
    train(*command, "folders.logs=b", "trainer.max_epochs=3", cwd=tmp_path, JOB="b").succeeds()


def test_a_fit_on_other_data_leaves_the_configs_data_to_eval(tmp_path):
    body = """
    import subjects
    data, model = run.load_data(), run.build_model()
    other = subjects.Lines(train=9, batch_size=4)
    other.setup("fit")
    other.state_dict, data.state_dict = lambda: {"mean": 1}, lambda: {"mean": 2}
    run.fit(run.build_trainer(), model, other)
"""
    python(write_script(tmp_path, body), *OPTIONS, "output_dir=run").succeeds()
    content = checkpoint(tmp_path / "run")
    assert (content["Lines"], content[content["lockstep"]["data_class"]]) == ({"mean": 1}, {"mean": 2})


def test_the_shipped_scripts_do_what_the_commands_do_without_stages(tmp_path):
    train(*OPTIONS, f"output_dir={tmp_path}/usual").succeeds()
    python(ROOT / "train.py", *OPTIONS, f"output_dir={tmp_path}/script").succeeds()
    assert_same_run(tmp_path / "script", tmp_path / "usual", tolerance=0)
    lockstep("rerun", tmp_path / "script", "trust=[subjects]", "output_dir=again", cwd=tmp_path).succeeds()
    assert_same_run(tmp_path / "again", tmp_path / "usual", tolerance=0)

    given = (f"ckpt_path={tmp_path}/usual/checkpoints/best.ckpt", "trust=[subjects]")
    evaluate(*given, f"output_dir={tmp_path}/a").succeeds()
    python(ROOT / "eval.py", *given, f"output_dir={tmp_path}/b").succeeds()
    for name in ("metrics.json", "predictions.csv"):
        assert (tmp_path / "a" / name).read_text() == (tmp_path / "b" / name).read_text()


def test_a_stage_of_eval_adds_to_the_results(fork, tmp_path):
    body = """
    data, model = run.load_data(), run.load_model()
    run.results["mean"] = torch.cat(run.predict(run.build_trainer(), model, data)).mean().item()
"""
    write_script(tmp_path, body, "eval.py")
    given = (f"ckpt_path={fork}/whole/checkpoints/best.ckpt", "trust=[subjects]", "output_dir=run")
    lockstep("eval", *given, cwd=tmp_path).succeeds()
    lines = (tmp_path / "run" / "predictions.csv").read_text().splitlines()[1:]
    expected = torch.tensor([float(line.split(",")[1]) for line in lines], dtype=torch.float64).mean().item()
    assert_same(metrics(tmp_path / "run"), {"mean": expected})
