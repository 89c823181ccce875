import re
import resource

import psutil
import pytest
import torch
from examples.detection_files import shared, write_coco, write_picture, write_voc
from harness import Job
from torchvision.datasets import VOCDetection
from torchvision.transforms import v2

from lockstep import UsageError
from lockstep_data.boxes.values import read_text
from lockstep_examples.data.coco import COCO
from lockstep_examples.data.scenes import Scenes
from lockstep_examples.data.voc import VOC

BOX = [10, 20, 30, 15]
CORNERS = [10, 20, 40, 35]
CAT = [("cat", CORNERS)]


def targets(data, split="test"):
    return [target for _, target in data.load()[split]]


def coco(folder, boxes, categories=((1, "cat"),), split="test", **options):
    write_picture(folder / "a.jpg")
    path = write_coco(folder / "labels.json", [(7, "a.jpg")], boxes, categories)
    return COCO(**{split: {"annotations": str(path)}, "val": {"annotations": str(path)}}, **options)


def voc(folder, objects):
    write_picture(folder / "a.jpg")
    write_voc(folder / "a.xml", objects)
    return VOC(test={"annotations": str(folder)})


def rewrite(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_bccd_is_read_as_torchvision_reads_it_less_two_empty_boxes(tmp_path, capsys):
    data = VOC(root=str(shared("bccd")))
    splits = data.load()
    assert [len(splits[name]) for name in ("train", "val", "test")] == [205, 87, 72]
    notices = capsys.readouterr().err
    assert re.findall(r"1 box dropped.*BloodImage_(\d+)", notices) == ["00343", "00338"]
    (tmp_path / "VOCdevkit").mkdir()
    (tmp_path / "VOCdevkit/VOC2007").symlink_to(shared("bccd").absolute())
    classes = data.model_args()["classes"]
    for (_, target), (_, parsed) in zip(splits["test"], VOCDetection(tmp_path, "2007", "test"), strict=True):
        objects = parsed["annotation"]["object"]
        assert target["boxes"].tolist() == [[float(value) for value in one["bndbox"].values()] for one in objects]
        assert [classes[label] for label in target["labels"]] == [one["name"] for one in objects]


@pytest.mark.parametrize(
    ("annotations", "pictures", "val"),
    [
        ("annotations/instances_{}2017.json", "{}2017", "val"),
        ("annotations/instances_{}2014.json", "images/{}2014", "val"),
        ("annotations/{}.json", "images", "Validation"),
        ("{}/_annotations.coco.json", "{}", "valid"),
    ],
)
def test_coco_layouts_are_found(tmp_path, annotations, pictures, val):
    for id, split in enumerate(["train", val, "test"]):
        write_picture(tmp_path / pictures.format(split) / f"{id}.jpg")
        write_coco(tmp_path / annotations.format(split), [(id, f"{id}.jpg")], [(id, 1, BOX)])
    data = COCO(root=str(tmp_path))
    assert [targets(data, split)[0]["image_id"] for split in ("val", "test")] == [1, 2]
    assert targets(data, "train")[0]["boxes"].tolist() == [CORNERS]


@pytest.mark.parametrize(
    ("annotations", "pictures", "lists"),
    [
        ("Annotations", "JPEGImages", "ImageSets/Main"),
        ("VOCdevkit/VOC2012/Annotations", "VOCdevkit/VOC2012/JPEGImages", "VOCdevkit/VOC2012/ImageSets/Main"),
        ("{}", "{}", None),
        ("annotations/{}", "images/{}", None),
    ],
)
def test_voc_layouts_are_found(tmp_path, annotations, pictures, lists):
    for split in ("train", "val", "test"):
        write_picture(tmp_path / pictures.format(split) / f"my {split}.JPG")
        write_voc(tmp_path / annotations.format(split) / f"my {split}.xml", CAT)
        if lists:
            (tmp_path / lists).mkdir(parents=True, exist_ok=True)
            (tmp_path / lists / f"{split}.txt").write_bytes(f"my {split} \r\n\r\n".encode("utf-8-sig"))
    data = VOC(root=str(tmp_path))
    assert [[one["image_id"] for one in targets(data, split)] for split in ("val", "test")] == [["my val"], ["my test"]]
    assert [one["boxes"].tolist() for one in targets(data, "train")] == [[CORNERS]]


def test_without_a_validation_split_some_pictures_are_held_out_of_training(tmp_path, capsys):
    for i in range(10):
        write_picture(tmp_path / f"{i}.png")
        write_voc(tmp_path / f"{i}.xml", [("cat", [i, 0, 20, 20])])
    write_picture(tmp_path / "unlabelled.png")
    data = VOC(root=str(tmp_path), val_fraction=0.2)
    train, val = ([int(one["boxes"][0, 0]) for one in targets(data, split)] for split in ("train", "val"))
    assert len(val) == 2 and sorted(train + val) == list(range(10))
    assert "1 picture left out, with no XML file" in capsys.readouterr().err


def test_boxes_are_repaired_or_dropped_and_counted(tmp_path, capsys):
    boxes = [[1.5, 2.25, 10, 10], [70, -5, 30, 20], [30, 30, -10, -10], [5, 5, 0, 9], [90, 5, 9, 9]]
    (target,) = targets(coco(tmp_path, [(7, 1, box) for box in boxes]))
    assert target["boxes"].tolist() == [[1.5, 2.25, 11.5, 12.25], [70, 0, 80, 15], [20, 20, 30, 30]]
    notices = capsys.readouterr().err
    assert all(text in notices for text in ("2 boxes dropped", "1 box cut", "1 box with swapped corners"))


def test_crowds_reach_the_metric_but_not_training(tmp_path, capsys):
    data = coco(tmp_path, [(7, 1, BOX, {"iscrowd": 1, "area": 99.5})], split="train")
    assert targets(data, "train")[0]["boxes"].shape == (0, 4)
    (target,) = targets(data, "val")
    assert (target["iscrowd"].tolist(), target["area"].tolist()) == ([True], [99.5])
    assert "1 box marked as a crowd" in capsys.readouterr().err


def test_voc_objects_keep_their_own_box_and_their_difficult_flag(tmp_path):
    part = "<part><name>ear</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>2</xmax><ymax>2</ymax></bndbox></part>"
    objects = [("cat", CORNERS, part), (" cat\n", ["1.5", "2,5", " 9 ", "1e1"], "<difficult>True</difficult>")]
    (target,) = targets(voc(tmp_path, objects))
    assert target["boxes"].tolist() == [CORNERS, [1.5, 2.5, 9, 10]]
    assert (target["labels"].tolist(), target["difficult"].tolist()) == ([1, 1], [False, True])


def test_category_ids_from_zero_and_with_gaps_become_labels_and_back(tmp_path):
    data = coco(tmp_path, [(7, 90, BOX), (7, "0", BOX)], [(90, "ant\0"), (0, " bee"), (95, "ant"), (3, "unused")])
    assert targets(data)[0]["labels"].tolist() == [2, 1]
    assert data.model_args() == {"classes": ["background", "bee", "ant"], "category_ids": [-1, 0, 90]}


def test_other_data_is_read_with_the_stored_classes_and_its_own_ids(tmp_path, capsys):
    data = coco(tmp_path, [(7, 1, BOX), (7, 2, BOX)], [(1, "dog"), (2, "fox")])
    data.load_state_dict({"classes": ["cat", "dog"], "category_ids": [1, 2]})
    assert targets(data)[0]["labels"].tolist() == [2]
    assert data.model_args() == {"classes": ["background", "cat", "dog"], "category_ids": [-1, 3, 1]}
    assert "1 box dropped, of classes that the model does not know (fox)" in capsys.readouterr().err


def test_unlabelled_pictures_need_no_training_data(tmp_path):
    for name in ("b.JPG", "more/a.png"):
        write_picture(tmp_path / name)
    (tmp_path / "._b.JPG").write_text("macOS metadata")
    data = VOC(root="gone", images=str(tmp_path))
    data.load_state_dict({"classes": ["cat"], "category_ids": [1]})
    assert list(data.load()) == ["predict"]
    assert [target["image_id"] for target in targets(data, "predict")] == ["b.JPG", "more/a.png"]


def test_transforms_move_boxes_in_training_only_and_emptied_boxes_go(tmp_path):
    transforms = [v2.RandomHorizontalFlip(p=1), v2.CenterCrop((60, 60))]
    data = coco(tmp_path, [(7, 1, BOX), (7, 1, [0, 0, 5, 5])], split="train", transforms=transforms)
    (target,) = targets(data, "train")
    assert (target["boxes"].tolist(), target["labels"].tolist()) == ([[30, 20, 60, 35]], [1])
    assert type(target["boxes"]) is torch.Tensor
    assert targets(data, "val")[0]["boxes"].tolist() == [CORNERS, [0, 0, 5, 5]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_of_one_word_is_read_in_its_own_encoding(encoding, tmp_path):
    for word in ("Öl", "Käfer", "café", "été", "niño", "Größe", "Ähre\n", "maïs", "São", "œuf", "cat", "Bär\r\n"):
        (tmp_path / "list.txt").write_bytes(word.encode(encoding))
        assert read_text(tmp_path / "list.txt", 100) == word.strip()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("file", ["labels.json", "a.xml"])
def test_annotations_are_read_in_the_encodings_that_editors_save(tmp_path, file, encoding):
    data = voc(tmp_path, [("Käfer", CORNERS)]) if file == "a.xml" else coco(tmp_path, [(7, 1, BOX)], [(1, "Käfer")])
    (tmp_path / file).write_bytes(("\r\n" + (tmp_path / file).read_text("utf-8")).encode(encoding))
    assert targets(data)[0]["boxes"].tolist() == [CORNERS]
    assert data.model_args()["classes"][1] == "Käfer"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"a.jpg"', '"b.jpg"', "labels.json names 1 picture .* b.jpg"),
        ('"width": 80', '"width": 160', "a.jpg is 80×60, but its annotations say 160×60"),
        ('"image_id": 7', '"image_id": 8', r"labels.json, annotations\[1\]: image_id is 8"),
        ('"category_id": 1', '"category_id": 2', "category_id is 2"),
        ('"bbox"', '"box"', "'bbox' is missing"),
        ("30, 15]", "30]", r"\[x, y, width, height\]"),
        ("30, 15]", "30, NaN]", "nan, where a number"),
        ("[10, 20, 30, 15]", "[0.1, 0.2, 0.3, 0.1]", "in pixels"),
        ('"images": [', '"images": [{"id": 7, "file_name": "a.jpg"}, ', "the id 7 to 2 images"),
        ('"categories"', '"classes"', 'no list "categories"'),
        ("}]}", "", "labels.json is not valid JSON"),
        pytest.param('"cat"', "[" * 200_000, "nested too deeply", id="nesting"),
    ],
)
def test_a_broken_coco_file_is_named_while_loading(tmp_path, old, new, message):
    data = coco(tmp_path, [("7", 1, [0, 0, 1, 1]), (7, 1, BOX)])
    rewrite(tmp_path / "labels.json", old, new)
    with pytest.raises(UsageError, match=message):
        data.load()


