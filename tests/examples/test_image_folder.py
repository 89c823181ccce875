import shutil
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms import v2

from lockstep import UsageError
from lockstep_data.pictures import class_folders, read_header
from lockstep_examples.data.image_folder import ImageFolder


def write(root, *names, grey=0, mode="RGB", size=(12, 9)):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", size, grey).convert(mode).save(root / name)
        with (root / name).open("ab") as file:  # decoders ignore what follows, and the files are no copies
            file.write(str(root / name).encode())
    return str(root)


def several(*folders, count=10):
    return [f"{folder}/{at}.png" for folder in folders for at in range(count)]


def files(data):
    return {split: data.identifiers(split)["file"] for split, rows in data.load().items() if len(rows)}


@settings(max_examples=25)
@given(
    classes=st.lists(
        st.sampled_from(["cat", "Käfer", "train", "10", "2", "big dog"]), min_size=2, max_size=3, unique=True
    ),
    splits=st.sampled_from([("",), ("train", "val"), ("Training", "Testing"), ("seg_train", "valid", "test_set")]),
    file=st.sampled_from(["{}.png", "IMG {}.JPG", "{}.bmp", "{}.v2.tif"]),
    mode=st.sampled_from(["RGB", "L"]),
    litter=st.sampled_from(["Thumbs.db", ".DS_Store", "._0.png", ".ipynb_checkpoints/0.png", "notes.txt"]),
)
def test_a_folder_in_any_ordinary_style_gives_each_picture_once_with_its_class(classes, splits, file, mode, litter):
    with tempfile.TemporaryDirectory() as root:
        for split in splits:
            for at, name in enumerate(classes):  # a picture's shade tells its class
                write(folder := Path(root, split, name), *map(file.format, range(4)), grey=100 * at, mode=mode)
                (folder / litter).parent.mkdir(exist_ok=True)
                (folder / litter).write_text("litter")
        data = ImageFolder(root, size=8)
        samples = [sample for rows in data.load().values() for sample in rows]
        names = [name for part in files(data).values() for name in part]
    assert len(samples) == len(set(names)) == 4 * len(classes) * len(splits)
    assert all(data.classes[label] == classes[round(float(image.mean()) * 2.55)] for image, label in samples)
    assert {image.shape for image, _ in samples} == {(3, 8, 8)}


@pytest.mark.parametrize(
    ("tops", "sizes"),
    [
        ([""], {"train": 14, "val": 3, "test": 3}),
        (["train/", "val/"], {"train": 20, "val": 20}),
        (["train/", "test/"], {"train": 17, "val": 3, "test": 20}),
    ],
)
def test_only_the_splits_that_a_folder_lacks_are_held_out(tmp_path, tops, sizes):
    found = files(ImageFolder(write(tmp_path, *several(*(top + name for top in tops for name in "ab")))))
    assert {split: len(names) for split, names in found.items()} == sizes
    assert not any(name.startswith(("val", "test")) for name in found["train"])


def test_a_split_that_lacks_a_class_or_spells_it_otherwise_keeps_the_trainings_labels(tmp_path):
    data = ImageFolder(write(tmp_path, "train/ant/0.png", "train/bée/0.png", "val/Be\u0301e/day/0.png"))
    assert data.load()["val"][0][1] == 1


def distinct(root, *names):
    for name in names:
        write(root, name, grey=len(list(root.rglob("*.png"))))
    return str(root)


def after(trained):
    (later := ImageFolder(trained.root)).load_state_dict(trained.state_dict())
    return files(later)


def test_a_changed_folder_is_scored_on_its_old_test_pictures_and_its_new_ones(tmp_path):
    trained = ImageFolder(distinct(tmp_path, *several("a", "b")))
    before = files(trained)
    assert after(trained) == before
    distinct(tmp_path, "a/new.png")
    (tmp_path / before["train"][0]).rename(tmp_path / "b/moved.png")
    later = after(trained)
    assert (later.pop("val"), set(later.pop("test"))) == (before["val"], {*before["test"], "a/new.png"})
    assert {split: len(names) for split, names in later.items()} == {"predict": 21}


def test_a_training_picture_that_is_moved_into_the_test_folder_is_not_scored(tmp_path):
    trained = ImageFolder(distinct(tmp_path, *several("train/a", "train/b", "val/a", "test/a", count=2)))
    before = files(trained)
    (tmp_path / "train/a/0.png").rename(tmp_path / "test/a/moved.png")
    assert after(trained)["test"] == before["test"]


@pytest.mark.parametrize(
    "crop", [v2.RandomCrop(8), partial(v2.RandomResizedCrop, scale=(1 / 64, 1 / 64), ratio=(1, 1))]
)
def test_a_random_crop_has_the_detail_of_the_full_picture(tmp_path, crop):
    write(tmp_path, *several("a", "b"))
    for path in tmp_path.glob("*/*"):
        Image.fromarray(np.indices((64, 64)).sum(0) % 2 == 0).save(path)  # a thumbnail of it is plain grey
    pixels = ImageFolder(str(tmp_path), size=8, transforms=[crop]).load()["train"][0][0]
    assert (pixels.shape, pixels.unique().tolist()) == ((3, 8, 8), [0, 1])


def test_evaluation_takes_the_central_square(tmp_path):
    write(tmp_path, *several("a", "b"))
    for path in tmp_path.glob("*/*"):
        Image.fromarray(np.pad(np.full((10, 10), 255, np.uint8), ((5, 5), (15, 15)))).save(path)
    least = [ImageFolder(str(tmp_path), size=8, crop=crop).load()["val"][0][0].min() for crop in (0.5, None)]
    assert least == [1, 0]


