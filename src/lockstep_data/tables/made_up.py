"""Tables of text that are made on the spot, so that an example runs without a file."""

import ast
import json
import random
import sysconfig
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import numpy as np
import pyarrow as pa

from lockstep import notice
from lockstep_data.tables.sheet import TEXT, Sheet

PACKAGES = ("asyncio", "email", "logging", "xml")  # of Python's own library

ORDERS = 200
NAMES = ("Ada", "Boris", "Chen", "Dara", "Emil", "Farah", "Gus", "Hana", "Ivan", "Jo", "Kofi", "Lena")
COUNTS = {"two": 2, "three": 3, "four": 4, "five": 5, "six": 6, "seven": 7, "eight": 8, "a dozen": 12}
ITEMS = ("lamp", "mug", "chair", "pencil", "towel", "candle", "plate", "basket", "ladder", "kettle")
SENTENCES = ("{name} wants {things}.", "Send {things} to {name}.", "This is {name}. Can I have {things}?")


def docstring_table() -> Sheet:
    """Return the first paragraphs of some of Python's docstrings as `text`, and their packages as `label`."""
    notice(f"data.path is not set, so the texts are docstrings from Python's {', '.join(PACKAGES)}.")
    package_of = {}
    for package in PACKAGES:
        for file in sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py")):
            for paragraph in _first_paragraphs(file):
                package_of[paragraph] = package
    return _sheet(text=list(package_of), label=list(package_of.values()))


def order_table() -> Sheet:
    """Return orders in words as `prompt`, and the same in JSON as `answer`."""
    notice("data.path is not set, so the prompts are made-up orders, and the answers the same in JSON.")
    possible = list(product(NAMES, COUNTS, ITEMS, SENTENCES))
    prompts = []
    answers = []
    for name, count, item, sentence in random.Random(0).sample(possible, ORDERS):
        prompts.append(sentence.format(name=name, things=f"{count} {item}s"))
        answers.append(json.dumps({"name": name, "item": item, "count": COUNTS[count]}))
    return _sheet(prompt=prompts, answer=answers)


def _first_paragraphs(file: Path) -> Iterator[str]:
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            docstring = ast.get_docstring(node) or ""
            words = docstring.partition("\n\n")[0].split()
            if words:
                yield " ".join(words)


def _sheet(**columns: list[str]) -> Sheet:
    row_count = max(map(len, columns.values()))
    arrays = {name: pa.array(cells, TEXT) for name, cells in columns.items()}
    return Sheet(arrays, lines=np.arange(row_count) + 1, as_written={})
