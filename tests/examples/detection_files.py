"""Small data sets on disk, and the shared real ones."""

import json
import os
from pathlib import Path

import pytest
import torch
from PIL import Image


def shared(name):
    if "LOCKSTEP_TEST_DATA" not in os.environ:
        pytest.skip(f"needs {name} in the folder that LOCKSTEP_TEST_DATA names")
    return Path(os.environ["LOCKSTEP_TEST_DATA"]) / name


def write_picture(path, size=(80, 60), **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, "grey").save(path, **options)


def write_coco(path, images, boxes, categories=((1, "cat"),)):
    """`images` are (id, file name), and `boxes` are (image id, category id, bbox[, more fields])."""
    content = {
        "images": [{"id": id, "file_name": name, "width": 80, "height": 60} for id, name in images],
        "categories": [{"id": id, "name": name} for id, name in categories],
        "annotations": [
            {"id": i, "image_id": image, "category_id": category, "bbox": bbox, **dict(*more)}
            for i, (image, category, bbox, *more) in enumerate(boxes, 1)
        ],
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, ensure_ascii=False), encoding="utf-8")
    return path


def write_voc(path, objects, size=(80, 60)):
    """`objects` are (name, corners[, more XML])."""
    text = f"<annotation><size><width>{size[0]}</width><height>{size[1]}</height></size>"
    for name, (x1, y1, x2, y2), *more in objects:
        box = f"<bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox>"
        text += f"<object><name>{name}</name>{''.join(more)}{box}</object>"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text + "</annotation>", encoding="utf-8")
    return path


def coco_eval_samples():
    """The classes, and a prediction and a target for each image of the shared pair of files."""
    truth = json.loads(shared("coco_eval/instances_val2014_100.json").read_text())
    results = json.loads(shared("coco_eval/instances_val2014_fakebbox100_results.json").read_text())
    labels = {category["id"]: label for label, category in enumerate(truth["categories"], 1)}

    def columns(entries, image, **fields):
        own = [entry for entry in entries if entry["image_id"] == image]
        boxes = [[x, y, x + w, y + h] for x, y, w, h in (entry["bbox"] for entry in own)]
        return {
            "boxes": torch.tensor(boxes).view(-1, 4),
            "labels": torch.tensor([labels[entry["category_id"]] for entry in own], dtype=torch.long),
            **{name: torch.tensor([entry[field] for entry in own]) for name, field in fields.items()},
        }

    samples = [
        (columns(results, id, scores="score"), columns(truth["annotations"], id, area="area", iscrowd="iscrowd"))
        for id in sorted(image["id"] for image in truth["images"])
    ]
    return ["background", *(category["name"] for category in truth["categories"])], samples


def coco_eval_figures():
    """What pycocotools gives for that pair, under our names."""
    expected = json.loads(shared("coco_eval/expected_bbox.json").read_text())
    names = {"AP50": "map_50", "AP75": "map_75", "AR1": "mar_1", "AR10": "mar_10", "AR100": "mar_100"}
    return {names.get(key, f"m{key.lower()}"): value for key, value in expected.items()}
