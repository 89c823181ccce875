"""The result of `verify`, and its table."""

from dataclasses import dataclass
from itertools import chain

from lockstep.tables import table
from lockstep.verification.differences import tolerance_for


@dataclass
class Report:
    """How far each layout is from one device."""

    # By layout, and then by row: "loss", "weights", each logged value, "outputs" and so on.
    differences: dict[str, dict[str, float]]
    first: str | None = None  # the first difference that is too large
    cause: str | None = None  # its likely cause
    coarse: bool = False  # the model goes through float32 itself, so the tolerances are wider

    @property
    def ok(self) -> bool:
        return self.first is None

    def __str__(self) -> str:
        paragraphs = [self._table()]
        if self.coarse:
            paragraphs.append(
                "The model computes a part of its step in float32, so only that precision is asked of it."
            )
        if self.ok:
            paragraphs.append("OK: every layout computes what one device does.")
        else:
            paragraphs.append(f"MISMATCH. First difference: {self.first}.\nLikely cause: {self.cause}")
        return "\n\n".join(paragraphs)

    def _table(self) -> str:
        columns = self.differences.values()
        lines = [["largest difference from one device", *self.differences]]
        for row in dict.fromkeys(chain.from_iterable(columns)):
            cells = [self._cell(row, column.get(row, 0.0)) for column in columns]
            lines.append([row, *cells])
        return table(lines)

    def _cell(self, row: str, gap: float) -> str:
        text = f"{gap:.1e}" if gap else "0"
        if not tolerance_for(self.coarse).allows(row, gap):
            text += " !"
        return text
