"""An annotation set is the same data in any format, however an ordinary tool or editor has saved it."""

import json
import tempfile
from pathlib import Path
from types import SimpleNamespace
from xml.sax.saxutils import escape

import numpy as np
import pytest
import yaml
from examples.detection_files import write_picture
from hypothesis import given
from hypothesis import strategies as st

from lockstep_examples.data.coco import COCO
from lockstep_examples.data.voc import VOC
from lockstep_examples.data.yolo import YOLO

WIDTH, HEIGHT = 80, 40
NAMES = ["cat", "Käfer", "no", "tea & cake", "007", "crème brûlée"]
BOX = st.tuples(st.sampled_from(NAMES), st.integers(0, 39), st.integers(0, 19), st.integers(2, 40), st.integers(2, 20))
PICTURES = st.tuples(st.lists(BOX, min_size=1, max_size=3), st.lists(BOX, max_size=2), st.lists(BOX, max_size=2))
STYLE = st.builds(
    SimpleNamespace,
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    newline=st.sampled_from(["\n", "\r\n"]),
    ending=st.sampled_from(["", "\n", " \n\n"]),
    indent=st.sampled_from([None, 2]),
    number=st.sampled_from(["{:g}", "{:.6f}", "{:e}"]),
    decimal=st.sampled_from(".,"),
    separator=st.sampled_from([" ", "\t", "  ", ", ", ";"]),
    stem=st.sampled_from(["{}", "IMG {}", "été.{}"]),
    suffix=st.sampled_from([".jpg", ".JPG", ".png"]),
    names=st.permutations(NAMES),
    other=st.booleans(),  # the format's other usual way to write a thing
)


def save(path, text, style):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes((text + style.ending).replace("\n", style.newline).encode(style.encoding))


def spelt(value, style):
    return style.number.format(value).replace(".", style.decimal)


def as_coco(root, pictures, style):
    number = (lambda value: spelt(value, style)) if style.other else float
    content = {
        "images": [{"id": at, "file_name": stem + style.suffix} for at, stem in enumerate(pictures)],
        "categories": [{"id": 3 * at, "name": name} for at, name in enumerate(style.names)],
        "annotations": [
            {"image_id": at, "category_id": 3 * style.names.index(name), "bbox": [*map(number, box)]}
            for at, boxes in enumerate(pictures.values())
            for name, *box in boxes
        ],
    }
    save(root / "test" / "labels.json", json.dumps(content, indent=style.indent, ensure_ascii=False), style)
    return COCO(str(root))


def as_voc(root, pictures, style):
    for stem, boxes in pictures.items():
        lines = ['<?xml version="1.0" encoding="utf-8"?>'] * style.other + ["<annotation>"]
        for name, x, y, width, height in boxes:
            corners = {"xmin": x, "xmax": x + width, "ymin": y, "ymax": y + height}
            cells = "".join(f"<{tag}>{spelt(value, style)}</{tag}>" for tag, value in corners.items())
            lines += ["<object>", f"<name>{escape(name)}</name>", f"<bndbox>{cells}</bndbox>", "</object>"]
        save(root / "test" / f"{stem}.xml", ("\n  " if style.indent else "").join([*lines, "</annotation>"]), style)
    return VOC(str(root))


def as_yolo(root, pictures, style):
    settings = {"test": "test", "names": dict(enumerate(style.names)) if style.other else style.names}
    save(root / "data.yaml", yaml.safe_dump(settings, allow_unicode=True, default_flow_style=not style.indent), style)
    for stem, boxes in pictures.items():
        lines = []
        for name, x, y, width, height in boxes:
            values = ((x + width / 2) / WIDTH, (y + height / 2) / HEIGHT, width / WIDTH, height / HEIGHT)
            lines.append(style.separator.join([str(style.names.index(name)), *(spelt(v, style) for v in values)]))
        if lines or style.other:  # a picture without objects has an empty file, or none
            save(root / "test" / f"{stem}.txt", "\n".join(lines), style)
    return YOLO(str(root))


@pytest.mark.parametrize("write", [as_coco, as_voc, as_yolo])
@given(PICTURES, STYLE)
def test_annotations_in_any_ordinary_style_read_back_as_written(write, boxes, style):
    pictures = {style.stem.format(at): own for at, own in enumerate(boxes)}
    with tempfile.TemporaryDirectory() as folder:
        for stem in pictures:
            write_picture(Path(folder, "test", stem + style.suffix), (WIDTH, HEIGHT))
        data = write(Path(folder), pictures, style)
        read = [target for _, target in data.load()["test"]]
    classes = data.model_args()["classes"]
    for target, (stem, written) in zip(read, pictures.items(), strict=True):
        assert target["file_name"] == stem + style.suffix
        assert [classes[label] for label in target["labels"]] == [name for name, *_ in written]
        corners = np.reshape([(x, y, x + width, y + height) for _, x, y, width, height in written], (-1, 4))
        np.testing.assert_allclose(target["boxes"], corners, atol=1e-3)
