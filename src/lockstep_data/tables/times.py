"""Reads a column of times. One format must fit all its cells, and all that fit must give the same order."""

import calendar
import re
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd

from lockstep import UsageError
from lockstep_data.tables.cells import Cells

NUMBER = "number"  # as data.time_format
YEARS = (1500, 2200)

_ORDERS = ("{y} {m} %d", "%d {m} {y}", "{m} %d {y}", "{m} {y}", "{y} {m}", "{m} %d", "%d {m}")
_SPACED = [order.format(y=year, m=month) for order, year, month in product(_ORDERS, ("%Y", "%y"), ("%m", "%b"))]
# For dates in the spelling of `_plain`. "" is for times of day alone.
FORMATS = ("", "%y", "%d%b%Y", "%d%b%y", "%b%Y", "%b%y", "%Y%m%dT%H%M%S", *dict.fromkeys(_SPACED))
COMPACT = {  # for dates of digits alone, by their number
    8: ("%Y%m%d", "%d%m%Y", "%m%d%Y"),
    6: ("%Y%m", "%m%Y", "%y%m%d", "%d%m%y", "%m%d%y"),
    4: ("%y%m", "%m%y", "%m%d", "%d%m"),
}

_TIME_OF_DAY = r"(?<!\d)\d{1,2}:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[AP]M)?"
_ZONE = r" ?(?:Z|UTC|GMT)?(?:[+-]\d\d:?(?:\d\d)?)?"
_CLOCK = re.compile(rf"(?:(?<=\d)T)?({_TIME_OF_DAY}{_ZONE})", re.I)
_FILLERS = re.compile(rf"\b({'|'.join([*calendar.day_name, *calendar.day_abbr])}|of|at)\b|(?<=\d)(st|nd|rd|th)\b", re.I)
_LONG_MONTH = re.compile(rf"({'|'.join(calendar.month_name[1:])}|sept)", re.I)
_QUARTER = re.compile(r"Q([1-4])(?!\d)", re.I)


class Reading(NamedTuple):
    """The column's distinct cells under one format."""

    format: str
    ranks: np.ndarray  # each cell's place in time, or NaN if it does not fit


def read_times(cells: Cells, name: str, rows: np.ndarray, time_format: str | None) -> np.ndarray:
    """Return a number for each of `rows` that rises with the time. Without `time_format`, the format is detected."""
    if time_format == NUMBER:
        return cells.numbers(name)[rows]
    indices, distinct = pd.factorize(pd.Series(cells.sheet.columns[name].take(rows).to_pylist()))
    text = pd.Series(distinct)
    readings = _as_dates(text) if time_format is None else [_as_given(text, time_format)]
    fitting = [reading for reading in readings if not np.isnan(reading.ranks).any()]

    amounts = cells.amounts(name)
    if time_format is None and (amounts.is_number & ~amounts.has_letters)[rows].all():
        are_dates = bool(fitting) and text.str.match("0[0-9].{3}").any()  # no program writes a number as 01.2019
        if not are_dates:
            values = pd.Series(cells.numbers(name)[rows]).groupby(indices).first()
            fitting.insert(0, Reading(NUMBER, values.rank(method="dense").to_numpy()))

    if not fitting:
        # The cell to blame is the first that the best format does not fit.
        misfits = (np.isnan(reading.ranks) for reading in readings)
        fewest = min(misfits, key=np.sum, default=np.ones(len(text), dtype=bool))
        raise _does_not_fit(cells, name, int(rows[fewest[indices].argmax()]), time_format)
    _check_one_order(fitting, text, name)
    return fitting[0].ranks[indices]


def _does_not_fit(cells: Cells, name: str, row: int, time_format: str | None) -> UsageError:
    found = f"Line {cells.sheet.lines[row]} has {cells.sheet.cell(name, row)[:40]!r} in '{name}'"
    if time_format is not None:
        return UsageError(f"{found}, which does not fit data.time_format={time_format}. Correct one of them.")
    return UsageError(
        f"{found}, which data.time cannot place among the others. Write all as numbers, or all as dates such as "
        "2024-01-31, or give their spelling in strptime's terms, as in data.time_format=%d.%m.%Y."
    )


