"""Pictures with boxes, in the formats of COCO, Pascal VOC and YOLO.

Each `read_` function returns the `Annotations` of each split. For a format of your own, build those yourself.
`BoxSource` is the base of a data module: it gives the splits one list of classes, repairs their boxes, and holds out
pictures for validation.
"""

from lockstep_data.boxes.annotations import Annotations, Box
from lockstep_data.boxes.coco import read_coco
from lockstep_data.boxes.formats import SplitPaths
from lockstep_data.boxes.source import BoxSource, PictureSet, Target
from lockstep_data.boxes.voc import read_voc
from lockstep_data.boxes.yolo import read_yolo

__all__ = [
    "Annotations",
    "Box",
    "BoxSource",
    "PictureSet",
    "SplitPaths",
    "Target",
    "read_coco",
    "read_voc",
    "read_yolo",
]
