"""Pictures to classify: a folder for each class, with or without train/, val/ and test/ above them."""

import hashlib
import statistics
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms.v2 import functional as F

import lockstep
from lockstep import UsageError, notice
from lockstep.seen import Seen
from lockstep_examples.data.digits import bundled_digits
from lockstep_examples.data.image_layout import SPLIT_WORDS, refuse_copy_of_itself, split_folders
from lockstep_examples.data.picture_files import (
    MAX_PICTURES,
    Picture,
    list_pictures,
    read_header,
    settle_bits,
    unlabelled_pictures,
)
from lockstep_examples.data.picture_splits import split_pictures

SMALLEST, LARGEST = 64, 224  # of a size that is taken from the pictures
NO_LABEL = -1


class Sample(NamedTuple):
    """A picture that is yet to be opened, and the name of its class."""

    file: str
    label: str | None
    picture: "Picture | _Digit"


class ImageFolder(lockstep.DataModule):
    """A batch is RGB pictures of `size`×`size` from 0 to 1, and their labels. Without `root`, it has 1,000 digits."""

    gives = "labelled pictures"
    knows_its_samples = True

    def __init__(
        self,
        root: str | None = None,
        images: str | None = None,
        size: int | None = None,
        val_fraction: float = 0.15,
        test_fraction: float = 0.15,
        transforms: Sequence[Callable] | None = None,
        crop: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if size is not None and (type(size) is not int or not 1 <= size <= 4096):
            raise UsageError(f"data.size={size} is not valid. Give one side in pixels, up to 4096, such as 224.")
        if crop is not None and (type(crop) not in (int, float) or not 0 < crop <= 1):
            raise UsageError(f"data.crop={crop} is not valid. Give a share of the short side, up to 1, or null.")
        self.root, self.images, self.size, self.crop = root, images, size, crop
        self.val_fraction, self.test_fraction = val_fraction, test_fraction
        self.transforms = list(transforms or [])
        self.samples: dict[str, list[Sample]] = {}
        # Stored in the checkpoint.
        self.classes: list[str] = []
        self.class_counts: list[int] = []  # of the training pictures
        self.bits: int | None = None  # that pictures of more than 8 bits use
        self.seen = Seen()
        # Only a checkpoint without `seen` has this digest of its file names. Its run scaled before it transformed.
        self.fingerprint: str | None = None
        self.scales_first = False

    @property
    def preparation(self) -> str:
        part = "whole" if self.crop is None else f"cut to a central square of {self.crop:g} of the short side, and"
        return (
            f"Upright RGB pictures, {part} scaled to the input's size with Pillow's bilinear filter, channels first, "
            "divided by 255. The model normalises."
        )

    def load(self) -> dict[str, Dataset]:
        self.samples = self._labelled() if self.images is None else {"predict": self._unlabelled()}
        pictures = [sample.picture for samples in self.samples.values() for sample in samples]
        self.bits = settle_bits((each for each in pictures if isinstance(each, Picture)), self.bits)
        if self.size is None:
            self.size = min(
                max(statistics.median_low(min(each.size) for each in pictures) // 32 * 32, SMALLEST), LARGEST
            )
            notice(f"Pictures are scaled to {self.size}×{self.size} (data.size).")
        fit = partial(_fitted, size=self.size, crop=self.crop)
        transforms = [each(size=self.size) if isinstance(each, partial) else each for each in self.transforms]
        training = [fit, *transforms] if self.scales_first else [*transforms, partial(fit, unless_sized=True)]
        return {
            split: _Pictures(samples, self._labels(samples), training if split == "train" else [fit])
            for split, samples in self.samples.items()
        }

    def model_args(self) -> dict[str, Any]:
        return {"classes": self.classes, "size": self.size, "class_counts": self.class_counts}

    def identifiers(self, split: str) -> dict[str, list[str]]:
        return {"file": [sample.file for sample in self.samples.get(split, [])]}

    def true_values(self, split: str) -> list[str] | None:
        labels = self._labels(self.samples.get(split, []))
        return None if NO_LABEL in labels else [self.classes[label] for label in labels]

    def state_dict(self) -> dict[str, Any]:
        own = ("classes", "class_counts", "size", "crop", "bits", "scales_first")  # `crop` is for an export
        return {name: getattr(self, name) for name in own} | {"seen": self.seen.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.classes, self.class_counts = list(state_dict["classes"]), state_dict.get("class_counts", [])
        self.size, self.bits = self.size or state_dict["size"], state_dict.get("bits", 16)
        self.seen, self.fingerprint = Seen(state_dict.get("seen")), state_dict.get("fingerprint")
        self.scales_first = state_dict.get("scales_first", True)

    def _unlabelled(self) -> list[Sample]:
        if not self.classes:
            raise UsageError("data.images has no labels to train on. Use it with eval.py, or set data.root.")
        return [Sample(each.name, None, each) for each in unlabelled_pictures(Path(str(self.images)).expanduser())]

    def _labelled(self) -> dict[str, list[Sample]]:
        given = _digits() if self.root is None else _read(Path(str(self.root)).expanduser())
        pool, is_new_run = given.get("train", []), not self.classes
        if is_new_run:
            self.classes = sorted({str(sample.label) for sample in pool})
            if len(self.classes) < 2:
                found = f"only the class {self.classes[0]}" if self.classes else "no train/ folder"
                raise UsageError(f"{self.root} has {found}. Set data.root to a folder with a folder for each class.")
        elif not self.seen and "val" not in given:
            names = repr([_normalised(sample.file) for sample in pool])
            if self.fingerprint != hashlib.sha256(names.encode()).hexdigest():
                return dict.fromkeys(("test", "predict"), given.get("test", pool))

        def draw(groups: np.ndarray) -> dict[str, Tensor]:
            fractions = [self.val_fraction] if "test" in given else [self.val_fraction, self.test_fraction]
            return dict(zip(SPLIT_WORDS, self.draw_split(len(groups), *fractions, groups=groups), strict=False))

        splits, self.seen = split_pictures(given, lambda sample: sample.picture, draw, self.seen, is_new_run)
        if is_new_run:
            counts = Counter(sample.label for sample in splits["train"])
            self.class_counts = [counts[name] for name in self.classes]
            if unseen := set(self.classes) - counts.keys():
                notice(f"All pictures of the class {min(unseen)} are held out, so it cannot be learnt. Add more.")
        return splits

    def _labels(self, samples: list[Sample]) -> list[int]:
        exact: dict[str | None, int] = {None: NO_LABEL} | {name: label for label, name in enumerate(self.classes)}
        for name in sorted({sample.label for sample in samples} - exact.keys(), key=str):
            alike = [known for known in self.classes if known.casefold() == str(name).casefold()]
            if len(alike) != 1:
                file = next(sample.file for sample in samples if sample.label == name)
                raise UsageError(
                    f"{file} in {self.root} is of the class {name}, which the training pictures do not have "
                    f"({', '.join(self.classes[:8])}{', …' if self.classes[8:] else ''}). Rename or remove its folder."
                )
            exact[name] = exact[alike[0]]
        return [exact[sample.label] for sample in samples]


class _Pictures(Dataset):
    """Opens each picture on demand. The transforms get all its pixels, so that a crop is as sharp as it can be."""

    def __init__(self, samples: list[Sample], labels: list[int], transforms: Sequence[Callable]) -> None:
        self.samples, self.labels, self.transforms = samples, labels, transforms

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image = self.samples[index].picture.open()
        for transform in self.transforms:
            image = transform(image)
        return F.to_dtype(F.to_image(image).as_subclass(Tensor), torch.float32, scale=True), self.labels[index]


def _fitted(image: Any, size: int, crop: float | None, unless_sized: bool = False) -> Any:
    """With `unless_sized`, a picture that has the size already, as after a random crop, stays as it is."""
    if unless_sized and F.get_size(image) == [size, size]:
        return image
    if crop is not None:
        image = F.center_crop(image, [max(1, round(min(F.get_size(image)) * crop))])
    return F.resize(image, [size, size])


class _Digit:
    """Stands in for a `Picture`."""

    size = (28, 28)

    def __init__(self, pixels: Tensor) -> None:
        self.pixels = pixels[0].numpy()

    def open(self) -> Image.Image:
        return Image.fromarray(self.pixels).convert("RGB")

    def content(self, whole: bool = False) -> bytes:
        return self.pixels.tobytes()


def _digits() -> dict[str, list[Sample]]:
    notice("data.root is not set, so the pictures are 1,000 of the bundled digits.")
    pictures, labels = (column[::5] for column in bundled_digits())
    return {"train": [Sample(f"digit {at}", str(int(labels[at])), _Digit(each)) for at, each in enumerate(pictures)]}


def _read(root: Path) -> dict[str, list[Sample]]:
    """The samples by split. In a folder without splits, all are under "train"."""
    paths = [name.split("/") for name in list_pictures(root, MAX_PICTURES)]
    folders = split_folders(root, paths)
    depth = 1 if folders else 0  # of the classes' folders
    refuse_copy_of_itself(root, paths, depth)
    splits: dict[str, list[Sample]] = {}
    left_out = []
    for parts in paths:
        name = "/".join(parts)
        if len(parts) < depth + 2 or (folders and parts[0] not in folders):
            left_out.append(name)
            continue
        sample = Sample(name, _normalised(parts[depth]).strip(), read_header(name, name, str(root / name)))
        splits.setdefault(folders.get(parts[0], "train"), []).append(sample)
    if not splits:
        raise UsageError(
            f"{root} has no folders of pictures. Give each class a folder, as in cats/1.jpg. "
            "For pictures without labels, give eval.py data.images=DIR."
        )
    if left_out:
        notice(f"{root}: pictures outside a class's folder left out: {len(left_out):,} (first: {left_out[0]}).")
    return splits


def _normalised(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS stores accents apart from their letters
