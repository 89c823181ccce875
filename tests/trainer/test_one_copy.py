"""Under fsdp only the first rank builds real weights, and the run is still one device's."""

import pytest
import torch
from fine_tunes import COMMAND
from harness import assert_same, assert_same_run, evaluate, metrics, train
from subjects import layout

pytestmark = pytest.mark.slow


def run(kind, folder, name, *options):
    folder.mkdir(exist_ok=True)
    model = "+model._target_=fine_tunes.Built", f"+model.kind={kind}", "trainer.precision=32-true", "optimizer=sgd"
    command = *COMMAND, *model, "optimizer.lr=0.003", "trainer.max_epochs=2", *layout(name), "output_dir=run"
    train(*command, *options, cwd=folder, LAST_RANK=str(int(name[-1]) - 1)).succeeds()
    return folder / "run"


def notes(folder, rank):
    return set((folder / f"rank{rank}.txt").read_text().splitlines())


def test_the_other_ranks_never_hold_the_model_in_training_resuming_or_evaluating(tmp_path):
    expected = run("plain", tmp_path / "one", "single1")
    run("plain", tmp_path, "fsdp3", "trainer.max_epochs=1")
    assert_same_run(run("plain", tmp_path, "fsdp3", "resume=true"), expected, 1e-5)
    best = "ckpt_path=run/checkpoints/best.ckpt", "trust=[fine_tunes]"
    evaluate(*best, *layout("fsdp3"), "output_dir=eval", cwd=tmp_path).succeeds()
    assert metrics(tmp_path / "eval") == pytest.approx(metrics(expected), abs=1e-5)
    held = {"built with values: False", *(f"{stage} holds 0" for stage in ("fit", "validate", "test"))}
    assert notes(tmp_path, 1) == notes(tmp_path, 2) == held
    assert {"built with values: True", "test holds 10"} <= notes(tmp_path, 0)


@pytest.mark.parametrize("kind", ["reads", "draws", "hides"])
def test_a_constructor_that_depends_on_the_weights_is_run_again_with_them(kind, tmp_path):
    assert_same_run(run(kind, tmp_path, "fsdp2"), run(kind, tmp_path / "one", "single1"), 1e-5)
    assert {"built with values: True", "fit holds 0", "test holds 0"} <= notes(tmp_path, 1)


def test_a_hook_before_or_after_the_run_gets_the_weights_that_it_uses(tmp_path):
    assert_same_run(run("hooks", tmp_path, "fsdp3"), run("hooks", tmp_path / "one", "single1"), 1e-5)
    assert_same(torch.load(tmp_path / "at_the_end.pt"), torch.load(tmp_path / "one/at_the_end.pt"), 1e-5)
    assert notes(tmp_path, 1) == {"built with values: False", "fit holds 1", "test holds 1"}
