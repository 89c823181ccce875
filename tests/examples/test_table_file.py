"""A file as people save it gives the values of a clean one, or an error that names the cause."""

import csv
import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lockstep import UsageError
from lockstep_data.tables import sheet as table_sheet
from lockstep_data.tables.cells import Cells
from lockstep_data.tables.files import rows as table_rows
from lockstep_data.tables.files.layout import Wanted
from lockstep_data.tables.files.read import read_table
from lockstep_data.tables.numbers import read_amounts
from lockstep_data.tables.totals import note_rows, total_rows

CLEAN = "living area,city,price\n1250.5,Köln,-3\n80.25,Zürich,4000\n,Köln,5\n"
GERMAN = "living area;city;price\n1.250,5;Köln;-3\n80,25;Zürich;4.000\n;Köln;5\n"
HEADER, *ROWS = CLEAN.splitlines(keepends=True)
SAVED = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", " | "),
    "decimal commas": GERMAN,
    "quoted decimal commas": CLEAN.replace("1250.5", '"1250,5"').replace("80.25", '"80,25"'),
    "quoted thousands": CLEAN.replace("1250.5", '"1,250.5"').replace("4000", '"4,000"'),
    "utf-8 mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "windows-1252": GERMAN.encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n  \n,,\n"),
    "title": "Price\nExported,today,\n\n" + CLEAN,
    "title with another separator": "Price, by city, by year\nsep=;\n" + GERMAN,
    "header spelling": " Living  Area , CITY,Price \n" + "".join(ROWS),
    "dashes for units": HEADER + "-,,-\n" + "".join(ROWS),
    "repeated header": HEADER + HEADER.join(ROWS),
    "titled sections": "North,,\n" + HEADER + ROWS[0] + ",,\nSouth,,\nin euros\n" + HEADER + "".join(ROWS[1:]),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "trailing separator below the header": HEADER + "".join(ROWS).replace("\n", ",\n"),
    "total and note": CLEAN + "1330.75,Total,4002\n\nSource: the land registry\n",
    "question mark": CLEAN.replace("\n,", "\n?,"),
    "NA": CLEAN.replace("\n,", "\nNA,"),
    "spreadsheet error": CLEAN.replace("\n,", "\n#DIV/0!,"),
    "label spelling": CLEAN.replace("Köln", " KO\u0308LN ", 1),
}


@pytest.fixture
def read(tmp_path):
    def read(content, encoding=None, decimal=None):
        path = tmp_path / "table.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        sheet = read_table(path, Wanted(["price"]), encoding)
        sheet = sheet.without(note_rows(sheet))
        return Cells(sheet.without(total_rows(Cells(sheet))), [], decimal)

    return read


def assert_clean(cells):
    assert list(cells.sheet.columns) == ["living area", "city", "price"]
    np.testing.assert_array_equal(cells.numbers("living area"), [1250.5, 80.25, np.nan])
    np.testing.assert_array_equal(cells.numbers("price"), [-3, 4000, 5])
    assert cells.labels("city").tolist() == ["köln", "zürich", "köln"]


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, form):
    assert_clean(read(SAVED[form]))


def test_parquet_reads_like_csv(read):
    city = pd.Categorical(["Köln", "Zürich", "Köln"])
    table = pd.DataFrame({"Living Area": [1250.5, 80.25, None], "city": city, "price": [-3, 4000, 5]})
    assert_clean(read(table.to_parquet()))
    assert not read(table.assign(tags=[[1], [], [2]]).to_parquet()).is_filled("tags").any()


def test_a_workbook_with_a_title_reads_like_csv(read):
    content, rows = io.BytesIO(), [[1250.5, "Köln", -3], [80.25, "Zürich", 4000], [None, "Köln", 5]]
    pd.DataFrame([["Homes", None, None], [None] * 3, HEADER.strip().split(","), *rows]).to_excel(
        content, header=False, index=False
    )
    assert_clean(read(content.getvalue()))


def test_rows_and_their_lines_survive_chunking(read, monkeypatch):
    monkeypatch.setattr(table_rows, "CHUNK_CELLS", 6)
    cells = read(CLEAN.replace("Zürich", '"Zürich\n"'))
    assert_clean(cells)
    assert cells.sheet.lines.tolist() == [2, 3, 5]


