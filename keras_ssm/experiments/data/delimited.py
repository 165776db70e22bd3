"""Reading the cells of a CSV file, below the row that names the target."""

import codecs
import csv
import functools
import io
import itertools
import re
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from bs4 import UnicodeDammit

from keras_ssm import checks
from keras_ssm.experiments import limits
from keras_ssm.experiments.data.cells import tidy

_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 50  # Lines from the top.
_rows = functools.partial(csv.reader, skipinitialspace=True)


def read(path: Path, target: str | None, encoding: str | None) -> tuple[pd.DataFrame, str]:
    """Return the cells by row number and column name, and the separator."""
    limits.memory(path, path.stat().st_size, "Save fewer rows.", limits.MOST_TABLE_BYTES)
    try:
        known = [codecs.lookup(encoding).name] if encoding else []
    except LookupError:
        checks.refuse("encoding", encoding, "the name of one, such as cp1251 or gbk")
    text = UnicodeDammit(
        path.read_bytes(), known, user_encodings=["utf-8", "cp1252"]
    ).unicode_markup
    content = re.sub(rb"\r\n?", b"\n", (text or "").replace("\0", "").encode())
    del text
    stream = io.BytesIO(content)
    top = [x.decode() for x in itertools.islice(stream, _HEADER_WITHIN)]
    above, separator = _header(top, target)
    start = len("".join(top[:above]).encode())
    stream.seek(start)
    width = _checked_width(stream, separator, above + 1)
    stream.seek(start)
    frame = pd.read_csv(
        stream,
        sep=separator,
        header=None,
        usecols=range(width),
        dtype=str,
        na_filter=False,
        skipinitialspace=True,
        skip_blank_lines=False,
    )
    frame.index += above + 1
    return frame.iloc[1:].set_axis(list(map(tidy, frame.iloc[0])), axis=1), separator


def matches(names: Sequence[str], wanted: str) -> list[int]:
    """Return where `wanted` stands among `names`: exactly, or else in another case or spacing."""

    def loose(name: str) -> str:
        return re.sub(r"[ _-]", "", tidy(name)).casefold()

    exact = [i for i, name in enumerate(names) if name == wanted]
    return exact or [i for i, name in enumerate(names) if loose(name) == loose(wanted)]


def _header(lines: Sequence[str], target: str | None) -> tuple[int, str]:
    """Return the line and the separator that give the most names, with the target among them."""
    rows = {
        (number, separator): names
        for (number, line), separator in itertools.product(enumerate(lines), _SEPARATORS)
        for row in _rows([line[: csv.field_size_limit()]], delimiter=separator)
        if len(names := [name.strip() for name in row if name.strip()]) > 1
    }
    if not (places := sorted(rows, key=lambda place: -len(rows[place]))):
        raise ValueError("It is empty, or has no two columns that , ; | or a tab separates.")
    if found := [x for x in places if target is not None and matches(rows[x], target)]:
        return found[0]
    shown = str(rows[min(x for x in places if len(rows[x]) >= len(rows[places[0]]) - 1)])[:1000]
    problem = "needs --target" if target is None else f"has no column {target!r} for --target"
    garbled = "" if shown.isascii() else ". If these are garbled, pass --encoding."
    raise ValueError(f"It {problem}, the column to predict. It has: {shown}{garbled}")


def _checked_width(stream: io.BytesIO, separator: str, first: int) -> int:
    """Return the header's number of cells, unless pandas would silently lose or shift some."""
    lines: list[str] = []  # Those of the row at hand.

    def take() -> str:
        lines.append(stream.readline().decode())
        return lines[-1]

    number, width, widths = first, 0, set[int]()
    try:
        for row in _rows(iter(take, ""), delimiter=separator):
            width = width or len(row)
            if len(lines) > 1 or (len(row) < width and '"' in lines[0]):
                list(_rows(lines, delimiter=separator, strict=True))
                whole = [x.count(separator) + 1 in {*widths, len(row)} for x in lines if x.strip()]
                if len(whole) > 1 and sum(whole) > 2 / 3 * len(whole):
                    raise csv.Error("its lines are as long as the other rows")
            widths.add(len(row))
            if len(row) > width and (beyond := "".join(row[width:]).strip()):
                raise ValueError(f"Row {number} has {beyond[:60]!r} beyond the header's last cell.")
            number += 1
            lines.clear()
    except csv.Error as error:
        quote = lines[0][max(0, lines[0].rfind(separator + '"') + 1) :].strip()[:60]
        raise ValueError(
            f"Row {number} opens a quote that swallows other cells, at {quote!r}. Remove it, or "
            'write a cell that holds one as "12"" pipe".'
        ) from error
    return width
