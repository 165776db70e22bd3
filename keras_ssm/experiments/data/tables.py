"""From a CSV file to features and a target, with a note of each decision."""

import collections
import functools
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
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
_TOTAL = re.compile(r"(grand |sub)?(totals?|sum):?", re.IGNORECASE)

Notes = collections.defaultdict[str, list[str]]  # What each decision applies to.


class Options(NamedTuple):
    """The arguments of `load` that apply to a CSV file alone."""

    target: str | None
    ignore: Sequence[str]
    keep: Sequence[str]
    decimal: str | None
    encoding: str | None


class _Feature(NamedTuple):
    """An input as a number for each row, which for text is the index of its category."""

    is_text: bool
    values: np.ndarray


def read(path: Path, task: str | None, options: Options) -> tuple[Stored, str]:
    """Return the table as features and a target, and the task."""
    notes: Notes = collections.defaultdict(list)
    try:
        frame, separator = delimited.read(path, options.target, options.encoding)
        wanted, columns, kept = _columns(frame, options, notes)
        del frame
        marks = {x.marks[0] for x in (*columns, wanted) if len(x.marks) == 1}
        marks = marks or {"." if separator == "," else ""}
        mark = options.decimal or (marks.pop() if len(marks) == 1 else None)
        for column in (*columns, wanted):
            if _TOTAL.fullmatch(column.cells[column.codes[-1]]):
                _refuse_total(column)
        y, task = _target(wanted, task, mark, notes)
        labels, classes = np.unique(y, return_inverse=True)[1], task == targets.CLASSIFICATION
        is_copy = functools.partial(targets.is_copy, y=labels if classes else y, classes=classes)
        features = [x for c in columns for x in _features(c, mark, is_copy, c in kept, notes)]
        if not features:
            hint = " ".join([*_lines(notes), "--keep uses a column all the same."])
            raise ValueError(f"It has no column from which to predict '{wanted.name}'. {hint}")
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    # Columns and rows are ordered by content, so that their order in the file cannot matter.
    features.sort(key=lambda x: zlib.crc32(np.sort(x.values).tobytes()))
    rank = stored.checksums(np.column_stack([labels, *(x.values for x in features)]))
    held = stored.held_out(rank, labels * classes)
    order, cut = np.lexsort((rank, held)), int((~held).sum())
    x, y = _encode(path, [x._replace(values=x.values[order]) for x in features], cut), y[order]
    last = f"The target is {wanted.name}. A fifth of the rows is held out for testing."
    return Stored(x[:cut], y[:cut], x[cut:], y[cut:], (*_lines(notes), last)), task


def _lines(notes: Notes) -> list[str]:
    return [f"{kind}: {targets.listing(names)}." for kind, names in notes.items()]


def _columns(
    frame: pd.DataFrame, options: Options, notes: Notes
) -> tuple[Column, list[Column], list[Column]]:
    """Return the target, the other columns and those to keep, in the rows that have a target."""
    names = frame.columns.tolist()
    if len(places := delimited.matches(names, options.target or "")) != 1:
        raise ValueError(f"It has {len(places)} columns named {options.target!r}, and needs one.")
    if unknown := [x for x in (*options.ignore, *options.keep) if not delimited.matches(names, x)]:
        raise ValueError(f"It has no column {unknown}. It has: {names}")
    ignored, kept = (
        {i for name in given for i in delimited.matches(names, name)}
        for given in (options.ignore, options.keep)
    )
    present = (frame != "").sum(axis=1).to_numpy()
    wanted = Column(frame.iloc[:, places[0]])
    # Among numbers NA marks a missing one, but among texts it may name a class.
    usable = (wanted.filled if wanted.marks else (wanted.cells != "").to_numpy())[wanted.codes]
    if places == [0] and len(names) > 2:  # A remark, such as a source, would pass for a target.
        usable &= present > 1
    if usable.sum() < FEWEST_ROWS:
        raise ValueError(f"It has {usable.sum()} rows with a target, and needs {FEWEST_ROWS}.")
    if lost := np.count_nonzero(present[~usable]):
        notes[f"Left out, as rows without {wanted.name} or with nothing else"] = [f"{lost:,}"]
    used = sorted(set(range(len(names))) - ignored | {*places})
    found = {i: Column(frame.iloc[usable, i]) for i in used}
    wanted = found.pop(places[0])
    columns = [x for x in found.values() if x.name or x.filled.any()]
    return wanted, columns, [x for i, x in found.items() if i in kept]


def _refuse_total(column: Column) -> None:
    """Refuse the last row, unless another one has the same in this column."""
    if (column.codes == column.codes[-1]).sum() == 1:
        column.refuse(np.arange(len(column.cells)) == column.codes[-1], "which looks like a total.")


