"""What a run replaces in Lightning, torch and torchmetrics is itself again afterwards."""

import gc
import pickle
import re
import sys
from functools import partial, partialmethod
from pathlib import Path
from types import FunctionType

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from harness import Job, assert_same, on, stock_trainer
from oracle import Net, batches
from pytorch_lightning.tuner import Tuner
from torch.distributed import distributed_c10d
from torchmetrics import Metric

import lockstep
from lockstep import patches
from lockstep.trainer.one_program.origins import SizeWatch


def test_the_list_names_exactly_the_files_that_patch():
    package = Path(lockstep.__file__).parent
    sources = {str(file.relative_to(package)): file.read_text() for file in package.rglob("*.py")}
    patching = {name for name, text in sources.items() if re.search(r"(?<![\w.])(?<!def )patch\(", text)}
    assert patching == set(re.findall(r"^    (\S+\.py) ", patches.__doc__, re.M))
    assert [name for name, text in sources.items() if "unittest" in text] == []


def ours_in_libraries():
    """The attributes of torch's, Lightning's and torchmetrics' modules and classes that hold code of Lockstep's."""
    found = set()
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in ("torch", "pytorch_lightning", "lightning_fabric", "torchmetrics"):
            classes = [each for each in vars(module).values() if issubclass(type(each), type)]
            for owner in (module, *classes):
                for key, value in list(vars(owner).items()):
                    if type(value) in (property, partial, partialmethod, staticmethod):
                        value = next(getattr(value, at) for at in ("fget", "func", "__func__") if hasattr(value, at))
                    if type(value) is FunctionType and "/src/lockstep/" in value.__code__.co_filename:
                        found.add(key)
    return found


@pytest.mark.parametrize(("layout", "outlasting"), [("dp2", set()), ("ddp2", {"world_size"})])
def test_no_code_of_ours_is_left_in_any_library_after_a_run(layout, outlasting):
    class Model(Net):
        def on_train_start(self):
            self.during = ours_in_libraries()

    def run(make_trainer):
        gc.collect()
        before, model = ours_in_libraries(), Model().eval()
        trainer = make_trainer(limit_val_batches=0)
        trainer.fit(model, batches())
        assert {"__setattr__", "sync", "train"} <= model.during
        return ours_in_libraries() - before

    assert on(layout, run)[0] == outlasting


def replaceable(trainer):
    of_classes = pl.Trainer.global_rank, Metric.sync, torch.nn.Module.train
    return of_classes, trainer.precision_plugin.backward, trainer.profiler.profile, trainer.profiler.describe


@pytest.mark.parametrize("fails", [False, True])
def test_a_run_leaves_no_patch_behind(fails):
    class Model(Net):
        def on_before_batch_transfer(self, batch, _):
            assert "convert_input" not in vars(self.trainer.precision_plugin)
            if fails:
                raise KeyError("in the transfer")
            return batch

    def run(make_trainer):
        trainer = make_trainer(limit_val_batches=0)
        before = replaceable(trainer)
        if fails:
            with pytest.raises(KeyError):
                trainer.fit(Model().eval(), batches())
        else:
            trainer.fit(Model().eval(), batches())
        assert replaceable(trainer) == before
        return trainer.strategy.mesh.batch.in_step

    assert on("ddp2", run) == [False, False]


def test_the_trainers_world_size_is_1_for_as_long_as_a_ddp_strategy_exists():
    def run(_arguments):
        gc.collect()
        lightnings = pl.Trainer.world_size
        trainer = pl.Trainer(strategy=lockstep.DDPStrategy(), accelerator="cpu", devices=2, logger=False)
        assert (trainer.world_size, trainer.strategy.world_size) == (1, 2)
        assert pl.Trainer(strategy="ddp", accelerator="cpu", devices=2, logger=False).world_size == 2
        copy = pickle.loads(pickle.dumps(trainer))
        del trainer
        gc.collect()
        assert copy.world_size == 1
        del copy
        gc.collect()
        assert pl.Trainer.world_size is lightnings
        return 0

    Job(run).succeeds()


def test_the_size_watch_stops_once_the_script_has_asked(monkeypatch):
    def two_ranks(_group):
        return 2

    monkeypatch.setattr(distributed_c10d, "_get_group_size", two_ranks)
    watch = SizeWatch()
    watch.start()
    assert not watch.was_asked
    assert dist.get_world_size() == 2
    assert watch.was_asked
    assert distributed_c10d._get_group_size is two_ranks


@pytest.mark.parametrize("layout", ["dp2", "ddp2"])
def test_one_trainer_finds_a_rate_and_then_fits_twice_as_on_one_device(layout, tmp_path):
    class Model(Net):
        lr = 0.01

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.lr)

    def run(make_trainer):
        model = Model()
        trainer = make_trainer(max_epochs=1, limit_val_batches=0, default_root_dir=tmp_path)
        finder = Tuner(trainer).lr_find(model, batches(), num_training=4, max_lr=0.01, update_attr=False)
        trainer.fit(model, batches())
        trainer.fit_loop.max_epochs = 2
        trainer.fit(model, batches())
        return finder.results["loss"], trainer.global_step, model.state_dict()

    expected = run(stock_trainer)
    for rank in on(layout, run):
        assert_same(rank, expected, 1e-12)
