"""The normal forms in which column names and labels are compared."""

import re
import unicodedata

NUMBER = re.compile(r"[+-]?[0-9.,]*[0-9]\.?(e[+-]?[0-9]+)?", re.IGNORECASE)


def plain_name(text: object) -> str:
    """Return a name in a form in which letter case, spacing and Unicode spelling do not count."""
    normalised = unicodedata.normalize("NFKC", str(text)).replace("\ufeff", "")
    return " ".join(normalised.casefold().split())


def plain_label(text: str) -> str:
    """As `plain_name`, and 3, 3.0 and 003 are one label.

    pandas writes the code 3 as 3.0 when its column has a gap, and spreadsheets drop the zeros of 007.
    """
    return re.sub(r"^0*([0-9]+)([.,]0)?$", r"\1", plain_name(text))


def plain_names(option: object) -> list[str]:
    """Return the names in an option that takes a list.

    The command line gives `data.ignore=id` as a string, and `data.missing=[-999]` as a list of numbers.
    """
    if option is None:
        return []
    if isinstance(option, list | tuple):
        return [plain_name(item) for item in option]
    return [plain_name(option)]


def has_letters(text: str) -> bool:
    return any(map(str.isalpha, text))