ENTITIES = '<!ENTITY e0 "x">' + "".join(f'<!ENTITY e{i + 1} "{f"&e{i};" * 10}">' for i in range(9))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("</annotation>", "", "a.xml is broken"),
        ("<xmin>10</xmin>", "", "a.xml is broken: <xmin> of cat is missing"),
        (">10<", ">1,234<", "<xmin> of cat is '1,234'"),
        ("<name>cat</name>", "", "class name is missing"),
        ("bndbox>", "polygon>", "has no <bndbox>"),
        pytest.param("<annotation>", f"<!DOCTYPE a [{ENTITIES}]><annotation>&e9;", "entities", id="expansion"),
    ],
)
def test_a_broken_voc_file_is_named_while_loading(tmp_path, old, new, message):
    data = voc(tmp_path, CAT)
    rewrite(tmp_path / "a.xml", old, new)
    with pytest.raises(UsageError, match=message):
        data.load()


@pytest.mark.parametrize("reader", [VOC, COCO])
def test_a_root_without_annotations_is_told_the_layouts(tmp_path, reader):
    with pytest.raises(UsageError, match=r"holds no annotations.*data\.train\.annotations"):
        reader(root=str(tmp_path)).load()


def test_images_without_objects_stay_and_images_go_by_id(tmp_path, capsys):
    for name in ("a.jpg", "b.jpg"):
        write_picture(tmp_path / name)
    path = write_coco(tmp_path / "labels.json", [(10, "a.jpg"), (9, "b.jpg")], [(10, 1, BOX)])
    empty, full = targets(COCO(test={"annotations": str(path)}))
    assert (empty["image_id"], empty["boxes"].shape, full["boxes"].tolist()) == (9, (0, 4), [CORNERS])
    assert "1 picture without objects" in capsys.readouterr().err


