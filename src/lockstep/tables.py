"""Tables for the terminal and for CSV files."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import Any

# A spreadsheet runs neither a signed number nor signs alone, such as the classes -1 and +.
_HARMLESS = re.compile(r"[+-][0-9.,]+([eE][+-]?[0-9]+)?%?|[+-][+/-]*")


def table(rows: Sequence[Sequence[Any]]) -> str:
    cells = [[f"{cell:.5g}" if isinstance(cell, float) else str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def results(values: dict[str, float], most: int = 24) -> str:
    """A row for each metric, and a column for each stage."""
    split = {key: key.partition("/")[::2] if key.startswith(("val/", "test/")) else ("value", key) for key in values}
    stages, names = (list(dict.fromkeys(parts[at] for parts in split.values())) for at in (0, 1))
    names.sort(key=lambda name: ("/" in name, name == "samples"))  # details, such as a value per class, come last
    found = {parts: values[key] for key, parts in split.items()}
    shown = table(
        [["", *stages], *([name, *(found.get((stage, name), "") for stage in stages)] for name in names[:most])]
    )
    return f"{shown}\nand {len(names) - most} more in metrics.json" if len(names) > most else shown


def csv_text(rows: Iterable[Iterable[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_defused, row) for row in rows)
    return text.getvalue()


def _defused(cell: Any) -> Any:
    """Keep a spreadsheet from running text as a formula."""
    risky = isinstance(cell, str) and (cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r")))
    return f"'{cell}" if risky and not _HARMLESS.fullmatch(cell) else cell
