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
        str(150_000 + 1300 * (7 * i % 30)),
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
    rows = np.rint((np.concatenate([y, y_test])[:, 0] - 150_000) / 1300).astype(int) * 13 % 30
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
        "Gaps, given the median and a flag: Area (4).",
        "Text, one-hot: City.",
        "Dates, as numbers: Sold.",
    )


ARABIC = "".join(map(chr, range(0x660, 0x66A))) + "\u066b"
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
    "pounds in cp1252": changed("Area", lambda x: f"£{x}").encode("cp1252"),
    "trailing commas": text([[*row, ""] for row in ROWS]),
    "some trailing commas": text([row + [""] * (i % 3) for i, row in enumerate(ROWS)]),
    "Arabic-Indic digits": text().translate(str.maketrans("0123456789.", ARABIC)),
    "Devanagari digits": changed("Price", lambda x: "".join(chr(0x966 + int(d)) for d in x)),
    "a word for a gap": text([[row[0], row[1] or "unknown", *row[2:]] for row in ROWS]),
    "a bound for a gap": text([[row[0], row[1] or "<40", *row[2:]] for row in ROWS]),
    "line break in a cell": changed("City", lambda x: '"' + x.replace(" ", "\n") + '"'),
    "inch marks": changed("City", lambda x: f'{x} 12"'),
    **{name: text(header=[name, *HEADER[1:]]) for name in ("customerid", "RowNumber", "S.No")},
    "row numbers with holes": changed("Id", lambda x: str(int(x) * 6 // 5)).replace("Id", "n"),
    "long ids": changed("Id", lambda x: str(10**7 + int(x) ** 4)).replace("Id", "userid"),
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
        rows = [[kind, str(i % 7), str(i % 4)] for i, kind in enumerate(kinds)]
        return text(rows, ["Kind", "a", "b"]) + below

    clean = load(table(["yes", "no"] * 20), "Kind")
    found = load(table(["YES", "no.", *["yes", "no"] * 19], "\nSource: a survey\n"), "Kind")
    assert found.digest == clean.digest
    assert "Read as the usual spelling: no. as no, YES as yes." in found.notes
    assert "Left out, as rows without Kind or with nothing else: 1." in found.notes
    found = load(table(["AA", "Aa", "aa"] * 9), "Kind")
    assert found.labels.tolist() == ["AA", "Aa", "aa"]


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
    assert found.notes[0] == "Left out, as rows without City or with nothing else: 7."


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
        (text(), {"encoding": "ansii"}, "`encoding` must be"),
        (text(ROWS[:3]), {}, "3 rows with a target"),
        (text([*ROWS, ["1"] * 7]), {}, "Row 32 has '1' beyond"),
        (changed("Area", lambda x: f"ca. {x}", only=4), {}, "Row 6 has 'ca. 1048.5' in 'Area'"),
        (changed("Price", lambda x: "inf", only=0), {}, "Row 2 has 'inf' in 'Price'"),
        (changed("Sold", lambda x: "in May 24", only=9), {}, "Row 11 has 'in May 24'.*holds dates"),
        (changed("Area", lambda x: '"1,5"' if x < "12" else x), {}, "Row 6 has '1,5' in 'Area'"),
        (
            changed("Change", lambda x: x.replace("0", "unknown")),
            {"target": "Change"},
            "Row 4.*--task",
        ),
        (changed("Price", lambda x: "<160000" if x < "16" else x), {}, "Row 2 has '<160000'"),
        (changed("Sold", lambda x: "03/04/2024"), {}, "the day or the month"),
        (text([*ROWS, ["", "", "", "Total", "", "7"]]), {}, "Row 32 has 'Total'"),
        (text([*ROWS, ["", "", "", "", "", "5065500"]]), {}, "Row 32.*looks like a total"),
    ],
    ids=range(20),
)
def test_bad_tables_are_named(content, options, message, load):
    with pytest.raises(ValueError, match=message):
        load(content, **options)


def test_any_text_in_cp1252_or_a_named_encoding_reads_as_its_utf_8_twin(load):
    def table(word):
        return text([[f"k{word}{i % 2}", f"£{i % 7}"] for i in range(12)], ["Kind", "Fee"])

    @settings(max_examples=10)
    @given(st.text("aéàÿß£€°ÉŒ", min_size=1))
    def check(word):
        twins = [load(table(word).encode(x), "Kind") for x in ("utf-8", "cp1252")]
        assert [(x.labels[0], x.digest) for x in twins] == [(f"k{word}0", twins[0].digest)] * 2

    check()
    content = table("щи").replace("£", "").encode("cp1251")
    assert load(content, "Kind", encoding="cp1251").labels[0][1:3] == "щи"


