"""Reading a column of text cells as numbers, dates or categories."""

import dataclasses
import itertools
import warnings
from typing import NoReturn

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

_NO_VALUE = r"|-+|\?|\.|n/?a|nan|nat|null|none|#[a-z/0]+[!?]?"
_DIGITS = {
    ".": r"(?:\d+|[1-9]\d{0,2}(?:[, ']\d{3})+|\d\d?(?:,\d\d)+,\d{3})(?:\.\d*)?|\.\d+",
    ",": r"(?:\d+|[1-9]\d{0,2}(?:[. ']\d{3})+)(?:,\d*)?|,\d+",
}
_CURRENCY = "[$€£¥₹]"
_UNIT = r"(?:(?<=[\d)])(?:%| ?[^\W\d_]+| ?°[CF]?| %)|(?<=\d) [^\W\d_][\w/]*)$"
# With this share of numbers, a cell that is none is a mistake rather than a category.
_MOSTLY = 0.9
_DATES_TRIED = 12  # One date may not show its form: May is a month's full and its short name.


@dataclasses.dataclass
class Column:
    """A column whose distinct cells are parsed once.

    Attributes:
        rows: The number of each row in the file, for errors.
        codes: For each row, an index into `cells`.
        cells: The distinct cells, without stray spaces.
        readings: For each decimal mark under which every cell is a number or empty, the numbers.
        respelled: Each text that `categories` read as another, and that other.
        alike: The texts that it kept apart, though they differ only in case or a final period.
    """

    name: str
    rows: np.ndarray
    codes: np.ndarray
    cells: pd.Series
    readings: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    respelled: dict[str, str] = dataclasses.field(default_factory=dict)
    alike: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, name: str, column: pd.Series) -> "Column":
        codes, cells = pd.factorize(column.fillna(""))
        return cls(name, column.index.to_numpy(), codes, tidy(pd.Series(cells)))

    def refuse(self, cells: np.ndarray, problem: str) -> NoReturn:
        """Raise an error that names the first row which has one of the marked cells."""
        first = int(np.argmax(cells[self.codes]))
        cell = self.cells.iloc[self.codes[first]]
        raise ValueError(f"Row {self.rows[first]} has {cell[:60]!r} in '{self.name}', {problem}")

    def filled(self) -> np.ndarray:
        """Mark the cells that are neither empty nor a word for a missing number."""
        return ~self.cells.str.fullmatch(_NO_VALUE, case=False).to_numpy(bool)

    def find_numbers(self) -> None:
        """Fill `readings`, which stay empty for a column of text."""
        filled = self.filled()
        found = _numbers(self.cells.where(filled, ""))
        self.readings = {m: x for m, x in found.items() if np.isfinite(x[filled]).all()}
        if not self.readings:
            bad = min((filled & ~np.isfinite(x) for x in found.values()), key=np.count_nonzero)
            self._refuse_strays(bad, filled, "numbers")

    def numbers(self, mark: str | None) -> np.ndarray:
        """Return each row's number, or NaN. `mark` is the table's decimal mark, if it is known."""
        first, *others = self.readings.values()
        if mark not in self.readings and others and (differs := abs(first - others[0]) > 0).any():
            self.refuse(differs, "which has two readings. Pass --decimal . or --decimal ,")
        return self.readings.get(mark or ".", first)[self.codes]

    def dates(self) -> np.ndarray | None:
        """Return each row's date in days, as spreadsheets count them, or None if these are none."""
        filled = self.filled()
        tried = itertools.product(self.cells[filled].head(_DATES_TRIED), (False, True))
        with warnings.catch_warnings(action="ignore"):
            guesses = {guess_datetime_format(x[:60], dayfirst=day) or "" for x, day in tried}
        forms = sorted(x for x in guesses if "%Y" in x and "%d" in x and not x.startswith("%Y%"))
        forms = [x for x in forms if not (x.startswith("%Y") and x.find("%d") < x.find("%m"))]
        found = []
        for form in dict.fromkeys("ISO8601" if x.startswith("%Y-%m") else x for x in forms):
            times = pd.to_datetime(self.cells, format=form, errors="coerce", utc=True)
            days = (times - pd.Timestamp("1970-01-01", tz="UTC")) / pd.Timedelta(days=1)
            found.append(days.to_numpy("float64") + 25569)
        whole = [x for x in found if np.isfinite(x[filled]).all()]
        if whole and (differs := np.ptp(whole, axis=0) > 0).any():
            self.refuse(differs, "where the day or the month may be first. Write it as 2024-01-31.")
        if found and not whole:
            bad = min((filled & np.isnan(x) for x in found), key=np.count_nonzero)
            self._refuse_strays(bad, filled, "dates")
        return whole[0][self.codes] if whole else None

    def categories(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the sorted distinct texts, and each row's index among them.

        A rare spelling in another case, or with a final period, counts as the usual one. A common
        one may mean something else, as `Aa` does beside `AA`.
        """
        rows = pd.Series(np.bincount(self.codes), self.cells).groupby(level=0).sum()
        words = rows.index.str.lower().str.removesuffix(".")
        shared, self.respelled, self.alike = words.duplicated(keep=False), {}, []
        for _, group in rows[shared].groupby(words[shared]):
            rare = group.index[group <= (1 - _MOSTLY) * group.sum()].difference([group.idxmax()])
            self.respelled |= dict.fromkeys(rare, group.idxmax())
            if len(kept := group.index.difference(rare)) > 1:
                self.alike += kept.tolist()
        cells = self.cells.map(self.respelled).fillna(self.cells) if self.respelled else self.cells
        codes, names = pd.factorize(cells, sort=True)
        return names.to_numpy(object), codes[self.codes]

    def _refuse_strays(self, bad: np.ndarray, filled: np.ndarray, kind: str) -> None:
        strays, total = bad[self.codes].sum(), filled[self.codes].sum()
        if strays <= max(total > 4, (1 - _MOSTLY) * total):
            self.refuse(bad, f"which holds {kind}. Mend the row, or --ignore the column.")


def tidy(cells: pd.Series) -> pd.Series:
    """Return cells in one Unicode form and with plain, single, inner spaces only."""
    if not cells.str.fullmatch(r"[!-~]*").all():
        cells = cells.str.normalize("NFKC").str.replace(r"\s+", " ", regex=True).str.strip()
    return cells


def _numbers(cells: pd.Series) -> dict[str, np.ndarray]:
    """Return the cells as numbers under each decimal mark, with NaN for those that are none."""
    text, sign = cells, np.ones(len(cells))
    if not cells.str.fullmatch(r"[-+]?[\d.,]*").all():
        text = text.str.replace("\u2212", "-").str.replace(f" ?{_CURRENCY} ?", "", regex=True)
        # A unit counts only if it is the column's one unit: 5 kg and 5 g are not one number.
        units = text[text != ""].head(1000).astype(object).str.extract(f"({_UNIT})")[0]
        if units.notna().mean() > 0.5 and units.str.strip().nunique() == 1:
            text = text.str.removesuffix(units.dropna().iloc[0].strip()).str.strip()
        negative = text.str.fullmatch(r"\(\d.*\)|\d.*-").to_numpy(bool)
        text, sign = text.mask(negative, text.str.strip("()-")), np.where(negative, -1.0, 1.0)
    found = {}
    for mark, digits in _DIGITS.items():
        valid = text.str.fullmatch(rf"[-+]?(?:{digits})(?:[eE][-+]?\d+)?").to_numpy(bool)
        bare = text[valid].str.replace(f"[^-+eE0-9{mark}]", "", regex=True).str.replace(",", ".")
        found[mark] = np.full(len(text), np.nan)
        found[mark][valid] = sign[valid] * bare.to_numpy(object).astype("float64") + 0.0
    return found
