import shlex
import shutil
from itertools import cycle

import pandas as pd
import pytest
import torch
from harness import ROOT, assert_same, assert_same_run, checkpoint, evaluate, metrics, train
from subjects import TOY, layout

PLATEAU = (
    *("scheduler=plateau", "scheduler.patience=0", "monitor.mode=max", "trainer.max_epochs=9"),
    *("callbacks=[checkpoints,early_stopping]", "callbacks.early_stopping.patience=2"),
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        (PLATEAU, 1e-9),
        (("trainer.accumulate_grad_batches=3", "trainer.val_check_interval=2"), 1e-9),
        (("trainer.precision=32-true", "trainer.deterministic=true", "trainer.max_steps=10", "data.num_workers=1"), 0),
    ],
    ids=["plateau and early stopping", "accumulation", "bit for bit"],
)
def test_a_run_stopped_at_every_step_and_resumed_on_other_layouts_equals_an_unbroken_one(options, tolerance, tmp_path):
    train(*TOY, *options, f"output_dir={tmp_path}/whole").succeeds()
    command, layouts = (
        (*TOY, *options, f"output_dir={tmp_path}/broken", "resume=true"),
        cycle(["ddp2", "dp3", "single1"]),
    )
    for step in range(checkpoint(tmp_path / "whole")["global_step"]):
        job = train(*command, *layout(next(layouts)), FAULT=f"SIGTERM train {step} 0").wait()
        assert job.status == 143, job.output
        assert checkpoint(tmp_path / "broken")["global_step"] == step + 1
    train(*command, *layout("ddp3")).succeeds()
    assert_same_run(tmp_path / "broken", tmp_path / "whole", tolerance)


EARLY_STOP = ("callbacks=[checkpoints,early_stopping]", "callbacks.early_stopping.patience=0", "monitor.mode=max")


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        ("trainer.max_epochs=2", "trainer.val_check_interval=3"),
        ("trainer.max_steps=6", "trainer.val_check_interval=2"),
        ("trainer.max_steps=6", "trainer.log_every_n_steps=4", "monitor.key=train/mae"),
        ("trainer.max_steps=3", "trainer.accumulate_grad_batches=3"),
        (*EARLY_STOP, "trainer.val_check_interval=3"),
    ],
    ids=" ".join,
)
def test_a_run_killed_between_any_two_saves_equals_an_unbroken_one(options, tmp_path):
    command = (*TOY, *options, "callbacks.checkpoints.every_seconds=0", "+callbacks.copy._target_=subjects.Snapshots")
    train(*command, f"output_dir={tmp_path}/whole", SNAPSHOTS=f"{tmp_path}/killed").succeeds()
    for folder in sorted((tmp_path / "killed").iterdir()):
        train(*command, f"output_dir={folder}", "resume=true").succeeds()
        assert_same_run(folder, tmp_path / "whole", 0)
        assert (folder / "metrics.csv").read_text() == (tmp_path / "whole/metrics.csv").read_text(), folder.name


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    train(*TOY, f"output_dir={folder}").succeeds()
    return folder


@pytest.mark.parametrize(
    "fault", ["SIGTERM train 5 1", "SIGTERM val 8 1", "SIGTERM val 12 0", "SIGKILL train 6 1", "SIGKILL test * 0"]
)
def test_a_run_resumes_exactly_after(fault, whole, tmp_path):
    assert train(*TOY, *layout("ddp2"), f"output_dir={tmp_path}", FAULT=fault).wait().status != 0
    train(*TOY, *layout("dp3"), f"output_dir={tmp_path}", "resume=true").succeeds()
    assert_same_run(tmp_path, whole)


def test_the_printed_command_resumes_without_loading_what_it_skips(whole, tmp_path):
    stopped = train(*TOY, cwd=tmp_path, FAULT="SIGUSR1 train 9 0").wait()
    python, script, *arguments = shlex.split(stopped.output.splitlines()[-1])
    assert (python, script) == ("python", str(ROOT / "train.py"))
    train(*arguments, cwd=tmp_path, LOADED=str(tmp_path / "loaded")).succeeds()
    loaded = (tmp_path / "loaded").read_text().split()
    assert (len(set(loaded[:23])), len(set(loaded[23:]))) == (23, 23 - 2 * 7)  # first comes the check of the data
    assert_same_run(next(tmp_path.glob("outputs/*/*")), whole)


def test_a_kill_loses_only_the_work_since_the_last_timed_checkpoint(tmp_path):
    train(*TOY, "callbacks.checkpoints.every_seconds=0", f"output_dir={tmp_path}", FAULT="SIGKILL train 6 0").wait()
    assert checkpoint(tmp_path)["global_step"] in (5, 6)  # the last one may still have been on its way to the disk


def test_resume_is_safe_to_repeat(whole, tmp_path):
    train(*TOY, f"output_dir={tmp_path}", "resume=true").succeeds()
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert "This run is finished" in train(*TOY, f"output_dir={tmp_path}", "resume=true").succeeds().output
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert_same_run(tmp_path, whole)


