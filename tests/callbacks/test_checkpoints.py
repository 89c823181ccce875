"""Checkpoints that are written while training goes on."""

import copy
import errno
import mmap
import os
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import psutil
import pytest
import pytorch_lightning as pl
import torch
from harness import assert_same, on
from oracle import Net, batches

import lockstep
from lockstep.trainer.checkpointing.checkpoint_io import AtomicCheckpointIO, BackgroundWriter


@pytest.fixture
def disk(monkeypatch):
    """Its writes stand still while `ready` is cleared, and fail once it is `full`."""

    class Disk:
        ready, full = threading.Event(), False

    def sync(descriptor, real=os.fsync):
        assert Disk.ready.wait(60)
        if Disk.full:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(descriptor)

    Disk.ready.set()
    monkeypatch.setattr(os, "fsync", sync)
    yield Disk
    Disk.ready.set()


def fit(folder, *callbacks, **options):
    keeper = lockstep.callbacks.Checkpoints(folder, None)
    [trainer] = on(
        "dp1",
        lambda make: make(callbacks=[keeper, *callbacks], enable_checkpointing=True, limit_val_batches=0, **options),
    )
    trainer.fit(Net(), batches())


def test_the_file_holds_the_state_at_the_call_whatever_changes_later(tmp_path):
    weight, plugin, writer = torch.rand(5, 3), AtomicCheckpointIO(), BackgroundWriter()
    state = {"weight": weight, "tied": weight.detach(), "view": weight.t()[1:], "empty": torch.ones(0, 2), "list": [1]}
    state |= {"odd": torch.ones(3, dtype=torch.bool), "half": torch.rand(3).bfloat16(), "scalar": torch.tensor(2.0)}
    state |= {"sparse": torch.eye(2).to_sparse(), "conjugate": torch.rand(2, dtype=torch.cfloat).conj()}
    state |= {"parameter": torch.nn.Parameter(torch.rand(2)), "module": torch.nn.BatchNorm1d(2).state_dict()}
    expected = copy.deepcopy(state)
    changed = threading.Event()

    @contextmanager
    def late():
        assert changed.wait(60)
        yield

    with writer.taking_over(plugin, tmp_path / "file", late()):
        plugin.save_checkpoint(state, tmp_path / "file")
    state["list"].append(2)
    for tensor in filter(torch.is_tensor, state.values()):
        tensor.detach().zero_()
    assert not (tmp_path / "file").exists()
    changed.set()
    writer.wait()
    stored = torch.load(tmp_path / "file", weights_only=True)
    assert_same(stored, expected, 0)
    assert stored["tied"].data_ptr() == stored["weight"].data_ptr()
    assert stored["module"]._metadata == expected["module"]._metadata


def test_training_goes_on_during_a_write_and_the_last_file_stays_whole(disk, tmp_path):
    seen = {}

    def at_epoch_start(trainer, _module):
        if trainer.current_epoch == 1:
            disk.ready.clear()

    def at_epoch_end(trainer, _module):
        if trainer.current_epoch == 2:  # a whole epoch after the save that is stuck
            seen.update(step=torch.load(tmp_path / "last.ckpt")["global_step"])
            disk.ready.set()

    hooks = pl.callbacks.LambdaCallback(on_train_epoch_start=at_epoch_start, on_train_epoch_end=at_epoch_end)
    fit(tmp_path, hooks, max_epochs=3)
    assert seen == {"step": 5}
    steps = {path.name: torch.load(path)["global_step"] for path in tmp_path.iterdir()}
    assert steps == {"best.ckpt": 15, "last.ckpt": 15, "previous.ckpt": 10}


@pytest.mark.parametrize("epochs", [2, 10**6], ids=["the last write", "an earlier write"])
def test_a_failed_write_ends_the_run_and_harms_no_file(epochs, disk, tmp_path):
    def fill(trainer, _module):
        disk.full = trainer.current_epoch > 0

    with pytest.raises(lockstep.UsageError, match=r"Cannot write .*best.ckpt: No space left"):
        fit(tmp_path, pl.callbacks.LambdaCallback(on_train_epoch_start=fill), max_epochs=epochs)
    assert {path.name: torch.load(path)["global_step"] for path in tmp_path.iterdir()} == {
        "best.ckpt": 5,
        "last.ckpt": 5,
    }


def test_without_memory_for_a_copy_the_file_is_written_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=0))
    monkeypatch.delattr(mmap, "mmap")
    fit(tmp_path)
    assert [torch.load(tmp_path / f"{name}.ckpt")["global_step"] for name in ("previous", "last")] == [5, 10]


def test_a_checkpoint_that_the_user_asks_for_is_there_at_once(tmp_path):
    found = []

    def read(trainer, _module):
        trainer.save_checkpoint(tmp_path / "own.ckpt")
        paths = tmp_path / "own.ckpt", trainer.checkpoint_callback.last_model_path
        found.extend(torch.load(path)["global_step"] for path in paths)

    fit(tmp_path, pl.callbacks.LambdaCallback(on_train_end=read))
    assert found == [10, 10]
