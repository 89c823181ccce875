"""Time and peak memory of loading generated annotations the size of COCO train2017, and a tenth of that.

python benchmarks/annotations.py [--formats coco voc] [--scales 0.1 1]
"""

import argparse
import json
import os
import random
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from PIL import Image

PICTURES, BOXES, CLASSES = 118_000, 860_000, 80
# Outlines are most of a real file: these bring it close to the 450 MB of train2017.
OUTLINE = json.dumps([[round(100 + 7.31 * i, 2) for i in range(52)]])


def write_pictures(folder, count):
    """Loading reads headers only, so hard links to a few files will do."""
    folder.mkdir()
    for i in range(count):
        if i % 1000:
            os.link(folder / f"{i - i % 1000}.jpg", folder / f"{i}.jpg")
        else:
            Image.new("RGB", (640, 480)).save(folder / f"{i}.jpg")


def random_box():
    return [round(random.uniform(1, limit), 2) for limit in (400, 300, 200, 150)]


def write_coco(root, pictures, boxes):
    write_pictures(root / "train2017", pictures)
    images = [{"id": i, "file_name": f"{i}.jpg", "width": 640, "height": 480} for i in range(pictures)]
    categories = [{"id": i, "name": f"class {i}"} for i in range(CLASSES)]
    annotations = ", ".join(
        f'{{"segmentation": {OUTLINE}, "area": 702.1, "iscrowd": 0, "image_id": {random.randrange(pictures)}, '
        f'"bbox": {random_box()}, "category_id": {i % CLASSES}, "id": {i}}}'
        for i in range(boxes)
    )
    (root / "annotations").mkdir()
    (root / "annotations/instances_train2017.json").write_text(
        f'{{"images": {json.dumps(images)}, "categories": {json.dumps(categories)}, "annotations": [{annotations}]}}'
    )


def write_voc(root, pictures, boxes):
    write_pictures(root / "JPEGImages", pictures)
    (root / "Annotations").mkdir()
    for picture in range(pictures):
        text = f"<annotation><filename>{picture}.jpg</filename><size><width>640</width><height>480</height></size>\n"
        for i in range(picture, boxes, pictures):
            x, y, width, height = map(int, random_box())
            text += (
                f"<object><name>class {i % CLASSES}</name><pose>Left</pose><truncated>0</truncated>"
                f"<difficult>0</difficult><bndbox><xmin>{x}</xmin><ymin>{y}</ymin><xmax>{x + width}</xmax>"
                f"<ymax>{y + height}</ymax></bndbox></object>\n"
            )
        (root / f"Annotations/{picture}.xml").write_text(text + "</annotation>")


def load(format, root):
    from lockstep.messages import silence_notices
    from lockstep_examples.data.coco import COCO
    from lockstep_examples.data.voc import VOC

    silence_notices(True)
    start = time.perf_counter()
    splits = {"coco": COCO, "voc": VOC}[format](root=root).load()
    seconds = time.perf_counter() - start
    return sum(map(len, splits.values())), seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def in_new_process(function, *args):
    """So that one stage's memory does not count in another's peak."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def main():
    writers = {"coco": write_coco, "voc": write_voc}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--formats", nargs="+", choices=writers, default=list(writers))
    parser.add_argument("--scales", nargs="+", type=float, default=[0.1, 1])
    options = parser.parse_args()
    for format in options.formats:
        for scale in options.scales:
            boxes = round(BOXES * scale)
            with tempfile.TemporaryDirectory() as root:
                in_new_process(writers[format], Path(root), round(PICTURES * scale), boxes)
                pictures, seconds, gigabytes = in_new_process(load, format, root)
            print(f"{format}: {pictures:,} pictures, {boxes:,} boxes: {seconds:.1f} s, {gigabytes:.1f} GB", flush=True)


if __name__ == "__main__":
    main()
