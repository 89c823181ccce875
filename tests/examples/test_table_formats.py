"""Quoting, JSON, R's tables, workbooks and Parquet: every row arrives, with its own values."""

import csv
import io
import json
import shutil
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lockstep import UsageError
from lockstep_data.tables import sheet as table_sheet
from lockstep_data.tables.cells import Cells
from lockstep_data.tables.files.layout import Wanted
from lockstep_data.tables.files.read import read_table
from lockstep_examples.data.table import Table

PLAIN = [f"the soup at table {at} was fine" for at in range(40)]
ODD = [
    '"Never again, said my aunt',
    'the pizza was 12"',
    '"Fresh" is not the word',
    'a 12" pizza',
    "#1 soup",
    "a\0b",
    "C:\\new",
]


def texts_with(changes, plain=PLAIN):
    return [changes.get(at, text) for at, text in enumerate(plain)]


def rows_of(texts, text_first=False):
    rows = [["label", "text"], *(["good" if at % 2 else "bad", text] for at, text in enumerate(texts))]
    return [row[::-1] for row in rows] if text_first else rows


def joined(rows, delimiter="\t"):
    return "".join(delimiter.join(row) + "\n" for row in rows)


def read(folder, content, **wanted):
    (folder / "table").write_text(content, newline="")
    return read_table(folder / "table", Wanted(**{"names": ["label", "text"], "text": "text"} | wanted))


def texts_in(folder, content, **wanted):
    return read(folder, content, **wanted).columns["text"].to_pylist()


@given(st.dictionaries(st.integers(0, 39), st.sampled_from(ODD), max_size=5), st.booleans(), st.booleans())
def test_a_tab_file_without_quoting_gives_each_text_as_written(tmp_path_factory, changes, text_first, has_header):
    header, *rows = rows_of(texts_with(changes), text_first)
    content = joined([header, *rows] if has_header else rows)
    assert texts_in(tmp_path_factory.getbasetemp(), content, header=None if has_header else header) == texts_with(
        changes
    )


