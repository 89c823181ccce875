import pytest
import torch
from examples.detection_files import write_picture

from lockstep import UsageError
from lockstep_data.boxes import yolo
from lockstep_examples.data.coco import COCO
from lockstep_examples.data.voc import VOC
from lockstep_examples.data.yolo import YOLO

LINE = "1 0.25 0.5 0.25 0.5"
CORNERS = [10, 15, 30, 45]  # of that line, in a picture of 80×60
SETTINGS = "train: images/train\nval: images/val\nnames: [cat, dog]\n"


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


def export(root, settings=SETTINGS, line=LINE, pictures="images/{}", labels="labels/{}"):
    for split in ("train", "val"):
        write_picture(root / pictures.format(split) / f"{split}.jpg")
        write(root / labels.format(split) / f"{split}.txt", line)
    write(root / "data.yaml", settings)
    return YOLO(str(root))


def targets(data, split="val"):
    return [target for _, target in data.load()[split]]


@pytest.mark.parametrize(
    ("settings", "pictures", "labels"),
    [
        ("path: ../datasets/gone\ntrain: images/train\nval: images/val\ntest:", "images/{}", "labels/{}"),
        ("path: pets\ntrain: [images/train]\nval: [images/val]", "pets/images/{}", "pets/Labels/{}"),
        ("train: ../train/images\nval: ../val/images\ntest: ../test/images", "{}/images", "{}/labels"),
        ("train: C:\\me\\train\\images\nvalid: /content/pets/val/images/", "{}/images", "{}/labels"),
        ("train: train\nval: val", "{}", "{}"),
        ("train: train.txt\nval: val.txt", "images/{}", "labels/{}"),
        ("", "images/{}", "labels/{}"),
        ("", "{}/images", "{}/labels"),
    ],
)
def test_the_layouts_that_tools_export_are_found(tmp_path, settings, pictures, labels):
    data = export(tmp_path, f"{settings}\nnames:\n  0: cat\n  1: dog", LINE, pictures, labels)
    for split in ("train", "val"):
        write(tmp_path / f"{split}.txt", f"./images/{split}/{split}.jpg\r\n\r\n")
    ((train,), (val,)) = targets(data, "train"), targets(data)
    assert train["boxes"].tolist() == val["boxes"].tolist() == [CORNERS]
    assert val["file_name"].endswith("val.jpg")
    assert data.model_args() == {"classes": ["background", "dog"], "category_ids": [-1, 1]}


@pytest.mark.parametrize(
    ("line", "more"),
    [
        ("1 0.125 0.5 0.25 0.25 0.375 0.5 0.25 0.75", ""),  # an outline
        (f"{LINE} 0.9 0.9 2", "kpt_shape: [1, 3]"),
        ("1.0 0,250 0,500 0,250 0,500", ""),
    ],
)
def test_other_kinds_of_line_give_their_box(tmp_path, line, more):
    assert targets(export(tmp_path, SETTINGS + more, line))[0]["boxes"].tolist() == [CORNERS]


def test_a_list_of_names_stands_in_for_the_yaml_file(tmp_path):
    for at in range(4):
        write_picture(tmp_path / f"{at}.png")
        write(tmp_path / f"{at}.txt", LINE)
    (tmp_path / "classes.txt").write_bytes("Öl\nKäfer\n\n".encode("cp1252"))
    data = YOLO(str(tmp_path), val_fraction=0.25)
    assert [len(split) for split in data.load().values()] == [3, 1]
    assert data.model_args()["classes"] == ["background", "Käfer"]


def test_names_that_look_like_other_values_stay_text(tmp_path):
    data = export(tmp_path, SETTINGS.replace("cat, dog", "no, 007"), f"{LINE}\n0 0.5 0.5 0.1 0.1")
    data.load()
    assert data.model_args()["classes"] == ["background", "no", "007"]


def test_files_without_their_partner_and_a_leak_into_validation_are_reported(tmp_path, capsys):
    data = export(tmp_path, SETTINGS.replace("images/val", "images/train") + "test: images/test")
    write_picture(tmp_path / "images/train/empty.jpg")
    write_picture(tmp_path / "images/test/new.jpg")
    write(tmp_path / "labels/train/gone.txt", LINE)
    assert [target["boxes"].shape for target in targets(data)] == [torch.Size([0, 4]), torch.Size([1, 4])]
    said = capsys.readouterr().err
    assert all(text in said for text in ("1 picture without objects", "gone.txt", "same pictures", "has no labels"))


