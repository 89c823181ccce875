import csv
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
import torchvision
from harness import Job, evaluate, metrics, stock_trainer, train
from PIL import Image, ImageDraw
from torch.utils.data import DataLoader, TensorDataset

from lockstep import UsageError
from lockstep.callbacks.mistakes import Mistakes
from lockstep.run import cli
from lockstep_data.pictures import bundled_digits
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


def step(model, labels):
    """The loss of one batch of plain pictures, whose shade is their label, and what the network got and gave."""
    calls = []
    model.net.register_forward_hook(
        lambda _, inputs, logits: calls.append((inputs[0] * model.std + model.mean, logits))
    )
    model.log = lambda *_, **__: None
    loss = model.training_step([labels.float().view(-1, 1, 1, 1).repeat(1, 3, 32, 32), labels], 0)
    return loss, *calls[0]


@pytest.mark.parametrize("options", [{"mixup": 5}, {"cutmix": 5}, {"mixup": 5.0, "cutmix": 5.0}])
def test_a_mixed_pictures_label_is_each_classes_share_of_it_and_is_smoothed(options):
    torch.manual_seed(0)
    model = ImageClassifier(["a", "b"], 32, label_smoothing=0.2, **options)
    loss, pictures, logits = step(model, torch.tensor([0, 1, 1, 0]))
    share = pictures.mean((1, 2, 3))
    assert 0.01 < share[1] < 0.99
    target = 0.8 * torch.stack([1 - share, share], 1) + 0.1
    assert loss.item() == pytest.approx(-(target * logits.log_softmax(1)).sum(1).mean().item(), abs=1e-5)


def test_balanced_weights_make_the_loss_a_mean_over_the_classes():
    labels = torch.tensor([0, 0, 0, 1])
    loss, _, logits = step(ImageClassifier(["a", "b"], 32, class_weights="balanced", class_counts=[30, 10]), labels)
    each = -logits.log_softmax(1)[range(4), labels]
    assert loss.item() == pytest.approx(((each[:3].mean() + each[3]) / 2).item())


@pytest.mark.filterwarnings("ignore")  # the stock Trainer's advice
@pytest.mark.parametrize(("backbone", "head"), [("small", "net.17."), ("timm/resnet10t", "net.fc.")])
def test_a_frozen_backbone_keeps_its_weights_and_its_statistics(backbone, head):
    model = ImageClassifier(["a", "b"], 32, backbone, freeze=True)
    before = {key: value.clone() for key, value in model.state_dict().items()}
    loader = DataLoader(TensorDataset(torch.rand(4, 3, 32, 32), torch.tensor([0, 1, 0, 1])), 4)
    stock_trainer(precision="32-true").fit(model.train(), loader, loader)
    changed = [key for key, value in model.state_dict().items() if not torch.equal(value, before[key])]
    assert changed == [f"{head}weight", f"{head}bias"]


@pytest.mark.filterwarnings("ignore")
def test_each_class_has_its_precision_and_recall_and_the_surest_mistake_is_drawn_first(tmp_path):
    class Reader(ImageClassifier):
        def forward(self, pictures):
            return 5 * pictures[:, :, 0, 0]  # the brightest channel is the class

    colours = torch.tensor([[1, 0, 0], [0.4, 0, 0], [0, 1, 0], [0, 0.6, 0], [0.8, 0, 0]])
    data = TensorDataset(colours[:, :, None, None].repeat(1, 1, 32, 32), torch.tensor([0, 1, 1, 2, 2]))
    trainer = stock_trainer(callbacks=[Mistakes(tmp_path, count=2)])
    (values,) = trainer.test(Reader(["r", "g", "b"], 32), DataLoader(data, 2), verbose=False)
    found = [values[f"test/{score}/{name}"] for score in ("precision", "recall") for name in "rgb"]
    assert found == pytest.approx([1 / 3, 1 / 2, 0, 1, 1 / 2, 0])
    sheet = Image.open(tmp_path / "test_mistakes.png")
    assert (sheet.width, [sheet.getpixel((x, 80)) for x in (80, 240)]) == (328, [(204, 0, 0), (0, 153, 0)])


def evaluate_and_note_the_text(arguments):
    draw = ImageDraw.ImageDraw.text

    def noting(self, place, text, *args, **kwargs):
        with open("drawn", "a") as file:
            print(text, file=file)
        return draw(self, place, text, *args, **kwargs)

    ImageDraw.ImageDraw.text = noting
    return cli.evaluate(arguments)


@pytest.mark.slow
def test_each_mistake_is_drawn_with_its_files_name(tmp_path):
    for at, pixels in enumerate(np.random.default_rng(0).integers(256, size=(36, 32, 32, 3), dtype=np.uint8)):
        folder = tmp_path / "pets" / ("train", "val", "test")[at % 3] / ("cat", "dog")[at % 2]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{at}.png")
    options = "experiment=image_classifier", "data=image_folder", "data.root=pets", "data.batch_size=5"
    train(*options, "trainer.max_epochs=1", "callbacks=none", "output_dir=run", cwd=tmp_path).succeeds()
    evaluating = "ckpt_path=run/checkpoints/best.ckpt", "output_dir=eval", "strategy=dp", "trainer.gpus=2"
    Job(evaluate_and_note_the_text, *evaluating, cwd=tmp_path).succeeds()
    wrong = pd.read_csv(tmp_path / "eval/predictions.csv").query("label != target")
    drawn = re.findall(r"true: (\w+)\n(test/.*)", (tmp_path / "drawn").read_text())
    assert sorted(drawn) == sorted(zip(wrong.target, wrong.file, strict=True)) != []
