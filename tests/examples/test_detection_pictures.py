import struct
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from examples.detection_files import write_picture
from PIL import ExifTags, Image, ImageColor, ImageOps

from lockstep import UsageError
from lockstep_data.pictures import Folder, list_files, read_header
from lockstep_data.pictures.picture import SUFFIXES
from lockstep_examples.detection.pictures import (
    PREDICTED,
    TRUE,
    count_errors,
    draw_boxes,
    draw_detections,
    wrong_pictures,
)


def header(path, labelled_size=(0, 0)):
    return read_header(0, path.name, str(path), labelled_size)


def write_sideways(path):
    """Stored as 80×40 with a white left half, and shown as 40×80 with a white top half."""
    image = Image.new("RGB", (80, 40))
    image.paste("white", (0, 0, 40, 40))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image.save(path, exif=exif)
    return path


@pytest.mark.parametrize(
    ("name", "mode", "colour", "expected"),
    [
        ("grey.png", "L", 90, (90, 90, 90)),
        ("deep.png", "I;16", 90 * 257, (90, 90, 90)),
        ("opaque.png", "RGBA", (10, 20, 30, 255), (10, 20, 30)),
        ("clear.png", "RGBA", (10, 20, 30, 0), (255, 255, 255)),
        ("print.JPG", "CMYK", (0, 255, 255, 0), (255, 0, 0)),
    ],
)
def test_every_colour_mode_opens_as_the_rgb_that_a_viewer_shows(tmp_path, name, mode, colour, expected):
    Image.new(mode, (8, 8), colour).save(tmp_path / name)
    assert header(tmp_path / name).open().getpixel((4, 4)) == pytest.approx(expected, abs=2)


@pytest.mark.parametrize("labelled_size", [(40, 80), (0, 0)])
@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.webp"])
def test_a_rotated_picture_is_turned_upright(tmp_path, name, labelled_size):
    picture = header(write_sideways(tmp_path / name), labelled_size)
    image = picture.open()
    assert picture.size == image.size == (40, 80)
    assert image.getpixel((20, 10))[0] > 240 and image.getpixel((20, 70))[0] < 15