@pytest.mark.parametrize("change", ["seed=1", "data.batch_size=8", "optimizer.lr=0.5", "data.shards=4"])
def test_a_setting_that_would_spoil_the_run_is_refused_by_name(change, whole):
    train(*TOY, change, "trainer.max_epochs=4", f"output_dir={whole}", "resume=true").refuses(change.split("=")[0])


def test_other_data_is_refused_and_the_results_stay(whole):
    train(*TOY, "trainer.max_epochs=4", f"output_dir={whole}", "resume=true", TRAIN_SIZE="30").refuses("23", "30")
    assert metrics(whole)


@pytest.mark.parametrize("short", ["trainer.max_epochs=2", "trainer.max_steps=6"])
def test_raising_a_limit_continues_the_run(short, tmp_path):
    train(*TOY, "scheduler=none", f"output_dir={tmp_path}/whole").succeeds()
    train(*TOY, "scheduler=none", short, f"output_dir={tmp_path}/run").succeeds()
    train(*TOY, "scheduler=none", f"output_dir={tmp_path}/run", "resume=true").succeeds()
    assert_same(checkpoint(tmp_path / "run")["state_dict"], checkpoint(tmp_path / "whole")["state_dict"], 0)


def test_a_resumed_run_trains_no_further_in_an_epoch_past_its_limit(tmp_path):
    command = (*TOY, "scheduler=none", f"output_dir={tmp_path}", "resume=true")
    train(*command, FAULT="SIGTERM train 5 0").wait()
    train(*command, "trainer.max_epochs=1").succeeds()
    assert checkpoint(tmp_path)["global_step"] in (5, 6)  # the last one may still have been on its way to the disk
    assert pd.read_csv(tmp_path / "metrics.csv")["train/loss_step"].count() == 6


def test_a_longer_run_gets_its_one_cycle_schedule_rebuilt(whole, tmp_path):
    train(*TOY, "trainer.max_epochs=2", f"output_dir={tmp_path}").succeeds()
    assert "OneCycleLR schedule is rebuilt" in train(*TOY, f"output_dir={tmp_path}", "resume=true").succeeds().output
    own, expected = checkpoint(tmp_path), checkpoint(whole)
    assert own["lr_schedulers"] == expected["lr_schedulers"]
    assert own["optimizer_states"][0]["param_groups"] == expected["optimizer_states"][0]["param_groups"]


def test_an_unpinned_run_resumes_on_fewer_devices_and_on_more(tmp_path):
    options = (*TOY, "data.shards=null", "resume=true")
    train(*options, *layout("dp2"), f"output_dir={tmp_path}/whole").succeeds()
    train(*options, *layout("dp2"), f"output_dir={tmp_path}/fewer", FAULT="SIGTERM train 5 0").wait()
    shutil.copytree(tmp_path / "fewer", tmp_path / "more")
    train(*options, f"output_dir={tmp_path}/fewer").succeeds()
    assert_same_run(tmp_path / "fewer", tmp_path / "whole")
    train(*options, *layout("dp3"), f"output_dir={tmp_path}/more").succeeds()
    assert_same_run(tmp_path / "more", tmp_path / "whole")


@pytest.mark.slow
def test_a_deterministic_fsdp_run_resumes_bit_for_bit_and_its_shards_do_not_count_as_pinned(tmp_path):
    options = ("experiment=classifier", "trainer.max_steps=6", "trainer.deterministic=true", *layout("fsdp2"))
    options += ("callbacks=none", "scheduler=none", "resume=true")
    train(*options, f"output_dir={tmp_path}/whole").succeeds()
    train(*options, "trainer.max_steps=3", f"output_dir={tmp_path}/run").succeeds()
    train(*options, f"output_dir={tmp_path}/run").succeeds()
    assert_same(checkpoint(tmp_path / "run")["state_dict"], checkpoint(tmp_path / "whole")["state_dict"], 0)


def test_a_run_folder_of_format_1_still_evaluates_and_resumes(tmp_path):
    """Written by the first release. Never write it anew: add a folder for each new format."""
    folder = shutil.copytree(ROOT / "tests" / "data" / "format1", tmp_path / "run")
    assert checkpoint(folder)["lockstep"]["format"] == 1
    evaluate(f"ckpt_path={folder}/checkpoints/last.ckpt", f"output_dir={tmp_path}/eval").succeeds()
    weights = checkpoint(folder)["state_dict"]
    assert metrics(tmp_path / "eval")["test/accuracy"] == pytest.approx(accuracy_on_bundled_test_digits(weights))
    options = ("experiment=classifier", "model.hidden=2", "trainer.max_epochs=2", "trainer.log_every_n_steps=10")
    options += ("~callbacks.stats",)  # whose rows the stored history lacks
    assert "Resuming at step 40" in train(*options, f"output_dir={folder}", "resume=true").succeeds().output
    train(*options, f"output_dir={tmp_path}/whole").succeeds()
    assert_same_run(folder, tmp_path / "whole", 1e-2)  # float32, begun on another processor


def accuracy_on_bundled_test_digits(weights):
    from lockstep_examples.data.digits import Digits

    x, y = Digits().load()["test"].tensors
    hidden = torch.relu(x.flatten(1) @ weights["net.1.weight"].T + weights["net.1.bias"])
    return ((hidden @ weights["net.3.weight"].T + weights["net.3.bias"]).argmax(1) == y).double().mean().item()
