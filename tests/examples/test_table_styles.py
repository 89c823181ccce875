"""However a table is written, the model gets the clean table's values, or the run stops and names the cause."""

import csv
import io
import random

import numpy as np
import pandas as pd
import pytest

from lockstep import UsageError
from lockstep_examples.data.table import Table

_draw = random.Random(0)
NAMES = ["city", "economy", "distance", "price"]
ROWS = [
    [city, _draw.randrange(100, 400) / 10, _draw.randrange(5, 90) * 1000, _draw.randrange(1000, 9000) / 10]
    for city in ["Köln"] * 14 + ["Zürich"] * 13 + ["Saint Étienne"] * 13
]


def text_of(rows, names=NAMES, delimiter=",", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, **options).writerows([names, *rows] if names else rows)
    return text.getvalue()


def changed(column, change, rows=ROWS):
    return [[*row[:column], change(at, row[column]), *row[column + 1 :]] for at, row in enumerate(rows)]


def total(label, rows):
    return [label, *(round(sum(column), 1) for column in list(zip(*rows, strict=True))[1:])]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "table.csv"

    def load(content, state=None, **options):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        data = Table(str(path), **{"target": "price"} | options)
        if state:
            data.load_state_dict(state)
        data.setup("fit")
        return data

    return load


def values(data, name):
    """A column of numbers as the model gets it, in the file's units again. A gap holds the mean."""
    numeric = [other for other, column in data.columns.items() if column["kind"] == "number"]
    standardised = data.splits["predict"].tensors[0][:, numeric.index(name)].double().numpy()
    return standardised * data.columns[name]["std"] + data.columns[name]["mean"]


def assert_holds(data, rows):
    assert {name: column["kind"] for name, column in data.columns.items()} == {
        "city": "category", "distance": "number", "economy": "number"
    }  # fmt: skip
    _, codes, target = data.splits["predict"].tensors
    assert [data.columns["city"]["values"][code - 1] for code in codes[:, 0]] == [row[0].lower() for row in rows]
    assert target.tolist() == [row[3] for row in rows]
    for position, name in ((1, "economy"), (2, "distance")):
        expected = [data.columns[name]["mean"] if row[position] is None else row[position] for row in rows]
        np.testing.assert_allclose(values(data, name), expected, rtol=1e-5)


