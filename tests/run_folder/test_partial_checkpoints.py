"""A model that leaves its pretrained base out of its checkpoints gives what one with whole checkpoints gives."""

import hashlib
import shutil
from functools import partial

import fine_tunes
import numpy as np
import pytest
import torch
from fine_tunes import COMMAND, save_base
from harness import Job, assert_same, checkpoint, evaluate, metrics, on, train
from subjects import layout
from torch.utils.data import DataLoader

import lockstep
from lockstep.run import cli
from lockstep.trainer.checkpointing.partial_checkpoints import KEY
from lockstep.trainer.one_program.checksums import checksums

TRUST = "trust=[fine_tunes]"


def run(kind, folder, name, *options, epochs=3):
    target = f"+model._target_=fine_tunes.{kind}"
    return train(*COMMAND, target, f"trainer.max_epochs={epochs}", f"output_dir={name}", *options, cwd=folder)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Has an unbroken run with whole checkpoints, and a run with partial ones that stopped after an epoch."""
    folder = tmp_path_factory.mktemp("partial")
    save_base(folder / "base.pt")
    run("Whole", folder, "whole").succeeds()
    run("ByHook", folder, "begun", epochs=1).succeeds()
    return folder


@pytest.fixture
def folder(home, tmp_path, monkeypatch):
    shutil.copytree(home, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def loaded(path):
    return torch.nn.Module.state_dict(lockstep.load(path, trust=["fine_tunes"]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "first", "second"),
    [("ByHook", "fsdp2", "ddp2"), ("ByStateDict", "dp2", "fsdp3"), ("FilledIn", "ddp2", "single1")],
)
def test_training_resuming_and_evaluating_give_the_whole_models_results(folder, kind, first, second):
    run(kind, folder, "run", *layout(first), epochs=1).succeeds()
    run(kind, folder, "run", *layout(second), "resume=true").succeeds()
    assert metrics("run") == pytest.approx(metrics("whole"), abs=1e-9)
    assert_same(loaded("run/checkpoints/last.ckpt"), checkpoint("whole")["state_dict"])
    assert "base.0.weight" not in checkpoint("run")["state_dict"] | checkpoint("run")[KEY]["changed"]

    evaluate("ckpt_path=run/checkpoints/best.ckpt", TRUST, *layout(first), "output_dir=eval", cwd=folder).succeeds()
    assert metrics("eval") == pytest.approx(metrics("whole"), abs=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("second", ["ddp2", "fsdp2"])
def test_with_a_moving_average_the_base_is_left_out_too(folder, second):
    ema = "callbacks=[checkpoints,ema]"
    run("Whole", folder, "averaged", ema).succeeds()
    run("ByHook", folder, "run", ema, epochs=1).succeeds()
    run("ByHook", folder, "run", ema, *layout(second), "resume=true").succeeds()
    own, expected = checkpoint("run"), checkpoint("averaged")
    assert_same(own["state_dict"], fine_tunes.without_base(expected["state_dict"]))
    assert metrics("run") == pytest.approx(metrics("averaged"), abs=1e-9)
    assert "base.0.weight" not in own["current_model_state"]


@pytest.mark.slow
@pytest.mark.parametrize(("harm", "words"), [("changed", "base.0.weight and"), ("gone", "cannot get them")])
def test_other_or_missing_pretrained_weights_stop_every_command(folder, harm, words):
    save_base("base.pt", seed=6) if harm == "changed" else (folder / "base.pt").unlink()
    last = "ckpt_path=begun/checkpoints/last.ckpt"
    before = (folder / "begun/checkpoints/last.ckpt").read_bytes()
    run("ByHook", folder, "begun", "resume=true", *layout("ddp2")).refuses(words)
    run("ByHook", folder, "new", last).refuses(words)
    evaluate(last, TRUST, cwd=folder).refuses(words)
    with pytest.raises(lockstep.UsageError, match=words):
        loaded("begun/checkpoints/last.ckpt")
    assert (folder / "begun/checkpoints/last.ckpt").read_bytes() == before


@pytest.mark.slow
def test_rerun_export_and_fine_tuning_take_the_base_from_load_pretrained(folder):
    again = ("begun", "output_dir=begun", "resume=true", "trainer.max_epochs=3", TRUST)
    Job(lambda arguments: cli.rerun(arguments), *again, cwd=folder).succeeds()
    assert metrics("begun") == pytest.approx(metrics("whole"), abs=1e-9)

    last = "ckpt_path=begun/checkpoints/last.ckpt"
    Job(lambda arguments: cli.export(arguments), last, TRUST, "output=model.pt2", cwd=folder).succeeds()
    x = torch.randn(4, fine_tunes.WIDTH, dtype=torch.float64)
    whole = lockstep.load("whole/checkpoints/last.ckpt", trust=["fine_tunes"])
    assert_same(torch.export.load("model.pt2").module()(x), whole(x))

    run("ByHook", folder, "from_partial", last, epochs=1).succeeds()
    run("ByHook", folder, "from_whole", "ckpt_path=whole/checkpoints/last.ckpt", epochs=1).succeeds()
    assert "base.0.weight" in checkpoint("from_partial")[KEY]["omitted"]
    assert_same(loaded("from_partial/checkpoints/last.ckpt"), loaded("from_whole/checkpoints/last.ckpt"))


@pytest.mark.slow
def test_a_partial_checkpoint_without_digests_resumes_on_the_pretrained_base(folder):
    """As the released format has them, and stock Lightning."""
    for name in ("last", "best"):
        content = checkpoint("begun", name)
        content["state_dict"] |= content.pop(KEY)["changed"]
        torch.save(content, f"begun/checkpoints/{name}.ckpt")
    job = run("ByHook", folder, "begun", "resume=true").succeeds()
    assert "has no digest" in job.output
    assert metrics("begun") == pytest.approx(metrics("whole"), abs=1e-9)


class Scripted(fine_tunes.ByHook):
    def load_pretrained(self):
        self.base.load_state_dict(torch.load(self.weights))


def as_float32(state):
    return {name: x.float() if x.is_floating_point() else x for name, x in state.items()}


@pytest.mark.filterwarnings("ignore:Found keys that are in the model")  # Lightning says so before we load them
def test_a_script_of_your_own_loads_the_base_and_refuses_another(tmp_path):
    save_base(tmp_path / "base.pt")
    batches = DataLoader(fine_tunes.Points().load()["train"], 7)

    def fit(epochs, start=None):
        torch.manual_seed(epochs if start else 0)
        model = Scripted(str(tmp_path / "base.pt"))
        if start is None:
            model.load_pretrained()
        [trainer] = on("dp1", lambda make: make(max_epochs=epochs, limit_val_batches=0))
        trainer.fit(model, batches, ckpt_path=start)
        return trainer, model.state_dict()

    trainer, trained = fit(1)
    trainer.save_checkpoint(tmp_path / "begun.ckpt", weights_only=False)
    reopen = partial(Scripted.load_from_checkpoint, weights=str(tmp_path / "base.pt"))
    with (tmp_path / "begun.ckpt").open("rb") as file:
        for source in (file, tmp_path / "begun.ckpt"):
            assert_same(reopen(source).state_dict(), as_float32(trained), 0)
    assert_same(fit(2, tmp_path / "begun.ckpt")[1], fit(2)[1])
    save_base(tmp_path / "base.pt", seed=6)
    with pytest.raises(lockstep.UsageError, match="not the ones that it was trained with"):
        fit(2, tmp_path / "begun.ckpt")
    with pytest.raises(lockstep.UsageError, match="not the ones that it was trained with"):
        reopen(tmp_path / "begun.ckpt")


def test_the_stored_digest_keeps_its_formula():
    values = np.linspace(-1, 1, 2**18 + 5, dtype=np.float32)
    factors = np.frombuffer(hashlib.shake_128().digest(8 * 2**18), np.int64) | 1
    words = values.view(np.int32).astype(np.int64)
    sums = np.array([words[: 2**18] @ factors, words[2**18 :] @ factors[:5]])
    assert checksums([torch.from_numpy(values)]) == [int.from_bytes(hashlib.sha256(sums.tobytes()).digest()[:8])]
