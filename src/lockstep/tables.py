"""Tables for the terminal and for CSV files."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Mapping, Sequence

__all__ = ["csv_text", "results", "table"]

# A spreadsheet runs neither a signed number nor signs alone, such as the classes -1 and +.
_HARMLESS = re.compile(r"[+-][0-9.,]+([eE][+-]?[0-9]+)?%?|[+-][+/-]*")


def table(rows: Sequence[Sequence[object]]) -> str:
    """Return the rows as text in aligned columns. Floats get five significant digits."""
    cells = [list(map(_cell_text, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    return "\n".join(lines)


def _cell_text(cell: object) -> str:
    return f"{cell:.5g}" if isinstance(cell, float) else str(cell)


def results(values: Mapping[str, float], most: int = 24, columns: Collection[str] = ("val", "test")) -> str:
    """Return a table of `most` logged values, such as {"val/loss": 0.3}. Each prefix in `columns` gets its own."""
    by_name: dict[str, dict[str, float]] = {}
    stages = []
    for key, value in values.items():
        stage, name = _stage_and_name(key, columns)
        by_name.setdefault(name, {})[stage] = value
        if stage not in stages:
            stages.append(stage)

    # Details, such as a value per class, come last.
    names = sorted(by_name, key=lambda name: ("/" in name, name == "samples"))
    rows: list[Sequence[object]] = [["", *stages]]
    for name in names[:most]:
        rows.append([name, *(by_name[name].get(stage, "") for stage in stages)])
    text = table(rows)
    if len(names) > most:
        text += f"\nand {len(names) - most} more in metrics.json"
    return text


def _stage_and_name(key: str, columns: Collection[str]) -> tuple[str, str]:
    stage, slash, name = key.partition("/")
    if slash and stage in columns:
        return stage, name
    return "value", key


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    """Return the rows as the content of a CSV file that is safe to open in a spreadsheet."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_escape_formula, row) for row in rows)
    return text.getvalue()


def _escape_formula(cell: object) -> object:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if not isinstance(cell, str):
        return cell
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))
    if is_formula and not _HARMLESS.fullmatch(cell):
        return f"'{cell}"
    return cell
