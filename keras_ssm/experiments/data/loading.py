"""From a name or a path to a data set in one clean form."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from keras_ssm import checks
from keras_ssm.experiments import limits
from keras_ssm.experiments.data import folders, inputs, named, npz, stored, targets
from keras_ssm.experiments.data.dataset import Data, Split

_NAME, _FOLDER, _TABLE, _NPZ = "a named data set", "a folder", "a CSV file", "an .npz file"
_CHOICES = {
    "pixels": inputs.PIXELS,
    "task": (None, *targets.TASKS),
    "subfolders": (None, "classes", "splits"),
    "decimal": (None, ".", ","),
}


def load(
    source: str | os.PathLike[str] = named.BUNDLED,
    *,
    target: str | None = None,
    task: str | None = None,
    ignore: Sequence[str] = (),
    keep: Sequence[str] = (),
    decimal: str | None = None,
    encoding: str | None = None,
    image_size: int | None = None,
    subfolders: str | None = None,
    pixels: str = "standardised",
    augment: bool | None = None,
) -> Data:
    """Load examples with class labels or with numbers to predict.

    Args:
        source: `fashion_mnist_small`, which ships with the package; `mnist`, `fashion_mnist`,
            `cifar10` or `cifar100` from tensorflow-datasets; a CSV file; an .npz file; or a folder
            of images.
        target: The column of a CSV file to predict.
        task: `classification` or `regression`. By default the targets decide.
        ignore: Columns of a CSV file to leave out.
        keep: Columns to use though they look like row numbers, names or the target's copy.
        decimal: The decimal mark of a CSV file, `.` or `,`, if its numbers do not show it.
        encoding: That of a CSV file, if it is not UTF-8, UTF-16 or cp1252.
        image_size: The side to which a folder's images are resized.
        subfolders: Whether a folder holds `classes` or `splits`, if its structure does not show it.
        pixels: What the model receives: `standardised`, `0-1` or `0-255`.
        augment: Whether to pad, crop and flip. By default only the two CIFAR names are.
    """
    given = {"pixels": pixels, "task": task, "subfolders": subfolders, "decimal": decimal}
    for name, allowed in _CHOICES.items():
        if given[name] not in allowed:
            checks.refuse(name, given[name], f"one of {allowed}")
    source, path = os.fspath(source), Path(source)
    kind = _kind(source, target)
    for what, used, needed in (
        ("An image size", image_size is not None, _FOLDER),
        ("`subfolders`", subfolders, _FOLDER),
        ("A column's name", target or ignore or keep, _TABLE),
        ("A decimal mark or an encoding", decimal or encoding, _TABLE),
    ):
        if used and kind != needed:
            raise ValueError(f"{what} applies to {needed}, and {source} is {kind}.")
    if kind == _TABLE:
        from keras_ssm.experiments.data import tables  # pandas is slow to import.

        ignore, keep = ([x] if isinstance(x, str) else x for x in (ignore, keep))
        found, task = tables.read(
            path, task, tables.Options(target, ignore, keep, decimal, encoding)
        )
    elif kind == _FOLDER:
        side = None if image_size is None else limits.count("image_size", image_size)
        found = folders.read(path, side, subfolders)
    elif kind == _NAME:
        found, task = named.read(source), task or targets.CLASSIFICATION
    else:
        found = npz.read(path)

    x_train, x_test = inputs.clean(found.x_train, found.x_test)
    y = targets.clean(found.y_train, found.y_test, task)
    train, test = _canonical("train", x_train, y.train), _canonical("test", x_test, y.test)
    if kind == _NPZ and x_train.ndim == 2 and x_train.shape[1] > 1 and y.train[0].size == 1:
        for i, values in enumerate(train.x.T):
            if targets.is_copy(values, train.y.ravel(), classes=y.labels is not None):
                raise ValueError(f"x_train[:, {i}] is a copy of the target. Remove that column.")
    augment = source in ("cifar10", "cifar100") if augment is None else augment
    if augment and x_train.ndim != 4:
        raise ValueError(f"Only images can be augmented, but x_train has shape {x_train.shape}.")
    encoded = kind == _TABLE and pixels == "standardised"
    return Data(
        path.resolve().name if kind == _FOLDER else path.name,
        train,
        test,
        None if y.labels is None else len(y.labels),
        None if encoded else inputs.scale(train.x, pixels),
        augment,
        y.labels,
        (*found.notes, y.note),
        y.origin,
    )


def _kind(source: str, target: str | None) -> str:
    path, suffix = Path(source), Path(source).suffix.lower()
    if source in named.NAMES:
        return _NAME
    if path.is_dir():
        return _FOLDER
    if not path.is_file():
        names = ", ".join(named.NAMES)
        raise ValueError(f"The data {source!r} is not a file, a folder or one of: {names}.")
    if suffix in (".xls", ".xlsx", ".ods", ".parquet", ".gz"):
        raise ValueError(f"{suffix} files are not read. Save {source} as plain CSV.")
    return _TABLE if suffix in (".csv", ".tsv") or (target and suffix != ".npz") else _NPZ


def _canonical(name: str, x: np.ndarray, y: np.ndarray) -> Split:
    """Order the rows by content, so that the order in which they were stored cannot matter."""
    if len(x) != len(y):
        raise ValueError(f"x_{name} has {len(x)} rows, but y_{name} has {len(y)}.")
    order = np.lexsort((*y.reshape(len(y), -1).T, stored.checksums(x)))
    x = np.require(x, requirements="W")
    stored.reorder(x, order)
    return Split(x, y[order])