@pytest.mark.parametrize("seed", range(25))
def test_a_table_in_a_random_ordinary_style_is_read_back(load, seed):
    draw = random.Random(seed)
    rows = changed(1, lambda at, value: None if at % 9 == 4 else value)
    marks, grouping = draw.choice([",.", ".,"]), draw.choice(["", ","])
    gap, unit = draw.choice(["?", "NA", "-200", "-200.0", "-200.00"]), draw.choice(["", " km", "kms", " €"])
    date = draw.choice(["2024-01-{:02}", "{} Jan 2024", "January {}, 2024", "{}-Jan-24", "{}.1.2024", "{}. März 2024"])

    def written(at, city, economy, distance, price):
        numbers = gap if economy is None else f"{economy}", f"{distance:{grouping}}{unit}", f"{price:.2f}"
        sold = "?" if at is None else date.format(at % 3 + 1)
        return [city, *(number.translate(str.maketrans(",.", marks)) for number in numbers), sold]

    lines = [written(at, *row) for at, row in enumerate(rows)]
    if draw.random() < 0.5:
        place, summed = draw.choice([(0, None), (14, 14)])
        sums = total(
            draw.choice(["Köln total", "Total", "Sum", "Subtotal"]), changed(1, lambda _, v: v or 0, rows[:summed])
        )
        lines.insert(place, written(None, *sums))
    names, options = [draw.choice([str.upper, str.title, str])(name) for name in [*NAMES, "sold"]], {"missing": [-200]}
    if draw.random() < 0.25:
        options["header"] = names
    else:
        lines.insert(0, names)
    end, delimiter = draw.choice(["\n", "\r\n", "\r"]), draw.choice([",", ";", "\t", "|", " ", "lined up"])
    if delimiter == "lined up":
        text = "".join("".join(cell.rjust(20) for cell in line) + end for line in lines)
    else:
        text = text_of(lines, None, delimiter, lineterminator=end * draw.choice([1, 2]), quoting=draw.choice([0, 1]))
    title = draw.choice(["", f"The price of cars in our three cities so far this year{end}{end}"])
    encoding = draw.choice(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
    assert_holds(load((title + text).encode(encoding), **options), rows)


@pytest.mark.parametrize(("cell", "code"), [("-200,0", -200), ("-200", -200.0), ("-2e2", -200), ("-99,90", "-99,9")])
def test_a_code_for_a_missing_value_is_compared_as_a_number(load, cell, code):
    german = [[str(cell).replace(".", ",") for cell in row] for row in ROWS]
    text = text_of(changed(1, lambda at, value: value if at % 7 else cell, german), delimiter=";")
    assert_holds(load(text, missing=[code]), changed(1, lambda at, value: value if at % 7 else None))
    assert load(text, missing=[code], categorical=["economy"]).columns["economy"]["values"][0] == ""


@pytest.mark.parametrize("unit", ["{} kmpl", "{}km/l", "{} l/100km", "{} m²", "{} sq. ft.", "{}°C", "USD {}", "Rs. {}"])
def test_numbers_with_one_unit_are_numbers(load, unit):
    assert_holds(load(text_of(changed(1, lambda _, value: unit.format(value)))), ROWS)


def test_a_unit_may_be_spelt_in_several_ways_or_be_left_off(load):
    spellings = ["{:,} kms", "{} KM", "{}km", "{}"]
    assert_holds(load(text_of(changed(2, lambda at, value: spellings[at % 4].format(value)))), ROWS)


@pytest.mark.parametrize(
    ("usual", "other", "named"),
    [
        ("{} kmpl", "{} km/kg", "kmpl on line 2, km/kg on line 7"),
        ("${}", "{} €", r"\$ on line 2, € on line 7"),
        ("{}k", "{}", "k on line 2, none on line 7"),
        ("{}%", "{}", "% on line 2, none on line 7"),
        ("{} mW", "{} MW", "mW on line 2, MW on line 7"),
    ],
)
def test_several_units_are_named(load, usual, other, named):
    text = text_of(changed(1, lambda at, value: (other if at == 5 else usual).format(value)))
    with pytest.raises(UsageError, match=f"'economy' has numbers in several units: {named}"):
        load(text)
    assert "economy" not in load(text, ignore=["economy"]).columns


@pytest.mark.parametrize("cells", [["4WD", "4WD", "FWD"], ["1st", "2nd", "3rd"], ["3A", "3B"], ["may", "june"]])
def test_codes_that_resemble_amounts_or_dates_stay_categories(load, cells):
    data = load(text_of(changed(1, lambda at, _: cells[at % len(cells)])))
    assert data.columns["economy"]["values"] == sorted({cell.lower() for cell in cells})


def test_a_new_file_must_have_the_unit_of_training_or_none(load):
    state = load(text_of(changed(2, lambda _, value: f"{value} km"))).state_dict()
    assert_holds(load(text_of(ROWS), state), ROWS)
    with pytest.raises(UsageError, match="'distance' is in mi, and the model was trained on km"):
        load(text_of(changed(2, lambda _, value: f"{value} mi")), state)


def test_a_new_file_must_not_leave_off_the_percent_sign(load):
    state = load(text_of(changed(1, lambda _, value: f"{value}%"))).state_dict()
    with pytest.raises(UsageError, match="'economy' has no unit, and the model was trained on %"):
        load(text_of(ROWS), state)


@pytest.fixture(scope="module")
def trained_in_german(load):
    rows = [[city, *(f"{n:,}".translate(str.maketrans(",.", ".,")) for n in numbers)] for city, *numbers in ROWS]
    return load(text_of(rows, delimiter=";")).state_dict()


@pytest.mark.parametrize(
    ("delimiter", "economy", "distance"), [(";", "20", 45_125), ("\t", "20", 45_125), (";", "20.5", 45.125)]
)
def test_a_new_file_has_the_training_files_decimal_mark_unless_it_shows_another(
    load, trained_in_german, delimiter, economy, distance
):
    new = load(text_of([["Köln", economy, "45.125"]], NAMES[:3], delimiter), trained_in_german)
    assert values(new, "distance") == pytest.approx([distance], abs=0.01)


def test_commas_between_cells_put_a_decimal_comma_in_doubt(load, trained_in_german):
    with pytest.raises(UsageError, match="decimals or thousands"):
        load("city,economy,distance\nKöln,20,45.125\n", trained_in_german)


def test_parquets_numbers_have_no_decimal_mark(load, trained_in_german):
    content = pd.DataFrame({"city": ["Köln"], "economy": [20], "distance": [45.125]}).to_parquet()
    assert values(load(content, trained_in_german, decimal="comma"), "distance") == pytest.approx([45.125], abs=0.01)


def test_parquet_keeps_its_types_and_its_index_is_no_feature(load):
    table = pd.DataFrame(ROWS, columns=NAMES).assign(zip=["01067", "80331"] * 20, ward=pd.Categorical([3, 1] * 20))
    for index in (pd.Index(np.arange(40) % 7), pd.Index(np.arange(40) * 1.5, name="depth")):
        data = load(table.set_axis(index).to_parquet())
        kinds = {name: column["kind"] for name, column in data.columns.items()}
        assert kinds == dict.fromkeys(("city", "zip", "ward"), "category") | dict.fromkeys(NAMES[1:3], "number")


@pytest.mark.parametrize("target", ["price", ROWS[0][3], ROWS[9][3], "Köln"])
def test_a_file_without_a_header_is_refused(load, target):
    with pytest.raises(UsageError, match=r"no header.*data\.header=false"):
        load(text_of(ROWS, None), target=target)


def test_words_alone_show_that_the_header_is_missing(load):
    with pytest.raises(UsageError, match="no header"):
        load("p,x,s\ne,x,y\ne,b,s\np,b,y\n" * 9, target="p", task="classification")


@pytest.mark.parametrize("names", [["0", "1", "2", "3"], ["city", "2015", "2020", "2021"]])
def test_a_header_may_be_numbers(load, names):
    assert len(load(text_of(ROWS, names), target=names[3]).splits["predict"]) == len(ROWS)


def test_numbered_columns_keep_their_numbers_in_a_file_without_the_target(load):
    options = {"header": False, "target": 1}
    trained = load(text_of(ROWS, None), **options)
    assert trained.splits["predict"].tensors[2].tolist() == [row[1] for row in ROWS]
    new = load(text_of([[row[0], *row[2:]] for row in ROWS], None), trained.state_dict(), **options)
    np.testing.assert_array_equal(values(new, "2"), values(trained, "2"))


def test_given_names_must_fit_and_yield_to_a_header(load):
    assert_holds(load(text_of([row[::-1] for row in ROWS], NAMES[::-1]), header=NAMES), ROWS)
    with pytest.raises(UsageError, match=r"has 4 cells, and data\.header stands for 3"):
        load(text_of(ROWS, None), header=NAMES[1:])


def test_spaces_and_a_tab_before_quoted_text_separate_cells(load):
    text = "".join(f'{a:<7}{b:<8}{c:<6}\t"{city}"\n' for city, a, b, c in ROWS)
    assert_holds(load(text, header=[*NAMES[1:], "city"]), ROWS)
    with pytest.raises(UsageError, match=r"Line 3 .* 3 cells.*write \? for an empty cell"):
        load(text.replace(f"{ROWS[2][1]:<7}{ROWS[2][2]}", f"       {ROWS[2][2]}"), header=[*NAMES[1:], "city"])


def test_totals_of_totals_are_left_out_and_counted(load, capsys):
    a, b, c = ROWS[:14], ROWS[14:27], ROWS[27:]
    rows = [total("All", ROWS), *a, total("Total", a), *b, total("Total", b), total("Total (north)", a + b), *c]
    assert_holds(load(text_of(rows)), ROWS)
    assert "Totals left out: 4, first on line 2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("place", "label", "summed"), [(27, "Zürich total", ROWS[14:27]), (14, "Sum", ROWS[14:27]), (40, "", ROWS)]
)
def test_a_lone_total_is_known_by_its_sums(load, place, label, summed):
    assert_holds(load(text_of([*ROWS[:place], total(label, summed), *ROWS[place:]])), ROWS)


