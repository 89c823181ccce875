import json
import shutil

import pytest
from examples.detection_files import write_coco, write_picture
from harness import evaluate, metrics, train
from PIL import Image

TINY = ["model.weights=null", "model.min_size=64", "model.max_size=64", "model.options.box_batch_size_per_image=8"]


@pytest.mark.slow
def test_a_model_trained_on_an_export_predicts_on_a_plain_folder_once_the_export_is_gone(tmp_path):
    root, run, photos, out = (tmp_path / name for name in ("export", "run", "photos", "out"))
    for split in ("train", "valid", "test"):
        for id in range(3):
            write_picture(root / split / f"{id}.jpg")
        images, boxes = [(id, f"{id}.jpg") for id in range(3)], [(0, 0, [5, 5, 30, 30]), (1, 17, [9, 9, 40, 20])]
        write_coco(root / split / "_annotations.coco.json", images, boxes, [(0, "cat"), (17, "dog")])
    model = [*TINY, "model.options.rpn_post_nms_top_n_test=8", "model.options.box_score_thresh=0"]
    data = ["data=coco", f"data.root={root}"]
    train("experiment=faster_rcnn_small", *model, *data, "trainer.max_epochs=1", f"output_dir={run}").succeeds()
    assert {"val/map", "test/map_50", "test/map_75", "test/ap/cat", "test/ap/dog"} <= metrics(run).keys()
    assert metrics(run)["test/samples"] == 3

    shutil.rmtree(root)
    sizes = {"a.JPG": (800, 600), "b.png": (800, 600), "more/b.png": (500, 700)}
    for name, size in sizes.items():
        write_picture(photos / name, size)
    layout = ("strategy=ddp", "trainer.gpus=2", "data.batch_size=2")  # a rank has no rows of the last batch
    evaluate(f"ckpt_path={run}/checkpoints/best.ckpt", f"data.images={photos}", f"output_dir={out}", *layout).succeeds()
    assert {name: Image.open(out / "predictions" / name).size for name in sizes} == sizes
    shutil.rmtree(run)  # large checkpoints
    results = json.loads((out / "predictions.json").read_text())
    assert {result["image_id"] for result in results} == sizes.keys()
    assert {(result["category_id"], result["category_name"]) for result in results} == {(0, "cat"), (17, "dog")}
    assert 64 < max(result["bbox"][0] + result["bbox"][2] for result in results) < 800.01
