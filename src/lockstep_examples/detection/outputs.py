"""What the detector's steps return."""

from typing import TypedDict

from torch import Tensor

from lockstep_data.boxes import Target


class Prediction(TypedDict):
    """The detections in one picture. Each tensor has a row for each."""

    boxes: Tensor  # x1, y1, x2, y2 in pixels
    labels: Tensor
    scores: Tensor


class Outputs(TypedDict):
    """What `evaluation_step` returns. Each list has an item for each picture."""

    image: list[Tensor]
    prediction: list[Prediction]
    target: list[Target]


class CocoResult(TypedDict):
    """One detection, in COCO's results format."""

    image_id: int | str
    category_id: int
    bbox: list[float]  # x, y, width, height
    score: float
    file_name: str
    category_name: str
