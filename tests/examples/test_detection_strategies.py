import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from examples import detection_runs
from examples.detection_files import coco_eval_figures

import lockstep

LOSSES = ["loss_box_reg", "loss_classifier", "loss_objectness", "loss_rpn_box_reg"]
TRAIN, VAL = ("train", LOSSES), ("val", ["boxes", "labels", "scores"])
STEPS = [VAL, TRAIN, VAL, TRAIN, VAL]  # the sanity check comes first


def results_by_rank(run, strategy, devices, folder):
    if strategy == "dp":
        return [getattr(detection_runs, run)(lockstep.DPStrategy(), devices)]
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1])}
    command = [sys.executable, detection_runs.__file__, run, str(devices), str(folder)]
    subprocess.run(command, env=environment, check=True, timeout=300)
    results = [torch.load(folder / f"{rank}.pt") for rank in range(devices)]
    shutil.rmtree(folder)  # pytest would keep 330 MB a rank
    return results


@pytest.fixture(scope="module")
def one_device():
    return detection_runs.train(lockstep.DPStrategy(), 1)


def test_the_real_detector_gives_losses_in_training_and_boxes_in_validation(one_device):
    assert one_device["steps"] == [[step for step in STEPS for _shard in range(2)]]
    assert one_device["frozen_batches"] == 0
    assert one_device["changes"]["net.backbone.body.layer1.0.bn1.num_batches_tracked"] == 2
    assert {"val/map", "val/map_50", "val/map_75", *(f"train/{name}" for name in LOSSES)} <= {*one_device["logged"]}


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["dp", "ddp"])
def test_every_replica_is_in_the_right_mode_and_weights_match_one_device(one_device, strategy, tmp_path):
    ranks = results_by_rank("train", strategy, 2, tmp_path)
    assert [steps for rank in ranks for steps in rank["steps"]] == [STEPS, STEPS]
    assert one_device["changes"]["net.backbone.body.conv1.weight"].abs().max() > 1e-6
    for rank in ranks:
        torch.testing.assert_close(rank["changes"], one_device["changes"], rtol=0, atol=1e-10)


@pytest.mark.parametrize(
    ("strategy", "devices"), [("dp", 1), ("dp", 3), pytest.param("ddp", 3, marks=pytest.mark.slow)]
)
def test_map_equals_pycocotools_on_any_number_of_devices(strategy, devices, tmp_path):
    expected = coco_eval_figures()
    for figures in results_by_rank("score", strategy, devices, tmp_path):
        assert {name: figures[name] for name in expected} == pytest.approx(expected, abs=1e-6)
