"""From a CSV file to features and a target, with a note of each decision."""

import collections
import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from keras_ssm.experiments import limits
from keras_ssm.experiments.data import delimited, stored, targets
from keras_ssm.experiments.data.cells import Column
from keras_ssm.experiments.data.stored import Stored

FEWEST_ROWS = 10
MOST_CATEGORIES = 100
_ID_NAME = re.compile(r"(?i:^$|^(unnamed.*|index|no\.?|#)$|(^|[\W_])id$)|[a-z]I[dD]$")
_TOTAL = r"(grand |sub)?(totals?|sum):?"


class _Feature(NamedTuple):
    """A column as a number for each row, which for text is the index of its category."""

    name: str
    kind: str
    values: np.ndarray


def read(
    path: Path, target: str | None, task: str | None, ignore: Sequence[str], decimal: str | None
) -> tuple[Stored, str]:
    """Return the table as features and a target, and the task. The arguments are `load`'s."""
    wanted, columns, separator, notes = _columns(path, target, ignore)
    try:
        for column in columns if task == targets.CLASSIFICATION else (*columns, wanted):
            column.find_numbers()
        mark = decimal or _decimal_mark([*columns, wanted], separator)
        _refuse_total(wanted, columns, mark)
        y, task = _target(wanted, task, mark)
        found = [_feature(column, mark) for column in columns]
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    # Columns and rows are ordered by content, so that their order in the file cannot matter.
    features = [x for x in found if not x.kind.startswith("Left out")]
    features.sort(key=lambda x: zlib.crc32(np.sort(x.values).tobytes()))
    if not features:
        raise ValueError(f"{path} has no column from which to predict '{wanted.name}'.")
    labels = np.unique(y, return_inverse=True)[1]
    rank = stored.checksums(np.column_stack([labels, *(x.values for x in features)]))
    held = stored.held_out(rank, labels * (task == targets.CLASSIFICATION))
    order = np.lexsort((rank, held))
    cut = int((~held).sum())
    x, y = _encode(path, [x._replace(values=x.values[order]) for x in features], cut), y[order]

    kinds = collections.defaultdict(list)
    for feature in found:
        kinds[feature.kind].append(feature.name or "(no name)")
    for feature in features:
        if empty := np.isnan(feature.values).sum():
            kinds["Empty cells, given the median and a flag"].append(f"{feature.name} ({empty:,})")
    for column in (*columns, wanted):
        for rare, usual in column.respelled.items():
            kinds["Read as the usual spelling"].append(f"{rare} as {usual}")
        if column.alike:
            kinds["Kept apart, though spelt alike"] += column.alike
    notes += [f"{kind}: {targets.listing(names)}." for kind, names in kinds.items()]
    notes.append(f"The target is {wanted.name}. A fifth of the rows is held out for testing.")
    return Stored(x[:cut], y[:cut], x[cut:], y[cut:], tuple(notes)), task


def _columns(
    path: Path, target: str | None, ignore: Sequence[str]
) -> tuple[Column, list[Column], str, list[str]]:
    """Return the target and the other columns in the rows that have a target."""
    names, frame, separator = delimited.read(path, target)
    places = delimited.matches(names, target or "")
    if len(places) != 1:
        raise ValueError(f"{path} has {len(places)} columns named {target!r}. It needs one.")
    (place,), unwanted = places, [delimited.matches(names, name) for name in ignore]
    if unknown := [name for name, found in zip(ignore, unwanted, strict=True) if not found]:
        raise ValueError(f"{path} has no column {unknown} to ignore. It has: {names}")
    notes = []
    if place == 0 and len(names) > 2:  # A remark, such as a source, would pass for a target.
        short = frame[frame[1].fillna("") == ""].fillna("") != ""
        if len(remarks := short.index[short[0] & (short.sum(axis=1) == 1)]):
            frame = frame.drop(remarks)
            notes.append(f"Left out {len(remarks):,} rows that have only a first cell.")
    wanted = Column.of(names[place], frame[place])
    # Among numbers NA marks a missing one, but among texts it may name a class.
    numeric = wanted.cells[wanted.filled()].str.match(r"\W*\d").all()
    kept = (wanted.filled() if numeric else (wanted.cells != "").to_numpy())[wanted.codes]
    lost = sum(any(x.strip() for x in row) for row in frame[~kept].fillna("").to_numpy())
    if kept.sum() < FEWEST_ROWS:
        raise ValueError(f"{path} has {kept.sum()} rows with a target, and needs {FEWEST_ROWS}.")
    skipped = {place}.union(*unwanted)
    columns = [Column.of(x, frame.pop(i)[kept]) for i, x in enumerate(names) if i not in skipped]
    columns = [column for column in columns if column.name or column.filled().any()]
    notes += [f"Left out {lost:,} rows that have no {wanted.name}."] if lost else []
    return Column.of(wanted.name, frame[place][kept]), columns, separator, notes


