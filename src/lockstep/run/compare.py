"""`lockstep compare`: the settings in which runs differ, beside their metrics, and their curves in one picture."""

import argparse
import os
import shutil
from pathlib import Path

from lockstep import UsageError, tables
from lockstep.run_folder import folder
from lockstep.run_folder.paths import OUTPUT_DIR
from lockstep.run_folder.plain import Config, flatten
from lockstep.run_folder.secrets import redacted

HELP = """Print the settings in which runs differ beside their metrics, and draw their curves in one picture.

  lockstep compare outputs/first outputs/my-sweep"""
_NO_SETTINGS = ("name", "output_dir", "resume", "parallel_trials")


def compare(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("lockstep compare", None, HELP, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run's folder, or one with runs in it, as a sweep's")
    parser.add_argument("-o", "--output", type=Path, help="the picture; the default is a new one in outputs/compare/")
    given = parser.parse_intermixed_args(arguments)
    runs = _named([run for each in given.runs for run in _runs_in(Path(each).expanduser())])
    if given.output and given.output.exists():
        raise UsageError(f"{given.output} exists, and nothing was written. Remove it, or choose another --output.")
    print(_table(runs), flush=True)

    from lockstep.callbacks import draw_runs  # only now, so that the table need not wait for torch
    from lockstep.images import save_image
    from lockstep.loggers import read_history

    histories = {name: read_history(run / "metrics.csv") for name, run in runs.items()}
    if any(histories.values()):
        output = given.output or folder.new("compare") / "curves.png"
        save_image(draw_runs(histories), output)
        print(f"\nCurves: {output}")
    return 0


def _runs_in(path: Path) -> list[Path]:
    if (path / "config.yaml").is_file():
        return [path]
    found = sorted(file.parent for file in path.rglob("run.json") if file.with_name("config.yaml").is_file())
    if not found:
        raise UsageError(f"There is no run in {path}. Name run folders, which have a config.yaml, or a sweep's folder.")
    return found


def _named(runs: list[Path]) -> dict[str, Path]:
    """Return the runs by the part of their paths that tells them apart."""
    paths = list(dict.fromkeys(run.resolve() for run in runs))
    shared = os.path.commonpath([path.parent for path in paths])
    return {str(path.relative_to(shared)): path for path in paths}


def _table(runs: dict[str, Path]) -> str:
    """Return a table with a row for each run or, if that is too wide for the terminal, a column for each."""
    configs = [flatten(redacted(folder.read_config(run))) for run in runs.values()]
    results = [folder.read_metrics(run) if (run / "metrics.json").is_file() else {} for run in runs.values()]
    differing = _differing_keys(configs)
    # Details, such as a value for each class, stay in metrics.json.
    measured = dict.fromkeys(key for values in results for key in values if key.count("/") < 2)
    rows: list[list[object]] = [["run", *differing, *measured]]
    for name, config, values in zip(runs, configs, results, strict=True):
        label = name if values else f"{name} (unfinished)"
        settings = [str(config.get(key, "-")) for key in differing]
        rows.append([label, *settings, *(values.get(key, "-") for key in measured)])
    by_rows = tables.table(rows)
    by_columns = tables.table(list(zip(*rows, strict=True)))
    room = max(shutil.get_terminal_size().columns, _width(by_columns))
    return by_rows if _width(by_rows) <= room else by_columns


def _differing_keys(configs: list[Config]) -> list[str]:
    differing = []
    for key in dict.fromkeys(key for config in configs for key in config):
        values = [config.get(key) for config in configs]
        is_setting = key not in _NO_SETTINGS and not key.endswith("._partial_") and OUTPUT_DIR not in str(values)
        if is_setting and any(value != values[0] for value in values):
            differing.append(key)
    return differing


def _width(text: str) -> int:
    return max(map(len, text.splitlines()))
