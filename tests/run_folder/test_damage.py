"""A run folder that has lost a file, or holds a damaged one, loses no work and gives no wrong number."""

import shutil
import zipfile
from unittest.mock import Mock

import pytest
import pytorch_lightning as pl
import torch
from harness import QUIET, ROOT, assert_same_run, checkpoint, evaluate, metrics, train
from subjects import TOY, Lines, Toy, layout

import lockstep
from lockstep.run_folder import checkpoint_format

FORMAT_1 = ROOT / "tests" / "data" / "format1" / "checkpoints" / "last.ckpt"


def zero(path, length=4096):
    """Inside the largest tensor, where torch itself notices nothing."""
    with zipfile.ZipFile(path) as archive:
        entry = max((each for each in archive.infolist() if "/data/" in each.filename), key=lambda e: e.file_size)
        at = path.read_bytes().index(archive.read(entry), entry.header_offset)
    with path.open("r+b") as file:
        file.seek(at)
        file.write(bytes(min(length, entry.file_size)))
    assert torch.load(path, weights_only=True)


def cut(path):
    path.write_bytes(path.read_bytes()[:-100])


def delete(path):
    path.unlink()


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    train(*TOY, f"output_dir={folder}/whole").succeeds()
    assert train(*TOY, f"output_dir={folder}/stopped", FAULT="SIGTERM train 9 0").wait().status == 143
    return folder


@pytest.fixture
def stopped(runs, tmp_path):
    return shutil.copytree(runs / "stopped", tmp_path / "run")


def resume(folder, *options):
    return train(*TOY, *options, f"output_dir={folder}", "resume=true")


def test_a_checkpoint_with_zeros_in_a_tensor_is_refused_by_every_reader(tmp_path):
    path = shutil.copy(FORMAT_1, tmp_path / "model.ckpt")
    zero(path)
    evaluate(f"ckpt_path={path}").refuses("model.ckpt is damaged")
    train(*TOY, f"ckpt_path={path}").refuses("model.ckpt is damaged")
    with pytest.raises(lockstep.UsageError, match="damaged"):
        pl.Trainer(strategy=lockstep.DPStrategy(), accelerator="cpu", max_epochs=1, **QUIET).fit(
            Toy(), Lines(), ckpt_path=path
        )


def test_no_block_of_zeros_anywhere_in_a_checkpoint_changes_what_is_read(tmp_path):
    content, path, whole = (
        FORMAT_1.read_bytes(),
        tmp_path / "model.ckpt",
        checkpoint_format.read(FORMAT_1, output_dir="run"),
    )
    for at in range(0, len(content), 199):
        path.write_bytes(content[:at] + bytes(len(content[at : at + 64])) + content[at + 64 :])
        try:
            read = checkpoint_format.read(path, output_dir="run")
        except lockstep.UsageError:
            continue
        torch.testing.assert_close(read["state_dict"], whole["state_dict"], rtol=0, atol=0)
        torch.testing.assert_close(read["optimizer_states"][0]["state"], whole["optimizer_states"][0]["state"])
        assert read["lockstep"] == whole["lockstep"]