@pytest.mark.parametrize("last", [[], [total("", ROWS)], [total("Total", ROWS)]], ids=["alone", "sums", "total"])
def test_subtotals_without_a_label_are_known_by_their_sums(load, last):
    groups = ROWS[:14], ROWS[14:27], ROWS[27:]
    assert_holds(load(text_of([*(row for rows in groups for row in (*rows, total("", rows))), *last])), ROWS)


@pytest.mark.parametrize("every", [3, 7, 19])
def test_rows_whose_first_cell_is_missing_are_data(load, every):
    rows = changed(0, lambda at, city: "" if at % every == 1 else city)
    assert len(load(text_of(rows)).splits["predict"]) == len(ROWS)


def test_a_total_that_does_not_add_up_is_kept_and_named(load, capsys):
    assert len(load(text_of([*ROWS[:9], ["Total Recall", *ROWS[0][1:]], *ROWS[9:]])).splits["predict"]) == 41
    assert "Line 11 ('Total Recall') counts as data" in capsys.readouterr().err


@pytest.mark.parametrize("word", ["total loss", "Subtotal", "grand total"])
@pytest.mark.parametrize("every", [2, 3, 25])
def test_a_category_called_total_is_data(load, every, word):
    rows = [[word if at % every == 1 else "dent", _draw.randint(1, 3)] for at in range(300)]
    assert len(load(text_of(rows, ["damage", "price"])).splits["predict"]) == 300