@given(
    st.dictionaries(st.integers(0, 39), st.sampled_from([*ODD, "one\n\ntwo", "one\ttwo", '"Wow"']), max_size=5),
    st.booleans(),
    st.sampled_from("\t,;|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_a_quoted_file_gives_each_text_as_written(tmp_path_factory, changes, text_first, delimiter, quoting):
    content = io.StringIO()
    csv.writer(content, delimiter=delimiter, quoting=quoting).writerows(rows_of(texts_with(changes), text_first))
    assert texts_in(tmp_path_factory.getbasetemp(), content.getvalue()) == texts_with(changes)


@pytest.mark.parametrize("changes", [{9000: ODD[0], 9001: ODD[1]}, {3: '"Wow"', 5000: ODD[0], 9900: ODD[1]}])
def test_stray_quotes_far_down_join_no_rows(tmp_path, changes):
    texts = texts_with(changes, PLAIN * 250)
    assert texts_in(tmp_path, joined(rows_of(texts))) == texts


def test_between_commas_a_quote_that_would_swallow_rows_is_refused(tmp_path):
    with pytest.raises(UsageError, match=r"quote on line 7 .* closed only on line 27"):
        read(tmp_path, joined(rows_of(texts_with({5: '"Never again', 25: ODD[1]})), ","))


def test_rows_of_several_lines_are_counted(tmp_path, capsys):
    read(tmp_path, joined(rows_of(texts_with({5: '"one\ntwo"', 9: '"one\n\nthree"'})), ","))
    assert "several lines: 2. The longest is lines 12 to 14" in capsys.readouterr().err


def test_a_quoted_tab_file_that_is_cut_off_is_refused(tmp_path):
    content = io.StringIO()
    csv.writer(content, delimiter="\t").writerows(rows_of(texts_with(dict.fromkeys((3, 20, 39), "one\ntwo"))))
    with pytest.raises(UsageError, match="a quote that is not closed"):
        read(tmp_path, content.getvalue()[:-4])


def test_a_long_text_is_read_whole(tmp_path):
    texts = texts_with({0: "soup, " * 100_000 + "end"})
    assert texts_in(tmp_path, joined(rows_of(texts))) == texts


def test_a_text_without_a_class_is_a_row_whatever_it_begins_with(tmp_path):
    rows = rows_of(PLAIN, text_first=True)
    rows[3:3] = [["#blessed"], ["# of stars: one"], ["just before a header"], rows[0]]
    assert texts_in(tmp_path, joined(rows, ",")) == [row[0] for row in rows if row != rows[0]]


def test_what_is_left_out_of_a_table_is_counted(tmp_path, capsys):
    rows = [["order", "size", "price"], *([f"#{at}", "3", "4"] for at in range(9))]
    rows[3:3] = [["# from here on in euros"], ["#77", "5"], ["South"], rows[0]]
    sheet = read(tmp_path, joined(rows, ","), names=["price"], text=None)
    assert sheet.columns["order"].to_pylist() == ["#0", "#1", "#77", *(f"#{at}" for at in range(2, 9))]
    said = capsys.readouterr().err
    assert "Comments in" in said and "1, first on line 4" in said
    assert "Titles above a repeated header" in said and "1, first on line 6" in said


@pytest.mark.parametrize("delimiter", " \t,;")
@pytest.mark.parametrize("count", [4, 40])
def test_rs_write_table_with_row_names_and_escaped_quotes(tmp_path, delimiter, count):
    texts = texts_with({1: ODD[2], 2: ODD[1], 3: ODD[5]})[:count]
    rows = [[f'"{at + 1}"', f"{at}.5", '"' + text.replace('"', '\\"') + '"'] for at, text in enumerate(texts)]
    sheet = read(tmp_path, joined([['"label"', '"text"'], *rows], delimiter))
    assert sheet.columns["text"].to_pylist() == texts
    assert sheet.columns["label"].to_pylist() == [f"{at}.5" for at in range(count)]


@pytest.mark.parametrize("delimiter", " \t")
def test_row_names_without_quotes_are_no_feature(tmp_path, delimiter):
    rows = [["size", "price"], *([str(at + 1), f"{at % 7}.5", str(at * 3)] for at in range(40))]
    (tmp_path / "r.txt").write_text(joined(rows, delimiter))
    data = Table(str(tmp_path / "r.txt"), "price")
    assert data.load()["predict"].tensors[2].tolist() == [at * 3 for at in range(40)]
    assert list(data.columns) == ["size"]


@pytest.mark.parametrize("as_list", [False, True])
def test_json_gives_a_row_for_each_object(tmp_path, as_list):
    texts = texts_with({1: 'two\nlines, "é" \u2028 😀', 2: "half \ud83d"})
    rows = [{"Text": text, "label": at % 2, "tags": ["a"]} for at, text in enumerate(texts)]
    rows[3] = {"Text": texts[3], "stars": 1.234}
    sheet = read(tmp_path, json.dumps(rows, indent=1) if as_list else "\r\n\r\n".join(map(json.dumps, rows)))
    assert sheet.columns["text"].to_pylist() == texts_with({2: "half ?"}, texts)
    assert sheet.columns["label"].to_pylist()[:5] == ["0", "1", "0", "", "0"]
    assert Cells(sheet, decimal="comma").numbers("stars")[3] == 1.234


@pytest.mark.parametrize(("line", "words"), [('{"text": "cut', "Line 3 .* not a whole JSON"), ("7", "Row 3")])
def test_a_line_that_is_no_json_object_is_named(tmp_path, line, words):
    with pytest.raises(UsageError, match=words):
        read(tmp_path, '{"text": "a"}\n' * 2 + line)


def workbook(path, rows, **cells):
    book = pytest.importorskip("openpyxl").Workbook()
    for row in rows:
        book.active.append(row)
    for place, value in cells.items():
        book.active[place] = value
    book.save(path)
    return path


@pytest.mark.parametrize("decimal", [None, "comma"])
def test_a_workbooks_numbers_keep_their_value_beside_text_with_a_decimal_comma(tmp_path, decimal):
    rows = [
        ["Depots"],
        [],
        ["weight", "mixed", "price"],
        [1.234, 1.234, "12,5"],
        [2.5, "1.234,5", "1.234"],
        [3, "1.234", 7],
    ]
    cells = Cells(read_table(workbook(tmp_path / "a.xlsx", rows), Wanted(["price"])), decimal=decimal)
    found = [cells.numbers(name).tolist() for name in ("weight", "mixed", "price")]
    assert found == [[1.234, 2.5, 3], [1.234, 1234.5, 1234], [12.5, 1234, 7]]


def test_a_workbook_past_the_limits_is_refused_before_it_is_in_memory(tmp_path, monkeypatch):
    with pytest.raises(UsageError, match="past the limit"):
        read_table(workbook(tmp_path / "far.xlsx", [["price"], [1]], XFD50000=1), Wanted(["price"]))
    with zipfile.ZipFile(workbook(tmp_path / "a.xlsx", [["price"], [1]]), "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings2.xml", bytes(2_000_000))
    monkeypatch.setattr(table_sheet, "MAX_BYTES", 1_000_000)
    with pytest.raises(UsageError, match="when it is unpacked"):
        read_table(tmp_path / "a.xlsx", Wanted(["price"]))


@pytest.mark.parametrize("kind", ["tar", "gztar", "bztar", "zip"])
def test_an_archive_is_named_as_one(tmp_path, kind):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "a.csv").write_text(joined(rows_of(PLAIN), ","))
    with pytest.raises(UsageError, match="zip archive"):
        read_table(tmp_path / shutil.make_archive(tmp_path / "all", kind, tmp_path / "in"), Wanted(["text"]))


def waits(path, unit, state=None):
    seconds = np.arange(40) % 9
    pq.write_table(pa.table({"wait": seconds.astype("m8[s]").astype(f"m8[{unit}]"), "price": np.arange(40.0)}), path)
    data = Table(str(path), "price")
    if state:
        data.load_state_dict(state)
    data.setup("fit")
    return data


def test_durations_are_seconds_in_any_file(tmp_path):
    trained = waits(tmp_path / "ns.parquet", "ns")
    assert 3 < trained.columns["wait"]["mean"] < 5
    for unit in ("s", "ms", "us"):
        again = waits(tmp_path / f"{unit}.parquet", unit, trained.state_dict())
        assert again.splits["predict"].tensors[0].tolist() == trained.splits["predict"].tensors[0].tolist()


def test_a_run_of_reading_version_2_keeps_the_files_unit(tmp_path):
    earlier = Table(str(waits(tmp_path / "ms.parquet", "ms").path), "price")
    earlier.reading["version"] = 2
    earlier.setup("fit")
    assert 3000 < earlier.columns["wait"]["mean"] < 5000
    assert list(waits(tmp_path / "ms.parquet", "ms", earlier.state_dict()).splits) == [
        "train",
        "val",
        "test",
        "predict",
    ]
