"""A column of classes to predict."""

import unicodedata
from collections import Counter

import numpy as np

from lockstep import UsageError, notice
from lockstep_data.tables.cells import NO_NUMBER, Cells
from lockstep_data.tables.names import NUMBER, plain_label, plain_name

MAX_CLASSES = 1000
NO_CLASS = -1


def fit_classes(cells: Cells, name: str) -> list[str]:
    """Return the names of the classes, as they are written.

    They come from all rows, so that a rare class has a place in the metrics whichever split it is in.
    """
    texts, _ = cells.distinct(name)
    by_spelling = {_composed(text): text for text in texts if plain_name(text) not in cells.no_value}
    names = list(by_spelling.values())
    certain = [text for text in names if plain_name(text) not in NO_NUMBER]
    # NA among 0 and 1 is a gap, and among EU and AS a class.
    if len(certain) > 1 and all(map(NUMBER.fullmatch, certain)):
        names = certain

    if len(names) < 2:
        raise UsageError(f"'{name}' is the same in every training row. Choose another data.target.")
    if len(names) > min(MAX_CLASSES, max(2, cells.sheet.row_count / 2)):
        raise UsageError(
            f"The target '{name}' has {len(names):,} different values, and classes may be at most "
            f"{MAX_CLASSES:,}, or half the rows. Choose another data.target, or use experiment=regression."
        )
    for text in sorted(set(names) - set(certain)):
        notice(f"{text!r} is a class. If it stands for no value, add \"data.missing=['{text}']\".")
    spellings = Counter(map(plain_label, names))
    alike = [text for text in names if spellings[plain_label(text)] > 1]
    if alike:
        notice(f"These are different classes: {', '.join(map(repr, alike[:6]))}. If they are one, spell them alike.")
    return sorted(names, key=_class_order)


def class_numbers(cells: Cells, name: str, classes: list[str]) -> np.ndarray:
    """Return each row's class, counted from 0, or -1 if it has none. Another spelling will do if it fits one class."""
    texts, indices = cells.distinct(name)
    spellings = Counter(map(plain_label, classes))
    exact = {_composed(text): number for number, text in enumerate(classes)}
    alike = {plain_label(text): number for text, number in exact.items() if spellings[plain_label(text)] == 1}
    numbers = []
    for index, text in enumerate(texts):
        if plain_name(text) in cells.no_value:
            numbers.append(NO_CLASS)
        elif _composed(text) in exact:
            numbers.append(exact[_composed(text)])
        elif plain_label(text) in alike:
            numbers.append(alike[plain_label(text)])
        elif plain_name(text) in NO_NUMBER:
            numbers.append(NO_CLASS)
        else:
            line = cells.sheet.lines[(indices == index).argmax()]
            raise UsageError(
                f"Line {line} has the class {text[:40]!r}, which the model was not trained on. "
                f"Correct it, or leave its rows out of the metrics with \"data.missing=['{text[:40]}']\"."
            )
    return np.array(numbers, dtype=np.int64)[indices]


def _class_order(text: str) -> tuple[float, str, str]:
    """Whole numbers come first, with 9 before 10, and then words in alphabetical order."""
    digits = len(text) if text.isdecimal() else np.inf
    return digits, plain_name(text), text


def _composed(text: str) -> str:
    """An accented letter is the same whether it is stored as one character or, as macOS does, as two."""
    return unicodedata.normalize("NFC", text)
