"""Draws curves.png from the history in metrics.csv."""

import math
import time
from collections.abc import Mapping
from itertools import chain
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from lockstep.callbacks.stats import SHORT_NAMES
from lockstep.images import save_image
from lockstep.lightning_api import pl
from lockstep.loggers.history import History, Row

MOST_PANELS = 12
MOST_COLUMNS = 3
COLOURS = 10  # in matplotlib's cycle, "C0" to "C9"
LINE_STYLES = ("-", "--", ":", "-.")  # for when the colours run out
FEW_POINTS = 30  # a line with fewer shows each as a dot


class Curves(pl.Callback):
    """Draws a panel for each metric, with its training and validation values.

    Drawing is slow, so it is done at most once in `every_seconds`, and at the end.
    """

    def __init__(self, dirpath: str | Path, every_seconds: float = 120) -> None:
        self.path = Path(dirpath) / "curves.png"
        self.every_seconds = every_seconds
        self._drawn_at = time.monotonic()
        self._drawn_rows = 0

    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if time.monotonic() - self._drawn_at >= self.every_seconds:
            self._save(trainer)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._save(trainer)

    def on_fit_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        # A run that resumes after its last step trains nothing, and Lightning then skips `on_train_end`.
        self._save(trainer)

    def _save(self, trainer: pl.Trainer) -> None:
        rows = _logged_rows(trainer)
        if rows and len(rows) != self._drawn_rows:
            save_image(_draw_run(rows), self.path)
            self._drawn_rows = len(rows)
        self._drawn_at = time.monotonic()


def _logged_rows(trainer: pl.Trainer) -> list[Row]:
    """Only rank 0 has any, so no other rank draws."""
    for logger in trainer.loggers:
        if isinstance(logger, History):
            return logger.rows
    return []


def _draw_run(rows: list[Row]) -> Figure:
    keys_by_metric: dict[str, list[str]] = {}
    for key in _keys(rows):
        keys_by_metric.setdefault(_metric_of(key), []).append(key)
    figure, panels = _make_panels(list(keys_by_metric))
    for metric, axes in panels.items():
        for key in keys_by_metric[metric]:
            colour = "C1" if key.startswith("val") else "C0"
            _plot(axes, rows, key, colour).set_label(_escape_math(key))
        axes.legend()
    return figure


def draw_runs(runs: Mapping[str, list[Row]]) -> Figure:
    """Return a figure that compares runs, given by name: a panel for each key, with a line for each run."""
    all_keys = _keys(list(chain(*runs.values())))
    keys = [key for key in all_keys if not key.startswith("test")]  # a test has one value, and so no curve
    figure, panels = _make_panels(keys or all_keys)
    legend = {}
    for number, (name, rows) in enumerate(runs.items()):
        colour = f"C{number % COLOURS}"
        style = LINE_STYLES[number // COLOURS % len(LINE_STYLES)]
        for key in panels.keys() & _keys(rows):
            legend[_escape_math(name)] = _plot(panels[key], rows, key, colour, style)
    figure.set_figheight(figure.get_figheight() + 0.25 * len(legend))
    figure.legend(legend.values(), legend, loc="outside lower center")
    return figure


def _keys(rows: list[Row]) -> list[str]:
    """Return the logged keys. Not all may get a panel, so details such as "val/ap/cat" and those of `Stats` go last."""
    keys = [key for key in dict.fromkeys(chain(*rows)) if key not in ("epoch", "step")]
    return sorted(keys, key=lambda key: (key.count("/") > 1, key in SHORT_NAMES))


def _metric_of(key: str) -> str:
    """Return "loss" for "train/loss_step", "train/loss_epoch" and "val/loss"."""
    name = key.split("/", 1)[-1]
    return name.removesuffix("_epoch").removesuffix("_step")


def _escape_math(text: str) -> str:
    """matplotlib reads text between dollar signs as a formula."""
    return text.replace("$", r"\$")


def _make_panels(titles: list[str]) -> tuple[Figure, dict[str, Axes]]:
    """Return an empty figure, and its panels by title."""
    titles = titles[:MOST_PANELS]
    columns = max(1, min(len(titles), MOST_COLUMNS))
    lines = max(1, math.ceil(len(titles) / columns))
    figure = Figure(figsize=(4.2 * columns, 3.2 * lines), layout="constrained")
    panels = {}
    for number, title in enumerate(titles, 1):
        panels[title] = figure.add_subplot(lines, columns, number, xlabel="step")
        panels[title].set_title(title, parse_math=False)
    return figure, panels


def _plot(axes: Axes, rows: list[Row], key: str, colour: str, style: str | None = None) -> Line2D:
    points = [(row.get("step"), row[key]) for row in rows if key in row]
    steps, values = zip(*points, strict=True)
    marker = "." if len(points) < FEW_POINTS else ""
    [line] = axes.plot(steps, values, color=colour, linestyle=style, marker=marker)
    return line