@pytest.mark.parametrize("orientation", range(1, 9))
def test_each_orientation_is_turned_as_pillow_turns_it(tmp_path, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.effect_noise((5, 3), 90).convert("RGB").save(tmp_path / "a.png", exif=exif)
    assert (
        header(tmp_path / "a.png").open().tobytes() == ImageOps.exif_transpose(Image.open(tmp_path / "a.png")).tobytes()
    )


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp"])
def test_a_tag_of_the_wrong_type_does_not_keep_a_picture_from_being_turned(tmp_path, name):
    entries = struct.pack("<HHIHH", 0x112, 3, 1, 6, 0) + struct.pack(
        "<HHI4s", 0x11A, 2, 3, b"72"
    )  # a resolution as text
    Image.new("RGB", (8, 4)).save(tmp_path / name, exif=b"Exif\0\0II*\0\x08\0\0\0\x02\0" + entries + bytes(4))
    assert header(tmp_path / name).open().size == (4, 8)


def test_a_picture_that_was_labelled_on_its_side_stays_on_its_side(tmp_path):
    assert header(write_sideways(tmp_path / "a.jpg"), (80, 40)).open().size == (80, 40)


def test_too_many_pixels_are_refused_from_the_header(tmp_path):
    (tmp_path / "a.ppm").write_bytes(b"P6 20000 20000 255 ")
    with pytest.raises(UsageError, match=r"a\.ppm is too large"):
        header(tmp_path / "a.ppm")


def test_a_damaged_picture_is_named(tmp_path):
    path = tmp_path / "a.jpg"
    Image.effect_noise((99, 99), 50).save(path)
    path.write_bytes(path.read_bytes()[:-999])
    picture = header(path)
    with pytest.raises(UsageError, match=r"a\.jpg cannot be read"):
        picture.open()
    path.write_text("<html>404</html>")
    with pytest.raises(UsageError, match=r"a\.jpg cannot be read"):
        header(path)


def test_names_from_another_machine_find_their_picture_and_no_other(tmp_path):
    for name in ("day/A.JPG", "day/b.jpg", "night/b.jpg"):
        write_picture(tmp_path / name)
    folder = Folder(tmp_path)
    assert {folder.find(name) for name in ("a.jpg", "A", r"C:\photos\day\a.jpg")} == {str(tmp_path / "day/A.JPG")}
    assert folder.find("night/a.jpg") is None
    with pytest.raises(UsageError, match=r"day/b\.jpg or night/b\.jpg"):
        folder.find("b.jpg")


def test_pictures_show_true_boxes_and_confident_predictions_in_place():
    true = {"boxes": torch.tensor([[10.0, 10, 50, 60]]), "labels": torch.tensor([1])}
    boxes = torch.tensor([[100.0, 100, 200, 150], [0, 0, 240, 240]])
    found = {"boxes": boxes, "labels": torch.tensor([1, 1]), "scores": torch.tensor([0.9, 0.1])}
    outputs = {"image": [torch.zeros(3, 240, 240)], "prediction": [found], "target": [true]}
    pixels = np.asarray(draw_boxes(SimpleNamespace(classes=["background", "cat"]), outputs))[20:, 2:]
    for colour, box in ((TRUE, true["boxes"][0]), (PREDICTED, boxes[0])):
        ys, xs = (pixels == ImageColor.getrgb(colour)).all(2).nonzero()
        assert [xs.min(), ys.min(), xs.max(), ys.max()] == (2 * box).tolist()


def test_linked_folders_are_listed_once_and_links_that_loop_are_not_followed(tmp_path):
    root = tmp_path / "data"
    for name in ("data/real/a.jpg", "delivery/b.jpg", "beside.jpg"):
        write_picture(tmp_path / name)
    links = {
        "data/linked": "delivery",
        "data/linked again": "delivery",
        "data/an alias": "data/real",
        "data/real/up": "data",
        "data/above": ".",
        "data/itself": "data/itself",
        "delivery/back": "data",
    }
    for link, target in links.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    assert list_files(root, SUFFIXES) == ["linked/b.jpg", "real/a.jpg"]
    assert Folder(root).find("B") == str(root / "linked/b.jpg")


def test_detections_are_drawn_in_place_on_a_picture_of_their_own():
    results = [
        {"bbox": [100, 50, 200, 150], "score": 0.9, "category_name": "cat"},
        {"bbox": [0, 0, 600, 400], "score": 0.1, "category_name": "cat"},
    ]
    pixels = np.asarray(draw_detections(torch.zeros(3, 400, 600), results))
    ys, xs = (pixels == ImageColor.getrgb(PREDICTED)).all(2).nonzero()
    assert (pixels.shape, [xs.min(), ys.min(), xs.max(), ys.max()]) == ((400, 600, 3), [100, 50, 300, 200])


def test_the_worst_picture_has_the_most_objects_missed_and_boxes_made_up():
    boxes = torch.tensor([[0.0, 0, 10, 10], [20, 20, 30, 30], [40, 40, 50, 50]])
    true = {"boxes": boxes, "labels": torch.tensor([1, 1, 1]), "file_name": "a.jpg"}
    true |= {"iscrowd": torch.zeros(3, dtype=torch.bool), "difficult": torch.tensor([False, False, True])}
    right = {"boxes": boxes, "labels": true["labels"], "scores": torch.tensor([0.9, 0.9, 0.9])}
    # The first object twice, the second as another class, and the second again with too low a score.
    wrong = {"boxes": boxes[[0, 0, 1, 1]], "labels": torch.tensor([1, 1, 2, 1])}
    wrong["scores"] = torch.tensor([0.9, 0.8, 0.7, 0.2])
    assert (count_errors(right, true, 0.5), count_errors(wrong, true, 0.5)) == ((0, 0), (1, 2))
    outputs = {"image": [torch.zeros(3, 60, 60)] * 2, "prediction": [right, wrong], "target": [true, true]}
    ((badness, draw),) = wrong_pictures(outputs, ["background", "cat", "dog"])
    assert (badness, draw().size) == (3, (480, 500))
