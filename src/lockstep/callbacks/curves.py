"""curves.png, drawn from the history in metrics.csv."""

import math
import time
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from lockstep.images import save_image
from lockstep.lightning_api import pl
from lockstep.loggers.history import History

MOST_PANELS = 12


class Curves(pl.Callback):
    """A panel for each metric, with its training and validation values. Drawing is slow, so it is done seldom."""

    def __init__(self, dirpath: str | Path, every_seconds: float = 120) -> None:
        self.path, self.every_seconds = Path(dirpath) / "curves.png", every_seconds
        self._drawn_at = time.monotonic()
        self._drawn_rows = 0

    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if time.monotonic() - self._drawn_at >= self.every_seconds:
            self.on_train_end(trainer, pl_module)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        history = next((logger for logger in trainer.loggers if isinstance(logger, History)), None)
        if history is not None and history.rows and len(history.rows) != self._drawn_rows:
            save_image(_draw(history.rows), self.path)
            self._drawn_rows = len(history.rows)
        self._drawn_at = time.monotonic()

    def on_fit_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """A run that resumes after its last step trains nothing, and Lightning then skips `on_train_end`."""
        self.on_train_end(trainer, pl_module)


def _draw(rows: list[dict[str, Any]]) -> Figure:
    panels: dict[str, list[str]] = {}
    for key in dict.fromkeys(key for row in rows for key in row if key not in ("epoch", "step")):
        panels.setdefault(key.split("/", 1)[-1].removesuffix("_epoch").removesuffix("_step"), []).append(key)
    names = list(panels)[:MOST_PANELS]
    columns = max(1, min(len(names), 3))
    lines = max(1, math.ceil(len(names) / columns))
    figure = Figure(figsize=(4.2 * columns, 3.2 * lines), layout="constrained")
    for at, name in enumerate(names, 1):
        axes = figure.add_subplot(lines, columns, at, xlabel="step")
        axes.set_title(name, parse_math=False)
        for key in panels[name]:
            steps, values = zip(*((row["step"], row[key]) for row in rows if key in row), strict=True)
            color = "C1" if key.startswith("val") else "C0"
            axes.plot(steps, values, label=key.replace("$", r"\$"), color=color, marker="." if len(steps) < 30 else "")
        axes.legend()
    return figure
