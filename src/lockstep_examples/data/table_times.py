"""Reads a column of times. One format must fit all its cells, and all that fit must give the same order."""

import calendar
import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from lockstep import UsageError
from lockstep_examples.data.table_cells import Cells

NUMBER = "number"  # as data.time_format
_ORDERS = ("y m d", "d m y", "m d y", "m y", "y m", "m d", "d m")
_SPELT = [
    " ".join({"y": year, "m": month, "d": "%d"}[part] for part in order.split())
    for order in _ORDERS
    for year in ("%Y", "%y")
    for month in ("%m", "%b")
]
# "" is for times of day alone.
FORMATS = ("", "%y", "%d%b%Y", "%d%b%y", "%b%Y", "%b%y", "%Y%m%dT%H%M%S", *dict.fromkeys(_SPELT))
COMPACT = {  # by the number of digits
    8: ("%Y%m%d", "%d%m%Y", "%m%d%Y"),
    6: ("%Y%m", "%m%Y", "%y%m%d", "%d%m%y", "%m%d%y"),
    4: ("%y%m", "%m%y", "%m%d", "%d%m"),
}
YEARS = 1500, 2200

_TIME_OF_DAY = r"(?<!\d)\d{1,2}:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[AP]M)?"
_ZONE = r" ?(?:Z|UTC|GMT)?(?:[+-]\d\d:?(?:\d\d)?)?"
_CLOCK = re.compile(rf"(?:(?<=\d)T)?({_TIME_OF_DAY}{_ZONE})", re.I)
_FILLERS = re.compile(rf"\b({'|'.join([*calendar.day_name, *calendar.day_abbr])}|of|at)\b|(?<=\d)(st|nd|rd|th)\b", re.I)
_LONG_MONTH = re.compile(rf"({'|'.join(calendar.month_name[1:])}|sept)", re.I)
_QUARTER = re.compile(r"Q([1-4])(?!\d)", re.I)


class Reading(NamedTuple):
    """The column under one format."""

    format: str
    ranks: np.ndarray  # NaN for a cell that does not fit


def read_times(cells: Cells, name: str, rows: np.ndarray, time_format: str | None) -> np.ndarray:
    """Numbers that rise with the time."""
    if time_format == NUMBER:
        return cells.numbers(name)[rows]
    numbers, distinct = pd.factorize(pd.Series(cells.sheet.columns[name].take(rows).to_pylist()))
    text = pd.Series(distinct)
    readings = _as_dates(text) if time_format is None else _as_given(text, time_format)
    fitting = [each for each in readings if not np.isnan(each.ranks).any()]

    amounts = cells.amounts(name)
    are_numbers = time_format is None and (amounts.is_number & ~amounts.has_letters)[rows].all()
    if are_numbers and not (fitting and text.str.match("0[0-9].{3}").any()):  # no program writes a number as 01.2019
        values = pd.Series(cells.numbers(name)[rows]).groupby(numbers).first()
        fitting.insert(0, Reading(NUMBER, values.rank(method="dense").to_numpy()))

    if not fitting:
        misfits = min((np.isnan(each.ranks) for each in readings), key=np.sum, default=np.ones(len(text), dtype=bool))
        row = int(rows[misfits[numbers].argmax()])
        found = f"Line {cells.sheet.lines[row]} has {cells.sheet.cell(name, row)[:40]!r} in '{name}'"
        if time_format is not None:
            raise UsageError(f"{found}, which does not fit data.time_format={time_format}. Correct one of them.")
        raise UsageError(
            f"{found}, which data.time cannot place among the others. Write all as numbers, or all as dates such as "
            "2024-01-31, or give their spelling in strptime's terms, as in data.time_format=%d.%m.%Y."
        )
    orders = {each.ranks.tobytes(): each for each in reversed(fitting)}
    if len(orders) > 1:
        first, second, *_ = orders.values()
        example = text[int((first.ranks != second.ranks).argmax())]
        separator = next(iter(re.findall("[-/.]", example)), "-")
        choices = " or ".join(
            f"data.time_format={each.format.replace(' ', separator)}" for each in reversed(orders.values())
        )
        raise UsageError(
            f"{example!r} in '{name}' can be read in several ways, which put the rows in different orders. "
            f"Say which part is the day or the month, with {choices}. Or write dates as 2024-01-31."
        )
    return fitting[0].ranks[numbers]


