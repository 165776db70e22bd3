"""CSV files: what becomes of each column, and the forms in which people save them."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import on

from keras_ssm.experiments import data, limits

pytestmark = on("torch")
HEADER = ["Id", "Area", "Change", "City", "Sold", "Price"]
CITIES = ["Zürich", "São Paulo", "", "Genève"]
ROWS = [
    [
        str(i + 1),
        "" if i % 7 == 3 else f"{900.5 + 37 * i}",
        str(i % 5 - 2),
        CITIES[i % 4],
        f"2024-01-{i + 1:02}",
        str(150_000 + 1300 * i),
    ]
    for i in range(30)
]


def text(rows=ROWS, header=HEADER, separator=","):
    return "".join(separator.join(row) + "\n" for row in (header, *rows))


def changed(name, change, separator=",", only=None):
    at = HEADER.index(name)
    rows = [
        [*row[:at], change(row[at]) if row[at] and only in (None, i) else row[at], *row[at + 1 :]]
        for i, row in enumerate(ROWS)
    ]
    return text(rows, separator=separator)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "houses.csv"

    def read(content, target="Price", **options):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return data.load(path, target=target, **options)

    return read


def test_columns_are_encoded_from_the_training_rows_alone(load):
    found = load(text())
    (x, y), (x_test, y_test) = found.arrays()
    rows = np.rint((np.concatenate([y, y_test])[:, 0] - 150_000) / 1300).astype(int)
    assert (sorted(rows), len(y_test), found.classes) == (list(range(30)), 6, None)
    area = np.where(rows % 7 == 3, np.nan, 900.5 + 37 * rows)
    numbers = [np.where(np.isnan(area), np.nanmedian(area[:24]), area), rows % 5, rows]
    wanted = [(column - column[:24].mean()) / column[:24].std() for column in numbers]
    wanted += [np.isnan(area), *(rows % 4 == city for city in range(4))]
    columns = np.concatenate([x, x_test]).T
    matches = [[np.allclose(a, b, atol=1e-5) for a in columns] for b in wanted]
    assert np.sum(matches, 0).tolist() == np.sum(matches, 1).tolist() == [1] * 8
    assert found.notes[:5] == (
        "Left out, as a row's number: Id.",
        "Numbers: Area, Change.",
        "Text, one-hot: City.",
        "Dates, as numbers: Sold.",
        "Empty cells, given the median and a flag: Area (4).",
    )


SAME = {
    "byte-order mark": text().encode("utf-8-sig"),
    "UTF-16 with tabs": text(separator="\t").encode("utf-16"),
    "Windows": text().replace("\n", "\r\n").encode("cp1252"),
    "old Mac": text().replace("\n", "\r"),
    "spaces": text(separator=" , "),
    "title": "sep=,\nPrice\nMade by,us\n\n" + text() + ",,,,,\n\n",
    "header": text(header=[x.upper() for x in HEADER]),
    "columns": text([row[::-1] for row in ROWS], HEADER[::-1]),
    "index": text([[str(i), *row, ""] for i, row in enumerate(ROWS)], ["", *HEADER, ""]),
    "no target": text([*ROWS, ["31", "1", "1", "Bern", "", "NA"]]),
    "NA": text([[row[0], row[1] or "#N/A", *row[2:]] for row in ROWS]),
    "decimal comma": changed("Area", lambda x: x.replace(".", ","), ";"),
    "thousands": changed("Price", lambda x: f'"${int(x):,}"'),
    "spaced thousands": changed("Price", lambda x: f"{x[:3]}\u00a0{x[3:]},00 €", ";"),
    "exponent": changed("Area", lambda x: f"{float(x):E}"),
    "unit": changed("Area", lambda x: f"{x} m²"),
    "minus": changed("Change", lambda x: x.replace("-", "\u2212")),
    "brackets": changed("Change", lambda x: f"({x[1:]})" if x[0] == "-" else x),
    "day first": changed("Sold", lambda x: f"{x[8:]}.01.2024"),
    "month first": changed("Sold", lambda x: f"1/{int(x[8:])}/2024"),
    "serial date": changed("Sold", lambda x: str(45291 + int(x[8:]))),
}


@pytest.mark.parametrize("form", SAME)
def test_forms_give_the_same_data(form, load):
    assert load(SAME[form]).digest == load(text()).digest


def test_month_names_are_dates_even_if_may_comes_first(load):
    days = [np.datetime64("2024-05-01") + 3 * i for i in range(30)]
    tables = [
        text(
            [
                [*row[:4], f"{day.item():{form}}", row[5]]
                for row, day in zip(ROWS, days, strict=True)
            ]
        )
        for form in ("%Y-%m-%d", "%d %b %Y", '"%B %d, %Y"')
    ]
    assert len({load(table).digest for table in tables}) == 1


def test_rare_spelling_is_a_slip_and_a_common_one_is_kept(load):
    def table(kinds, below=""):
        rows = [[kind, str(i % 7), str(i % 3)] for i, kind in enumerate(kinds)]
        return text(rows, ["Kind", "a", "b"]) + below

    clean = load(table(["yes", "no"] * 20), "Kind")
    found = load(table(["YES", "no.", *["yes", "no"] * 19], "\nSource: a survey\n"), "Kind")
    assert found.digest == clean.digest
    assert "Read as the usual spelling: no. as no, YES as yes." in found.notes
    assert "Left out 1 rows that have only a first cell." in found.notes
    found = load(table(["AA", "Aa", "aa"] * 9), "Kind")
    assert found.labels.tolist() == ["AA", "Aa", "aa"]
    assert "Kept apart, though spelt alike: AA, Aa, aa." in found.notes


def test_order_of_rows_does_not_matter(load):
    clean = load(text()).digest

    @settings(max_examples=5)
    @given(st.permutations(ROWS))
    def check(rows):
        assert load(text(rows)).digest == clean

    check()


def test_few_whole_numbers_and_texts_are_classes(load):
    assert load(text(), "change").labels.tolist() == [-2, -1, 0, 1, 2]
    assert load(text(), "Change", task="regression").classes is None
    found = load(changed("City", lambda x: x.replace("Genève", "NA")), "City")
    assert found.labels.tolist() == ["NA", "São Paulo", "Zürich"]
    assert found.notes[0] == "Left out 7 rows that have no City."


def test_numbers_with_two_readings_need_the_mark(load):
    rows = [[row[2], f"{row[5][:3]}.{row[5][3:]}"] for row in ROWS]
    content = text(rows, ["Change", "Price"], ";")
    with pytest.raises(ValueError, match=r"Row 2 has '150\.000' in 'Price'.*--decimal"):
        load(content)
    lowest = [min(y.min() for _, y in load(content, decimal=x).arrays()) for x in ".,"]
    assert lowest == [150, 150_000]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (text(), {"target": None}, "needs --target.*'Id', 'Area'"),
        (text(), {"target": "Cost"}, "no column 'Cost'.*'Price'"),
        (text(), {"ignore": ["Town"]}, r"no column \['Town'\]"),
        (text(), {"ignore": HEADER[1:5]}, "no column from which to predict"),
        (text(), {"target": "City", "task": "regression"}, "Row 2 has 'Zürich'.*needs numbers"),
        (text(), {"target": "Sold"}, "30 different texts"),
        (text(header=["Price", *HEADER[1:]]), {}, "2 columns named"),
        ("", {}, "is empty"),
        (text(ROWS[:3]), {}, "3 rows with a target"),
        (text([*ROWS, ["1"] * 7]), {}, "no whole table.*line 32"),
        (changed("Area", lambda x: f"ca. {x}", only=4), {}, "Row 6 has 'ca. 1048.5' in 'Area'"),
        (changed("Price", lambda x: "inf", only=0), {}, "Row 2 has 'inf' in 'Price'"),
        (changed("Sold", lambda x: "soon", only=9), {}, "Row 11 has 'soon'.*holds dates"),
        (changed("Sold", lambda x: "03/04/2024"), {}, "the day or the month"),
        (text([*ROWS, ["", "", "", "Total", "", "7"]]), {}, "Row 32 has 'Total'"),
        (text([*ROWS, ["", "", "", "", "", "5065500"]]), {}, "Row 32.*looks like a total"),
    ],
    ids=range(16),
)
def test_bad_tables_are_named(content, options, message, load):
    with pytest.raises(ValueError, match=message):
        load(content, **options)


@pytest.mark.parametrize("limit", ["MOST_BYTES", "MOST_TABLE_BYTES"])
def test_limits(limit, load, monkeypatch):
    monkeypatch.setattr(limits, limit, 500)
    with pytest.raises(ValueError, match="the limit is"):
        load(text())
