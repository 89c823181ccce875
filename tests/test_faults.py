"""The five faults that the project exists for, each as the plain Lightning script that its user would write."""

import os
import re
import subprocess
import sys

import pytest
from faults import a_eval_mode, b_custom_batch, c_checkpoint_hang, d_averaged_outputs, e_list_states
from harness import ROOT

import lockstep

pytestmark = pytest.mark.parametrize("strategy", ["dp", pytest.param("ddp", marks=pytest.mark.slow)])


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def results(script, strategy, **options):
    """One for each rank. ddp starts its other process by running the script again, so it gets a real command."""
    if strategy == "dp":
        return [script.main(strategy=lockstep.DPStrategy(**options), devices=2)]
    done = subprocess.run([sys.executable, script.__file__, "ddp"], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    found = [float(value) for value in re.findall(r"result (\S+)", done.stdout)]
    assert len(found) == 2
    return found


def assert_all_near(values, expected, tolerance=1e-9):
    assert values == pytest.approx([expected] * len(values), abs=tolerance)


def test_fault_a_every_replica_is_in_the_right_mode_and_frozen_parts_stay_frozen(strategy):
    with pytest.raises(AttributeError, match="'list' object has no attribute 'values'"):
        a_eval_mode.main(devices=1)
    assert_all_near(results(a_eval_mode, strategy), a_eval_mode.main(strategy=lockstep.DPStrategy(), devices=1))


def test_fault_b_a_custom_batch_is_moved_for_each_shard_and_the_loss_is_one_scalar(strategy):
    expected = b_custom_batch.main(strategy=lockstep.DPStrategy(shards=2), devices=1)
    assert_all_near(results(b_custom_batch, strategy, shards=2), expected)


def test_fault_c_all_ranks_monitor_one_devices_value(strategy):
    assert_all_near(results(c_checkpoint_hang, strategy), c_checkpoint_hang.main(devices=1))


def test_fault_d_a_callback_gets_every_prediction_and_not_their_mean(strategy):
    assert_all_near(results(d_averaged_outputs, strategy), d_averaged_outputs.main(devices=1))


def test_fault_e_a_metric_with_list_states_gives_one_devices_value(strategy):
    # Stock Lightning leaves the metric's own constants in float32.
    assert_all_near(results(e_list_states, strategy), e_list_states.main(devices=1), 1e-6)


SCRIPT = """
import sys, pytorch_lightning as pl, lockstep
from subjects import Lines, Toy
strategy = {"dp": lockstep.DPStrategy, "ddp": lockstep.DDPStrategy}[sys.argv[1]](timeout=4)
pl.Trainer(strategy=strategy, accelerator="cpu", devices=2, max_epochs=9).fit(Toy(dropout=0.0), Lines(batch_size=7))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "words"),
    [("raise", "a bug in the user's model"), ("loop", "(Rank 1|The run) is behind"), ("SIGTERM", "")],
)
def test_a_script_ends_too_when_a_worker_fails_stalls_or_is_told_to_stop(strategy, fault, words, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    rank = int(strategy == "ddp")
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "tests"), "FAULT": f"{fault} train 2 {rank}"}
    # The pipes stay open while any process of the run is left, so this also waits for those.
    done = subprocess.run(
        [sys.executable, "script.py", strategy], env=environment, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 143 if fault == "SIGTERM" else done.returncode != 0
    assert re.search(words, done.stderr)
    assert done.stderr.count("Traceback") == (fault == "raise"), done.stderr
