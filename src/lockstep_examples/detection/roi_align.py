"""RoIAlign for `trainer.deterministic=true`.

torchvision's GPU kernel adds up gradients in no fixed order, and its deterministic stand-in is compiled anew for
many shapes, which can take a minute. A bin is a weighted sum of 16 feature vectors, and `embedding_bag` computes such
sums deterministically with no compiler.
"""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag
from torchvision.ops import MultiScaleRoIAlign
from torchvision.ops.poolers import LevelMapper

LEVELS = ("0", "1", "2", "3")
BINS = 7  # along each side of a region
POINTS = 2  # along each side of a bin


class RoIAlign(MultiScaleRoIAlign):
    """Faster R-CNN's pooling from a feature pyramid."""

    def __init__(self) -> None:
        super().__init__(list(LEVELS), BINS, POINTS)
        # torchvision would guess the levels' strides from the first pictures it sees, and wrongly from very thin ones.
        self.scales = [1 / 4, 1 / 8, 1 / 16, 1 / 32]
        self.map_levels = LevelMapper(k_min=2, k_max=5)

    def forward(self, x: dict[str, Tensor], boxes: list[Tensor], image_shapes: list[tuple[int, int]]) -> Tensor:
        if not torch.are_deterministic_algorithms_enabled():
            return super().forward(x, boxes, image_shapes)
        maps = [x[name] for name in LEVELS]
        levels = self.map_levels(boxes)  # of each region
        regions = torch.cat(boxes)

        # One table of feature vectors: level by level, then picture by picture, then row by row.
        table = torch.cat([each.permute(0, 2, 3, 1).flatten(0, 2) for each in maps])
        heights, widths = levels.new_tensor([each.shape[-2:] for each in maps]).T
        cells = heights * widths
        pictures = torch.cat([levels.new_full((len(own),), at) for at, own in enumerate(boxes)])
        starts = (cells.cumsum(0) - cells)[levels] * len(boxes) + pictures * cells[levels]  # of each region's map

        x1, y1, x2, y2 = (regions * regions.new_tensor(self.scales)[levels, None]).T
        rows, row_weights = _taps(y1, y2, heights[levels])
        columns, column_weights = _taps(x1, x2, widths[levels])
        row_starts = starts[:, None, None] + rows * widths[levels, None, None]
        indices = row_starts[:, :, None, :, None] + columns[:, None, :, None, :]
        weights = row_weights[:, :, None, :, None] * column_weights[:, None, :, None, :]
        bag = (-1, (2 * POINTS) ** 2)
        pooled = embedding_bag(
            indices.view(bag), table, mode="sum", per_sample_weights=weights.view(bag).to(table.dtype)
        )
        return pooled.view(len(regions), BINS, BINS, table.shape[1]).permute(0, 3, 1, 2)


def _taps(start: Tensor, end: Tensor, size: Tensor) -> tuple[Tensor, Tensor]:
    """Return the cells that each region's bins read along one axis, and their weights: regions × bins × cells."""
    steps = (torch.arange(BINS * POINTS, dtype=start.dtype, device=start.device) + 0.5) / (BINS * POINTS)
    points = start[:, None] + steps * (end - start).clamp(min=1)[:, None]
    last = size[:, None] - 1
    inside = (points >= -1) & (points <= last + 1)
    points = points.clamp(min=0).minimum(last)
    low = points.long()
    cells = torch.stack([low, (low + 1).minimum(last)], dim=-1)
    weights = torch.stack([1 - (points - low), points - low], dim=-1) * inside[..., None] / POINTS
    return cells.view(-1, BINS, 2 * POINTS), weights.view(-1, BINS, 2 * POINTS)
