"""CPU time and peak memory of loading a generated table of 20 columns, and a wide one of 100 rows.

python benchmarks/tables.py [--rows 1000000] [--formats csv semicolons parquet]
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

WRITERS = {
    "csv": lambda table, path: table.to_csv(path, index=False),
    "semicolons": lambda table, path: table.to_csv(path, index=False, sep=";", decimal=",", encoding="utf-16"),
    "parquet": lambda table, path: table.to_parquet(path),
}


def write(path, rows, columns, form):
    """An id, free text, four columns of categories, numbers with gaps, and the target."""
    random = np.random.default_rng(0)
    table = pd.DataFrame({"id": range(rows), "note": [f"order number {row}" for row in range(rows)]})
    for count in (3, 12, 50, 1000):
        table[f"one of {count}"] = random.choice([f"kind {code}" for code in range(count)], rows)
    shape = rows, columns - 7
    numbers = np.where(random.random(shape) < 0.01, np.nan, random.normal(100, 30, shape).round(6))
    table = pd.concat([table, pd.DataFrame(numbers).add_prefix("x")], axis=1)
    table["y"] = random.normal(size=rows).round(6)
    WRITERS[form](table, path)


def load(path):
    from lockstep.messages import silence_notices
    from lockstep_examples.data.table import Table

    silence_notices(True)
    start = time.process_time()
    Table(str(path), "y").setup("fit")
    seconds = time.process_time() - start
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def in_new_process(function, *arguments):
    """A process's peak memory never falls, so each measurement needs its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--formats", nargs="+", choices=WRITERS, default=list(WRITERS))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "table"
        for form in options.formats:
            for rows, columns in ((options.rows, 20), (100, 5000)):
                in_new_process(write, path, rows, columns, form)
                seconds, peak = in_new_process(load, path)
                size = path.stat().st_size / 1e6
                print(
                    f"{form:10} {rows:>9,} × {columns:<5} {size:5.0f} MB {seconds:5.1f} s {peak / 1e9:5.2f} GB",
                    flush=True,
                )


if __name__ == "__main__":
    main()