def test_weights_that_were_saved_without_checksums_still_load(tmp_path):
    weights = {"weight": torch.arange(5.0)}
    torch.save(weights, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save(weights, tmp_path / "quick.pt")
    for name in ("old.pt", "quick.pt"):
        torch.testing.assert_close(checkpoint_format.read_weights(tmp_path / name)["state_dict"], weights)


@pytest.mark.parametrize(("harm", "word", "name"), [(zero, "damaged", "ddp2"), (delete, "gone", "single1")])
def test_a_run_whose_last_checkpoint_is_lost_goes_on_from_the_one_before(harm, word, name, stopped, runs):
    harm(stopped / "checkpoints" / "last.ckpt")
    output = resume(stopped, *layout(name)).succeeds().output
    assert output.count(f"last.ckpt is {word}") == 1
    assert "Resuming at step 8." in output
    assert (stopped / "checkpoints" / "last.ckpt.damaged").exists() == (harm is zero)
    assert_same_run(stopped, runs / "whole")


@pytest.mark.parametrize("hard_links", [True, False])
def test_the_checkpoint_before_the_last_is_kept_on_any_file_system(hard_links, tmp_path, monkeypatch):
    if not hard_links:
        monkeypatch.setattr("os.link", Mock(side_effect=PermissionError))
    saving = {"enable_checkpointing": True, "callbacks": lockstep.callbacks.Checkpoints(tmp_path / "checkpoints", None)}
    trainer = pl.Trainer(strategy=lockstep.DPStrategy(), accelerator="cpu", max_epochs=3, **QUIET | saving)
    trainer.fit(Toy(), Lines(batch_size=12))
    assert [checkpoint(tmp_path, name)["global_step"] for name in ("previous", "last")] == [4, 6]
    assert len(list(tmp_path.glob("checkpoints/*"))) == 3


def test_a_run_that_has_only_its_best_checkpoint_left_in_a_long_first_epoch_does_not_start_over(tmp_path):
    options = ("trainer.val_check_interval=2", "callbacks.checkpoints.every_seconds=0")
    train(*TOY, *options, f"output_dir={tmp_path}", FAULT="SIGKILL train 3 0").wait()
    for name in ("last", "previous"):
        delete(tmp_path / "checkpoints" / f"{name}.ckpt")
    resume(tmp_path, *options).refuses("holds results", "ckpt_path")


@pytest.mark.parametrize(("harm", "words"), [(cut, "Damaged: last.ckpt, previous.ckpt"), (delete, "holds results")])
def test_a_run_that_has_lost_every_checkpoint_is_left_as_it_is(harm, words, stopped):
    for path in list(stopped.glob("checkpoints/*")):
        harm(path)
    before = {path: path.read_bytes() for path in stopped.rglob("*") if path.is_file()}
    resume(stopped).refuses(words)
    assert before == {path: path.read_bytes() for path in stopped.rglob("*") if path.is_file()}


def test_a_run_that_was_killed_before_its_first_checkpoint_says_that_it_starts_again(runs, tmp_path):
    train(*TOY, f"output_dir={tmp_path}", FAULT="SIGKILL train 2 0").wait()
    assert "starts again from step 0" in resume(tmp_path).succeeds().output
    assert_same_run(tmp_path, runs / "whole")


@pytest.mark.slow
@pytest.mark.parametrize(("harm", "fault"), [(delete, "SIGTERM train 9 0"), (zero, "SIGKILL test * 0")])
def test_a_run_without_its_best_checkpoint_finishes_and_reports_the_values_of_the_new_best(harm, fault, tmp_path):
    run, options = tmp_path / "run", ("monitor.mode=max",)  # so that the lost one was never to be beaten
    train(*TOY, *options, f"output_dir={run}", FAULT=fault).wait()
    assert checkpoint(run, "best")["global_step"] < 12
    harm(run / "checkpoints" / "best.ckpt")
    assert "The best is now chosen from step" in resume(run, *options, *layout("ddp2")).succeeds().output
    evaluate(f"ckpt_path={run}/checkpoints/best.ckpt", "trust=[subjects]", f"output_dir={tmp_path}/eval").succeeds()
    assert checkpoint(run, "best")["global_step"] == 12
    assert metrics(run) == pytest.approx(metrics(tmp_path / "eval"), abs=1e-6)


def test_a_best_checkpoint_that_is_newer_than_the_last_keeps_its_own_values(runs, stopped):
    """As after a kill between the two saves, in a run that does not repeat its lost steps exactly."""
    best = checkpoint(runs / "whole", "best")
    best["callbacks"]["Checkpoints"].update(score=0.001, best={"val/rmse": 0.001})
    torch.save(best, stopped / "checkpoints" / "best.ckpt")
    resume(stopped).succeeds()
    assert metrics(stopped)["val/rmse"] == 0.001


@pytest.mark.slow
@pytest.mark.parametrize("name", ["metrics.csv", "run.json"])
def test_another_damaged_file_is_named_and_the_run_can_do_without_it(name, stopped, runs):
    content = (stopped / name).read_bytes()
    (stopped / name).write_bytes(content[:100] + bytes(50) + content[150:])
    resume(stopped).refuses(f"{name} is damaged", "delete it")
    (stopped / name).unlink()
    resume(stopped).succeeds()
    assert metrics(stopped) == metrics(runs / "whole")


def test_a_checkpoint_without_data_class_still_finds_what_the_data_had_fitted():
    content = checkpoint_format.read(ROOT / "tests" / "data" / "released" / "cars" / "checkpoints" / "last.ckpt")
    assert checkpoint_format.data_state(content) is content["AutoMPG"]


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_data_that_does_not_fit_in_memory_is_named(library, tmp_path):
    (tmp_path / "large.csv").write_bytes(bytes(3 * 2**20))
    data = ("data._target_=mishaps.Huge", f"+data.path={tmp_path}/large.csv", f"+data.library={library}")
    train(*data).refuses("Memory ran out", "large.csv (3 MB)")
