"""Faster R-CNN, scored by COCO's average precision."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from PIL.Image import Image
from torch import Tensor
from torchvision.ops import box_convert

import lockstep
from lockstep_data.boxes import Target
from lockstep_examples.detection.average_precision import AveragePrecision
from lockstep_examples.detection.exporter import DetectorExporter
from lockstep_examples.detection.network import build_detector
from lockstep_examples.detection.outputs import CocoResult, Outputs, Prediction
from lockstep_examples.detection.overlays import box_overlays
from lockstep_examples.detection.pictures import Mistake, draw_detections, wrong_pictures
from lockstep_examples.detection.weights import load_weights

if TYPE_CHECKING:
    import wandb

Batch = tuple[list[Tensor], list[Target]]


class FasterRCNN(lockstep.Module):
    """`classes` and `category_ids` are indexed by label, and label 0 is the background."""

    takes = "pictures with boxes"

    def __init__(
        self,
        classes: Sequence[str],
        category_ids: Sequence[int],
        weights: str | None = "coco",
        backbone: str = "resnet50",
        trainable_layers: int = 3,
        anchor_sizes: Sequence[int] = (32, 64, 128, 256, 512),
        min_size: int | Sequence[int] = 800,
        max_size: int = 1333,
        options: Mapping[str, object] | None = None,
    ) -> None:
        super().__init__()
        self.classes = list(classes)
        self.category_ids = list(category_ids)
        self.weights = weights
        options = {"min_size": min_size, "max_size": max_size, **(options or {})}
        self.net = build_detector(len(classes), weights is not None, backbone, trainable_layers, anchor_sizes, options)
        self.average_precision = AveragePrecision(self.classes, self.net.roi_heads.detections_per_img)

    def load_pretrained(self) -> None:
        if self.weights is not None:
            load_weights(self.net, self.weights, self.classes)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        images, targets = batch
        losses = self.net(images, targets)
        loss = torch.stack(list(losses.values())).sum()
        self.log("train/loss", loss, prog_bar=True, batch_size=len(images))
        self.log_dict({f"train/{name}": part for name, part in losses.items()}, batch_size=len(images))
        return loss

    def evaluation_step(self, batch: Batch, stage: str) -> Outputs:
        # There is no validation loss: torchvision computes losses in train mode only, which would update BatchNorm.
        images, targets = batch
        predictions = self.net(images)
        self.average_precision.update(predictions, targets)
        return {"image": images, "prediction": predictions, "target": targets}

    def on_validation_epoch_end(self) -> None:
        self._log_average_precision("val")

    def on_test_epoch_end(self) -> None:
        self._log_average_precision("test")

    def predict_step(self, batch: Batch, batch_idx: int) -> list[list[CocoResult]]:
        images, targets = batch
        return [self._coco_results(found, target) for found, target in zip(self.net(images), targets, strict=True)]

    def draw_predictions(self, batch: Batch, predictions: list[list[CocoResult]]) -> dict[str, Image]:
        rows = zip(*batch, predictions, strict=True)
        return {target["file_name"]: draw_detections(image, results) for image, target, results in rows}

    def mistakes(self, batch: Batch, outputs: Outputs) -> list[Mistake]:
        return wrong_pictures(outputs, self.classes)

    def wandb_media(self, outputs: Outputs) -> dict[str, list["wandb.Image"]]:
        return {"detections": box_overlays(outputs, self.classes)}

    def exporter(self) -> DetectorExporter:
        return DetectorExporter(self.net)

    def _log_average_precision(self, stage: str) -> None:
        for name, value in self.average_precision.compute().items():
            if not name.startswith("mar_"):
                self.log(f"{stage}/{name}", value, prog_bar=name == "map")
        self.average_precision.reset()

    def _coco_results(self, found: Prediction, target: Target) -> list[CocoResult]:
        boxes = box_convert(found["boxes"], "xyxy", "xywh").tolist()
        return [
            {
                "image_id": target["image_id"],
                "category_id": self.category_ids[label],
                "bbox": box,
                "score": score,
                "file_name": target["file_name"],
                "category_name": self.classes[label],
            }
            for box, label, score in zip(boxes, found["labels"].tolist(), found["scores"].tolist(), strict=True)
        ]
