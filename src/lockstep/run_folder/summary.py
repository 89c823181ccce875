"""A sweep's results: mean and spread across seeds and folds, ranked by the best validation value and never by test."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from lockstep import tables
from lockstep.files import write_atomically
from lockstep.images import save_image

# These repeat a setting and are none themselves. Picking the best of them would be picking luck.
REPEATS = ("seed", "data.fold", "data.split_seed")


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

    def spread(self, key: str) -> tuple[Any, Any]:
        scores = self.scores(key)
        return float(np.mean(scores)) if scores else "", float(np.std(scores, ddof=1)) if len(scores) > 1 else ""

    def shown(self, key: str) -> str:
        mean, deviation = self.spread(key)
        return "-" if mean == "" else f"{mean:.5g}" if deviation == "" else f"{mean:.5g} ± {deviation:.2g}"


def write_trials(path: Path, trials: list[Trial]) -> None:
    rows = [{"trial": trial.name, "status": trial.status, **trial.settings, **trial.metrics} for trial in trials]
    _write_csv(path / "trials.csv", rows)


def write(path: Path, trials: list[Trial]) -> str:
    """Writes summary.csv and summary.png, and returns the table to print."""
    rows, texts = [], []
    monitors = list(dict.fromkeys((trial.monitor, trial.mode) for trial in trials))  # unlike values are not ranked
    figure = Figure(figsize=(8, 1.5 * len(monitors) + 0.3 * len(trials)), layout="constrained")
    for at, (monitor, mode) in enumerate(monitors, 1):
        ranked = _ranked([trial for trial in trials if (trial.monitor, trial.mode) == (monitor, mode)])
        tested = monitor.replace("val", "test", 1)
        lines: list[list[Any]] = [["rank", "setting", "finished", monitor, tested]]
        for rank, setting in enumerate(ranked, 1):
            finished = sum(trial.status == "finished" for trial in setting.trials)
            row = {"rank": rank, **setting.values, "trials": len(setting.trials), "finished": finished}
            for key in dict.fromkeys([monitor, *(key for trial in setting.trials for key in trial.metrics)]):
                row[f"{key}_mean"], row[f"{key}_std"] = setting.spread(key)
            rows.append(row)
            count = "pruned" if setting.trials[0].status == "pruned" else f"{finished}/{len(setting.trials)}"
            lines.append([rank, setting.label, count, *map(setting.shown, (monitor, tested))])
        texts.append(tables.table(lines))
        _plot(figure.add_subplot(len(monitors), 1, at), ranked, monitor)
    _write_csv(path / "summary.csv", rows)
    save_image(figure, path / "summary.png")
    return "\n\n".join(texts)


def best(trials: list[Trial]) -> dict[str, str] | None:
    """The values of the top setting, if all trials can be compared and that one has a score."""
    if len({(trial.monitor, trial.mode) for trial in trials}) != 1:
        return None
    top = _ranked(trials)[0]
    return top.values if top.scores(trials[0].monitor) else None


def draw_search(path: Path, trials: list[Trial], logarithmic: list[str]) -> None:
    """search.png: the monitored value against each searched key."""
    monitor = trials[0].monitor
    scored = [trial for trial in trials if math.isfinite(trial.metrics.get(monitor, math.nan))]
    keys = [key for key in trials[0].settings if key not in REPEATS]
    columns = min(len(keys), 3)
    rows = math.ceil(len(keys) / columns)
    figure = Figure(figsize=(1 + 3.5 * columns, 3.2 * rows), layout="constrained")
    for at, key in enumerate(keys, 1):
        axes = figure.add_subplot(rows, columns, at)
        values: Any = np.array([trial.settings[key] for trial in scored])
        with suppress(ValueError):
            values = values.astype(float)
        scores = np.array([trial.metrics[monitor] for trial in scored])
        for status, marker in (("finished", "o"), ("pruned", "x")):
            if chosen := [at for at, trial in enumerate(scored) if trial.status == status]:
                axes.plot(values[chosen], scores[chosen], marker, label=status)
        if key in logarithmic and scored:
            axes.set_xscale("log")
        axes.set_xlabel(key, parse_math=False)
        axes.set_ylabel(f"best {monitor}", parse_math=False)
        if at == 1 and scored:
            axes.legend()
    save_image(figure, path / "search.png")


def _ranked(trials: list[Trial]) -> list[_Setting]:
    settings: dict[tuple, _Setting] = {}
    for trial in trials:
        values = {key: value for key, value in trial.settings.items() if key not in REPEATS}
        settings.setdefault(tuple(values.items()), _Setting(values, [])).trials.append(trial)
    monitor, sign = trials[0].monitor, 1 if trials[0].mode == "min" else -1

    def badness(setting: _Setting) -> tuple[bool, float]:
        """A setting that lost some seeds must not win by its lucky ones."""
        scores = setting.scores(monitor)
        incomplete = len(scores) < len(setting.trials) or setting.trials[0].status == "pruned"
        return incomplete, sign * float(np.mean(scores)) if scores else math.inf

    return sorted(settings.values(), key=badness)


def _plot(axes: Any, ranked: list[_Setting], monitor: str) -> None:
    for at, setting in enumerate(ranked):
        if scores := setting.scores(monitor):
            mean, deviation = setting.spread(monitor)
            axes.errorbar(mean, at, xerr=deviation or 0, fmt="s", color="C0", capsize=4)
            axes.plot(scores, [at] * len(scores), ".", color="C1", zorder=3)
    axes.set_yticks(range(len(ranked)), [setting.label for setting in ranked], parse_math=False)
    axes.set_ylim(len(ranked) - 0.5, -0.5)
    axes.set_xlabel(f"best {monitor}: each trial, and mean ± standard deviation", parse_math=False)


def _write_csv(path: Path, rows: list[dict[str, Any]]) -> None:
    columns = list(dict.fromkeys(key for row in rows for key in row))
    write_atomically(path, tables.csv_text([columns, *([row.get(column, "") for column in columns] for row in rows)]))
