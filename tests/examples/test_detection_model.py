import json
from urllib.error import URLError

import pytest
import torch
from examples.detection_files import write_coco, write_picture
from examples.detection_runs import TINY
from pycocotools.coco import COCO as Oracle
from safetensors.torch import save_file
from torchvision.models import resnet18
from torchvision.models.detection import fasterrcnn_resnet50_fpn

from lockstep import UsageError
from lockstep_examples.data.coco import COCO
from lockstep_examples.detection import weights
from lockstep_examples.models.faster_rcnn import FasterRCNN


def small(weights=None, classes=("cat",), **options):
    return FasterRCNN(["background", *classes], range(len(classes) + 1), weights, "resnet18", options=options)


def mock_coco_download(monkeypatch, download):
    monkeypatch.setattr(type(weights.COCO), "get_state_dict", lambda *args, **kwargs: download())


def test_the_default_model_computes_what_torchvisions_coco_detector_does(monkeypatch):
    torch.manual_seed(0)
    state = fasterrcnn_resnet50_fpn(weights_backbone=None).state_dict()
    for key, value in state.items():
        if key.endswith("bn3.weight"):
            value.fill_(0.1)  # or activations explode without live BatchNorm
    state["backbone.body.bn1.running_var"].fill_(1e-6)  # where BatchNorm's epsilon matters
    state["backbone.body.bn1.weight"].fill_(1e-3)
    unused = [label for label, name in enumerate(weights.COCO.meta["categories"]) if name == "N/A"]
    for key in ("cls_score.weight", "cls_score.bias", "bbox_pred.weight", "bbox_pred.bias"):
        state[weights.HEAD + key].view(91, -1)[unused] = 0  # rows go by name, and these share one
    mock_coco_download(monkeypatch, lambda: state)
    theirs = fasterrcnn_resnet50_fpn(weights="COCO_V1", box_score_thresh=0, **TINY).eval()
    ours = FasterRCNN(weights.COCO.meta["categories"], range(91), options={"box_score_thresh": 0, **TINY}).eval()
    ours.load_pretrained()
    trainable = [[name for name, p in net.named_parameters() if p.requires_grad] for net in (ours.net, theirs)]
    assert trainable[0] == trainable[1]
    images = [torch.rand(3, 50, 64)]
    with torch.no_grad():
        torch.testing.assert_close(ours.net(images), theirs(images), atol=1e-3, rtol=1e-3)


def test_classes_that_coco_knows_keep_their_rows_of_the_head(monkeypatch):
    state = small("coco", classes=["class"] * 90).net.state_dict()
    mock_coco_download(monkeypatch, lambda: state)
    model = small("coco", classes=["platelet", "Dog"])
    model.load_pretrained()
    head, dog = model.net.roi_heads.box_predictor, 18
    assert torch.equal(head.cls_score.weight[[0, 2]], state[f"{weights.HEAD}cls_score.weight"][[0, dog]])
    assert torch.equal(head.bbox_pred.bias[8:], state[f"{weights.HEAD}bbox_pred.bias"][4 * dog : 4 * dog + 4])


def test_a_hub_backbone_is_fetched_by_load_pretrained_and_not_by_the_constructor(tmp_path, monkeypatch):
    backbone, asked = resnet18(), []
    save_file(backbone.state_dict(), tmp_path / "file")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda name, file: asked.append(name) or tmp_path / "file")
    model = small("timm/resnet18.a1_in1k")
    assert not asked
    model.load_pretrained()
    assert asked == ["timm/resnet18.a1_in1k"]
    assert torch.equal(model.net.backbone.body.layer4[1].conv2.weight, backbone.layer4[1].conv2.weight)


def test_a_checkpoint_for_other_classes_gives_all_but_the_last_layer(tmp_path, capsys):
    trained = small(classes=["a", "b", "c"])
    torch.save({"state_dict": trained.state_dict()}, tmp_path / "best.ckpt")
    model = small(str(tmp_path / "best.ckpt"))
    model.load_pretrained()
    assert torch.equal(model.net.roi_heads.box_head.fc7.weight, trained.net.roi_heads.box_head.fc7.weight)
    assert "last layer starts anew" in capsys.readouterr().err


def test_weights_that_cannot_be_had_name_the_other_choices(tmp_path, monkeypatch):
    def offline(*args):
        raise URLError("no route")

    mock_coco_download(monkeypatch, offline)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    torch.save({"conv1.weight": torch.zeros(1)}, tmp_path / "other.pt")
    causes = {"coco": "no route", "a/b": "no route", "a/b.pth": "not a file", tmp_path / "other.pt": "does not fit"}
    model = small("coco")
    for source, cause in causes.items():
        model.weights = str(source)
        with pytest.raises(UsageError, match=rf"{cause}.*timm/resnet50\.a1_in1k.*weights=FILE.*weights=null"):
            model.load_pretrained()


def test_a_misspelt_option_is_refused():
    with pytest.raises(UsageError, match="no argument box_nms_tresh"):
        small(box_nms_tresh=0.3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_picture_without_objects_trains(dtype):
    target = {"boxes": torch.zeros(0, 4, dtype=dtype), "labels": torch.zeros(0, dtype=torch.long)}
    losses = small(**TINY).to(dtype).net([torch.rand(3, 64, 64, dtype=dtype)], [target])
    assert 0 < losses["loss_objectness"] < 10 and losses["loss_box_reg"] == 0


def test_mixed_precision_does_not_round_boxes_to_bfloat16():
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        (found,) = small(**TINY).eval().net([torch.rand(3, 64, 64)])
    assert not torch.equal(found["boxes"], found["boxes"].bfloat16().float())


def test_predictions_are_coco_results_in_the_data_sets_own_ids_and_pixels(tmp_path):
    write_picture(tmp_path / "a.jpg")
    path = write_coco(tmp_path / "labels.json", [(42, "a.jpg")], [(42, 17, [1, 1, 9, 9])], [(17, "cat")])
    data = COCO(test={"annotations": str(path)})
    batch = data.collate(list(data.load()["test"]))
    model = FasterRCNN(**data.model_args(), weights=None, backbone="resnet18", min_size=30).eval()
    found = {"boxes": torch.tensor([[5.0, 10, 20, 15]]), "labels": torch.tensor([1]), "scores": torch.tensor([0.5])}
    model.net.roi_heads.forward = lambda *args: ([found], {})
    (results,) = json.loads(json.dumps(model.predict_step(batch, 0)))
    (loaded,) = Oracle(path).loadRes(results).anns.values()
    assert [loaded[key] for key in ("image_id", "category_id", "bbox", "score")] == [42, 17, [10, 20, 30, 10], 0.5]