@pytest.mark.parametrize(
    ("settings", "line", "message"),
    [
        (SETTINGS, f"{LINE}\n2 0.5 0.5 0.1 0.1", r"train\.txt, line 2: the class is 2, and the names go from 0 to 1"),
        (SETTINGS, "1 20 30 20 30", "30 is no fraction"),
        (SETTINGS, f"{LINE} 0.93", "it has 6 values"),
        (SETTINGS, "dog 0.5 0.5 0.1 0.1", "'dog', where a number"),
        (SETTINGS, "", "has no labelled pictures"),
        (SETTINGS + "nc: 3", LINE, "nc: 3, and lists 2 names"),
        (SETTINGS.replace("names", "classes"), LINE, "no list of classes"),
        (SETTINGS.replace("images/val", "valid/images"), LINE, "val: valid/images, which is not in"),
        (SETTINGS.replace("]", ""), LINE, "not valid YAML"),
        pytest.param("names: " + "[" * 600, LINE, "not valid YAML", id="nesting"),
        pytest.param(SETTINGS + "#" * 2**20, LINE, "the limit is 1,048,576", id="size"),
    ],
)
def test_a_broken_export_is_refused_with_its_cause(tmp_path, settings, line, message):
    with pytest.raises(UsageError, match=message):
        export(tmp_path, settings, line).load()


def test_too_many_pictures_are_refused_before_any_is_opened(tmp_path, monkeypatch):
    data = export(tmp_path)
    (tmp_path / "images/train/broken.jpg").touch()
    monkeypatch.setattr(yolo, "MAX_PICTURES", 1)
    with pytest.raises(UsageError, match="more than 1 files"):
        data.load()


@pytest.mark.parametrize("reader", [VOC, COCO])
def test_a_yolo_folder_given_to_another_reader_is_named_as_one(tmp_path, reader):
    export(tmp_path)
    write(tmp_path / "notes.json", "{}")  # as Label Studio adds
    with pytest.raises(UsageError, match=r"has YOLO labels\. Read them with data=yolo"):
        reader(root=str(tmp_path)).load()


def write_darknet(root, stems):
    for at, stem in enumerate(stems):
        write_picture(root / "obj" / f"{stem}.png", (20 + at, 20))
        (root / "obj" / f"{stem}.txt").write_text(f"{at % 2} 0.5 0.5 0.5 0.5")
    (root / "obj.names").write_text("cat\ndog\n")


def test_pictures_whose_names_differ_in_letter_case_keep_their_own_labels(tmp_path):
    write_darknet(tmp_path, ["A", "a", "B", "b"])
    (tmp_path / "obj/B.txt").unlink()
    split = YOLO(str(tmp_path)).read_splits()["train"]
    found = {split.pictures[box[-1]].name: name for box, name in zip(split.rows, split.names, strict=True)}
    assert found == {"obj/A.png": "cat", "obj/a.png": "dog", "obj/b.png": "dog"}


@pytest.mark.parametrize(
    ("settings", "name"), [("train = data/train.txt\nvalid = data/test.txt", "test"), ("", "valid")]
)
def test_darknets_lists_give_the_splits(tmp_path, settings, name):
    write_darknet(tmp_path, "abc")
    (tmp_path / "obj.data").write_text(settings)
    (tmp_path / "train.txt").write_text("data/obj/a.png\n")
    (tmp_path / f"{name}.txt").write_text("data/obj/b.png\ndata/obj/c.png\n")
    assert {split: len(part) for split, part in YOLO(str(tmp_path)).load().items()} == {"train": 1, "val": 2}


def test_an_added_picture_brings_no_training_picture_into_the_scores(tmp_path):
    def names(data):
        return {split: {picture.name for picture, _ in part.items} for split, part in data.load_labelled().items()}

    write_darknet(tmp_path, "bcdefghijk")
    before = names(trained := YOLO(str(tmp_path)))
    write_picture(tmp_path / "obj/a.png", (50, 20))
    (later := YOLO(str(tmp_path))).load_state_dict(trained.state_dict())
    assert (names(later)["val"], names(later)["test"]) == (before["val"], {"obj/a.png"})
