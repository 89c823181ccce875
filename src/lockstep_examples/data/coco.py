"""Boxes in COCO's JSON format."""

from typing import Unpack

from lockstep_data.boxes import Annotations, SplitPaths, read_coco
from lockstep_examples.data.annotated_files import AnnotatedFiles
from lockstep_examples.data.detection import DetectionOptions


class COCO(AnnotatedFiles):
    """A split's annotations are one JSON file, which lists its pictures.

    `train`, `val` and `test` each take the paths of `annotations` and `images`, in place of those under `root`.
    """

    def __init__(
        self,
        root: str | None = None,
        train: SplitPaths | None = None,
        val: SplitPaths | None = None,
        test: SplitPaths | None = None,
        val_fraction: float = 0.15,
        **kwargs: Unpack[DetectionOptions],
    ) -> None:
        super().__init__(root, val_fraction, **kwargs)
        self.given = {"train": train, "val": val, "test": test}

    def read_splits(self) -> dict[str, Annotations]:
        return read_coco(self.root, self.given)
