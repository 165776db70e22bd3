"""From stored arrays to a data set in one clean form."""

import os
import zlib
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_ssm import checks
from keras_ssm.experiments.data import sources
from keras_ssm.experiments.data.dataset import Data, Split

PIXELS = ("standardised", "0-1", "0-255")
MOST_CLASSES = 10_000


def load(
    source: str | os.PathLike[str] = sources.BUNDLED,
    *,
    image_size: int | None = None,
    pixels: str = "standardised",
    augment: bool | None = None,
) -> Data:
    """Load examples with class labels.

    Args:
        source: `fashion_mnist_small`, which ships with the package; `mnist`, `fashion_mnist`,
            `cifar10` or `cifar100` from tensorflow-datasets; an .npz file; or a folder of images.
        image_size: The side to which a folder's images are resized.
        pixels: What the model receives: `standardised`, `0-1` or `0-255`.
        augment: Whether to pad, crop and flip. By default only the two CIFAR names are.
    """
    if pixels not in PIXELS:
        checks.refuse("pixels", pixels, f"one of {PIXELS}")
    source = os.fspath(source)
    arrays = sources.read(source, image_size)
    x_train, x_test = _inputs(arrays["x_train"], arrays["x_test"])
    y_train, y_test, classes = _labels(arrays["y_train"], arrays["y_test"])
    train, test = _canonical("train", x_train, y_train), _canonical("test", x_test, y_test)
    augment = source in ("cifar10", "cifar100") if augment is None else augment
    if augment and x_train.ndim != 4:
        raise ValueError(f"Only images can be augmented, but x_train has shape {x_train.shape}.")
    return Data(Path(source).name, train, test, classes, _scale(train.x, pixels), augment)


def from_arrays(train: Any, test: Any) -> Data:
    """Take `(x, y)` pairs, or finite batched `tf.data.Dataset`s of them, as they are."""
    return Data("arrays", _as_split("train", train), _as_split("test", test))


def _as_split(name: str, pair: Any) -> Split:
    if hasattr(pair, "as_numpy_iterator"):
        if int(pair.cardinality()) == -1:
            raise ValueError(f"The {name} data set repeats for ever. Give one pass over the data.")
        pair = keras.tree.map_structure(lambda *x: np.concatenate(x), *pair.as_numpy_iterator())
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise ValueError(f"The {name} data must be a pair (x, y). Received: {type(pair).__name__}")

    def convert(part: Any) -> Any:
        if isinstance(part, dict):
            return {key: convert(value) for key, value in part.items()}
        if isinstance(part, tuple | list) and all(hasattr(x, "shape") for x in part):
            return tuple(map(convert, part))
        return np.asarray(part)

    split = Split(*map(convert, pair))
    arrays = keras.tree.flatten((split.x, split.y))
    if any(array.dtype.hasobject for array in arrays):
        raise ValueError(f"The {name} data holds Python objects. Convert it to numeric arrays.")
    sizes = {len(array) if array.ndim else 0 for array in arrays}
    if len(sizes) != 1 or 0 in sizes:
        raise ValueError(f"The {name} arrays need one row per example. Their lengths: {sizes}")
    return split


def _inputs(train: np.ndarray, test: np.ndarray) -> list[np.ndarray]:
    """Return images as (n, height, width, channels), in bytes if that loses nothing."""
    arrays = []
    for name, x in (("x_train", train), ("x_test", test)):
        if x.dtype.kind not in "buif" or x.ndim not in (2, 3, 4) or not x.size:
            raise ValueError(
                f"{name} must hold numbers in the shape (n, features), (n, height, width) or "
                f"(n, height, width, channels). It is {x.dtype} of shape {x.shape}."
            )
        if x.ndim == 4 and x.shape[-1] > 4:
            raise ValueError(f"{name} must have at most 4 channels, last. Its shape is {x.shape}.")
        if x.dtype.kind == "f" and not np.isfinite(x).all():
            raise ValueError(f"{name} holds NaN or infinity.")
        arrays.append(x[..., None] if x.ndim == 3 else x)
    if arrays[0].shape[1:] != arrays[1].shape[1:]:
        raise ValueError(f"x_train has shape {train.shape}, but x_test has shape {test.shape}.")
    if train.ndim > 2:
        as_bytes = [_as_bytes(x) for x in arrays]
        if all(x is not None for x in as_bytes):
            return as_bytes  # type: ignore[return-value]
        peaks = sorted(float(np.abs(x).max()) for x in arrays)
        if peaks[1] > 50 * peaks[0]:
            raise ValueError(f"x_train and x_test are on different scales: they reach {peaks}.")
    return [x.astype("float32") for x in arrays]


