"""Bringing stored images or features to one form, and finding their scale."""

import numpy as np

from keras_ssm.experiments.data.stored import origin, pieces

PIXELS = ("standardised", "0-1", "0-255")


def clean(train: np.ndarray, test: np.ndarray) -> list[np.ndarray]:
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
        if not np.isfinite([x.min(), x.max()]).all():
            raise ValueError(f"{name} holds NaN or infinity.")
        arrays.append(x[..., None] if x.ndim == 3 else x)
    if arrays[0].shape[1:] != arrays[1].shape[1:]:
        raise ValueError(f"x_train has shape {train.shape}, but x_test has shape {test.shape}.")
    if train.ndim > 2:
        as_bytes = [found for x in arrays if (found := _as_bytes(x)) is not None]
        if len(as_bytes) == 2:
            return as_bytes
        peaks = sorted(max(-float(x.min()), float(x.max())) for x in arrays)
        if peaks[1] > 50 * peaks[0]:
            raise ValueError(f"x_train and x_test are on different scales: they reach {peaks}.")
    if (start := origin(arrays[0])) is not None:  # Standardising takes it out in any case.
        arrays = [np.subtract(x, start, dtype="float64") for x in arrays]
    return [x.astype("float32", copy=False) for x in arrays]


def _as_bytes(x: np.ndarray) -> np.ndarray | None:
    factor = 255 if x.max() <= 1 else 1
    if x.dtype == np.uint8 and factor == 1:
        return x
    tolerance = 0.1 if x.dtype == np.float16 else 1e-3
    result = np.empty(x.shape, "uint8")
    for piece, place in zip(pieces(x), pieces(result), strict=True):
        scaled = piece.astype("float32") * factor
        whole = np.rint(scaled)
        if whole.min() < 0 or whole.max() > 255 or np.abs(scaled - whole).max() >= tolerance:
            return None
        place[...] = whole
    return result


def scale(x: np.ndarray, pixels: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the offset and the divisor for each channel or feature."""
    if pixels == "standardised":
        count = x.size // x.shape[-1]

        def moment(centre: np.ndarray, power: int) -> np.ndarray:
            columns = (piece.reshape(-1, x.shape[-1]).T for piece in pieces(x))
            parts = (np.subtract(part, centre[:, None], order="C") ** power for part in columns)
            return np.asarray(sum(part.sum(axis=1) for part in parts)) / count

        offset = moment(np.zeros(x.shape[-1]), 1)
        divisor = np.sqrt(moment(offset, 2))
        return offset.astype("float32"), np.where(divisor, divisor, 1).astype("float32")
    if x.dtype != np.uint8:
        raise ValueError(f"pixels={pixels!r} needs 8-bit images, and x_train holds other values.")
    return np.zeros(1, "float32"), np.full(1, 255 if pixels == "0-1" else 1, "float32")
