"""Counts and lists, as the readers' messages write them."""

from collections.abc import Sequence


def counted(count: int, noun: str) -> str:
    """Return "1 box", "2 boxes" or "1,200 pictures"."""
    if count == 1:
        return f"1 {noun}"
    ending = "es" if noun.endswith(("x", "s")) else "s"
    return f"{count:,} {noun}{ending}"


def first_few(items: Sequence[str], limit: int) -> str:
    """Join the first `limit` items with commas, and add an ellipsis if there are more."""
    text = ", ".join(items[:limit])
    if len(items) > limit:
        text += ", …"
    return text
