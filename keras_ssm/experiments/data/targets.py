"""Telling class labels from numbers to predict, and bringing either to one form."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from keras_ssm.experiments import limits

CLASSIFICATION, REGRESSION = TASKS = ("classification", "regression")
FEW_CLASSES = 20
_LISTED = 100


class Targets(NamedTuple):
    """Class numbers from 0 and the label of each class, or else (n, outputs) floats and None."""

    train: np.ndarray
    test: np.ndarray
    labels: np.ndarray | None
    note: str


def clean(train: np.ndarray, test: np.ndarray, task: str | None) -> Targets:
    """Return the targets of both splits. Without a `task`, their values decide."""
    train, test = _plain("y_train", train, task), _plain("y_test", test, task)
    if train.shape[1:] != test.shape[1:] or (train.dtype.kind == "U") != (test.dtype.kind == "U"):
        raise ValueError(f"y_train starts with {train[0]}, but y_test with {test[0]}.")
    task = task or _guess(train, test)
    return _classes(train, test) if task == CLASSIFICATION else _numbers(train, test)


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
    if train.dtype.kind == "U":
        return CLASSIFICATION
    known = np.unique(train)
    if train.ndim > 1 or (known != np.floor(known)).any():
        return REGRESSION
    if len(known) <= min(FEW_CLASSES, len(train) // 3):
        return CLASSIFICATION
    # Classes are numbered closely, or at least the test split brings no new one.
    numbered = len(known) > known[-1] / 2 or np.isin(test, known).all()
    in_range = known[0] >= 0 and known[-1] < limits.MOST_CLASSES
    return CLASSIFICATION if numbered and in_range else REGRESSION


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
    if max(np.abs(train).max(), np.abs(test).max()) > 1e15:
        raise ValueError("Targets above 1e15 overflow float32 when squared. Use a larger unit.")
    train, test = (y.reshape(len(y), -1).astype("float32") for y in (train, test))
    return Targets(train, test, None, f"Regression on targets from {low:g} to {high:g}.")
