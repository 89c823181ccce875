"""A sweep's results: mean and spread across seeds and folds, ranked by the best validation value and never by test."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lockstep import tables
from lockstep.files import write_atomically
from lockstep.images import save_image

# These repeat a setting and are none themselves. Picking the best of them would be picking luck.
REPEATS = ("seed", "data.fold", "data.split_seed")

Row = Mapping[str, object]


class Trial(NamedTuple):
    """One run of a sweep. Its status is "finished", "pruned", "diverged" or "failed"."""

    name: str
    settings: dict[str, str]  # those that the sweep varies
    status: str
    metrics: dict[str, float]
    monitor: str
    mode: str


class _Setting(NamedTuple):
    """The trials that differ only in the keys of REPEATS."""

    values: dict[str, str]
    trials: list[Trial]

    @property
    def label(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.values.items()) or "all trials"

    def scores(self, key: str) -> list[float]:
        return [trial.metrics[key] for trial in self.trials if math.isfinite(trial.metrics.get(key, math.nan))]

    def mean(self, key: str) -> float | None:
        scores = self.scores(key)
        return float(np.mean(scores)) if scores else None

    def std(self, key: str) -> float | None:
        scores = self.scores(key)
        return float(np.std(scores, ddof=1)) if len(scores) > 1 else None

    def shown(self, key: str) -> str:
        if self.mean(key) is None:
            return "-"
        if self.std(key) is None:
            return f"{self.mean(key):.5g}"
        return f"{self.mean(key):.5g} ± {self.std(key):.2g}"

    @property
    def finished(self) -> int:
        return sum(trial.status == "finished" for trial in self.trials)

    @property
    def is_pruned(self) -> bool:
        return self.trials[0].status == "pruned"


def write_trials(path: Path, trials: list[Trial]) -> None:
    rows = [{"trial": trial.name, "status": trial.status, **trial.settings, **trial.metrics} for trial in trials]
    _write_csv(path / "trials.csv", rows)


def write(path: Path, trials: list[Trial]) -> str:
    """Write summary.csv and summary.png, and return the table to print."""
    # Trials that monitor different values are ranked apart.
    by_monitor: dict[tuple[str, str], list[Trial]] = {}
    for trial in trials:
        by_monitor.setdefault((trial.monitor, trial.mode), []).append(trial)
    rows = []
    texts = []
    figure = Figure(figsize=(8, 1.5 * len(by_monitor) + 0.3 * len(trials)), layout="constrained")
    for position, ((monitor, _), comparable) in enumerate(by_monitor.items(), start=1):
        ranked = _ranked(comparable)
        rows += [_csv_row(rank, setting, monitor) for rank, setting in enumerate(ranked, start=1)]
        texts.append(_table(ranked, monitor))
        _plot(figure.add_subplot(len(by_monitor), 1, position), ranked, monitor)
    _write_csv(path / "summary.csv", rows)
    save_image(figure, path / "summary.png")
    return "\n\n".join(texts)


def _csv_row(rank: int, setting: _Setting, monitor: str) -> Row:
    row: dict[str, object] = {
        "rank": rank,
        **setting.values,
        "trials": len(setting.trials),
        "finished": setting.finished,
    }
    keys = [monitor]
    for trial in setting.trials:
        keys += trial.metrics
    for key in dict.fromkeys(keys):
        row[f"{key}_mean"] = setting.mean(key)
        row[f"{key}_std"] = setting.std(key)
    return row


def _table(ranked: list[_Setting], monitor: str) -> str:
    tested = monitor.replace("val", "test", 1)
    lines: list[list[object]] = [["rank", "setting", "finished", monitor, tested]]
    for rank, setting in enumerate(ranked, start=1):
        count = "pruned" if setting.is_pruned else f"{setting.finished}/{len(setting.trials)}"
        lines.append([rank, setting.label, count, setting.shown(monitor), setting.shown(tested)])
    return tables.table(lines)


def best(trials: list[Trial]) -> dict[str, str] | None:
    """Return the values of the top setting, if all trials can be compared and that one has a score."""
    if len({(trial.monitor, trial.mode) for trial in trials}) != 1:
        return None
    top = _ranked(trials)[0]
    return top.values if top.scores(trials[0].monitor) else None


def draw_search(path: Path, trials: list[Trial], logarithmic: list[str]) -> None:
    """Write search.png: the monitored value against each searched key."""
    monitor = trials[0].monitor
    scored = [trial for trial in trials if math.isfinite(trial.metrics.get(monitor, math.nan))]
    scores = np.array([trial.metrics[monitor] for trial in scored])
    keys = [key for key in trials[0].settings if key not in REPEATS]
    columns = min(len(keys), 3)
    rows = math.ceil(len(keys) / columns)
    figure = Figure(figsize=(1 + 3.5 * columns, 3.2 * rows), layout="constrained")
    for position, key in enumerate(keys, start=1):
        axes = figure.add_subplot(rows, columns, position)
        values = np.array([trial.settings[key] for trial in scored])
        with suppress(ValueError):  # other values than numbers are drawn as categories
            values = values.astype(float)
        for status, marker in (("finished", "o"), ("pruned", "x")):
            chosen = [index for index, trial in enumerate(scored) if trial.status == status]
            if chosen:
                axes.plot(values[chosen], scores[chosen], marker, label=status)
        if key in logarithmic and scored:
            axes.set_xscale("log")
        axes.set_xlabel(key, parse_math=False)
        axes.set_ylabel(f"best {monitor}", parse_math=False)
        if position == 1 and scored:
            axes.legend()
    save_image(figure, path / "search.png")


def _ranked(trials: list[Trial]) -> list[_Setting]:
    """Group trials with the same monitor by their settings, and return those with the best first."""
    settings: dict[tuple[tuple[str, str], ...], _Setting] = {}
    for trial in trials:
        values = {key: value for key, value in trial.settings.items() if key not in REPEATS}
        settings.setdefault(tuple(values.items()), _Setting(values, [])).trials.append(trial)
    monitor = trials[0].monitor
    sign = 1 if trials[0].mode == "min" else -1

    def badness(setting: _Setting) -> tuple[bool, float]:
        # A setting that lost some seeds must not win by its lucky ones.
        is_incomplete = setting.is_pruned or len(setting.scores(monitor)) < len(setting.trials)
        mean = setting.mean(monitor)
        return is_incomplete, math.inf if mean is None else sign * mean

    return sorted(settings.values(), key=badness)


def _plot(axes: Axes, ranked: list[_Setting], monitor: str) -> None:
    for line, setting in enumerate(ranked):
        mean = setting.mean(monitor)
        if mean is not None:
            scores = setting.scores(monitor)
            axes.errorbar(mean, line, xerr=setting.std(monitor) or 0, fmt="s", color="C0", capsize=4)
            axes.plot(scores, [line] * len(scores), ".", color="C1", zorder=3)
    axes.set_yticks(range(len(ranked)), [setting.label for setting in ranked], parse_math=False)
    axes.set_ylim(len(ranked) - 0.5, -0.5)
    axes.set_xlabel(f"best {monitor}: each trial, and mean ± standard deviation", parse_math=False)


def _write_csv(path: Path, rows: Sequence[Row]) -> None:
    """A value that a row lacks, or that is None, leaves its cell empty."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    lines: list[Sequence[object]] = [columns]
    for row in rows:
        lines.append(["" if row.get(column) is None else row[column] for column in columns])
    write_atomically(path, tables.csv_text(lines))