def _check_one_order(fitting: list[Reading], text: pd.Series, name: str) -> None:
    by_order = {reading.ranks.tobytes(): reading for reading in reversed(fitting)}  # the first reading of each
    if len(by_order) == 1:
        return
    first, second, *_ = by_order.values()
    example = text[int((first.ranks != second.ranks).argmax())]
    separator = next(iter(re.findall("[-/.]", example)), "-")
    formats = [reading.format.replace(" ", separator) for reading in reversed(by_order.values())]
    choices = " or ".join(f"data.time_format={each}" for each in formats)
    raise UsageError(
        f"{example!r} in '{name}' can be read in several ways, which put the rows in different orders. "
        f"Say which part is the day or the month, with {choices}. Or write dates as 2024-01-31."
    )


def _as_dates(text: pd.Series) -> list[Reading]:
    """Read the cells under each format that fits the first or the last."""
    days, clocks = _days_and_clocks(text)
    formats = list(FORMATS)
    if days.str.fullmatch("[0-9]{4,8}").all():
        width = min(each for each in COMPACT if each >= days.str.len().max())
        days = days.str.zfill(width)  # a spreadsheet drops the zero of 01022019
        formats = list(COMPACT[width])
        # If the year can come first, it does. Otherwise each day in the column would be a 19th or a 20th.
        if formats[0].startswith("%Y") and _parse(days, formats[0]).notna().all():
            formats = formats[:1]
    ends = days.iloc[[0, -1]]
    likely = [each for each in formats if _parse(ends, each).notna().any()]
    return [Reading(each, _ranks(_parse(days, each) + clocks)) for each in likely]


def _as_given(text: pd.Series, time_format: str) -> Reading:
    """Read the cells by the format as it stands, or with any separators and times of day if that fits more."""
    days, clocks = _days_and_clocks(text)
    spaced_format = " ".join(re.findall(r"[%\w]+", time_format.replace("%B", "%b")))
    try:
        exact = _parse(text, time_format)
        loose = _parse(days, spaced_format) + clocks
    except (ValueError, re.error) as error:
        raise UsageError(f"data.time_format={time_format} is not valid: {error}. An example is %d.%m.%Y.") from None
    if exact.notna().sum() >= loose.notna().sum():
        return Reading(time_format, _ranks(exact))
    return Reading(time_format, _ranks(loose))


def _days_and_clocks(text: pd.Series) -> tuple[pd.Series, pd.Series]:
    """Return each cell's date in a plain spelling, and its time of day in UTC, which can be read in only one way."""
    text = text.astype(object)
    clocks = text.str.extract(_CLOCK)[0].fillna("00:00").str.strip().str.replace(",", ".")
    midnight = pd.Timestamp("2000-01-02", tz="UTC")
    since_midnight = pd.to_datetime("2000-01-02 " + clocks, format="mixed", errors="coerce", utc=True) - midnight
    days = text.str.replace(_CLOCK, " ", regex=True)
    plain_days = days.map({each: _plain(each) for each in days.unique()})
    return plain_days, since_midnight.dt.as_unit("us")


def _plain(date: str) -> str:
    """Tuesday, 3rd September 2024 becomes 3 Sep 2024, and 2024Q2 becomes 2024 Apr."""
    date = _FILLERS.sub(" ", date)
    date = _LONG_MONTH.sub(lambda month: month[0][:3], date)
    date = _QUARTER.sub(lambda quarter: f" {calendar.month_abbr[3 * int(quarter[1]) - 2]} ", date)
    return " ".join(re.findall(r"[^\W_年月日]+", date))


def _parse(text: pd.Series, time_format: str) -> pd.Series:
    """Return dates, with NaT for a cell that does not fit."""
    if not re.search("%[yYGcx]", time_format):  # add a leap year, so that any day fits
        text = ("2000 " + text).str.strip()
        time_format = f"%Y {time_format}".strip()
    dates = pd.to_datetime(text, format=time_format, errors="coerce", utc=True).dt.as_unit("us")
    dates = dates.where(dates.dt.year.between(*YEARS))
    if "%y" in time_format:
        return _in_one_stretch(dates)
    return dates


def _in_one_stretch(dates: pd.Series) -> pd.Series:
    """Choose the centuries of two-digit years so that they lie closest together.

    The parser takes 68 for 2068 and 69 for 1969.
    """
    years = np.unique(dates.dt.year.dropna())
    gaps = np.diff(years)
    if not len(gaps) or gaps.max() <= 100 - (years[-1] - years[0]):
        return dates
    return dates.where(dates.dt.year <= years[gaps.argmax()], dates - pd.DateOffset(years=100))


def _ranks(dates: pd.Series) -> np.ndarray:
    return dates.rank(method="dense").to_numpy(dtype=float, na_value=np.nan)