def test_a_scenes_boxes_hold_all_its_ink_and_scenes_do_not_depend_on_the_seed():
    scenes = Scenes(test_size=5).load()["test"]
    for index, (image, target) in enumerate(scenes):
        torch.manual_seed(index)
        assert torch.equal(scenes[index][0], image)
        ink = image.amin(0) > 0.55
        for x1, y1, x2, y2 in target["boxes"].long():
            assert ink[y1:y2, x1:x2].any()
            ink[y1:y2, x1:x2] = False
        assert not ink.any()


@pytest.mark.parametrize(("encoding", "name"), [("gb2312", "猫"), ("shift_jis", "ねこ"), ("windows-1251", "кошка")])
def test_xml_is_read_in_the_encoding_that_it_declares(tmp_path, encoding, name):
    data = voc(tmp_path, [(name, CORNERS)])
    text = f'<?xml version="1.0" encoding="{encoding}"?>' + (tmp_path / "a.xml").read_text("utf-8")
    (tmp_path / "a.xml").write_bytes(text.encode(encoding))
    data.load()
    assert data.model_args()["classes"] == ["background", name]


def _load_with_little_memory(arguments):
    in_use = psutil.Process().memory_info().vms
    resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**27, resource.RLIM_INFINITY))
    try:
        COCO(test={"annotations": arguments[0]}).load()
    except UsageError as error:
        print(error)
    return 0


@pytest.mark.slow
def test_a_file_that_does_not_fit_in_memory_is_named(tmp_path):
    (tmp_path / "large.json").write_text('{"annotations": [' + '{"bbox": [1, 2, 3, 4]},' * 10**6 + "{}]}")
    output = Job(_load_with_little_memory, str(tmp_path / "large.json")).succeeds().output
    assert f"Ran out of memory reading the annotations in {tmp_path}/large.json" in output