def _decimal_mark(columns: Sequence[Column], separator: str) -> str | None:
    """Return the mark that the columns with only one reading agree on."""
    marks = {mark for x in columns if len(x.readings) == 1 for mark in x.readings}
    if len(marks) == 1:
        return marks.pop()
    return "." if separator == "," and not marks else None


def _refuse_total(wanted: Column, columns: Sequence[Column], mark: str | None) -> None:
    for column in (*columns, wanted):
        last = column.codes[-1]
        alone = (column.codes == last).sum() == 1
        total = alone and re.fullmatch(_TOTAL, column.cells.iloc[last], re.I)
        if column is wanted and column.readings and alone:
            *others, value = column.numbers(mark)
            total = np.count_nonzero(others) > 2 and np.isclose(value, np.sum(others), 1e-6, 0)
        if total:
            column.refuse(np.arange(len(column.cells)) == last, "which looks like a total.")


def _target(column: Column, task: str | None, mark: str | None) -> tuple[np.ndarray, str]:
    if column.readings:
        y = column.numbers(mark)
        distinct = len(np.unique(y))
        few = distinct <= min(targets.FEW_CLASSES, len(y) // 3) and (y == np.floor(y)).all()
        return y, task or (targets.CLASSIFICATION if few else targets.REGRESSION)
    names, codes = column.categories()
    if task == targets.REGRESSION:
        words = pd.to_numeric(column.cells, errors="coerce").isna().to_numpy()
        column.refuse(words, "but regression needs numbers.")
    if len(names) > min(len(codes) // 2, limits.MOST_CLASSES):
        raise ValueError(
            f"'{column.name}' has {len(names):,} different texts in {len(codes):,} rows, such as "
            f"{names[0][:60]!r}. They are neither classes nor numbers."
        )
    limits.memory(f"'{column.name}'", 4 * len(codes) * max(map(len, names)), "Shorten its texts.")
    return names.astype(str)[codes], targets.CLASSIFICATION


def _feature(column: Column, mark: str | None) -> _Feature:
    if column.readings:
        kind, values = "Numbers", column.numbers(mark)
    elif (days := column.dates()) is not None:
        kind, values = "Dates, as numbers", days
    else:
        kind, values = "Text, one-hot", column.categories()[1].astype("float64")
    distinct = len(np.unique(values))
    numbering = distinct == len(values) and (values == np.floor(values)).all()
    if distinct == 1:
        kind = "Left out, as constant"
    elif kind.startswith("Text") and distinct > len(values) / 2:
        kind = "Left out, as text that rarely repeats"
    elif numbering and _ID_NAME.search(column.name):
        kind = "Left out, as a row's number"
    return _Feature(column.name, kind, values)


def _encode(path: Path, features: Sequence[_Feature], cut: int) -> np.ndarray:
    """Return the inputs. Only the first `cut` rows, which are for training, decide how."""
    marked = []  # For each feature, the values that get a column of 0 and 1.
    for _, kind, values in features:
        if kind.startswith("Text"):
            codes, counts = np.unique(values[:cut], return_counts=True)
            marked.append(codes[np.argsort(-counts, kind="stable")[:MOST_CATEGORIES]].tolist())
        else:
            marked.append([np.nan] * bool(np.isnan(values[:cut]).any()))
    width = sum(map(len, marked)) + sum(not x.kind.startswith("Text") for x in features)
    rows = len(features[0].values)
    what = f"{path}, encoded as {rows:,} rows of {width:,} numbers,"
    limits.memory(what, 4 * rows * width, "Save fewer rows, or --ignore some text columns.")
    x = np.empty((rows, width), "float32")
    free = iter(x.T)
    for (_, kind, values), marks in zip(features, marked, strict=True):
        if not kind.startswith("Text"):
            known = values[:cut][~np.isnan(values[:cut])]
            full = np.where(np.isnan(values), np.median(known) if len(known) else 0, values)
            next(free)[:] = (full - full[:cut].mean()) / (full[:cut].std() or np.inf)
        for value in marks:
            next(free)[:] = np.isnan(values) if np.isnan(value) else values == value
    return x
