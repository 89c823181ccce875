import csv
import shutil
from types import SimpleNamespace

import pytest
import torch
import torchvision
from harness import evaluate, metrics, train
from PIL import Image

from lockstep import UsageError
from lockstep_examples.data.digits import bundled_digits
from lockstep_examples.models.image_classifier import ImageClassifier
from lockstep_examples.pictures import confusion_matrix

WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


@pytest.mark.slow
def test_a_folder_of_1000_digits_is_learnt_and_new_pictures_are_labelled_by_name(tmp_path):
    root, new, run, out = (tmp_path / name for name in ("digits", "new", "run", "out"))
    pictures, labels = bundled_digits()
    for at in [*range(0, 5000, 5), *range(1, 5000, 50)]:
        path = (new if at % 5 else root) / WORDS[labels[at]] / f"{at}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pictures[at, 0].numpy()).save(path)
    train("experiment=image_classifier", "data=image_folder", f"data.root={root}", f"output_dir={run}").succeeds()
    assert metrics(run)["test/accuracy"] >= 0.9

    shutil.rmtree(root)
    layout = ("strategy=ddp", "trainer.gpus=2", "strict=true")
    evaluate(f"ckpt_path={run}/checkpoints/best.ckpt", f"data.images={new}", f"output_dir={out}", *layout).succeeds()
    rows = list(csv.DictReader((out / "predictions.csv").read_text("utf-8-sig").splitlines()))
    assert len({row["file"] for row in rows}) == len(rows) == 100
    assert sum(row["file"].startswith(f"{row['label']}/") for row in rows) >= 88


def test_a_named_backbone_gets_its_weights_from_load_pretrained_and_keeps_a_head_of_its_own(monkeypatch):
    trained, asked = torchvision.models.squeezenet1_1().state_dict(), []
    monkeypatch.setattr(
        torchvision.models.WeightsEnum, "get_state_dict", lambda self, **_: asked.append(self) or trained
    )
    model = ImageClassifier(["a", "b"], 64, "squeezenet1_1")
    assert not asked
    model.load_pretrained()
    assert torch.equal(model.net.features[0].weight, trained["features.0.weight"])
    assert model(torch.rand(3, 3, 64, 64)).shape == (3, 2)


@pytest.mark.parametrize(
    ("backbone", "size", "message"),
    [
        ("resnet_18", 64, "Did you mean resnet18"),
        ("timm/hf-hub:someone/model", 64, "is unknown"),
        ("timm/vit_tiny_patch16_224", 64, "cannot take pictures of 64×64.*data.size"),
    ],
)
def test_a_backbone_that_will_not_do_is_refused_with_the_fix(backbone, size, message):
    with pytest.raises(UsageError, match=message):
        ImageClassifier(["a", "b"], size, backbone)


def test_the_confusion_matrix_has_true_classes_down_and_keeps_the_most_confused():
    outputs = {"target": torch.tensor([0, 1, 1, 1, 1, 3]), "prediction": torch.tensor([0, 1, 3, 3, 3, 3])}
    (axes,) = confusion_matrix(SimpleNamespace(classes=["a", "$b$", "c", "d"]), outputs, most_classes=2).axes
    assert axes.images[0].get_array().tolist() == [[0.25, 0.75], [0, 1]]
    assert [label.get_text() for label in axes.get_yticklabels()] == ["$b$", "d"]
    assert axes.get_title() == "3 of 6 right (2 of 4 classes shown)"
