"""Pictures to classify: a folder for each class, with or without train/, val/ and test/ above them."""

import hashlib
import re
import statistics
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms.v2 import functional as F

import lockstep
from lockstep import UsageError, notice
from lockstep_examples.data.digits import bundled_digits
from lockstep_examples.data.picture_files import MAX_PICTURES, list_pictures, read_header, unlabelled_pictures

SPLIT_WORDS = {"train": {"train", "training"}, "val": {"val", "valid", "validation"}, "test": {"test", "testing"}}
SMALLEST, LARGEST = 64, 224  # of a size that is taken from the pictures
NO_LABEL = -1


class Sample(NamedTuple):
    """A picture that is yet to be opened, and the name of its class."""

    file: str
    label: str | None
    short_side: int
    open: Callable[[], Image.Image]


class ImageFolder(lockstep.DataModule):
    """A batch is RGB pictures of `size`×`size` from 0 to 1, and their labels. Without `root`, it has 1,000 digits."""

    gives = "labelled pictures"
    preparation = (
        "Upright RGB pictures, scaled whole to the input's size with Pillow's bilinear filter, channels first, "
        "divided by 255. The model normalises."
    )

    def __init__(
        self,
        root: str | None = None,
        images: str | None = None,
        size: int | None = None,
        val_fraction: float = 0.15,
        test_fraction: float = 0.15,
        transforms: Sequence[Callable] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if size is not None and (type(size) is not int or not 1 <= size <= 4096):
            raise UsageError(f"data.size={size} is not valid. Give one side in pixels, up to 4096, such as 224.")
        self.root, self.images, self.size = root, images, size
        self.val_fraction, self.test_fraction = val_fraction, test_fraction
        self.transforms = list(transforms or [])
        self.classes: list[str] = []
        self.fingerprint: str | None = None  # of the file names that a split was drawn from
        self.samples: dict[str, list[Sample]] = {}

    def load(self) -> dict[str, Dataset]:
        self.samples = self._labelled() if self.images is None else {"predict": self._unlabelled()}
        if self.size is None:
            sides = [sample.short_side for samples in self.samples.values() for sample in samples]
            self.size = min(max(statistics.median_low(sides) // 32 * 32, SMALLEST), LARGEST)
            notice(f"Pictures are scaled to {self.size}×{self.size} (data.size).")
        return {
            split: _Pictures(samples, self._labels(samples), self.size, self.transforms if split == "train" else [])
            for split, samples in self.samples.items()
        }

    def model_args(self) -> dict[str, Any]:
        return {"classes": self.classes, "size": self.size}

    def identifiers(self, split: str) -> dict[str, list[str]]:
        return {"file": [sample.file for sample in self.samples.get(split, [])]}

    def state_dict(self) -> dict[str, Any]:
        return {"classes": self.classes, "size": self.size, "fingerprint": self.fingerprint}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.classes, self.fingerprint = list(state_dict["classes"]), state_dict["fingerprint"]
        self.size = self.size or state_dict["size"]

    def _unlabelled(self) -> list[Sample]:
        if not self.classes:
            raise UsageError("data.images has no labels to train on. Use it with eval.py, or set data.root.")
        pictures = unlabelled_pictures(Path(str(self.images)).expanduser())
        return [Sample(picture.name, None, min(picture.size), picture.open) for picture in pictures]

    def _labelled(self) -> dict[str, list[Sample]]:
        splits = _digits() if self.root is None else _read(Path(str(self.root)).expanduser())
        pool = splits.get(None) or splits.get("train") or []
        is_new_run = not self.classes
        if is_new_run:
            self.classes = sorted({str(sample.label) for sample in pool})
            if len(self.classes) < 2:
                found = f"only the class {self.classes[0]}" if self.classes else "no train/ folder"
                raise UsageError(f"{self.root} has {found}. Set data.root to a folder with a folder for each class.")
        named = {split: samples for split, samples in splits.items() if split}
        if "val" in named or not pool:
            return named
        fingerprint = hashlib.sha256(repr([_normalised(sample.file) for sample in pool]).encode()).hexdigest()
        if not is_new_run and fingerprint != self.fingerprint:  # the same draw would now pick other pictures
            notice(f"{self.root} is not as it was in training. Its test/ is scored, or else all of its pictures.")
            return {"test": named.get("test", pool)}
        self.fingerprint = fingerprint
        parts = self.split(len(pool), self.val_fraction, 0 if "test" in named else self.test_fraction)
        drawn = {split: [pool[row] for row in rows.tolist()] for split, rows in zip(SPLIT_WORDS, parts, strict=True)}
        if unseen := set(self.classes) - {sample.label for sample in drawn["train"]}:
            notice(f"All pictures of the class {min(unseen)} are held out, so it cannot be learnt. Add more of them.")
        return drawn | {"test": named.get("test", drawn["test"])}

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
    """Opens each picture on demand. It is scaled before the transforms, which are slow on a whole photograph."""

    def __init__(self, samples: list[Sample], labels: list[int], size: int, transforms: list[Callable]) -> None:
        self.samples, self.labels, self.size, self.transforms = samples, labels, size, transforms

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image = self.samples[index].open().convert("RGB").resize((self.size, self.size), Image.Resampling.BILINEAR)
        for transform in self.transforms:
            image = transform(image)
        return F.to_dtype(F.to_image(image).as_subclass(Tensor), torch.float32, scale=True), self.labels[index]


def _digits() -> dict[str | None, list[Sample]]:
    notice("data.root is not set, so the pictures are 1,000 of the bundled digits.")
    pictures, labels = (column[::5] for column in bundled_digits())
    images = [Image.fromarray(pixels[0].numpy()) for pixels in pictures]
    return {None: [Sample(f"digit {at}", str(int(labels[at])), 28, image.copy) for at, image in enumerate(images)]}


def _read(root: Path) -> dict[str | None, list[Sample]]:
    """The samples by split. The key is None if the folder has no splits."""
    paths = [name.split("/") for name in list_pictures(root, MAX_PICTURES)]
    folders = _split_folders(root, paths)
    depth = 1 if folders else 0  # of the classes' folders
    splits: dict[str | None, list[Sample]] = {}
    left_out = []
    for parts in paths:
        name = "/".join(parts)
        if len(parts) < depth + 2 or (folders and parts[0] not in folders):
            left_out.append(name)
            continue
        picture = read_header(name, name, str(root / name))
        sample = Sample(name, _normalised(parts[depth]).strip(), min(picture.size), picture.open)
        splits.setdefault(folders.get(parts[0]), []).append(sample)
    if not splits:
        raise UsageError(
            f"{root} has no folders of pictures. Give each class a folder, as in cats/1.jpg. "
            "For pictures without labels, give eval.py data.images=DIR."
        )
    if left_out:
        notice(f"{root}: pictures outside a class's folder left out: {len(left_out):,} (first: {left_out[0]}).")
    return splits


def _split_folders(root: Path, paths: list[list[str]]) -> dict[str, str]:
    """The split that each top folder stands for. One that holds only pictures is a class, as train/ beside bus/."""
    nested = sorted({(parts[0], parts[1]) for parts in paths if len(parts) > 2})
    folders = {top: split for top, _ in nested if (split := _split_named(top))}
    others = sorted({parts[0] for parts in paths if len(parts) > 1 and not _split_named(parts[0])})
    if len(set(folders.values())) < len(folders) or (len(folders) == 1 and others):
        raise UsageError(
            f"In {root}, it is unclear which of {', '.join([*folders, *others][:6])} are splits and which are classes. "
            "Keep only train/, val/ and test/ there, or only a folder of pictures for each class."
        )
    if not folders and {"train"} < {_split_named(second) for _, second in nested} - {None}:
        example = next(f"{top}/{second}" for top, second in nested if _split_named(second))
        raise UsageError(
            f"{root} has its splits one level down, as in {example}. "
            "Set data.root to the folder that holds train/, and put the classes inside that."
        )
    return folders


def _split_named(folder: str) -> str | None:
    """Also for names such as Training_Set or train2017."""
    words = set(re.findall("[a-z]+", folder.lower()))
    return next((split for split, names in SPLIT_WORDS.items() if words & names), None)


def _normalised(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS stores accents apart from their letters