def noted(notes):
    rows = [[str(i % 7), notes.get(i + 2, "fine"), str(i % 11 / 2)] for i in range(400)]
    return text(rows, ["a", "Note", "Price"])


@pytest.mark.parametrize(
    "later", [{300: '12" pipe'}, {300: '12"'}, {11: '12"'}, {11: '"a, b"'}, {}], ids=str
)
def test_stray_quote_never_swallows_rows(later, load):
    with pytest.raises(ValueError, match=r'Row 10 opens a quote.*"big'):
        load(noted({10: '"big'} | later))
    uneven = noted({10: '"big'} | later).replace(".5\n", ".5,\n")
    with pytest.raises(ValueError, match="Row 10 opens a quote"):
        load(uneven)


def test_quotes_that_are_meant_lose_no_rows(load):
    found = load(noted({10: '"big, and\n""tall"",\n\ntoo"', 11: '"a" b', 300: '12" pipe'}))
    assert len(found.train) + len(found.test) == 400


def inputs(load, column, **options):
    """Return the inputs that a column gives, in the order of its rows."""
    prices = np.random.default_rng(0).permutation(len(column)) + 0.5
    rows = [[str(x), str(price)] for x, price in zip(column, prices, strict=True)]
    x, y = map(
        np.concatenate, zip(*load(text(rows, ["a", "Price"]), **options).arrays(), strict=True)
    )
    return x[np.argsort(y[:, 0])][prices.astype(int)]


@pytest.mark.parametrize("every", [20, 7, 3])
def test_words_among_numbers_are_gaps_with_a_flag_each(every, load):
    numbers, kinds = np.arange(120) % 29 * 1.5, np.arange(120) % every
    x = inputs(load, np.select([kinds == 0, kinds == 1], ["unknown", "<40"], numbers.astype(str)))
    assert any(
        np.corrcoef(a[kinds > 1], numbers[kinds > 1])[0, 1] > 0.999999 for a in x.T if a.min() < 0
    )
    assert all(((kinds == kind) == x.T).all(axis=1).any() for kind in (0, 1))


def test_row_numbers_are_told_from_measurements_by_what_they_hold(load):
    random = np.random.default_rng(1)
    for counted in (np.arange(12), random.permutation(900)[:600], [*range(5000, 5200), 5007]):
        with pytest.raises(ValueError, match="no column from which"):
            inputs(load, counted)
    ages, incomes = random.integers(18, 90, 600), random.permutation(90_000)[:200]
    for measured in (ages, incomes, np.arange(1950, 2020)):
        assert np.corrcoef(inputs(load, measured)[:, 0], measured)[0, 1] > 0.999999
    assert inputs(load, np.arange(12), keep="a").shape == (12, 1)


@pytest.mark.parametrize(
    ("target", "copy"),
    [
        ("Price", lambda row: row[5]),
        ("Price", lambda row: f"{int(row[5]) * -0.92e-3:.1f}" if row[1] else ""),
        ("Change", lambda row: "abcde"[int(row[2])]),
        ("City", lambda row: str(CITIES.index(row[3]) ** 2)),
    ],
)
def test_copy_of_the_target_is_named(target, copy, load):
    content = text([[*row, copy(row)] for row in ROWS], [*HEADER, "Twin"])
    with pytest.raises(ValueError, match="'Twin' is a copy of the target"):
        load(content, target)
    assert load(content, target, ignore=["twin"]).digest == load(text(), target).digest
    assert load(content, target, keep=["twin"]).digest != load(text(), target).digest


def test_one_huge_row_does_not_make_a_copy(load):
    rows = [[str(i % 7), str(i % 11 / 2)] for i in range(30)] + [["1e9", "1e9"]]
    assert load(text(rows, ["a", "Price"])).train.x.shape == (25, 1)


@pytest.mark.parametrize("limit", ["MOST_BYTES", "MOST_TABLE_BYTES"])
def test_limits(limit, load, monkeypatch):
    monkeypatch.setattr(limits, limit, 500)
    with pytest.raises(ValueError, match="the limit is"):
        load(text())
