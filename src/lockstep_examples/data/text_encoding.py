"""Tells the encoding of a table or a text."""

import math
import string
from pathlib import Path

from charset_normalizer import CharsetMatch, from_bytes

from lockstep import UsageError, notice

# Other code pages cannot be told apart by a few names among numbers, so they need data.encoding.
ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def find_encoding(content: bytes, path: Path) -> str:
    # The library's own ranking is made for prose. It misreads short tables.
    readings = from_bytes(content, cp_isolation=ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    best = max(readings, key=likelihood, default=None)
    if best is None or not any(likelihood(best)):
        raise UsageError(f"{path} is neither Unicode nor Windows-1252 text. Set data.encoding, or save it as UTF-8.")
    if best.encoding == "cp1252":
        notice(f"{path} is not UTF-8, so it is read as Windows-1252. If its letters look wrong, set data.encoding.")
    return "utf_8_sig" if best.encoding == "utf_8" else best.encoding


def likelihood(reading: CharsetMatch) -> tuple[float, bool]:
    """The share of plain ASCII, which a wrong reading lowers, and whether it could hardly decode by chance."""
    start = reading.raw[:4096].decode(reading.encoding, errors="ignore")
    share = sum(letter in string.printable for letter in start) / max(1, len(start))
    return share, reading.bom or reading.encoding == "utf_8"
