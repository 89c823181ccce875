"""Boxes in YOLO's format: a data.yaml, and for each picture a text file with a line for each object."""

from lockstep_data.boxes import Annotations, read_yolo
from lockstep_examples.data.annotated_files import AnnotatedFiles


class YOLO(AnnotatedFiles):
    """`root` is a YAML file, or a folder with one or with a list of class names."""

    def read_splits(self) -> dict[str, Annotations]:
        return read_yolo(self.root)
