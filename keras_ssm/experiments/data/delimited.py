"""Reading the cells of a CSV file, below the row that names the target."""

import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import charset_normalizer
import pandas as pd

from keras_ssm.experiments import limits
from keras_ssm.experiments.data.cells import tidy

_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 50  # Lines from the top.


def read(path: Path, target: str | None) -> tuple[list[str], pd.DataFrame, str]:
    """Return the names of the columns, their cells by row number, and the separator."""
    limits.memory(path, path.stat().st_size, "Save fewer rows.", limits.MOST_TABLE_BYTES)
    if (decoded := charset_normalizer.from_path(path).best()) is None:
        raise ValueError(f"{path} is not text. Save the table as CSV.")
    content = re.sub(rb"\r\n?", b"\n", str(decoded).encode().replace(b"\0", b""))
    del decoded
    lines = list(itertools.islice(io.BytesIO(content), _HEADER_WITHIN))
    line, separator = _header(path, [x.decode() for x in lines], target)
    stream = io.BytesIO(content)
    stream.seek(sum(map(len, lines[:line])))
    try:
        frame = pd.read_csv(
            stream,
            sep=separator,
            header=None,
            dtype=str,
            keep_default_na=False,
            skipinitialspace=True,
            skip_blank_lines=False,
        )
    except pd.errors.ParserError as error:
        raise ValueError(
            f"{path} is no whole table. From its header on: {error}".strip()
        ) from error
    frame.index += line + 1
    return tidy(frame.iloc[0].fillna("")).tolist(), frame.iloc[1:], separator


def matches(names: Sequence[str], wanted: str) -> list[int]:
    """Return where `wanted` stands among `names`: exactly, or else in another case or spacing."""

    def loose(name: str) -> str:
        return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name)).casefold()

    exact = [i for i, name in enumerate(names) if name == wanted]
    return exact or [i for i, name in enumerate(names) if loose(name) == loose(wanted)]


def _header(path: Path, lines: Sequence[str], target: str | None) -> tuple[int, str]:
    """Return the line and the separator that give the most names, with the target among them."""
    rows: dict[tuple[int, str], list[str]] = {}
    for (number, line), separator in itertools.product(enumerate(lines), _SEPARATORS):
        try:
            (row,) = csv.reader([line], delimiter=separator, skipinitialspace=True)
        except csv.Error:  # A line too long to be a header.
            continue
        rows[number, separator] = [name.strip() for name in row if name.strip()]
    places = sorted(rows, key=lambda place: -len(rows[place]))
    if not places or len(rows[places[0]]) < 2:
        raise ValueError(f"{path} is empty, or has no two columns that , ; | or a tab separates.")
    for place in places:
        if target is not None and len(rows[place]) > 1 and matches(rows[place], target):
            return place
    widest = len(rows[places[0]])
    names = rows[min(place for place in places if len(rows[place]) >= max(2, widest - 1))]
    problem = "needs --target" if target is None else f"has no column {target!r} for --target"
    raise ValueError(f"{path} {problem}, the column to predict. It has: {str(names)[:1000]}")
