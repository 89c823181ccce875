"""Pictures to classify: a folder for each class, with or without train/, val/ and test/ above them."""

import hashlib
import unicodedata
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Unpack

import numpy as np
from torch import Tensor

import lockstep
from lockstep import UsageError, notice
from lockstep.seen import SPLITS, Seen
from lockstep_data.options import DataOptions
from lockstep_data.pictures.digits import Digit, bundled_digits
from lockstep_data.pictures.layout import refuse_copy_of_itself, split_folders
from lockstep_data.pictures.listing import MAX_PICTURES, list_pictures, unlabelled_pictures
from lockstep_data.pictures.picture import Picture, read_header, settle_bits
from lockstep_data.pictures.splits import split_pictures
from lockstep_data.wording import first_few

NO_LABEL = -1


class Sample(NamedTuple):
    """A picture that is yet to be opened, and the name of its class."""

    file: str
    label: str | None
    picture: Picture | Digit


class ClassFolders(lockstep.DataModule):
    """Finds the pictures and their classes, and splits them. Without `root`, it has 1,000 of the bundled digits.

    A subclass's `load` calls `find_samples`, and makes a data set of each split. `images` is a folder of pictures
    without labels, which a trained model predicts in place of those under `root`.
    """

    knows_its_samples = True

    def __init__(
        self,
        root: str | None = None,
        images: str | None = None,
        val_fraction: float = 0.15,
        test_fraction: float = 0.15,
        **kwargs: Unpack[DataOptions],
    ) -> None:
        super().__init__(**kwargs)
        self.root = root
        self.images = images
        self.val_fraction = val_fraction
        self.test_fraction = test_fraction
        self.draws_predictions = bool(images)
        self.samples: dict[str, list[Sample]] = {}  # of each split
        # Stored in the checkpoint.
        self.classes: list[str] = []
        self.class_counts: list[int] = []  # of the training pictures
        self.bits: int | None = None  # that pictures of more than 8 bits use
        self.seen = Seen()
        self.fingerprint: str | None = None  # a digest of the file names, which only a checkpoint without `seen` has

    def find_samples(self) -> dict[str, list[Sample]]:
        """Fill `samples` and return it. In a new run, this also fills `classes` and `class_counts`."""
        if self.images is None:
            self.samples = self._labelled()
        else:
            self.samples = {"predict": self._unlabelled()}
        files = []
        for samples in self.samples.values():
            files += [sample.picture for sample in samples if isinstance(sample.picture, Picture)]
        self.bits = settle_bits(files, self.bits)
        return self.samples

    def labels_of(self, samples: list[Sample]) -> list[int]:
        """Return each sample's place in `classes`, or -1 if it has no class. Another letter case will do."""
        labels: dict[str | None, int] = {name: label for label, name in enumerate(self.classes)}
        labels[None] = NO_LABEL
        unknown = {sample.label for sample in samples} - labels.keys()
        for name in sorted(unknown, key=str):
            alike = [known for known in self.classes if known.casefold() == str(name).casefold()]
            if len(alike) != 1:
                file = next(sample.file for sample in samples if sample.label == name)
                raise UsageError(
                    f"{file} in {self.root} is of the class {name}, which the training pictures do not have "
                    f"({first_few(self.classes, 8)}). Rename or remove its folder."
                )
            labels[name] = labels[alike[0]]
        return [labels[sample.label] for sample in samples]

    def identifiers(self, split: str) -> dict[str, list[str]]:
        return {"file": [sample.file for sample in self.samples.get(split, [])]}

    def true_values(self, split: str) -> list[str] | None:
        labels = self.labels_of(self.samples.get(split, []))
        if NO_LABEL in labels:
            return None
        return [self.classes[label] for label in labels]

    def state_dict(self) -> dict[str, Any]:
        return {
            "classes": self.classes,
            "class_counts": self.class_counts,
            "bits": self.bits,
            "seen": self.seen.state_dict(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.classes = list(state_dict["classes"])
        self.class_counts = state_dict.get("class_counts", [])
        self.bits = state_dict.get("bits", 16)
        self.seen = Seen(state_dict.get("seen"))
        self.fingerprint = state_dict.get("fingerprint")

    def _unlabelled(self) -> list[Sample]:
        if not self.classes:
            raise UsageError("data.images has no labels to train on. Use it with eval.py, or set data.root.")
        pictures = unlabelled_pictures(Path(str(self.images)).expanduser())
        return [Sample(picture.name, None, picture) for picture in pictures]

    def _labelled(self) -> dict[str, list[Sample]]:
        given = _digits() if self.root is None else _read(Path(str(self.root)).expanduser())
        training = given.get("train", [])
        is_new_run = not self.classes
        if is_new_run:
            self._find_classes(training)
        elif not self.seen and "val" not in given and self.fingerprint != _digest_of_names(training):
            # The checkpoint knows its pictures only by their names, and these are others.
            return dict.fromkeys(("test", "predict"), given.get("test", training))

        draw = partial(self._draw, has_test="test" in given)
        splits, self.seen = split_pictures(given, lambda sample: sample.picture, draw, self.seen, is_new_run)
        if is_new_run:
            self._count_classes(splits["train"])
        return splits

    def _draw(self, groups: np.ndarray, has_test: bool) -> dict[str, Tensor]:
        fractions = [self.val_fraction] if has_test else [self.val_fraction, self.test_fraction]
        return dict(zip(SPLITS, self.draw_split(len(groups), *fractions, groups=groups), strict=False))

    def _find_classes(self, samples: list[Sample]) -> None:
        self.classes = sorted({str(sample.label) for sample in samples})
        if len(self.classes) < 2:
            found = f"only the class {self.classes[0]}" if self.classes else "no train/ folder"
            raise UsageError(f"{self.root} has {found}. Set data.root to a folder with a folder for each class.")

    def _count_classes(self, training: list[Sample]) -> None:
        counts = Counter(sample.label for sample in training)
        self.class_counts = [counts[name] for name in self.classes]
        unseen = set(self.classes) - counts.keys()
        if unseen:
            notice(f"All pictures of the class {min(unseen)} are held out, so it cannot be learnt. Add more.")


def _digits() -> dict[str, list[Sample]]:
    notice("data.root is not set, so the pictures are 1,000 of the bundled digits.")
    pictures, labels = bundled_digits()
    samples = []
    for number, (pixels, label) in enumerate(zip(pictures[::5], labels[::5].tolist(), strict=True)):
        samples.append(Sample(f"digit {number}", str(label), Digit(pixels)))
    return {"train": samples}


def _read(root: Path) -> dict[str, list[Sample]]:
    """Return the samples by split. In a folder without splits, all are under "train"."""
    paths = [name.split("/") for name in list_pictures(root, MAX_PICTURES)]
    split_of = split_folders(root, paths)
    depth = 1 if split_of else 0  # of the classes' folders
    refuse_copy_of_itself(root, paths, depth)
    splits: dict[str, list[Sample]] = {}
    left_out = []
    for parts in paths:
        name = "/".join(parts)
        if len(parts) < depth + 2 or (split_of and parts[0] not in split_of):
            left_out.append(name)
            continue
        sample = Sample(name, _composed(parts[depth]).strip(), read_header(name, name, str(root / name)))
        splits.setdefault(split_of.get(parts[0], "train"), []).append(sample)
    if not splits:
        raise UsageError(
            f"{root} has no folders of pictures. Give each class a folder, as in cats/1.jpg. "
            "For pictures without labels, give eval.py data.images=DIR."
        )
    if left_out:
        notice(f"{root}: pictures outside a class's folder left out: {len(left_out):,} (first: {left_out[0]}).")
    return splits


def _digest_of_names(samples: list[Sample]) -> str:
    names = [_composed(sample.file) for sample in samples]
    return hashlib.sha256(repr(names).encode()).hexdigest()


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS stores accents apart from their letters
