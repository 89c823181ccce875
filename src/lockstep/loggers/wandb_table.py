"""An evaluation's outputs as a table for Weights & Biases."""

from collections.abc import Mapping
from itertools import islice
from typing import TYPE_CHECKING

from torch import Tensor
from torchvision.transforms.functional import to_pil_image

if TYPE_CHECKING:
    import wandb

MOST_ROWS = 100


def table_of(outputs: object) -> "wandb.Table | None":
    """Return a table with a column for each entry of a dict that has rows, or None if there are no rows."""
    import wandb

    if not isinstance(outputs, Mapping):
        return None
    columns = {name: value for name, value in outputs.items() if _has_rows(value)}
    rows = islice(zip(*columns.values(), strict=False), MOST_ROWS)
    data = [[index, *map(_cell, row)] for index, row in enumerate(rows)]
    if not data:
        return None
    return wandb.Table(columns=["index", *columns], data=data)


def _has_rows(value: object) -> bool:
    return isinstance(value, list) or (isinstance(value, Tensor) and value.ndim > 0)


def _cell(value: object) -> object:
    """Return what W&B can show: a picture, a number, a list of numbers, or text."""
    import wandb

    if isinstance(value, str | int | float):
        return value
    if not isinstance(value, Tensor):
        return str(value)
    if value.ndim == 3 and len(value) in (1, 3):  # grey or RGB, channels first
        return wandb.Image(to_pil_image(value.float().clamp(0, 1)))
    return value.tolist()
