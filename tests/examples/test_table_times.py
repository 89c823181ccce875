"""`data.time` puts the latest rows into the test, or asks for the format."""

import datetime
import random
import re

import numpy as np
import pandas as pd
import pytest

from lockstep import UsageError
from lockstep_data.tables import splits as table_splits
from lockstep_examples.data.table import Table

MONTHS = [datetime.datetime(2019 + at // 12, at % 12 + 1, 1) for at in range(60)]
DAYS = [datetime.datetime(1998, 1, 1) + datetime.timedelta(23 * at) for at in range(60)]
HOURS = [datetime.datetime(2023, 12, 20) + datetime.timedelta(hours=13 * at) for at in range(60)]
SIXTIES = [datetime.datetime(1961, 1, 5) + datetime.timedelta(97 * at) for at in range(60)]
ORDER = random.Random(0).sample(range(60), 60)


def table(tmp_path, cells, state=None, **options):
    """`cells` rise with the time, and the file has them mixed."""
    frame = pd.DataFrame({"when": [cells[at] for at in ORDER], "rain": np.sin(ORDER), "sales": ORDER})
    frame.to_csv(tmp_path / "sales.csv", index=False)
    data = Table(str(tmp_path / "sales.csv"), "sales", time="when", **options)
    if state:
        data.load_state_dict(state)
    data.load()
    return data


def is_in_order(data):
    found = [sorted(ORDER[row] for row in data.rows[name]) for name in ("train", "val", "test")]
    return found == [[*range(42)], [*range(42, 51)], [*range(51, 60)]]


@pytest.mark.parametrize(
    ("times", "spelling"),
    [
        *((MONTHS, each) for each in ("%m.%Y", "%m/%Y", "%Y-%m", "%Y%m", "%B %Y", "%b %Y", "%Y.%m", "%m%Y")),
        *((DAYS, each) for each in ("%d.%m.%Y", "%m/%d/%Y", "%d.%m.%y", "%m/%d/%y", "%y-%m-%d", "%d-%b-%y", "%d%b%Y")),
        *((DAYS, each) for each in ("%Y%m%d", "%d%m%Y", "%A, %B %d, %Y", "%-d/%-m/%Y", "%Y年%m月%d日")),
        *((HOURS, each) for each in ("%Y-%m-%dT%H:%M:%S.%fZ", "%m/%d/%Y %I:%M %p", "%a %b %d %H:%M:%S +0000 %Y", "%s")),
        (SIXTIES, "%d/%m/%y"),
    ],
)
def test_a_column_that_one_format_fits_is_put_in_order(tmp_path, times, spelling):
    assert is_in_order(table(tmp_path, [time.strftime(spelling) for time in times]))


@pytest.mark.parametrize(
    "cells",
    [
        [f"Q{at % 4 + 1} {2001 + at // 4}" for at in range(60)],
        [f"{at / 8 - 2}" for at in range(60)],
        [f"{1960 + at}" for at in range(60)],
        [f"{at + 1:03}" for at in range(60)],
        [f"2024-03-01 {12 - at % 2 * 5 + at // 60}:{at:02}{'-05:00' if at % 2 else '+00:00'}" for at in range(60)],
        [f"{time:%Y-%m-%d %H:%M}".removesuffix(" 00:00") for time in HOURS],
    ],
    ids=["quarters", "numbers", "years", "counted", "zones", "no midnight"],
)
def test_other_times_are_put_in_order(tmp_path, cells):
    assert is_in_order(table(tmp_path, cells))


@pytest.mark.parametrize(
    ("times", "spelling", "answer"),
    [
        (MONTHS, "%b-%y", "%b-%y"),
        (MONTHS, "%m/%y", "%m/%y"),
        (MONTHS, "%-m.%Y", "%m.%Y"),
        (MONTHS, "%m%y", "%m%y"),
        ([month.replace(year=month.year - 22) for month in MONTHS], "%y%m", "%y%m"),
        (HOURS, "%d/%m/%y %H:%M", "%d/%m/%y"),
        ([datetime.datetime(2020, 1 + at // 10, 1 + at % 10) for at in range(60)], "%d.%m.%Y", "%d.%m.%Y"),
    ],
)
def test_where_the_order_is_open_the_run_asks_and_offers_the_right_format(tmp_path, times, spelling, answer):
    cells = [time.strftime(spelling) for time in times]
    with pytest.raises(UsageError, match=re.escape(f"data.time_format={answer}")):
        table(tmp_path, cells)
    assert is_in_order(table(tmp_path, cells, time_format=answer))


def test_each_splits_range_is_printed(tmp_path, capsys):
    table(tmp_path, [f"{time:%b-%y}" for time in MONTHS], time_format="%b-%y")
    lines = "train  Jan-19 to Jun-22 (42 rows)", "val    Jul-22 to Mar-23 (9 rows)", "test   Apr-23 to Dec-23 (9 rows)"
    assert "\n  ".join(lines) in capsys.readouterr().err


@pytest.mark.parametrize(
    ("odd", "time_format", "words"),
    [
        ("12/31/1999", None, f"Line {ORDER.index(7) + 2} has '12/31/1999'"),
        ("soon", "%d/%m/%Y", "'soon' in 'when', which does not fit"),
        ("31/12/1999", "%Q", "not valid"),
    ],
)
def test_a_cell_in_another_format_is_named(tmp_path, odd, time_format, words):
    with pytest.raises(UsageError, match=words):
        table(tmp_path, [odd if at == 7 else f"{day:%d/%m/%Y}" for at, day in enumerate(DAYS)], time_format=time_format)


def test_a_run_that_has_ordered_its_times_otherwise_keeps_its_split(tmp_path, monkeypatch):
    cells = [f"{time:%b-%y}" for time in MONTHS]
    with monkeypatch.context() as patch:
        patch.setattr(table_splits, "read_times", lambda *_: np.array(ORDER) % 12 * 100 + np.array(ORDER) // 12)
        earlier = table(tmp_path, cells)
    state = {key: value for key, value in earlier.state_dict().items() if key != "split"}
    state["reading"]["version"] = 2
    again = table(tmp_path, cells, state)
    assert all(np.array_equal(again.rows[name], earlier.rows[name]) for name in ("train", "val", "test"))
