"""Detection data on disk. For a format of your own, subclass this as coco.py does."""

from typing import Unpack

from lockstep_data.boxes import Annotations, PictureSet
from lockstep_examples.data.detection import DetectionData, DetectionOptions


class AnnotatedFiles(DetectionData):
    """Pictures and their annotation files under `root`. A subclass writes `read_splits`."""

    knows_its_samples = True

    def __init__(self, root: str | None = None, val_fraction: float = 0.15, **kwargs: Unpack[DetectionOptions]) -> None:
        super().__init__(**kwargs)
        self.root = root
        self.val_fraction = val_fraction

    def read_splits(self) -> dict[str, Annotations]:
        """Return any of "train", "val" and "test". Without "val", `val_fraction` of "train" is held out."""
        raise NotImplementedError

    def load_labelled(self) -> dict[str, PictureSet]:
        return self.split_annotations(self.read_splits(), self.val_fraction)