def _target(
    column: Column, task: str | None, mark: str | None, notes: Notes
) -> tuple[np.ndarray, str]:
    if task == targets.REGRESSION and not column.marks:
        words = pd.to_numeric(column.cells, errors="coerce").isna().to_numpy()
        column.refuse(words, "but regression needs numbers.")
    if task != targets.CLASSIFICATION and (numbers := column.numbers(mark)) is not None:
        if np.isnan(numbers).any():
            remedy = "Empty such cells to leave their rows out, or pass --task classification."
            column.refuse(np.isnan(numbers), f"which holds numbers. {remedy}")
        y = numbers[column.codes]
        if np.count_nonzero(y[:-1]) > 2 and np.isclose(y[-1], y[:-1].sum(), 1e-6, 0):
            _refuse_total(column)
        return y, task or (targets.CLASSIFICATION if targets.are_few(y) else targets.REGRESSION)
    codes, names = _categories(column, notes)
    if len(names) > min(len(codes) // 2, limits.MOST_CLASSES):
        raise ValueError(
            f"'{column.name}' has {len(names):,} different texts in {len(codes):,} rows, such as "
            f"{names[0][:60]!r}. They are neither classes nor numbers."
        )
    limits.memory(f"'{column.name}'", 4 * len(codes) * max(map(len, names)), "Shorten its texts.")
    return names.astype(str)[codes], targets.CLASSIFICATION


def _categories(column: Column, notes: Notes) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's index among the sorted distinct texts, and those."""
    words, slips = column.words()
    for rare, usual in slips.items():
        notes["Read as the usual spelling"].append(f"{rare} as {usual}")
    codes, names = pd.factorize(words, sort=True)
    return codes[column.codes], names.to_numpy(object)


def _features(
    column: Column,
    mark: str | None,
    is_copy: Callable[[np.ndarray], bool],
    keep: bool,
    notes: Notes,
) -> Iterator[_Feature]:
    """Yield a column's values, if they are of use, and then the kinds of its gaps."""
    kind, cells = "Numbers", column.numbers(mark)
    if cells is None:
        kind, cells = "Dates, as numbers", column.dates()
    if cells is None:
        kind, values = "Text, one-hot", _categories(column, notes)[0].astype("float64")
    else:
        values = cells[column.codes]
    if (distinct := len(np.unique(values))) == 1:
        kind = "Left out, as constant"
    elif not keep and cells is None and distinct > len(values) / 2:
        kind = "Left out, as text that rarely repeats"
    elif not keep and kind == "Numbers" and _numbers_rows(column.name, values):
        kind = "Left out, as a row's number"
    elif not keep and is_copy(values):
        raise ValueError(f"'{column.name}' is a copy of the target. --ignore it, or --keep it.")
    notes[kind].append(column.name or "(no name)")
    if kind.startswith("Left out"):
        return
    yield _Feature(cells is None, values)
    if cells is not None and (gaps := np.isnan(values).sum()):
        words = column.cells.where(np.isnan(cells) & column.filled, "")
        shown = "".join(f", {word[:20]!r}" for word in sorted(set(words) - {""})[:5])
        notes["Gaps, given the median and a flag"].append(f"{column.name} ({gaps:,}{shown})")
        if words[np.isnan(cells)].nunique() > 1:
            yield _Feature(True, pd.factorize(words, sort=True)[0][column.codes].astype("float64"))


def _numbers_rows(name: str, values: np.ndarray) -> bool:
    """Whether these are whole numbers that count the rows, or were given out to tell them apart."""
    distinct = np.unique(known := values[~np.isnan(values)])
    if (distinct != np.floor(distinct)).any() or len(distinct) < len(values) / 2:
        return False
    repeats, (low, high) = len(known) - len(distinct), distinct[[0, -1]]
    padded = name.lower().endswith("id") and len(f"{low:.0f}") == len(f"{high:.0f}")
    if not repeats and (padded or _ID_NAME.search(name)):
        return True
    if low >= 1500 and high <= 2100:  # Years.
        return False
    # So many measurements within that span would repeat about this often.
    expected = len(distinct) ** 2 / (2 * (high - low + 1))
    return bool(expected > 10 * (repeats + 1) or high - low + 1 == len(distinct) == len(values))


def _encode(path: Path, features: Sequence[_Feature], cut: int) -> np.ndarray:
    """Return the inputs. Only the first `cut` rows, which are for training, decide how."""
    marked = []  # For each feature, the values that get a column of 0 and 1.
    for is_text, values in features:
        if is_text:
            codes, counts = np.unique(values[:cut], return_counts=True)
            marked.append(codes[np.argsort(-counts, kind="stable")[:MOST_CATEGORIES]].tolist())
        else:
            marked.append([np.nan] * bool(np.isnan(values[:cut]).any()))
    width = sum(map(len, marked)) + sum(not x.is_text for x in features)
    rows = len(features[0].values)
    what = f"{path}, encoded as {rows:,} rows of {width:,} numbers,"
    limits.memory(what, 4 * rows * width, "Save fewer rows, or --ignore some text columns.")
    x = np.empty((rows, width), "float32")
    free = iter(x.T)
    for (is_text, values), marks in zip(features, marked, strict=True):
        if not is_text:
            known = values[:cut][~np.isnan(values[:cut])]
            full = np.where(np.isnan(values), np.median(known) if len(known) else 0, values)
            next(free)[:] = (full - full[:cut].mean()) / (full[:cut].std() or np.inf)
        for value in marks:
            next(free)[:] = np.isnan(values) if np.isnan(value) else values == value
    return x