def test_deep_pictures_share_one_scale_which_new_pictures_keep(tmp_path):
    write(tmp_path / "old", *several("a", "b"))
    write(tmp_path / "new", "dim.png")
    for path in tmp_path.rglob("*.png"):
        Image.new("I;16", (4, 4), 4095 if path.parent.name == "b" else 816).save(path)
    trained = ImageFolder(str(tmp_path / "old"), size=4)
    assert {(label, round(float(image.mean()), 3)) for image, label in trained.load()["train"]} == {(0, 0.2), (1, 1)}
    (new := ImageFolder(images=str(tmp_path / "new"))).load_state_dict(trained.state_dict())
    assert new.load()["predict"][0][0].mean() == pytest.approx(0.2)


def test_what_pillow_opens_is_a_picture_and_other_files_are_counted(tmp_path, capsys):
    write(tmp_path, "train/a/0.tga", "train/b/0.pcx", "val/a/0.jp2")
    Image.new("RGB", (9, 9)).save(tmp_path / "val/a/no suffix", "JPEG")
    (tmp_path / "val/a/1.dcm").write_bytes(b"DICM")
    assert files(ImageFolder(str(tmp_path)))["val"] == ["val/a/0.jp2", "val/a/no suffix"]
    assert "cannot be opened as pictures: 1 (first: val/a/1.dcm)" in capsys.readouterr().err


def test_new_pictures_are_scaled_as_in_training_and_only_training_is_augmented(tmp_path):
    root = write(tmp_path / "old", *several("a", "b"), size=(200, 130))
    trained = ImageFolder(root, transforms=[v2.RandomInvert(p=1)])
    splits = trained.load()
    assert (splits["train"][0][0].min(), splits["val"][0][0].max()) == (1, 0)
    new = ImageFolder("gone", images=write(tmp_path / "new", "b.jpg", "more/a.png"), transforms=trained.transforms)
    new.load_state_dict(trained.state_dict())
    assert files(new) == {"predict": ["b.jpg", "more/a.png"]}
    assert torch.equal(new.load()["predict"][1][0], torch.zeros(3, 128, 128))


def test_pictures_outside_a_class_are_counted(tmp_path, capsys):
    root = write(tmp_path, *several("train/a", "train/b", "test", count=3))
    assert sum(map(len, files(ImageFolder(root)).values())) == 6
    assert "outside a class's folder left out: 3 (first: test/0.png)" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["0.png"], "no folders of pictures.*data.images"),
        (["pets/cat/0.png", "pets/dog/0.png"], "only the class pets"),
        (["val/cat/0.png"], "no train/ folder"),
        (["train/cat/0.png", "train/dog/0.png", "val/fox/0.png"], "val/fox/0.png .* the class fox"),
        (["train/steam/0.png", "bus/0.png"], "unclear which of train, bus are splits"),
        (["train/a/0.png", "train_old/a/0.png"], "unclear which"),
        (["cat/train/0.png", "cat/test/0.png", "dog/train/0.png"], "splits one level down"),
        (several("a", "b", count=3), "more than 5 files"),
    ],
)
def test_a_folder_that_could_be_misread_is_refused(tmp_path, names, message, monkeypatch):
    monkeypatch.setattr(class_folders, "MAX_PICTURES", 5)
    with pytest.raises(UsageError, match=message):
        ImageFolder(write(tmp_path, *names)).load()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", [np.uint8, np.uint16])
def test_a_rotated_grey_tiff_is_upright(tmp_path, orientation, kind):
    stored = np.arange(24, dtype=kind).reshape(4, 6) * 10
    Image.fromarray(stored * (256 if kind is np.uint16 else 1)).save(tmp_path / "a.tif", tiffinfo={0x0112: orientation})
    upright = stored.T if orientation > 4 else stored
    upright = upright[:, ::-1] if orientation in (2, 3, 6, 7) else upright
    upright = upright[::-1] if orientation in (3, 4, 7, 8) else upright
    picture = read_header(0, "a.tif", str(tmp_path / "a.tif"))
    assert picture.size == upright.shape[::-1]
    assert np.asarray(picture.open())[:, :, 0].tolist() == upright.tolist()


@pytest.mark.parametrize("suffix", ["avif", "webp", "png"])
@pytest.mark.parametrize("damage", [slice(30, 60), slice(300, None)])
def test_a_damaged_picture_is_named(tmp_path, suffix, damage):
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)).save(path)
    content = bytearray(path.read_bytes())
    del content[damage]
    path.write_bytes(content)
    with pytest.raises(UsageError, match=f"a.{suffix} cannot be read"):
        read_header(0, path.name, str(path)).open()


@pytest.mark.parametrize(("top", "copy"), [("", "pets"), ("", "Backup/2024"), ("train", "train")])
def test_a_folder_that_holds_a_copy_of_itself_is_refused(tmp_path, top, copy):
    write(tmp_path / "original", *several("cat", "dog"))
    shutil.copytree(tmp_path / "original", tmp_path / "pets" / top)
    shutil.copytree(tmp_path / "original", tmp_path / "pets" / top / copy)
    with pytest.raises(UsageError, match="holds a copy of itself"):
        ImageFolder(str(tmp_path / "pets")).load()


def test_a_class_may_have_folders_that_are_named_like_other_classes(tmp_path):
    data = ImageFolder(write(tmp_path, *several("cat", "dog", "toy/cat", "toy/dog")))
    data.load()
    assert data.classes == ["cat", "dog", "toy"]
