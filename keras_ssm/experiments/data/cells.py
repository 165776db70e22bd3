"""Reading a column of text cells as numbers, dates or categories."""

import functools
import itertools
import re
import unicodedata
import warnings
from collections.abc import Mapping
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
# The minus sign, and Arabic's decimal mark and thousands separator.
_SIGNS = str.maketrans("\u2212\u066b\u066c", "-. ")
_RARE = 0.1  # The share of a word's rows up to which another spelling is a slip.
_DATES_TRIED = 12  # One date may not show its form: May is a month's full and its short name.


class Column:
    """A column whose distinct cells are parsed once.

    Attributes:
        codes: For each row, an index into `cells`.
        cells: The distinct cells, tidied.
        filled: Marks those that are neither empty nor a usual sign for a missing number.
    """

    def __init__(self, column: pd.Series) -> None:
        self.name, self._rows = str(column.name), column.index
        self.codes, found = pd.factorize(column)
        self.cells, self._counts = pd.Series(found), np.bincount(self.codes)
        if not self.cells.str.fullmatch(r"[!-~]*").all():
            self.cells = self.cells.map(tidy)
        self.filled = ~self.cells.str.fullmatch(_NO_VALUE, case=False).to_numpy(bool)

    def refuse(self, cells: np.ndarray, problem: str) -> NoReturn:
        """Raise an error that names the first row which has one of the marked cells."""
        first = int(np.argmax(cells[self.codes]))
        cell = self.cells[self.codes[first]]
        raise ValueError(f"Row {self._rows[first]} has {cell[:60]!r} in '{self.name}', {problem}")

    @property
    def marks(self) -> list[str]:
        """The decimal marks that fit its numbers best, or none if it holds no numbers."""
        return self._fitting(self._numbers)

    def numbers(self, mark: str | None) -> np.ndarray | None:
        """Return each cell's number or NaN, or None for text. `mark` is the table's, if known."""
        fitting = [mark] if mark and mark in self.marks else self.marks
        problem = "which has two readings. Pass --decimal . or --decimal ,"
        return self._settled(self._numbers, fitting, "numbers", problem)

    def dates(self) -> np.ndarray | None:
        """Return each cell's date in days, as spreadsheets count them, or None for text."""
        with_year = self.cells[self.cells.str.contains(r"\d{4}")]
        tried = itertools.product(with_year.head(_DATES_TRIED), (False, True))
        with warnings.catch_warnings(action="ignore"):
            guesses = {guess_datetime_format(x[:60], dayfirst=day) or "" for x, day in tried}
        found = {}
        for form in sorted(guesses):  # With a day and a year, and never as year, day, month.
            if "%d" in form and "%Y" in form and not re.match("%Y(%|.*%d.*%m)", form):
                form = "ISO8601" if form.startswith("%Y-%m") else form
                times = pd.to_datetime(self.cells, format=form, errors="coerce", utc=True)
                days = (times - pd.Timestamp("1970-01-01", tz="UTC")) / pd.Timedelta(days=1)
                found[form] = days.to_numpy("float64") + 25569
        problem = "where the day or the month may be first. Write it as 2024-01-31."
        return self._settled(found, self._fitting(found), "dates", problem)

    def words(self) -> tuple[pd.Series, dict[str, str]]:
        """Return the cells in their usual spellings, and the slips that were mended.

        A rare spelling in another case, or with a final period, is a slip. A common one may mean
        something else, as `Aa` does beside `AA`.
        """
        rows = pd.Series(self._counts, self.cells).groupby(level=0).sum()
        word = rows.index.str.lower().str.removesuffix(".")
        shared = word.duplicated(keep=False)
        slips = {
            spelling: group.idxmax()
            for _, group in rows[shared].groupby(word[shared])
            for spelling in group.index[(group <= _RARE * group.sum()) & (group < group.max())]
        }
        return self.cells.map(slips).fillna(self.cells) if slips else self.cells, slips

    def _fitting(self, readings: Mapping[str, np.ndarray]) -> list[str]:
        """Return the readings that take the most cells, if that is most rows or most cells."""
        most = max((np.isfinite(x).sum() for x in readings.values()), default=0)
        return [
            name
            for name, values in readings.items()
            if (taken := np.isfinite(values)).sum() == most
            if any(2 * n[taken].sum() > n[self.filled].sum() for n in (self._counts, self.filled))
        ]

    def _settled(
        self, readings: Mapping[str, np.ndarray], fitting: list[str], kind: str, problem: str
    ) -> np.ndarray | None:
        """Return the values on which the fitting readings agree, unless one is mistyped."""
        if not fitting:
            return None
        values = readings[fitting[0]]
        if (differs := np.ptp([readings[name] for name in fitting], axis=0) > 0).any():
            self.refuse(differs, problem)
        # `unknown`, or a `<40` that repeats, marks a gap. `ca. 7` is a number that would be lost.
        once = (self._counts == 1) & self.cells.str.contains(r"\d").to_numpy(bool)
        otherwise = np.isfinite(list(readings.values())).any(axis=0)
        if (bad := np.isinf(values) | np.isnan(values) & self.filled & (once | otherwise)).any():
            self.refuse(bad, f"which holds {kind}. Mend the cell, or --ignore the column.")
        return values

    @functools.cached_property
    def _numbers(self) -> dict[str, np.ndarray]:
        """The cells under each decimal mark, with NaN for those that are no numbers."""
        text, sign = self.cells.where(self.filled, ""), np.ones(len(self.cells))
        if not text.str.fullmatch(r"[-+]?[\d.,]*").all():
            text = text.str.replace(f" ?{_CURRENCY} ?", "", regex=True)
            # A unit counts only if it is the column's one unit: 5 kg and 5 g are not one number.
            units = text[text != ""].head(1000).astype(object).str.extract(f"({_UNIT})")[0]
            if units.notna().mean() > 0.5 and units.str.strip().nunique() == 1:
                text = text.str.removesuffix(units.dropna().iloc[0].strip()).str.strip()
            negative = text.str.fullmatch(r"\(\d.*\)|\d.*-").to_numpy(bool)
            text, sign = text.mask(negative, text.str.strip("()-")), np.where(negative, -1.0, 1.0)
        found = {}
        for mark, digits in _DIGITS.items():
            valid = text.str.fullmatch(rf"[-+]?(?:{digits})(?:[eE][-+]?\d+)?").to_numpy(bool)
            bare = (
                text[valid].str.replace(f"[^-+eE0-9{mark}]", "", regex=True).str.replace(",", ".")
            )
            found[mark] = np.full(len(text), np.nan)
            found[mark][valid] = sign[valid] * bare.to_numpy(object).astype("float64") + 0.0
        return found


def tidy(cell: str) -> str:
    """Return a cell in one Unicode form, with ASCII's digits and single, inner spaces."""
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", cell).translate(_SIGNS)
        cell = re.sub(r"\d", lambda digit: str(int(digit[0])), cell)
    return " ".join(cell.split())
