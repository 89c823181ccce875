"""curves.png, drawn from the history in metrics.csv."""

import math
import time
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from lockstep.callbacks.stats import SHORT_NAMES
from lockstep.images import save_image
from lockstep.lightning_api import pl
from lockstep.loggers.history import History

MOST_PANELS = 12
Rows = list[dict[str, Any]]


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


def _draw(rows: Rows) -> Figure:
    panels: dict[str, list[str]] = {}
    for key in _keys(rows):
        panels.setdefault(key.split("/", 1)[-1].removesuffix("_epoch").removesuffix("_step"), []).append(key)
    figure, by_title = _panels(list(panels))
    for title, axes in by_title.items():
        for key in panels[title]:
            _plot(axes, rows, key, label=key.replace("$", r"\$"), color="C1" if key.startswith("val") else "C0")
        axes.legend()
    return figure


def draw_runs(runs: dict[str, Rows]) -> Figure:
    """A panel for each key, with a line for each run."""
    keys = _keys([row for rows in runs.values() for row in rows])
    figure, by_key = _panels([key for key in keys if not key.startswith("test")] or keys)
    lines = {}
    for at, (name, rows) in enumerate(runs.items()):
        style = {"color": f"C{at % 10}", "linestyle": ("-", "--", ":", "-.")[at // 10 % 4]}
        for key in by_key.keys() & _keys(rows):
            lines[name.replace("$", r"\$")] = _plot(by_key[key], rows, key, **style)
    figure.set_figheight(figure.get_figheight() + 0.25 * len(lines))
    figure.legend(lines.values(), lines, loc="outside lower center")
    return figure


def _keys(rows: Rows) -> list[str]:
    """The model's own come first, since not all may get a panel."""
    keys = dict.fromkeys(key for row in rows for key in row if key not in ("epoch", "step"))
    return sorted(keys, key=lambda key: (key.count("/") > 1, key in SHORT_NAMES))


def _panels(titles: list[str]) -> tuple[Figure, dict[str, Any]]:
    titles = titles[:MOST_PANELS]
    columns = max(1, min(len(titles), 3))
    lines = max(1, math.ceil(len(titles) / columns))
    figure = Figure(figsize=(4.2 * columns, 3.2 * lines), layout="constrained")
    panels = {title: figure.add_subplot(lines, columns, at, xlabel="step") for at, title in enumerate(titles, 1)}
    for title, axes in panels.items():
        axes.set_title(title, parse_math=False)
    return figure, panels


def _plot(axes: Any, rows: Rows, key: str, **style: Any) -> Any:
    steps, values = zip(*((row.get("step"), row[key]) for row in rows if key in row), strict=True)
    return axes.plot(steps, values, marker="." if len(steps) < 30 else "", **style)[0]
