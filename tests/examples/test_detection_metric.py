import numpy as np
import pytest
import torch
from examples.detection_files import coco_eval_figures, coco_eval_samples
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.ops import box_convert

from lockstep_examples.detection.average_precision import AveragePrecision

CLASSES = ["background", "cat", "dog", "bird"]


def score(samples, classes=CLASSES, limit=100):
    metric = AveragePrecision(classes, limit)
    for prediction, target in samples:
        metric.update([prediction], [target])
    return {name: value.item() for name, value in metric.compute().items()}


def cats(*boxes, **fields):
    tensors = {name: torch.tensor(values) for name, values in fields.items()}
    return {"boxes": torch.tensor(boxes).float().view(-1, 4), "labels": torch.ones(len(boxes)).long(), **tensors}


def crowded_sample(generator):
    boxes = box_convert(torch.randint(5, 150, (40, 4), generator=generator).float(), "xywh", "xyxy")
    labels = torch.randint(1, 3, (40,), generator=generator)
    guesses = boxes.repeat(8, 1) + torch.randint(-2, 3, (320, 4), generator=generator)
    scores = torch.rand(320, generator=generator).round(decimals=2)  # with ties
    target = {"boxes": boxes, "labels": labels, "iscrowd": torch.arange(40) < 2}
    return {"boxes": guesses, "labels": labels.repeat(8), "scores": scores}, target


def pycocotools_precision(samples, limit):
    def rows(part, field, key):
        return [
            {"image_id": image, "category_id": label, "bbox": box, "area": box[2] * box[3], key: value}
            for image, sample in enumerate(samples)
            for box, label, value in zip(
                box_convert(sample[part]["boxes"], "xyxy", "xywh").tolist(),
                sample[part]["labels"].tolist(),
                sample[part][field].tolist(),
                strict=True,
            )
        ]

    truth = COCO()
    truth.dataset = {
        "images": [{"id": image} for image in range(len(samples))],
        "categories": [{"id": 1}, {"id": 2}],
        "annotations": [{"id": id, **row} for id, row in enumerate(rows(1, "iscrowd", "iscrowd"), 1)],
    }
    truth.createIndex()
    evaluation = COCOeval(truth, truth.loadRes(rows(0, "scores", "score")), "bbox")
    evaluation.params.maxDets = [limit]
    evaluation.evaluate()
    evaluation.accumulate()
    return evaluation.eval["precision"][..., 0, 0]


def test_all_twelve_figures_equal_pycocotools_on_real_annotations():
    classes, samples = coco_eval_samples()
    figures, expected = score(samples, classes), coco_eval_figures()
    assert len(expected) == 12
    assert {name: figures[name] for name in expected} == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("limit", [5, 100, 300])
def test_any_detection_limit_gives_pycocotools_figures_for_each_class(limit):
    generator = torch.Generator().manual_seed(0)
    samples = [crowded_sample(generator) for _ in range(3)]
    figures, precision = score(samples, limit=limit), pycocotools_precision(samples, limit)
    ours = [figures[name] for name in ("map", "map_50", "map_75", "ap/cat", "ap/dog")]
    cells = (precision, precision[0], precision[5], precision[..., 0], precision[..., 1])
    assert ours == pytest.approx([np.mean(part) for part in cells], abs=1e-9)
    assert "ap/bird" not in figures


def test_a_difficult_box_need_not_be_found_and_excuses_only_its_own_match():
    easy, difficult, inside = [0, 0, 10, 10], [20, 20, 60, 60], [30, 30, 35, 35]
    target = cats(easy, difficult, difficult=[False, True])
    assert score([(cats(easy, scores=[0.5]), target)])["map"] == pytest.approx(1)
    assert score([(cats(difficult, easy, scores=[0.9, 0.5]), target)])["map"] == pytest.approx(1)
    assert score([(cats(inside, easy, scores=[0.9, 0.5]), target)])["map"] == pytest.approx(0.5)


@pytest.mark.filterwarnings("ignore:The ``compute`` method")
@pytest.mark.parametrize(
    "samples",
    [[], [(cats(scores=[]), cats([0, 0, 9, 9]))], [(cats([0, 0, 9, 9], scores=[0.5]), cats())]],
    ids=["no updates", "no detections", "no true boxes"],
)
def test_nothing_to_match_scores_zero_in_silence(samples, capfd):
    figures = score(samples)
    assert {"map", "map_50", "map_75"} <= figures.keys()
    assert set(figures.values()) == {0}
    assert capfd.readouterr() == ("", "")
