"""Describes for the user how each column of a table was read."""

from collections import Counter

import numpy as np

from lockstep_data.tables.cells import Cells
from lockstep_data.tables.columns import Column
from lockstep_data.wording import first_few

MAX_LINES = 100


def column_report(
    cells: Cells, features: dict[str, Column], target: str, target_column: Column, left_out: dict[str, str]
) -> str:
    """Return an indented line for each column. `left_out` says why a column is no feature."""
    lines = {}
    for name in cells.sheet.columns:
        if name == target:
            lines[name] = f"target: {_describe(cells, name, target_column)}"
        elif name in features:
            lines[name] = _describe(cells, name, features[name])
        else:
            lines[name] = f"left out: {left_out.get(name, 'not used in training')}"

    if len(lines) > MAX_LINES:  # the features of a wide table share one line
        others = [name for name in lines if name not in features]
        lines = {name: lines[name] for name in others[:MAX_LINES]}
        kinds = {column["kind"] for column in features.values()}
        lines[f"{len(features):,} features"] = " or ".join(sorted(kinds))
    width = min(40, max(map(len, lines)))
    return "\n".join(f"  {name:{width}}  {line}" for name, line in lines.items())


def _describe(cells: Cells, name: str, column: Column) -> str:
    if "names" in column:
        return _listed(column["names"], "classes")
    if column["kind"] == "number":
        text = "number"
        if name in cells.unit_of:
            text += f" in {cells.unit_of[name]}"
        text += f", mean {column['mean']:.6g}, standard deviation {column['std']:.4g}"
        missing = int(np.isnan(cells.numbers(name)).sum())
    else:
        text = _listed([value for value in column["values"] if value], "categories")
        counts = Counter(cells.labels(name))
        known = {*column["values"], ""}
        unseen = sum(count for label, count in counts.items() if label not in known)
        if unseen:
            text += f"; {unseen:,} not seen in training"
        missing = counts[""]
    if missing:
        text += f"; {missing:,} missing"
    return text


def _listed(values: list[str], noun: str) -> str:
    return f"{len(values):,} {noun}: {first_few([value[:20] for value in values], 4)}"