def _as_bytes(x: np.ndarray) -> np.ndarray | None:
    if x.dtype == np.uint8 and x.max() > 1:
        return x
    scaled = x.astype("float32") * (255 if x.max() <= 1 else 1)
    whole = np.rint(scaled)
    tolerance = 0.1 if x.dtype == np.float16 else 1e-3
    if whole.min() >= 0 and whole.max() <= 255 and np.abs(scaled - whole).max() < tolerance:
        return whole.astype("uint8")
    return None


def _labels(train: np.ndarray, test: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
    train, test = _flat_labels("y_train", train), _flat_labels("y_test", test)
    known = np.unique(train)
    if unseen := sorted(set(test.tolist()) - set(known.tolist())):
        raise ValueError(f"y_test has labels that y_train lacks: {unseen[:10]}.")
    if len(known) < 2:
        raise ValueError(f"y_train needs two classes or more. It has only {known.tolist()}.")
    if known.dtype.kind == "U":
        train, test = np.searchsorted(known, train), np.searchsorted(known, test)
    return train.astype("int32"), test.astype("int32"), int(train.max()) + 1


def _flat_labels(name: str, y: np.ndarray) -> np.ndarray:
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    elif y.ndim == 2 and y.dtype.kind in "buif":
        if not (np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all()):
            raise ValueError(f"{name} has {y.shape[1]} columns, but its rows are not one-hot.")
        y = y.argmax(axis=1)
    if y.ndim != 1 or y.dtype.kind not in "buifSU":
        raise ValueError(
            f"{name} must hold labels as (n,), (n, 1) or one-hot rows. "
            f"It is {y.dtype} of shape {y.shape}."
        )
    if y.dtype.kind in "SU":
        return np.char.decode(y) if y.dtype.kind == "S" else y
    y = y.astype("float64")
    if len(bad := y[~((y >= 0) & (y < MOST_CLASSES) & (y == np.floor(y)))]):
        raise ValueError(
            f"{name} must hold class names, or whole numbers from 0 to {MOST_CLASSES - 1}, but it "
            f"has {bad[0]:g}. For regression, call `keras_ssm.compare` from Python."
        )
    return y.astype("int64")


def _canonical(name: str, x: np.ndarray, y: np.ndarray) -> Split:
    """Order the rows by content, so that the order in which they were stored cannot matter."""
    if len(x) != len(y):
        raise ValueError(f"x_{name} has {len(x)} rows, but y_{name} has {len(y)}.")
    return Split(x, y).take(np.lexsort((y, np.array([zlib.crc32(row.tobytes()) for row in x]))))


def _scale(x: np.ndarray, pixels: str) -> tuple[np.ndarray, np.ndarray]:
    if pixels == "standardised":
        columns = [x[..., i] for i in range(x.shape[-1])]
        offset = [column.mean(dtype="float64") for column in columns]
        divisor = [column.std(dtype="float64") or 1.0 for column in columns]
    elif x.dtype == np.uint8:
        offset, divisor = [0.0], [255.0 if pixels == "0-1" else 1.0]
    else:
        raise ValueError(f"pixels={pixels!r} needs 8-bit images, and x_train holds other values.")
    return np.array(offset, "float32"), np.array(divisor, "float32")