def test_another_code_page_gets_a_notice_and_an_option(read, capsys):
    content = "city,price\nŁódź,1\n".encode("cp1250")
    read(content)
    assert "data.encoding" in capsys.readouterr().err
    assert read(content, encoding="cp1250").labels("city").tolist() == ["łódź"]


@pytest.mark.parametrize(
    ("content", "point", "comma"), [("n;price\n1;1.234\n", 1.234, 1234), ('n,price\n1,"1,234"\n', 1234, 1.234)]
)
def test_a_number_that_reads_both_ways_is_not_guessed(read, content, point, comma):
    with pytest.raises(UsageError, match=r"line 2.*data\.decimal=point"):
        read(content).numbers("price")
    assert read(content, decimal="point").numbers("price") == [point]
    assert read(content, decimal="comma").numbers("price") == [comma]


def test_two_decimal_marks_in_a_column_are_refused(read):
    with pytest.raises(UsageError, match=r"line 4 has '3\.5'.*one decimal mark"):
        read("n;price\n1;1,5\n2;2,5\n3;3.5\n").numbers("price")


def test_spreadsheet_formats_keep_their_value():
    cells = {"$1,200.50": 1200.5, "7 €": 7, "12.5%": 0.125, "(4)": -4, "4-": -4, "−4": -4, "1'000": 1000, "1E3": 1000}
    cells |= dict.fromkeys(["1,2", "inf", "1e999", "1-2", "1 2"], np.nan)
    np.testing.assert_array_equal(read_amounts(pa.array(list(cells))).by_mark["point"], list(cells.values()))


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.floats(allow_nan=False, allow_infinity=False), st.text("ab\"',;|\t\n é")), min_size=1),
    st.sampled_from(",;\t|"),
    st.sampled_from(".,"),
)
def test_what_a_csv_writer_wrote_comes_back_exactly(tmp_path_factory, rows, delimiter, mark):
    rows = [(0.5, "a"), *rows]  # shows the decimal mark
    path = tmp_path_factory.mktemp("table") / "table.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        written = [(repr(number).replace(".", mark), text) for number, text in rows]
        csv.writer(file, delimiter=delimiter).writerows([("price", "note"), *written])
    cells = Cells(read_table(path, Wanted(["price"])), [], None)
    assert cells.numbers("price").tolist() == [number for number, _ in rows]
    assert cells.sheet.columns["note"].to_pylist() == [text.strip() for _, text in rows]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no header"),
        (HEADER, "no rows"),
        (CLEAN[:-5], "cut off: line 4"),
        (CLEAN.replace("80.25", "80,25"), "Line 3 .* 4 cells"),
        (CLEAN.replace("Zürich", '"Zürich'), "line 3 .* quote"),
        (CLEAN.replace("city", "PRICE"), "two columns named 'price'"),
        (b"PK\3\4", "workbook"),
        (b"PAR1 and no more", "not a readable Parquet"),
        (b"price\n\x81\x8d", "data.encoding"),
        ("price" + ",x" * 10_000, "10,000 columns"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_broken_file_is_refused_with_its_cause(read, content, cause):
    with pytest.raises(UsageError, match=cause):
        read(content)


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_CELLS"])
@pytest.mark.parametrize("content", [CLEAN, pd.DataFrame({"price": range(9)}).to_parquet()], ids=["csv", "parquet"])
def test_a_file_past_a_limit_is_refused(read, monkeypatch, limit, content):
    monkeypatch.setattr(table_sheet, limit, 8)
    with pytest.raises(UsageError, match="limit"):
        read(content)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(UsageError, match=r"nowhere\.csv: No such file"):
        read_table(tmp_path / "nowhere.csv", Wanted([]))


@pytest.mark.parametrize("last", ["Total,2,5", "Shell,,", "Sum,9,9"])
def test_a_last_row_that_is_neither_a_sum_nor_a_note_is_data(read, last):
    assert len(read(f"brand,pumps,price\nTotal,1,3\nShell,4,4\n{last}\n").sheet.lines) == 3


def test_short_rows_are_filled_with_a_notice(read, capsys):
    np.testing.assert_array_equal(read("n,price\n1\n2,7\n3\n").numbers("price"), [np.nan, 7, np.nan])
    assert "2 rows" in capsys.readouterr().err
