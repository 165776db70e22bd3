"""Telling class labels from numbers to predict, and bringing either to one form."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from keras_ssm.experiments import limits
from keras_ssm.experiments.data import stored

CLASSIFICATION, REGRESSION = TASKS = ("classification", "regression")
FEW_CLASSES = 20
_LISTED = 100


class Targets(NamedTuple):
    """Class numbers from 0 and the label of each class, or else (n, outputs) floats and None.

    Attributes:
        origin: What was subtracted from each output, if anything.
    """

    train: np.ndarray
    test: np.ndarray
    labels: np.ndarray | None
    note: str
    origin: np.ndarray | None = None


def clean(train: np.ndarray, test: np.ndarray, task: str | None) -> Targets:
    """Return the targets of both splits. Without a `task`, their values decide."""
    columns = train.ndim == 2 and train.shape[1] > 1
    train, test = _plain("y_train", train, task), _plain("y_test", test, task)
    if train.shape[1:] != test.shape[1:] or (train.dtype.kind == "U") != (test.dtype.kind == "U"):
        raise ValueError(f"y_train starts with {train[0]}, but y_test with {test[0]}.")
    task = task or (CLASSIFICATION if columns and train.ndim == 1 else _guess(train, test))
    return _classes(train, test) if task == CLASSIFICATION else _numbers(train, test)


def are_few(y: np.ndarray) -> bool:
    """Whether these are whole numbers, and so few that they are taken for classes."""
    known = np.unique(y)
    return len(known) <= min(FEW_CLASSES, len(y) // 3) and bool((known == np.floor(known)).all())


def is_copy(values: np.ndarray, y: np.ndarray, classes: bool) -> bool:
    """Whether a feature, but for its gaps, is the target in another unit or under other names.

    Args:
        classes: Whether `y` numbers classes from 0.
    """
    known = ~np.isnan(values)
    if known.sum() < max(10, len(y) / 2):
        return False
    values, y = values[known].astype("float64"), y[known]
    if not classes:  # The second test keeps a few huge values from deciding alone.
        pairs = ((values[rows], y[rows]) for rows in (slice(None), y <= np.quantile(y, 0.9)))
        with np.errstate(all="ignore"):
            return all(abs(np.corrcoef(pair)[0, 1]) > 0.9999 for pair in pairs)
    names = np.zeros(y.max() + 1)
    names[y] = values
    return bool((names[y] == values).all()) and 1 < len(set(values)) == len(set(y))


def listing(items: Sequence[str]) -> str:
    """Return items for a note, with control characters escaped, and not too many of them."""
    shown = [x if x.isprintable() else repr(x) for x in items[:_LISTED]]
    return ", ".join(shown) + (f" and {len(items) - _LISTED:,} more" if items[_LISTED:] else "")


def _plain(name: str, y: np.ndarray, task: str | None) -> np.ndarray:
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    if not y.size or y.dtype.kind not in {1: "buifSU", 2: "buif"}.get(y.ndim, ""):
        raise ValueError(
            f"{name} must hold labels or numbers as (n,), (n, 1) or (n, columns). "
            f"It is {y.dtype} of shape {y.shape}."
        )
    if y.dtype.kind in "SU":
        return np.char.decode(y) if y.dtype.kind == "S" else y
    if not np.isfinite(y).all():
        raise ValueError(f"{name} holds NaN or infinity.")
    if y.ndim == 2 and task != REGRESSION:
        binary, shares = np.isin(y, (0, 1)).all(), np.allclose(y.sum(axis=1), 1, atol=1e-3)
        if binary and shares:
            y = y.argmax(axis=1)
        elif binary or shares or task:
            raise ValueError(
                f"{name} has {y.shape[1]} columns, but its rows are not one-hot. To predict them "
                "as numbers, pass --task regression."
            )
    return y.astype("float64")


def _guess(train: np.ndarray, test: np.ndarray) -> str:
    if train.dtype.kind == "U" or (train.ndim == 1 and are_few(train)):
        return CLASSIFICATION
    known, counts = np.unique(train, return_counts=True)
    if train.ndim > 1 or (known % 1).any() or known[0] < 0 or known[-1] >= limits.MOST_CLASSES:
        return REGRESSION
    if known[0] <= 1 and np.ptp(known) == len(known) - 1 and 1 < counts.min() == counts.max():
        return CLASSIFICATION  # Equally large groups, numbered from the start, as in CIFAR-100.
    if len(known) > known[-1] / 2 or np.isin(test, known).all():
        raise ValueError(
            f"y_train has {len(known):,} whole numbers from {known[0]:g} to {known[-1]:g}, which "
            "may be classes or amounts. Pass --task classification or --task regression."
        )
    return REGRESSION


def _classes(train: np.ndarray, test: np.ndarray) -> Targets:
    labels, otherwise = np.unique(train), "If these are numbers to predict, pass --task regression."
    names = [x if isinstance(x, str) else f"{x:.15g}" for x in labels.tolist()]
    if len(unseen := np.setdiff1d(test, labels)):
        raise ValueError(f"y_test has labels that y_train lacks: {unseen[:10]}. {otherwise}")
    if not 2 <= len(labels) <= limits.MOST_CLASSES:
        raise ValueError(
            f"The training split needs from two classes to {limits.MOST_CLASSES:,}, but has "
            f"{len(labels):,}: {listing(names[:5])}."
        )
    train, test = (np.searchsorted(labels, y).astype("int32") for y in (train, test))
    counts = zip(
        names, *(np.bincount(y, minlength=len(labels)) for y in (train, test)), strict=True
    )
    listed = listing([f"{name} ({a:,} + {b:,})" for name, a, b in counts])
    note = f"Classification of {len(labels):,} classes (training + test examples): {listed}."
    return Targets(train, test, labels, note)


def _numbers(train: np.ndarray, test: np.ndarray) -> Targets:
    if train.dtype.kind == "U":
        raise ValueError(f"Regression needs numbers, but y_train starts with '{train[0]}'.")
    low, high = train.min(), train.max()
    if low == high:
        raise ValueError(f"There is nothing to predict: every training target is {low:g}.")
    train, test = (y.reshape(len(y), -1) for y in (train, test))
    note = f"Regression on targets from {low:.10g} to {high:.10g}."
    if (origin := stored.origin(train)) is not None:
        train, test = train - origin, test - origin
        shown = listing([f"{x:.15g}" for x in origin])
        note += f" They count from {shown}, since float32 could not tell them apart."
    if not 1e-15 < max(np.abs(train).max(), np.abs(test).max()) <= 1e15:
        raise ValueError(
            "float32 holds the squares of targets from 1e-15 to 1e15. Change the unit."
        )
    return Targets(train.astype("float32"), test.astype("float32"), None, note, origin)