def _as_dates(text: pd.Series) -> list[Reading]:
    """Under each format that fits the first cell or the last."""
    days, clocks = _days_and_clocks(text)
    formats = list(FORMATS)
    if days.str.fullmatch("[0-9]{4,8}").all():
        width = min(each for each in COMPACT if each >= days.str.len().max())
        days = days.str.zfill(width)  # a spreadsheet drops the zero of 01022019
        formats = list(COMPACT[width])
        if (
            formats[0].startswith("%Y") and _days(days, formats[0]).notna().all()
        ):  # else each of its days would be a 19th or a 20th
            formats = formats[:1]
    ends = days.iloc[[0, -1]]
    return [Reading(each, _ranks(_days(days, each) + clocks)) for each in formats if _days(ends, each).notna().any()]


def _as_given(text: pd.Series, time_format: str) -> list[Reading]:
    """As it stands, and else with any separators and times of day."""
    days, clocks = _days_and_clocks(text)
    try:
        exact = _days(text, time_format)
        loose = _days(days, " ".join(re.findall(r"[%\w]+", time_format.replace("%B", "%b")))) + clocks
    except (ValueError, re.error) as error:
        raise UsageError(f"data.time_format={time_format} is not valid: {error}. An example is %d.%m.%Y.") from None
    return [Reading(time_format, _ranks(exact if exact.notna().sum() >= loose.notna().sum() else loose))]


def _days_and_clocks(text: pd.Series) -> tuple[pd.Series, pd.Series]:
    """Each cell's date in a plain spelling, and its time of day in UTC, which has only one order."""
    text = text.astype(object)
    clocks = text.str.extract(_CLOCK)[0].fillna("00:00").str.strip().str.replace(",", ".")
    midnight = pd.Timestamp("2000-01-02", tz="UTC")
    since_midnight = pd.to_datetime("2000-01-02 " + clocks, format="mixed", errors="coerce", utc=True) - midnight
    days = text.str.replace(_CLOCK, " ", regex=True)
    return days.map({each: _plain(each) for each in days.unique()}), since_midnight.dt.as_unit("us")


def _plain(date: str) -> str:
    """Tuesday, 3rd September 2024 becomes 3 Sep 2024, and 2024Q2 becomes 2024 Apr."""
    date = _LONG_MONTH.sub(lambda found: found[0][:3], _FILLERS.sub(" ", date))
    date = _QUARTER.sub(lambda found: f" {calendar.month_abbr[3 * int(found[1]) - 2]} ", date)
    return " ".join(re.findall(r"[^\W_年月日]+", date))


def _days(text: pd.Series, time_format: str) -> pd.Series:
    """NaT for a cell that does not fit."""
    if not re.search("%[yYGcx]", time_format):  # a leap year, so that any day fits
        text, time_format = ("2000 " + text).str.strip(), f"%Y {time_format}".strip()
    dates = pd.to_datetime(text, format=time_format, errors="coerce", utc=True).dt.as_unit("us")
    dates = dates.where(dates.dt.year.between(*YEARS))
    return _in_one_stretch(dates) if "%y" in time_format else dates


def _in_one_stretch(dates: pd.Series) -> pd.Series:
    """The parser takes 68 for 2068 and 69 for 1969. Short years are rather those that lie closest together."""
    years = np.unique(dates.dt.year.dropna())
    gaps = np.diff(years)
    if not len(gaps) or gaps.max() <= 100 - (years[-1] - years[0]):
        return dates
    return dates.where(dates.dt.year <= years[gaps.argmax()], dates - pd.DateOffset(years=100))


def _ranks(dates: pd.Series) -> np.ndarray:
    return dates.rank(method="dense").to_numpy(dtype=float, na_value=np.nan)
