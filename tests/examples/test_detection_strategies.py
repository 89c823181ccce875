import pytest
import torch
from examples import detection_runs
from examples.detection_files import coco_eval_figures
from harness import on

LOSSES = ["loss_box_reg", "loss_classifier", "loss_objectness", "loss_rpn_box_reg"]
TRAIN, VAL = ("train", LOSSES), ("val", ["boxes", "labels", "scores"])
STEPS = [VAL, TRAIN, VAL, TRAIN, VAL]  # the sanity check comes first


@pytest.fixture(scope="module")
def one_device():
    return on("dp1", detection_runs.train)[0]


def test_the_real_detector_gives_losses_in_training_and_boxes_in_validation(one_device):
    assert one_device["steps"] == [STEPS]
    assert one_device["frozen_batches"] == 0
    assert one_device["changes"]["net.backbone.body.layer1.0.bn1.num_batches_tracked"] == 2
    assert {"val/map", "val/map_50", "val/map_75", *(f"train/{name}" for name in LOSSES)} <= {*one_device["logged"]}


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["dp2", "ddp2"])
def test_every_rank_is_in_the_right_mode_and_weights_match_one_device(one_device, layout):
    ranks = on(layout, detection_runs.train)
    assert [steps for rank in ranks for steps in rank["steps"]] == [STEPS] * len(ranks)
    assert one_device["changes"]["net.backbone.body.conv1.weight"].abs().max() > 1e-6
    for rank in ranks:
        torch.testing.assert_close(rank["changes"], one_device["changes"], rtol=0, atol=1e-10)


@pytest.mark.parametrize("layout", ["dp1", "dp3", pytest.param("ddp3", marks=pytest.mark.slow)])
def test_map_equals_pycocotools_on_any_number_of_devices(layout):
    expected = coco_eval_figures()
    for figures in on(layout, detection_runs.score):
        assert {name: figures[name] for name in expected} == pytest.approx(expected, abs=1e-6)
